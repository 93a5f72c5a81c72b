import pytest
import torch
from torch import nn

import explainmetrics as em
from tests.support.subclasses import CALLS, X, Y, annotated, check_call, network


@pytest.mark.parametrize("name", CALLS)
def test_a_subclass_reaches_the_model_and_changes_no_result(name):
    check_call(name, annotated)


@pytest.mark.parametrize("name", ["run_tcav", "grad_cam"])
def test_a_subclass_behind_a_softmax(name):
    check_call(name, annotated, nn.Softmax(1))


def test_the_model_can_read_the_attributes():
    model, x = network(), annotated(X)
    x.unit = 3.0
    found = em.explain(lambda x: model(x * x.unit), x, target=Y)
    torch.testing.assert_close(found, em.explain(lambda x: model(x * 3), X, target=Y))


def test_a_subclass_that_the_model_makes_stays_inside_it():
    model = network()
    found = em.explain(model, X, "grad_cam", target=Y, forward=lambda model, x: annotated(model(x)))
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, em.explain(model, X, "grad_cam", target=Y))
