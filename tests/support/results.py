"""Small models and data for the tests of results."""

import torch
from torch import nn

import explainmetrics as em

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    MLP, OTHER = (nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)) for _ in range(2))
    BINARY = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    CNN = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(96, 3))
    X, Y, IMAGES = torch.randn(40, 6), torch.arange(40) % 3, torch.rand(40, 3, 8, 12)
METRICS = {"gini": em.Sparseness(), "gain": em.RelevanceGain(steps=3)}


def evaluate(model=MLP, data=(X, Y), metrics=METRICS, explainers="input_x_gradient", **options):
    return em.evaluate(model, data, metrics, explainers, progress=False, **options)


def scored(scores, higher_is_better=True, alpha=0.05, **records):
    """A result with these scores, for explainer "e" under metric "m"."""
    facts = {"m": em.MetricFacts(higher_is_better, None, None, False)}
    scores = torch.as_tensor(scores)
    return em.Evaluation({"e": {"m": scores}}, torch.ones(len(scores), dtype=torch.bool), facts, alpha, **records)


def assert_same(found, wanted):
    torch.testing.assert_close(found.scores, wanted.scores, rtol=0, atol=0, equal_nan=True)
    assert repr(found.rows) == repr(wanted.rows)
    assert (found.groups, found.entries) == (wanted.groups, wanted.entries)
    assert found.settings.items() >= wanted.settings.items()
    assert found.to_html().splitlines() == wanted.to_html().splitlines()
