from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import explainmetrics as em
from explainmetrics.core.exact_sums import exact_sum, from_digits, to_digits
from explainmetrics.functional.faithfulness import area

floats = st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=30)


@given(values=floats)
def test_the_sum_is_that_of_exact_arithmetic(values):
    wanted = sum(map(Fraction, values))
    assert from_digits(exact_sum(torch.tensor(values)).tolist()) == from_digits(to_digits(wanted)) == wanted


@pytest.mark.parametrize("scale", [1e-40, 1e-12, -1.0, 1e19, -1e37])
def test_a_metric_keeps_scores_of_any_size(scale):
    x, metric = scale * torch.rand(8, 3), em.Deletion(lambda x: x.sum(1), activation=None, steps=3)
    for rows in x.split(3):
        metric.update(rows, rows)
    curves = em.functional.perturbation_curves(lambda x: x.sum(1), x, x, activation=None, steps=3)
    torch.testing.assert_close(metric.curve(), curves.double().mean(0).float(), rtol=1e-7, atol=0)
    assert metric.compute() == area(curves, metric.steps).double().mean().float() != 0


def test_a_small_score_survives_large_ones_that_cancel():
    metric = em.Sparseness(reduction="sum")
    for scores in ([3e38, 1e-30], [3e38], [-3e38, -3e38]):
        metric.record(torch.tensor(scores))
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute() == torch.tensor(1e-30)
