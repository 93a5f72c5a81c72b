"""The permutation test of Welch's statistic, for many columns of values at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explainmetrics.concepts.study.tails import Array, tail_probability

_ROUNDS = (999, *[1000] * 9)
_ENOUGH_HITS = 2000  # a hit is a permutation at least as extreme as the data; this many give p to about 0.01
_FEW_HITS = 10  # with fewer, the draws say little more than that the p-value is small
_CLEARLY_SMALL = 1e-6  # so far in the tail that further draws would find nothing
_CHUNK_ELEMENTS = 2**17


class Units(NamedTuple):
    """The units to permute: ``(n, columns)`` values, which of the n show the concept, and their stratum indices."""

    values: Array
    positive: NDArray[np.bool_]
    strata: NDArray[np.intp]


def permutation_test(units: Units, seed: int) -> Array:
    """Return a two-sided p-value per column, by permuting the labels within each stratum.

    A column's p-value does not depend on the other columns.

    All columns share the draws, which makes each batch of them one matrix product.
    """
    order = np.lexsort((~units.positive, units.strata))
    positive, strata = units.positive[order], units.strata[order]
    values = within_strata(units.values[order], strata)
    spread = values.std(0)
    values /= np.where(spread > 0, spread, 1)
    observed = _welch_squared(positive[None].astype(np.float64), values, int(positive.sum()))[0]
    generator = np.random.default_rng([seed, 3])
    hits, num_draws, tails = np.zeros((3, values.shape[1]))
    columns = np.arange(values.shape[1])
    for number, draws in enumerate(_ROUNDS):
        # Lower the threshold slightly, so that ties count despite rounding.
        hits[columns] += _count_hits(
            values[:, columns], observed[columns] * (1 - 1e-9), positive, strata, draws, generator
        )
        num_draws[columns] += draws
        if number == 0:
            rare = np.flatnonzero(hits < _FEW_HITS)
            tails[rare] = tail_probability(values[:, rare], positive, strata, np.sqrt(observed[rare]))
        is_clear = (hits >= _ENOUGH_HITS) | ((hits == 0) & (tails < _CLEARLY_SMALL))
        if not len(columns := np.flatnonzero(~is_clear)):
            break
    counted = (1 + hits) / (1 + num_draws)
    # With few hits, use the saddlepoint approximation, clipped to the range that the draws support.
    return np.where(hits < _FEW_HITS, tails.clip(hits / 4 / num_draws, counted), counted)


def within_strata(values: Array, strata: NDArray[np.intp]) -> Array:
    """Return each value minus the mean of its stratum."""
    totals = np.zeros((strata.max() + 1, values.shape[1]))
    if len(totals) == 1:
        return values - values.mean(0)  # type: ignore[no-any-return]
    np.add.at(totals, strata, values)
    return values - totals[strata] / np.bincount(strata)[strata, None]


def _count_hits(
    values: Array,
    observed: Array,
    positive: NDArray[np.bool_],
    strata: NDArray[np.intp],
    draws: int,
    generator: np.random.Generator,
) -> Array:
    """Count, per column, the random permutations whose squared statistic is at least ``observed``."""
    hits, size = np.zeros(values.shape[1]), int(positive.sum())
    step = max(16, min(256, _CHUNK_ELEMENTS // len(values)))
    width = _CHUNK_ELEMENTS // step
    for start in range(0, draws, step):
        keys = generator.random((min(step, draws - start), len(values)))
        if strata[-1] == 0:  # the rows with the smallest keys are a random group, and cheaper to find than a shuffle
            groups = (keys <= np.partition(keys, size - 1)[:, size - 1, None]).astype(np.float64)
        else:
            groups = positive[np.argsort(keys + strata)].astype(np.float64)
        for left in range(0, values.shape[1], width):
            block = slice(left, left + width)
            hits[block] += (_welch_squared(groups, values[:, block], size) >= observed[block]).sum(0)
    return hits


def _welch_squared(groups: Array, values: Array, size: int) -> Array:
    """Return the squared Welch's statistic, ``(draws, columns)``, for each 0/1 row of ``groups``.

    Each row selects ``size`` units. Each column of ``values`` must sum to zero.
    """
    squares, rest = values**2, len(values) - size
    positive_weight, negative_weight = 1 / (size * (size - 1)), 1 / (rest * (rest - 1))
    totals = np.square(groups @ values)
    variance = groups @ (squares * (positive_weight - negative_weight)) + negative_weight * squares.sum(0)
    variance -= totals * (positive_weight / size + negative_weight / rest)
    totals *= (1 / size + 1 / rest) ** 2
    totals /= np.maximum(variance, 1e-12, out=variance)
    return np.where(totals < 1e-20, 0, totals)
