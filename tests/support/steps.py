"""LightningModules made of a step and some parts, and the plain values that a callback must log for them."""

import lightning as L
import torch
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import gini, validate

_generator = torch.Generator().manual_seed(0)
X, CONCEPT, NEGATIVES = torch.randn(3, 21, 10, generator=_generator) + torch.tensor([0, 1, 0])[:, None, None]
Y = torch.arange(21) % 3


class Stepping(L.LightningModule):
    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            setattr(self, name, part)

    def training_step(self, batch):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.step(self, batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


class Forwarding(Stepping):
    def __init__(self, step, forward, **parts):
        super().__init__(step, **parts)
        self.own_forward = forward

    def forward(self, *args, **kwargs):
        return self.own_forward(self, *args, **kwargs)


def module_of(step, forward=None, **parts):
    parts = parts or {"net": mlp()}
    return Stepping(step, **parts) if forward is None else Forwarding(step, forward, **parts)


def mlp(outputs=3):
    net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, outputs))
    net[2].weight.data *= 4  # so that gradients differ from sample to sample
    return net


def batches(pack=lambda x, y: (x, y), x=X, y=Y, size=8):
    """A loader whose batches are `pack(inputs, labels)`."""
    return DataLoader(list(zip(x.split(size), y.split(size), strict=True)), None, collate_fn=lambda pair: pack(*pair))


def gradient(score, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(score(x).sum(), x)[0]


def saliency_gini(net, x=X, y=Y):
    return gini(gradient(lambda x: net(x)[range(len(y)), y], x))


def sparseness(module, data=None, /, **options):
    return validate([SparsenessCallback(**options)], module, batches() if data is None else data)["val/sparseness"]


def check_study(module, net, /, pack=lambda x, y: (x, y), prepare=lambda x: x, others=(), layer="net.0", **options):
    """TCAV at `net[0]` for class 1, with examples in whole batches: its CAV and its samples' mean gradient."""
    examples = {"c": batches(pack, CONCEPT)}, batches(pack, NEGATIVES)
    cavs = torch.randn(5, 16)
    fitted = TCAVCallback(layer, *examples, targets=[1], **options)
    fixed = TCAVCallback(layer, cavs=cavs, targets=[1], name="fixed", **options)
    validate([fitted, fixed, *others], module, batches(pack))
    right = normalize((net[0](prepare(CONCEPT)) - net[0](prepare(NEGATIVES))).mean(0), dim=0)
    torch.testing.assert_close(fitted.report.cavs[layer].vectors[0], right, atol=1e-5, rtol=0)
    along = gradient(lambda h: net[1:](h)[:, 1], net[0](prepare(X[Y == 1]))) @ normalize(cavs).T
    found = torch.tensor([[row.score, row.magnitude, row.num_samples] for row in fixed.report.rows])
    torch.testing.assert_close(found, torch.stack([(along > 0).float().mean(0), along.mean(0), torch.full((5,), 7)], 1))
