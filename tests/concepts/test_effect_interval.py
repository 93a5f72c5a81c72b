"""The interval of the effect, against a known Cohen's d."""

import numpy as np
import pytest
import torch
from torch import nn

import explainmetrics as em
from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.study.intervals import effect_bounds
from explainmetrics.concepts.study.significance import effect_size

DRAWS = 4000
# Examples on a side, each one's source, and the share of the variance that a source's examples have in common.
DESIGNS = {
    "50 independent": (50, np.arange(100), 0.0),
    "15 independent": (15, np.arange(30), 0.0),
    "30 pairs": (30, np.arange(60) % 30, 0.95),
    "10 sources of 5": (50, np.arange(100) // 5, 0.6),
}
NOISES = {
    "normal": (lambda generator, shape: generator.normal(size=shape), 0.91),
    "heavy tails": (lambda generator, shape: generator.standard_t(5, shape) / np.sqrt(5 / 3), 0.88),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("design", DESIGNS)
def test_it_covers_other_draws_of_the_examples(design, noise):
    (size, sources, shared), (draw, least), generator = DESIGNS[design], NOISES[noise], np.random.default_rng(0)
    sampling = Sampling(np.repeat([1, -1], size), sources, np.zeros(2 * size, int))
    for truth in (0, 1, 5):
        common, own = draw(generator, (2, 2 * size, DRAWS))
        values = common[sources] * shared**0.5 + own * (1 - shared) ** 0.5 + truth * (sampling.sides > 0)[:, None]
        low, high = effect_bounds(values, sampling, effect_size(values, sampling), 0.05)
        covered = np.mean((low <= truth) & (truth <= high))
        print(f"\n{design}, {noise}, an effect of {truth}: {covered:.1%} cover", end="")
        assert (least if truth else 0.935) <= covered <= 0.975


def test_a_study_counts_pairs_and_sources():
    def width(concept):
        (row,) = em.run_tcav(model, "0", {"c": concept}, None, x, targets=[0], progress=False).rows
        assert row.effect_low < row.effect < row.effect_high
        return row.effect_high - row.effect_low

    model, (x, other) = nn.Sequential(nn.Identity(), nn.Linear(6, 3)), torch.randn(2, 40, 6)
    shifted, pairs = x + 0.1 * torch.randn(40, 6), {"groups": range(40)}
    unpaired = width(em.Concept(other, negatives=x))
    assert width(em.Concept(shifted, negatives=em.Concept(x, **pairs), **pairs)) < unpaired / 3
    sources = torch.arange(40) % 5
    assert width(em.Concept(other[sources] + 0.1 * x, negatives=x, groups=sources)) > 1.3 * unpaired
