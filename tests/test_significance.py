import numpy as np
import pytest
from scipy import stats

from explainmetrics.concepts.study.significance import draws_needed, effect_size, holm, permutation_test, t_test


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
    assert permutation_test(values, 20, seed=0).tolist() == [1, 1e-4]
    assert effect_size(values, 20).tolist() == [0, np.inf]
    assert (t_test(np.ones(5), np.ones(5)), t_test(np.ones(5), np.zeros(5))) == (1, 0)


def test_a_large_report_can_still_reject():
    draws = draws_needed(100, 30, alpha=0.05)
    assert permutation_test(np.arange(60.0)[:, None], 30, 0, draws)[0] * 3000 < 0.05


def test_effect_is_cohens_d():
    assert effect_size(np.array([[1.0], [3.0], [5.0], [7.0]]), 2) == pytest.approx(-4 / 2**0.5)


def test_holm():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6, 0.005]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.6, 0.025])
