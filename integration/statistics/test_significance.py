import math

import numpy as np
import pytest
from scipy import stats

from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.study import permutations, significance
from explainmetrics.concepts.study.significance import t_test
from explainmetrics.results.statistics import holm


def permutation_test(values, size, seed):
    return permutations.permutation_test(
        significance.permutation_units(values, Sampling.independent(np.arange(len(values)) < size)), seed
    )


def effect_size(values, size):
    return significance.effect_size(values, Sampling.independent(np.arange(len(values)) < size))


@pytest.mark.parametrize("ties", [False, True])
def test_p_values_match_an_exhaustive_test(ties):
    values = np.random.default_rng(0).normal(size=(14, 6)) * np.r_[[3] * 5, [1] * 9][:, None]
    values[:5] += np.arange(6)
    values = values.round() if ties else values

    def welch(a, b, axis):
        return np.abs(stats.ttest_ind(a, b, axis=axis, equal_var=False).statistic).round(9)

    exact = stats.permutation_test((values[:5], values[5:]), welch, n_resamples=np.inf, alternative="greater").pvalue
    error = np.abs(permutation_test(values + 1e6, 5, seed=0) - exact)
    assert (error <= 4 * np.sqrt(exact * (1 - exact) / 9999) + 1e-4).all()


def test_constant_groups():
    values = np.stack([np.ones(40), np.arange(40) < 20], axis=1)
    assert permutation_test(values, 20, seed=0).tolist() == [1, pytest.approx(2 / math.comb(40, 20), rel=0.1, abs=0)]
    assert effect_size(values, 20).tolist() == [0, np.inf]
    assert (t_test(np.ones(5), np.ones(5)), t_test(np.ones(5), np.zeros(5))) == (1, 0)


def welch(values, groups):
    sizes = groups.sum(1, keepdims=True), (1 - groups).sum(1, keepdims=True)
    means = [side @ values / size for side, size in zip((groups, 1 - groups), sizes, strict=True)]
    squares = [side @ values**2 / size for side, size in zip((groups, 1 - groups), sizes, strict=True)]
    errors = [(square - mean**2) / (size - 1) for square, mean, size in zip(squares, means, sizes, strict=True)]
    return np.abs(means[0] - means[1]) / np.sqrt(errors[0] + errors[1])


@pytest.mark.parametrize(("size", "total", "strata"), [(15, 100, 1), (30, 60, 1), (50, 70, 1), (20, 80, 4)])
def test_far_tails_match_real_permutations_of_skewed_data(size, total, strata):
    generator, positive, stratum = np.random.default_rng(0), np.arange(total) < size, np.arange(total) % strata
    skewed = np.hstack([generator.exponential(size=(total, 40)), generator.lognormal(size=(total, 40))])
    shifts = np.linspace(0.5, 1.5, 20)
    values = (
        skewed + np.r_[shifts, -shifts, 1.5 * shifts, -1.5 * shifts] * positive[:, None]
    )  # with and against the skew
    centred = values - np.stack([values[stratum == s].mean(0) for s in range(strata)])[stratum]
    observed, hits, draws = welch(centred, positive[None] * 1.0), 0, 500_000
    for _ in range(draws // 20_000):
        groups = np.tile(positive * 1.0, (20_000, 1))
        for s in range(strata):
            groups[:, stratum == s] = generator.permuted(groups[:, stratum == s], axis=1)
        hits += (welch(centred, groups) >= observed * (1 - 1e-9)).sum(0)
    found = permutations.permutation_test(permutations.Units(values, positive, stratum), 0)
    far = (hits >= 10) & (hits < 500)
    ratios = found[far] / (hits[far] / draws)
    print(f"\n{far.sum()} columns from 2e-5 to 1e-3: {ratios.min():.2f} to {ratios.max():.2f} times the count")
    assert far.sum() >= 4
    assert ((ratios > 1 / 3) & (ratios < 3)).all()
    assert (found[hits == 0] < 1e-5).all()


def test_effect_is_cohens_d():
    assert effect_size(np.array([[1.0], [3.0], [5.0], [7.0]]), 2) == pytest.approx(-4 / 2**0.5)


def test_holm():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6, 0.005]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.6, 0.025])
