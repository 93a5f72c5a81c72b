"""A callback must measure what the validation step runs."""

import copy

import pytest
import torch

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
        lambda model, x: model.net[:4](x),
        lambda model, x: [model(row[None]) for row in x.flip(0)],
        lambda model, x: model(torch.cat([x.flip(3), x])),
        lambda model, x: (model.twin(x), model(2 * x), model(x.clone())),
    ],
    ids=["nothing", "the method", "the first layers", "row by row", "augmented too", "among others"],
)
def test_a_step_that_runs_the_batch_in_any_way_is_accepted(run):
    assert validate([SparsenessCallback()], Stepping(run)) == close(
        {"val/sparseness": expected(Model())["val/sparseness"]}
    )
