"""Confidence intervals for a mean score, paired tests, and the correction for multiple comparisons."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from explainmetrics.core.types import Floats

Sources = NDArray[np.intp]  # for each score, the id of its group, such as a patient
_NEAR = 0.05  # a score is at an end if it is this close, as a fraction of its distance from the mean


class Difference(NamedTuple):
    """The result of :meth:`Evaluation.compare`.

    Attributes:
        difference: The first explainer's mean score minus the second's.
        low: The lower bound of its confidence interval.
        high: The upper bound.
        p_value: The two-sided p-value of a paired t-test.
    """

    difference: float
    low: float
    high: float
    p_value: float


class _Estimate(NamedTuple):
    """A mean with its standard error, degrees of freedom, and the skew of its sampling distribution."""

    mean: float
    error: float
    freedom: float
    skew: float

    @classmethod
    def of(cls, scores: Floats, sources: Sources | None) -> "_Estimate":
        """Estimate by the jackknife over groups. For single samples or equal groups, this is Student's estimate."""
        ids = np.arange(len(scores)) if sources is None else np.unique(sources, return_inverse=True)[1]
        sizes, mean = np.bincount(ids), float(scores.mean())
        if len(sizes) < 2:
            return cls(mean, math.nan, math.nan, 0)
        shifts = np.bincount(ids, scores - mean) / (len(scores) - sizes)
        error = math.sqrt(np.square(shifts).sum() * (1 - 1 / len(sizes))) if np.ptp(scores) else 0.0
        skew = float(np.sum((shifts * (1 - 1 / len(sizes)) / error) ** 3)) if error else 0.0
        # Groups of unequal size count as fewer groups of equal size (Kish's effective sample size).
        return cls(mean, error, max(1.0, len(scores) ** 2 / np.square(sizes).sum() - 1), skew)


def mean_interval(
    scores: Floats, alpha: float, sources: Sources | None = None, ends: Collection[float] = ()
) -> tuple[float, float]:
    """Return ``(low, high)`` for the mean score.

    It is Student's interval with Hall's correction for skew, or Wilson's if all scores are 0 or 1. Hall's allows for
    a long tail beyond the scores that were seen. If the tail has reached one of the ``ends``, such as the metric's
    minimum, the milder first-order correction (Johnson, 1978) is enough.
    """
    if len(scores) < 2 or not np.isfinite(scores).all():
        return math.nan, math.nan
    estimate = _Estimate.of(scores, sources)
    if np.isin(scores, (0, 1)).all():
        return _wilson(estimate, len(scores), alpha)
    quantiles = stats.t.isf(alpha / 2, estimate.freedom) * np.array([1, -1])
    if abs(skew := estimate.skew) > 1e-6:
        widest = quantiles[0] + abs(skew) * (2 * quantiles[0] ** 2 + 1) / 6
        quantiles = 3 / skew * (np.cbrt(1 + skew * (quantiles - skew / 6)) - 1)
        extreme = scores.max() if skew > 0 else scores.min()
        if any(abs(end - extreme) <= _NEAR * abs(estimate.mean - extreme) for end in ends):
            quantiles = quantiles.clip(-widest, widest)
    low, high = estimate.mean - quantiles * estimate.error
    return float(low), float(high)


def _wilson(estimate: _Estimate, samples: int, alpha: float) -> tuple[float, float]:
    """Return Wilson's interval at the effective sample size for this standard error (Korn and Graubard, 1998)."""
    proportion, size = estimate.mean, estimate.freedom + 1
    if estimate.error:
        t_groups, t_samples = stats.t.isf(alpha / 2, [estimate.freedom, samples - 1])
        effective_size = proportion * (1 - proportion) / estimate.error**2 * samples / (samples - 1)
        size = float(np.minimum(samples, effective_size * (t_samples / t_groups) ** 2))
    shrinkage = stats.norm.isf(alpha / 2) ** 2 / size
    centre, half_width = (
        proportion + shrinkage / 2,
        math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4),
    )
    return float((centre - half_width) / (1 + shrinkage)), float((centre + half_width) / (1 + shrinkage))


def paired_difference(first: Floats, second: Floats, alpha: float, sources: Sources | None = None) -> Difference:
    """Return the result of a paired t-test, or of a sign test if every group has the same difference."""
    differences = first - second
    if len(differences) < 2 or not np.isfinite(differences).all():
        return Difference(float(differences.mean()) if len(differences) else math.nan, math.nan, math.nan, math.nan)
    mean, error, freedom, _ = _Estimate.of(differences, sources)
    if error <= 1e-12 * abs(mean):
        return Difference(mean, mean, mean, 0.5**freedom if mean else 1.0)
    half_width = float(stats.t.isf(alpha / 2, freedom) * error)
    return Difference(mean, mean - half_width, mean + half_width, float(2 * stats.t.sf(abs(mean) / error, freedom)))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the p-values after Holm's step-down correction. NaNs stay NaN and do not count as tests."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
