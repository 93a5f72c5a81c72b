"""Answers, explainers that remove features, datasets, estimators, edits and losses, each against its bare passes."""

from functools import partial

import datasets
import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import explainmetrics as em
from benchmarks.cheap_passes import BARE, forwards, gradient, mlp
from benchmarks.harness import one_thread, race, resnet
from explainmetrics import functional as fn
from tests.support.texts import WORDS, chat_tokenizer


def answers(device):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model, tokenizer = LlamaForCausalLM(LlamaConfig(vocab_size=8000, **sizes)).to(device).eval(), chat_tokenizer()
    prompts = [" ".join(np.random.default_rng(row).choice(WORDS[3:-1], 40)) for row in range(32)]
    data, forward = {"prompt": prompts, "answer": [" the cat sat on a mat"] * 32}, em.Answer(tokenizer)
    ids = tokenizer([x + " the cat sat on a" for x in prompts], return_tensors="pt")["input_ids"].to(device)

    def log_probabilities(ids):
        return model(ids, logits_to_keep=6).logits.log_softmax(2)[..., 0].sum(1)

    def bare(passes):
        embedded = model.model.embed_tokens(ids).detach().requires_grad_()
        logits = model(inputs_embeds=embedded, logits_to_keep=6).logits
        torch.autograd.grad(logits.log_softmax(2)[..., 0].sum(), embedded)
        forwards(log_probabilities, [ids] * passes)

    model.requires_grad_(False)
    ours = partial(
        em.evaluate, model, data, em.Comprehensiveness(), layer="model.embed_tokens", forward=forward, **BARE
    )
    race("Answer, Comprehensiveness, 32 prompts of 40 tokens", ours, {"its passes": partial(bare, 6)}, device, 3)
    few = {key: x[:8] for key, x in data.items()}
    floor = {"its passes": partial(forwards, log_probabilities, [ids[:8]] * 41)}
    race(
        "Answer, occlusion by word, 8 prompts",
        partial(em.explain_words, model, few, "occlusion", forward=forward),
        floor,
        device,
        3,
    )


def images(device):
    model, x, y = (
        resnet(device).requires_grad_(False),
        torch.randn(64, 3, 64, 64, device=device),
        torch.arange(64, device=device),
    )
    for name, passes in [("occlusion", 65), ("lime", 256), ("kernel_shap", 256)]:
        floor = {"its passes, 32 rows each": partial(forwards, model, [x[:32]] * round(passes / 16))}
        race(
            f"{name}, ResNet-18, 2 images of 64 x 64",
            partial(em.explain, model, x[:2], name, target=y[:2]),
            floor,
            device,
            3,
        )
    rows = datasets.Dataset.from_dict({"image": x.cpu().numpy(), "label": y.tolist()}).with_format("torch")

    def loaded():
        for batch in rows.iter(32):
            gradient(model, batch["image"].to(device), batch["label"].to(device))

    ours = partial(em.evaluate, model, rows, em.Sparseness(), **BARE)
    race("A datasets.Dataset, Sparseness, ResNet-18, 64 images", ours, {"loading and its passes": loaded}, device, 3)
    ours = partial(em.evaluate, model, (x.repeat(4, 1, 1, 1), y.repeat(4)), em.EditEffect(torch.neg), **BARE)
    race(
        "EditEffect, ResNet-18, 256 images", ours, {"its passes": partial(forwards, model, x.split(32) * 8)}, device, 3
    )


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10, 16) for _ in range(8))
        self.head = nn.Sequential(nn.Linear(160, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))

    def joined(self, numbers, codes):
        return torch.cat([numbers, *(table(x) for table, x in zip(self.tables, codes.T, strict=True))], 1)

    def forward(self, numbers, codes):
        return self.head(self.joined(numbers, codes))


def tables(device):
    x, y = torch.randn(16384, 32, device=device), torch.randint(4, (16384,), device=device)
    model, codes = Embedded().to(device).requires_grad_(False), torch.randint(10, (16384, 8), device=device)
    floor = {
        "its passes": lambda: [
            gradient(model.head, model.joined(*z[:2]), z[2])
            for z in zip(*(t.split(1024) for t in (x, codes, y)), strict=True)
        ]
    }
    race("Saliency, embedded columns, 16,384 rows", partial(em.explain, model, (x, codes), target=y), floor, device)
    small, floor = mlp(device), {"its passes": lambda: forwards(small, [x[:256].repeat(8, 1)] * 16)}
    race("kernel_shap, small MLP, 256 rows", partial(em.explain, small, x[:256], "kernel_shap"), floor, device)
    floor = {"its passes": lambda: forwards(small, [x[:4096] + torch.randn_like(x[:4096]), x[:4096]])}
    for name, edit in {"a fixed": torch.neg, "a random": lambda rows: rows + torch.randn_like(rows)}.items():
        race(
            f"edit_effect, {name} edit, small MLP, 4,096 rows",
            partial(fn.edit_effect, small, edit, x[:4096], y[:4096]),
            floor,
            device,
        )
    frame, labels = pd.DataFrame(x[:1024, :12].cpu().numpy(), columns=list("abcdefghijkl")), y[:1024].tolist()
    forest = RandomForestClassifier(random_state=0).fit(frame, labels)
    floor = {"its rows in one call": partial(forest.predict_proba, pd.concat([frame] * 13))}
    race(
        "occlusion, a random forest, a DataFrame of 1,024 rows",
        partial(em.explain, forest, frame, "occlusion", target=labels),
        floor,
        device,
    )


def waveforms(device):
    blocks = [x for _ in range(3) for x in (nn.Conv1d(256, 256, 3, 2), nn.GELU())]
    ends = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(256, 4)
    model = (
        nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 256, 10, 5), *blocks, *ends)
        .to(device)
        .requires_grad_(False)
    )
    waves, y = [torch.randn(16000 + 97 * n, device=device) for n in range(32)], torch.arange(32, device=device) % 4
    floor = {"its passes": lambda: [gradient(model, x[None], label[None]) for x, label in zip(waves, y, strict=True)]}
    race(
        "Sparseness, 32 waveforms of different lengths",
        partial(em.evaluate, model, (waves, y), em.Sparseness(), **BARE),
        floor,
        device,
        3,
    )


def losses(device):
    small = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 4)
    )
    for name, model, side in [("a small CNN", small.to(device), 12), ("ResNet-18", resnet(device), 32)]:
        x, y = torch.randn(32, 3, side, side, device=device), torch.arange(32, device=device) % 4
        cavs = nn.functional.normalize(torch.randn(4, model[:4](x)[0].numel(), device=device))

        def slopes(start, model=model, x=x, y=y):
            values = model[:start](x.clone().requires_grad_(start == 0))
            return torch.autograd.grad(model[start:](values).gather(1, y[:, None]).sum(), values, create_graph=True)[0]

        def step(penalty, model=model, x=x, y=y):
            (nn.functional.cross_entropy(model(x), y) + penalty()).backward()

        pairs = {
            "saliency": (
                lambda m=model, x=x, y=y: em.explain(m, x, target=y, create_graph=True).mean(),
                lambda f=slopes: f(0).abs().mean(),
            ),
            "concept_penalty": (
                partial(em.concept_penalty, model, "3", cavs, x, y),
                lambda f=slopes, v=cavs: (f(4).flatten(1) @ v.T).square().mean(),
            ),
        }
        for loss, (ours, own) in pairs.items():
            race(
                f"A step with {loss}, {name}, 32 rows",
                partial(step, ours),
                {"by hand": partial(step, own)},
                device,
                5 if side > 12 else 51,
            )


@one_thread()
def main(device):
    for group in (answers, images, tables, waveforms, losses):
        group(device)
