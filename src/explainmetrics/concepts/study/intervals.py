"""Confidence intervals for a row's effect and impact, by the delta method.

Examples from one source (a user's group, or near-duplicates) count as one cluster. A side is a concept's examples or
its negatives, and a cell is one side of one stratum.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.study.permutations import within_strata
from explainmetrics.concepts.study.tails import Array


class _Influences(NamedTuple):
    """Each example's contribution to the error of an estimate, for ``(examples, targets)`` values.

    Attributes:
        on_difference: Its influence on the difference of the two sides' means.
        residuals: Its deviation from its cell's mean.
        squares: Its squared residual, corrected for its source's leverage on that mean.
        sources: The index of its source.
        freedom: The degrees of freedom: the number of sources on the side that has fewer, minus one.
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
        leverage = np.bincount(parts)[parts] / np.bincount(cells)[cells]
        residuals = within_strata(values[rows], cells)
        with np.errstate(divide="ignore"):
            corrected = residuals * np.where(leverage < 1, 1 / np.sqrt(1 - leverage), 0)[:, None]
        sources = min(len(np.unique(groups[side])) for side in (positive, ~positive))
        return cls(corrected * shares[:, None], residuals, np.square(corrected), groups, sources - 1)

    def variances(self, terms: Array) -> Array:
        """Return what each source adds to the variance of an estimate with these influences."""
        by_source = np.zeros((self.sources.max() + 1, terms.shape[1]))
        np.add.at(by_source, self.sources, terms)
        return np.square(by_source)


def impact_half_width(projections: Array, sampling: Sampling, samples_variance: Array, alpha: float) -> Array:
    """Return the half-width of the impact's confidence interval, for each target.

    Args:
        projections: ``(examples, targets)``. The examples projected on the gradient of the impact with respect to
            the difference of means.
        samples_variance: The variance that comes from sampling the evaluated data.
    """
    influences = _Influences.of(projections, sampling)
    variance = influences.variances(influences.on_difference).sum(0) + samples_variance
    half_width: Array = stats.t.isf(alpha / 2, influences.freedom) * np.sqrt(variance)
    return half_width


def effect_bounds(values: Array, sampling: Sampling, effects: Array, alpha: float) -> tuple[Array, Array]:
    """Return the bounds of Cohen's d for each column of the examples' ``(examples, targets)`` values.

    The difference of means adds an error of a fixed size, and the standard deviation one that grows with d. The
    interval is symmetric on the ``asinh`` scale, on which their sum is the same for any d.
    """
    influences = _Influences.of(values, sampling)
    with np.errstate(divide="ignore", invalid="ignore"):
        square = influences.squares.mean(0)
        on_difference = influences.on_difference / np.sqrt(square)
        on_spread = (
            (influences.squares / square - 1) / (2 * len(influences.squares)) * (1 + 1 / max(1, influences.freedom))
        )
        variances = influences.variances(on_difference - effects * on_spread)
        # With heavy tails a few sources decide the variance, which then has fewer degrees of freedom.
        freedom = np.fmin(influences.freedom, 2 * len(variances) * variances.mean(0) ** 2 / variances.var(0))
        knee = np.sqrt(influences.variances(on_difference).sum(0) / influences.variances(on_spread).sum(0))
        knee = np.nan_to_num(knee, nan=1e6, posinf=1e6).clip(1e-6, 1e6)
        half_width = stats.t.isf(alpha / 2, freedom) * np.sqrt(variances.sum(0)) / np.hypot(knee, effects)
        middle = np.arcsinh(effects / knee)
        return knee * np.sinh(middle - half_width), knee * np.sinh(middle + half_width)
