"""Intervals for a mean score, paired tests, and the correction for their number."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from explainmetrics.core.types import Floats

Sources = NDArray[np.intp]  # for each score, the number of what it shares with others, such as a patient


class Difference(NamedTuple):
    """The mean of the first explainer's scores less the second's, its interval, and the two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float


class _Estimate(NamedTuple):
    """A mean with its standard error, the degrees of freedom of that, and the skew of its distribution."""

    mean: float
    error: float
    freedom: float
    skew: float

    @classmethod
    def of(cls, scores: Floats, sources: Sources | None) -> "_Estimate":
        """By the jackknife over sources, which for single samples or equal sources is Student's estimate."""
        ids = np.arange(len(scores)) if sources is None else np.unique(sources, return_inverse=True)[1]
        sizes, mean = np.bincount(ids), float(scores.mean())
        if len(sizes) < 2:
            return cls(mean, math.nan, math.nan, 0)
        shifts = np.bincount(ids, scores - mean) / (len(scores) - sizes)
        error = math.sqrt(np.square(shifts).sum() * (1 - 1 / len(sizes))) if np.ptp(scores) else 0.0
        skew = float(np.sum((shifts * (1 - 1 / len(sizes)) / error) ** 3)) if error else 0.0
        # A few large sources are worth fewer equal ones (Kish's effective number).
        return cls(mean, error, max(1.0, len(scores) ** 2 / np.square(sizes).sum() - 1), skew)


def mean_interval(scores: Floats, alpha: float, sources: Sources | None = None) -> tuple[float, float]:
    """Student's interval with Hall's correction for skew, or Wilson's for scores that are all hits or misses."""
    if len(scores) < 2 or not np.isfinite(scores).all():
        return math.nan, math.nan
    found = _Estimate.of(scores, sources)
    if np.isin(scores, (0, 1)).all():
        return _wilson(found, len(scores), alpha)
    quantiles = stats.t.isf(alpha / 2, found.freedom) * np.array([1, -1])
    if abs(skew := found.skew) > 1e-6:
        quantiles = 3 / skew * (np.cbrt(1 + skew * (quantiles - skew / 6)) - 1)
    low, high = found.mean - quantiles * found.error
    return float(low), float(high)


def _wilson(found: _Estimate, samples: int, alpha: float) -> tuple[float, float]:
    """For as many independent samples as would give this error (Korn and Graubard, 1998)."""
    share, size = found.mean, found.freedom + 1
    if found.error:
        own, of_samples = stats.t.isf(alpha / 2, [found.freedom, samples - 1])
        worth = share * (1 - share) / found.error**2 * samples / (samples - 1)
        size = float(np.minimum(samples, worth * (of_samples / own) ** 2))
    pull = stats.norm.isf(alpha / 2) ** 2 / size
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return float((centre - reach) / (1 + pull)), float((centre + reach) / (1 + pull))


def paired_difference(first: Floats, second: Floats, alpha: float, sources: Sources | None = None) -> Difference:
    """The paired t-test, or the sign test where all sources differ alike."""
    differences = first - second
    if len(differences) < 2 or not np.isfinite(differences).all():
        return Difference(float(differences.mean()) if len(differences) else math.nan, math.nan, math.nan, math.nan)
    mean, error, freedom, _ = _Estimate.of(differences, sources)
    if error <= 1e-12 * abs(mean):
        return Difference(mean, mean, mean, 0.5**freedom if mean else 1.0)
    reach = float(stats.t.isf(alpha / 2, freedom) * error)
    return Difference(mean, mean - reach, mean + reach, float(2 * stats.t.sf(abs(mean) / error, freedom)))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Holm's step-down correction over the p-values that are not NaN."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
