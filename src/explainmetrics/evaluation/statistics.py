"""Intervals for a mean score, paired tests, and the correction for their number."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[np.float64]


class Difference(NamedTuple):
    """The mean of the first explainer's scores less the second's, its interval, and the two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float


def mean_interval(scores: Values, alpha: float) -> tuple[float, float]:
    """Student's interval with Hall's correction for skew, or Wilson's for scores that are all hits or misses."""
    size = len(scores)
    if size < 2 or not np.isfinite(scores).all():
        return math.nan, math.nan
    if np.isin(scores, (0, 1)).all():
        low, high = stats.binomtest(int(scores.sum()), size).proportion_ci(1 - alpha, "wilson")
        return float(low), float(high)
    mean, spread = scores.mean(), scores.std(ddof=1)
    if spread == 0:
        return float(mean), float(mean)
    quantiles = stats.t.isf(alpha / 2, size - 1) * np.array([1, -1])
    skew = np.mean(((scores - mean) / spread) ** 3) / math.sqrt(size)
    if abs(skew) > 1e-6:
        quantiles = 3 / skew * (np.cbrt(1 + skew * (quantiles - skew / 6)) - 1)
    low, high = mean - quantiles * spread / math.sqrt(size)
    return float(low), float(high)


def paired_difference(first: Values, second: Values, alpha: float) -> Difference:
    """The paired t-test, or the sign test where all differences are the same."""
    differences = first - second
    if len(differences) < 2 or not np.isfinite(differences).all():
        return Difference(float(differences.mean()) if len(differences) else math.nan, math.nan, math.nan, math.nan)
    mean = float(differences.mean())
    if np.ptp(differences) <= 1e-12 * abs(mean):
        return Difference(mean, mean, mean, 0.5 ** (len(differences) - 1) if mean else 1.0)
    test = stats.ttest_1samp(differences, 0)
    low, high = test.confidence_interval(1 - alpha)
    return Difference(mean, float(low), float(high), float(test.pvalue))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Holm's step-down correction over the p-values that are not NaN."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
