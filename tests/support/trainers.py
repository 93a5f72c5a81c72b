"""A small model with BatchNorm, dropout and an in-place ReLU, its data, and the right values for them."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, TCAVCallback
from tests.support import reference

_generator = torch.Generator().manual_seed(0)
X, NEGATIVES, _A, _B = (torch.randn(n, 1, 6, 6, generator=_generator) for n in (23, 21, 18, 13))
CONCEPTS = {"bright": _A + 1, "busy": _B * 2}
Y = torch.arange(23) % 2
Y[5] = 2  # a class that one rank alone sees
REGIONS = X[:, 0] > 0.5


class Steps:
    """Mixed into the LightningModule of either package."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            body = [nn.Conv2d(1, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Flatten(), nn.Dropout(0.2)]
            self.net = nn.Sequential(*body, nn.Linear(80, 16), nn.Tanh(), nn.Linear(16, 3))
            self.net[5].weight.data *= 6  # so that gradients differ from sample to sample

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Model(Steps, L.LightningModule):
    pass


class Wrapped(L.LightningModule):
    def __init__(self, net, call=lambda net, *args, **kwargs: net(*args, **kwargs)):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *args, **kwargs):
        return self.call(self.net, *args, **kwargs)

    def validation_step(self, batch, batch_idx):
        pass


def gini(maps):
    return np.mean([reference.gini_sorted(x.detach().numpy()) for x in maps])


def loader(rows=slice(None), batch_size=4, **options):
    return DataLoader(TensorDataset(X[rows], Y[rows], REGIONS[rows]), batch_size=batch_size, **options)


def pairs(rows=slice(None)):
    return DataLoader(TensorDataset(X[rows], Y[rows]), batch_size=4)


def first_two(batch):
    return batch[0], batch[1]


def callbacks(**options):
    options = {"batch_size": 5, **options}
    metrics = {"sparseness": em.Sparseness(), "mass": em.RelevanceMassAccuracy(), "deletion": em.Deletion(steps=3)}
    tcav = TCAVCallback("net.1", CONCEPTS, NEGATIVES, targets=range(3), unpack=first_two, **options)
    return [AttributionCallback(metrics, **options), tcav]


def trainer(callbacks, package=L, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return package.Trainer(
        callbacks=callbacks, **{"accelerator": "cpu", "devices": 1, "max_epochs": 2, **quiet, **options}
    )


def logged(trainer):
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def validate(callbacks, model=None, data=None, **options):
    run = trainer(callbacks, **options)
    run.validate(Model() if model is None else model, pairs() if data is None else data, verbose=False)
    return logged(run)


def input_gradients(model, rows=slice(None), targets=None):
    net = copy.deepcopy(model.net).cpu().float().eval()
    return reference.gradients(net, X[rows], Y[rows] if targets is None else targets)


def expected(model, rows=slice(None), stage="val", suffix=""):
    """What `callbacks()` must log: from the plain references, and from `run_tcav` on one process."""
    plain = Model()
    plain.net = copy.deepcopy(model.net).cpu().float().eval()
    maps, flat = input_gradients(model, rows).abs().flatten(1), nn.Sequential(nn.Unflatten(1, (1, 6, 6)), plain.net)
    samples = zip(maps, X[rows].flatten(1), Y[rows], strict=True)
    values = {
        "sparseness": np.mean(list(map(reference.gini, maps))),
        "mass": np.mean(list(map(reference.mass, maps, REGIONS[rows].flatten(1)))),
        "deletion": np.mean([reference.area(reference.curve(flat, *sample, 3, False)) for sample in samples]),
    }
    report = em.run_tcav(plain, "net.1", CONCEPTS, NEGATIVES, (X[rows], Y[rows]), targets=range(3), progress=False)
    for row in report.rows:
        values[f"tcav/net.1/{row.target}/{row.concept}"] = row.score
        values[f"tcav_effect/net.1/{row.target}/{row.concept}"] = row.effect
        values[f"tcav_p/net.1/{row.target}/{row.concept}"] = row.p_adjusted
        values[f"tcav_specific/net.1/{row.target}/{row.concept}"] = float(row.specific)
        values[f"cav_accuracy/net.1/{row.concept}"] = row.accuracy
    return {f"{stage}/{key}{suffix}": value for key, value in values.items()}


def close(values, tolerance=1e-6):
    return pytest.approx(values, abs=tolerance, nan_ok=True)


def trained_state(callbacks, model=None, **options):
    """The weights and the random state after a run in which validation interrupts gradient accumulation."""
    L.seed_everything(0, verbose=False)
    model, run = (
        model or Model(),
        trainer(callbacks, **{"accumulate_grad_batches": 2, "val_check_interval": 3, **options}),
    )
    run.fit(model, loader(batch_size=2, shuffle=True, drop_last=True), loader(slice(22), shuffle=True))
    return {**model.state_dict(), "torch": torch.rand(3), "numpy": torch.tensor(np.random.rand(3))}
