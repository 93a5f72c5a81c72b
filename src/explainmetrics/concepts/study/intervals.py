"""Intervals for a row's effect and impact, by the delta method, in which each source of examples counts once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.study.permutations import within_strata
from explainmetrics.concepts.study.tails import Array


class _Influences(NamedTuple):
    """What each example adds to an estimate's error, for ``(examples, targets)`` values.

    Attributes:
        on_difference: On the difference of the two sides' means.
        residuals: Its distance from its cell's mean, with ``squares`` corrected for its own pull on that mean.
        sources: Its source, from 0.
        freedom: One less than the sources on the side that has fewer.
    """

    on_difference: Array
    residuals: Array
    squares: Array
    sources: NDArray[np.intp]
    freedom: int

    @classmethod
    def of(cls, values: Array, sampling: Sampling) -> "_Influences":
        rows = np.flatnonzero(weights := sampling.balance())
        weights, positive = weights[rows], sampling.sides[rows] > 0
        groups, cells = np.unique(sampling.groups[rows], return_inverse=True)[1], sampling.cells(rows)
        shares = np.where(positive, weights / weights[positive].sum(), -weights / weights[~positive].sum())
        # A source pulls its cell's mean towards itself, the more so the larger its part in that cell.
        parts = np.unique(groups * (cells.max() + 1) + cells, return_inverse=True)[1]
        pull = np.bincount(parts)[parts] / np.bincount(cells)[cells]
        residuals = within_strata(values[rows], cells)
        with np.errstate(divide="ignore"):
            corrected = residuals * np.where(pull < 1, 1 / np.sqrt(1 - pull), 0)[:, None]
        sources = min(len(np.unique(groups[side])) for side in (positive, ~positive))
        return cls(corrected * shares[:, None], residuals, np.square(corrected), groups, sources - 1)

    def variances(self, terms: Array) -> Array:
        """Return what each source adds to the variance of an estimate with these influences."""
        by_source = np.zeros((self.sources.max() + 1, terms.shape[1]))
        np.add.at(by_source, self.sources, terms)
        return np.square(by_source)


def impact_reach(projections: Array, sampling: Sampling, samples_variance: Array, alpha: float) -> Array:
    """Return half the width of each target's interval.

    Args:
        projections: ``(examples, targets)``, on the impact's gradient in the difference of means.
        samples_variance: What the draw of the evaluated samples adds.
    """
    found = _Influences.of(projections, sampling)
    variance = found.variances(found.on_difference).sum(0) + samples_variance
    reach: Array = stats.t.isf(alpha / 2, found.freedom) * np.sqrt(variance)
    return reach


def effect_bounds(values: Array, sampling: Sampling, effects: Array, alpha: float) -> tuple[Array, Array]:
    """Return the bounds of Cohen's d for each column of the examples' ``(examples, targets)`` values.

    The difference of means adds an error of a fixed size, and the standard deviation one that grows with d. The
    interval is symmetric on the ``asinh`` scale, on which their sum is the same for any d.
    """
    found = _Influences.of(values, sampling)
    with np.errstate(divide="ignore", invalid="ignore"):
        square = found.squares.mean(0)
        on_difference = found.on_difference / np.sqrt(square)
        on_spread = (found.squares / square - 1) / (2 * len(found.squares)) * (1 + 1 / max(1, found.freedom))
        variances = found.variances(on_difference - effects * on_spread)
        # With heavy tails a few sources decide the variance, which then has fewer degrees of freedom.
        freedom = np.fmin(found.freedom, 2 * len(variances) * variances.mean(0) ** 2 / variances.var(0))
        knee = np.sqrt(found.variances(on_difference).sum(0) / found.variances(on_spread).sum(0))
        knee = np.nan_to_num(knee, nan=1e6, posinf=1e6).clip(1e-6, 1e6)
        reach = stats.t.isf(alpha / 2, freedom) * np.sqrt(variances.sum(0)) / np.hypot(knee, effects)
        middle = np.arcsinh(effects / knee)
        return knee * np.sinh(middle - reach), knee * np.sinh(middle + reach)
