"""Small batches wait for one pass, but each is still explained with the model that its step ran."""

from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import gini, trainer

X, Y = torch.randn(48, 6, generator=torch.Generator().manual_seed(0)), torch.arange(48) % 3


class Changing(L.LightningModule):
    """It keeps the true maps of its steps, before each of which ``change`` may alter it."""

    def __init__(self, change):
        super().__init__()
        self.first, self.last, self.change, self.shift = nn.Linear(6, 8), nn.Linear(8, 3), change, 0.0
        self.register_buffer("offset", torch.zeros(8))
        self.outside = SimpleNamespace(shift=0.0, maps=[], passes=[])

    def forward(self, x):
        self.outside.passes.append(len(x))
        return self.last((self.first(x) + self.offset + self.shift + self.outside.shift).tanh())

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx=0):
        with torch.inference_mode(False):
            with torch.no_grad():
                self.change(self, batch_idx, dataloader_idx)
            with torch.enable_grad():
                x, y = batch[0].clone().requires_grad_(), batch[1].clone()
                self.outside.maps += torch.autograd.grad(self(x).gather(1, y[:, None]).sum(), x)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])


CHANGES = {
    "nothing": lambda model, step, loader: None,
    "an attribute, once": lambda model, step, loader: step == 6 and setattr(model, "shift", model.shift + 1),
    "a buffer, once": lambda model, step, loader: step == 6 and model.offset.add_(1),
    "the weights, between loaders": lambda model, step, loader: step == 0 and model.first.weight.mul_(2),
    "the weights, once": lambda model, step, loader: step == 6 and model.first.weight.mul_(2),
    "the weights' data, once": lambda model, step, loader: step == 6 and model.first.weight.data.mul_(2),
    "the weights, always": lambda model, step, loader: model.first.weight.data.mul_(1.1),
    "another object, always": lambda model, step, loader: setattr(model.outside, "shift", step / 4),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_batch_is_explained_with_its_own_steps_model(name):
    model, loaders = Changing(CHANGES[name]), [DataLoader(TensorDataset(X, Y), 4)] * 2
    callbacks = [SparsenessCallback(), TCAVCallback("first", cavs=torch.eye(8), targets=[0])]
    logged = trainer(callbacks).validate(model, loaders, verbose=False)
    for number, maps in enumerate(torch.cat(model.outside.maps).abs().chunk(2)):
        assert logged[number][f"val/sparseness/dataloader_idx_{number}"] == pytest.approx(gini(maps), abs=1e-6)
    assert (max(model.outside.passes) > 4) == ("always" not in name)


def test_no_batch_waits_beyond_batch_size_or_max_batches():
    for options, largest in [({"batch_size": 4}, 4), ({"max_batches": 5}, 16)]:
        model = Changing(CHANGES["nothing"])
        (logged,) = trainer([SparsenessCallback(**options)]).validate(model, DataLoader(TensorDataset(X, Y), 4))
        maps = torch.cat(model.outside.maps[: options.get("max_batches")]).abs()
        assert (logged["val/sparseness"], max(model.outside.passes)) == (pytest.approx(gini(maps), abs=1e-6), largest)
