"""What an edit changes reaches the model, for the right sample, or the edit is refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics import functional as fn

X = torch.stack([torch.linspace(-3, 3, 96), torch.arange(96.0) % 7], dim=1)  # sorted by its first column
FRAME = pd.DataFrame(X.double().numpy(), index=500 + np.arange(96)[::-1], columns=["a", "b"])
WEIGHTS = torch.tensor([2.0, 1.0])
ESTIMATOR = LinearRegression().fit(FRAME, X @ WEIGHTS)


def linear(x):
    return x @ WEIGHTS


def effects(model, data, edit, **options):
    result = em.evaluate(
        model, data, {"e": em.EditEffect(edit)}, target=0, task="regression", progress=False, **options
    )
    return result.scores["model"]["e"]


def test_a_mean_spans_all_of_the_data_that_was_given_whole():
    wanted = 2 * (X[:, 0].mean() - X[:, 0])
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(effects(ESTIMATOR, FRAME, lambda rows: rows.assign(a=rows.a.mean())), wanted, **close)
    found = effects(linear, X, lambda x: torch.stack([x[:, 0].mean().expand(len(x)), x[:, 1]], 1), batch_size=7)
    torch.testing.assert_close(found, wanted, **close)


def test_so_does_a_shuffled_column():
    found = effects(ESTIMATOR, FRAME, lambda rows: rows.assign(a=np.random.permutation(rows.a)))
    shuffled = found / 2 + X[:, 0]
    torch.testing.assert_close(shuffled.sort().values, X[:, 0], atol=1e-4, rtol=0)
    assert shuffled[:32].max() > X[63, 0]


def test_a_frame_that_comes_back_sorted_is_matched_by_its_index():
    found = effects(ESTIMATOR, FRAME, lambda rows: rows.assign(a=2 * rows.a).sort_values("b"))
    torch.testing.assert_close(found, 2 * X[:, 0])


@pytest.mark.parametrize(
    ("model", "data", "edit"),
    [
        (ESTIMATOR, FRAME, lambda rows: rows.assign(a=2 * rows.a).sort_values("a").reset_index(drop=True)),
        (linear, X, lambda x: (x + 1).flip(0)),
        (linear, X, lambda x: 2 * x[torch.randperm(len(x))]),
    ],
)
def test_rows_in_another_order_are_refused(model, data, edit):
    with pytest.raises(ValueError, match="another order"):
        effects(model, data, edit)


def test_an_edit_may_reuse_its_buffer():
    buffer, loader = torch.empty(16, 2), DataLoader(TensorDataset(X), 16)
    torch.testing.assert_close(effects(linear, loader, lambda x: torch.mul(x, 2, out=buffer[: len(x)])), linear(X))


def test_an_edit_may_call_and_differentiate_the_model_which_stays_as_it_was():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    before = {name: x.clone() for name, x in model.state_dict().items()}

    def uphill(x):
        with torch.enable_grad():
            model(x.requires_grad_()).sum().backward()
        return x + x.grad

    found = fn.edit_effect(model, uphill, X, task="regression", reduction="none")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert model[0].weight.grad is None
    torch.testing.assert_close(found, (model.eval()(uphill(X.clone())) - model(X))[:, 0])


RATES = pd.DataFrame({"b": np.arange(7.0), "rate": 1.0})


@pytest.mark.parametrize(
    ("index", "edit"),
    [
        ([*range(12)] * 8, lambda d: d.assign(a=d.a + 1).sort_values("b")),
        (range(96), lambda d: d.merge(RATES, how="outer").dropna().eval("a = a + rate").drop(columns="rate")),
    ],
)
def test_rows_that_move_without_an_index_to_follow_are_refused(index, edit):
    frame = FRAME.assign(c=np.arange(96.0)).set_axis(index)
    with pytest.raises(ValueError, match="another order"):
        effects(LinearRegression().fit(frame, X @ WEIGHTS), frame, edit)
