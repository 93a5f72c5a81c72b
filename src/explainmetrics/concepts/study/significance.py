"""The statistics that decide whether a concept's score is significant, and whether it is specific to a class."""

import math
import warnings

import numpy as np
from scipy import sparse, stats

from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.study.permutations import Units, within_strata
from explainmetrics.concepts.study.tails import Array


def permutation_units(values: Array, sampling: Sampling) -> Units | None:
    """Reduce the examples' ``(n, columns)`` values to independent units for the permutation test.

    Examples from one source (a user's group, or near-duplicates) are combined. Return None if there are too few units.
    """
    rows = np.flatnonzero(sampling.balance())
    positive = sampling.sides[rows] > 0
    groups, strata = (np.unique(ids[rows], return_inverse=True)[1] for ids in (sampling.groups, sampling.strata))
    values, sizes = values[rows], np.bincount(groups)
    by_group = sparse.csr_array((np.ones(len(rows)), (groups, np.arange(len(rows)))))
    first = np.unique(groups, return_index=True)[1]
    if (positive == positive[first][groups]).all() and (strata == strata[first][groups]).all():
        units = Units(by_group @ values / sizes[:, None], positive[first], strata[first])
    else:
        # A source with both labels, or in several strata, has no one label to permute. Flip its total's sign instead.
        centred_labels = within_strata(positive[:, None].astype(np.float64), strata)
        evidence = by_group @ (centred_labels * within_strata(values, strata))
        pairs = np.arange(2 * len(sizes))
        units = Units(np.concatenate([evidence, -evidence]), pairs < len(sizes), pairs % len(sizes))
    return units if min(units.positive.sum(), (~units.positive).sum()) > 1 else None


def smallest_p_value(units: Units) -> float:
    """Return the smallest p-value that a permutation test of these units can give."""
    sizes, chosen = np.bincount(units.strata), np.bincount(units.strata, units.positive).astype(int)
    # Cap the counts: beyond 32 on a side, there are more permutations than any multiple-test correction needs.
    counts = [math.comb(n, min(k, n - k, 32)) for n, k in zip(sizes[:64].tolist(), chosen[:64].tolist(), strict=True)]
    return (2 if (2 * chosen == sizes).all() else 1) / math.prod(counts)


def effect_size(values: Array, sampling: Sampling) -> Array:
    """Return Cohen's d of the concept's examples against the negatives in their strata, for each column."""
    weights = sampling.balance()
    rows = np.flatnonzero(weights)
    values = values[rows] - values[rows[0]]
    cells = sampling.cells(rows)
    sides = [sampling.sides[rows] == side for side in (1, -1)]
    concept_mean, negative_mean = (np.average(values[side], 0, weights[rows][side]) for side in sides)
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(np.square(within_strata(values, cells)).sum(0) / (len(rows) - cells.max() - 1))
        return np.where(concept_mean == negative_mean, 0.0, (concept_mean - negative_mean) / spread)


def chance_alignment(values: Array, sampling: Sampling, variation: float, features: int, alpha: float) -> Array:
    """Return the absolute cosine that a random direction exceeds with probability ``alpha``, for each column.

    The direction is drawn with the examples' own covariance, whose total sum of squares is ``variation``. That is far
    from isotropic, so along a unit vector on which the examples have the projections ``values``, the effective number
    of dimensions can be lower than ``features``.
    """
    rows = np.flatnonzero(sampling.balance())
    along = np.square(within_strata(values[rows], sampling.cells(rows))).sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        effective = np.fmin(variation / along, features)
        return np.where(effective > 1, np.sqrt(stats.beta.isf(alpha, 0.5, (effective - 1) / 2)), np.inf)


def t_test(scores: Array, random_scores: Array) -> float:
    """Return the p-value of the usual protocol: Welch's t-test of the runs' scores against random CAVs' scores."""
    groups = [group[np.isfinite(group)] for group in (scores, random_scores)]
    if min(map(len, groups)) < 2:
        return math.nan
    if not any(np.ptp(group) for group in groups):
        return float(groups[0][0] == groups[1][0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # one constant group is routine at late layers
        return float(stats.ttest_ind(*groups, equal_var=False).pvalue)
