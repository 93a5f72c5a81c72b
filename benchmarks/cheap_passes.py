"""Work whose passes are cheap, as on tables and on a GPU, so that our own Python shows. It runs on one thread."""

from functools import partial

import torch
from captum.attr import Saliency
from captum.metrics import infidelity, sensitivity_max
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

import explainmetrics as em
from benchmarks.harness import one_thread, race
from explainmetrics import functional as fn

BARE = {"controls": False, "progress": False}


def mlp(device):
    return nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)).to(device)


def gradient(model, x, y):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x).gather(1, y[:, None]).sum(), x)[0]


@torch.no_grad()
def forwards(model, batches):
    for batch in batches:
        model(batch)


def tables(device):
    model, x, y = mlp(device), torch.randn(4096, 32, device=device), torch.randint(4, (4096,), device=device)
    for metric, passes in [(em.Deletion(), 10), (em.FaithfulnessCorrelation(), 30), (em.SingleDeletion(), 32)]:
        ours = partial(em.evaluate, model, (x, y), metric, **BARE)
        floor = {"its passes, 4,096 rows each": lambda n=passes: (gradient(model, x, y), forwards(model, [x] * n))}
        race(f"evaluate, {type(metric).__name__}, MLP, 4,096 rows", ours, floor, device)


def deep_and_narrow(device):
    blocks = [x for _ in range(50) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 4)).to(device).eval().requires_grad_(False)
    batches = [(torch.randn(8, 8, 8, 8, device=device), torch.randint(4, (8,), device=device)) for _ in range(64)]
    floor = {"bare gradients": lambda: [gradient(model, *batch) for batch in batches]}
    ours = partial(em.evaluate, model, batches, em.Sparseness(), **BARE)
    race("evaluate, Sparseness, 50 layers, 64 batches of 8", ours, floor, device)
    x, y = batches[0]
    for metric, passes in [(em.Deletion(model), 11), (em.FaithfulnessCorrelation(model), 31)]:
        floor = {"its passes, stacked into one": partial(forwards, model, [x.repeat(passes, 1, 1, 1)])}
        race(f"{type(metric).__name__}.update, 50 layers, 8 rows", partial(metric.update, x, x, y), floor, device, 20)


def beside_captum(device, rows):
    model, x, y = mlp(device), torch.randn(rows, 32, device=device), torch.randint(4, (rows,), device=device)

    def subsets(inputs):
        chosen = torch.rand_like(inputs).lt(0.2)
        return chosen.float(), inputs * ~chosen

    saliency = partial(Saliency(model).attribute, target=y)
    for work, ours, theirs in [
        (
            "Infidelity.update",
            partial(em.Infidelity(model).update, x, x, y),
            partial(infidelity, model, subsets, x, x, target=y, n_perturb_samples=30, normalize=True),
        ),
        (
            "MaxSensitivity.update",
            partial(em.MaxSensitivity(model, "saliency").update, x, y),
            partial(sensitivity_max, Saliency(model).attribute, x, target=y),
        ),
        ("explain", partial(em.explain, model, x, target=y), partial(saliency, x)),
    ]:
        race(f"{work}, MLP, {rows:,} rows", ours, {"Captum": theirs}, device, max(3, 3200 // rows))


def ragged_texts(device):
    config = BertConfig(vocab_size=999, hidden_size=128, num_hidden_layers=2, num_attention_heads=2)
    config.intermediate_size = 512
    model = BertForSequenceClassification(config).to(device).eval()
    lengths = (16 * torch.randn(256).mul(0.7).exp()).clamp(4, 128).long()
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(device)
    inputs = {"input_ids": torch.randint(1, 999, mask.shape, device=device) * mask, "attention_mask": mask}

    @torch.no_grad()
    def by_length():
        for rows in lengths.argsort().split(32):
            for _ in range(6):
                model(**{name: x[rows, : lengths[rows].max()] for name, x in inputs.items()})

    ours = partial(fn.comprehensiveness, model, torch.rand(mask.shape, device=device), inputs)
    race("comprehensiveness, 256 ragged texts", ours, {"its passes, batched by length": by_length}, device, 3)


def wide_discovery(device):
    def discover(width):
        model = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model, x = model.append(nn.Linear(width, 2)).to(device), torch.randn(60, 3, 28, 28)
        return partial(em.discover_concepts, model, "1", x, target=0, progress=False)

    wider = {f"width {width:,}": discover(width) for width in (2048, 4096)}
    race("discover_concepts, 60 samples of width 1,024", discover(1024), wider, device, 1, warm=False)


@one_thread()
def main(device):
    for part in (tables, deep_and_narrow, ragged_texts, wide_discovery):
        part(device)
    for rows in (32, 4096):
        beside_captum(device, rows)
