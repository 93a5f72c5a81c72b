"""Whether a concept's score is more than chance."""

import math
import warnings

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[np.float64]

_DRAWS = 9_999
_FEW_HITS = 50  # with fewer, a p-value is small enough to matter after correction, and gets more draws
_CHUNK_ELEMENTS = 2**17
_CONCEPTS_ALLOWED_FOR = 64  # so that adding a concept changes no other concept's number of draws


def draws_needed(tests_per_concept: int, concepts: int, alpha: float) -> int:
    """Enough draws that Holm's correction can still reject, with a factor of 2 to spare."""
    return max(_DRAWS, math.ceil(2 * tests_per_concept * max(concepts, _CONCEPTS_ALLOWED_FOR) / alpha))


def effect_size(values: Array, size: int) -> Array:
    """Cohen's d of the first ``size`` rows against the rest, for each column."""
    groups = values[:size], values[size:]
    difference = groups[0].mean(0) - groups[1].mean(0)
    spread = np.sqrt(sum(len(group) * group.var(0) for group in groups) / (len(values) - 2))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference == 0, 0.0, difference / spread)


def permutation_test(values: Array, size: int, seed: int, draws: int = _DRAWS) -> Array:
    """Two-sided p-values of Welch's statistic, first ``size`` rows against the rest, for each column.

    All columns share the permutations, which makes each batch of draws one matrix product.
    """
    centred = values - values.mean(0)
    spread = centred.std(0)
    values = centred / np.where(spread > 0, spread, 1)
    first = (np.arange(len(values)) < size).astype(np.float64)
    observed = _welch_squared(first[None], values, size)[0] * (1 - 1e-9)  # ties count despite rounding
    generator = np.random.default_rng([seed, 3])
    hits, made = np.zeros(values.shape[1]), np.zeros(values.shape[1])
    for total in (_DRAWS, draws - _DRAWS):
        columns = np.flatnonzero(hits < _FEW_HITS)
        step = max(1, _CHUNK_ELEMENTS // max(len(values), len(columns)))
        for start in range(0, total if len(columns) else 0, step):
            # The rows with the smallest random keys are a random group, and cheaper to find than a shuffle.
            keys = generator.random((min(step, total - start), len(values)))
            groups = (keys <= np.partition(keys, size - 1)[:, size - 1, None]).astype(np.float64)
            hits[columns] += (_welch_squared(groups, values[:, columns], size) >= observed[columns]).sum(0)
        made[columns] += total
    return np.asarray((1 + hits) / (1 + made))


def _welch_squared(groups: Array, values: Array, size: int) -> Array:
    squares, rest = values**2, len(values) - size
    total, total_squares = groups @ values, groups @ squares
    other, other_squares = values.sum(0) - total, squares.sum(0) - total_squares
    variance = (total_squares - total**2 / size) / (size * (size - 1))
    variance += (other_squares - other**2 / rest) / (rest * (rest - 1))
    statistic: Array = (total / size - other / rest) ** 2 / np.maximum(variance, 1e-12)
    return np.where(statistic < 1e-20, 0, statistic)


def t_test(scores: Array, random_scores: Array) -> float:
    """The usual protocol: Welch's t-test of the runs' scores against those of random CAVs."""
    groups = [group[np.isfinite(group)] for group in (scores, random_scores)]
    if min(map(len, groups)) < 2:
        return math.nan
    if not any(np.ptp(group) for group in groups):
        return float(groups[0][0] == groups[1][0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # one constant group is routine at late layers
        return float(stats.ttest_ind(*groups, equal_var=False).pvalue)


def holm(p_values: Array) -> Array:
    """Holm's step-down correction over the p-values that are not NaN."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
