"""A callback must measure what the validation step runs."""

import copy

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics.callbacks import SparsenessCallback
from tests.support import reference
from tests.support.trainers import Model, X, Y, close, expected, gini, validate


class Stepping(Model):
    def __init__(self, step):
        super().__init__()
        self.step, self.twin = step, copy.deepcopy(self.net)

    def validation_step(self, batch, batch_idx):
        self.step(self, batch[0])


@pytest.mark.parametrize(
    "run",
    [lambda model, x: model((x - 0.5) / 0.2), lambda model, x: model.net(x.flip(3)), lambda model, x: model.twin(x)],
    ids=["normalises", "flips", "an averaged twin"],
)
def test_a_step_that_runs_something_else_asks_for_forward(run):
    model = Stepping(run)
    model.twin[5].weight.data.neg_()
    with pytest.raises(ValueError, match="`forward="):
        validate([SparsenessCallback()], model)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    right = gini(reference.gradients(lambda x: run(model.eval(), x), X, Y))
    assert validate([SparsenessCallback(forward=run)], model) == close({"val/sparseness": right})


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: None,
        lambda model, x: model.forward(x),
        lambda model, x: model.net[1:](model.net[0](input=x)),
        lambda model, x: model(x.half().float()),
        lambda model, x: model.net[:4](x),
        lambda model, x: [model(row[None]) for row in x.flip(0)],
        lambda model, x: model(torch.cat([x.flip(3), x])),
        lambda model, x: (model.twin(x), model(2 * x), model(x.clone())),
    ],
    ids=[
        "nothing",
        "the method",
        "by keyword",
        "through half precision",
        "the first layers",
        "row by row",
        "augmented too",
        "among others",
    ],
)
def test_a_step_that_runs_the_batch_in_any_way_is_accepted(run):
    assert validate([SparsenessCallback()], Stepping(run)) == close(
        {"val/sparseness": expected(Model())["val/sparseness"]}
    )


class Flat(L.LightningModule):
    def __init__(self, step, before=lambda x: x):
        super().__init__()
        self.layer, self.step, self.before = torch.nn.Linear(4, 3), step, before

    def forward(self, x):
        return self.layer(self.before(x)[:, :4])

    def validation_step(self, batch):
        self.step(self, batch[0])


@pytest.mark.parametrize("step", [lambda model, x: model(x / 255), lambda model, x: model(x[:, :6])])
def test_a_blank_first_column_or_a_shared_corner_hides_nothing(step):
    data = DataLoader(TensorDataset(torch.nn.functional.pad(X.flatten(1), (1, 0)), Y), 8)
    with pytest.raises(ValueError, match="other inputs"):
        validate([SparsenessCallback()], Flat(step), data)


def test_a_model_that_draws_is_not_taken_for_another():
    model = Flat(lambda model, x: model.forward(x), before=lambda x: x + torch.randn_like(x))
    found = validate([SparsenessCallback(target=0)], model, DataLoader(TensorDataset(X.flatten(1), Y), 8))
    assert found == close({"val/sparseness": gini([torch.nn.functional.pad(model.layer.weight[0], (0, 32))])})
