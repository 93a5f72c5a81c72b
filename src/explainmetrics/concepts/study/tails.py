"""Permutation p-values too small to count, from a saddlepoint approximation.

Labels are tilted, by a logistic weight per unit, until the expected statistic is the observed one. How far that moves
them from chance gives the probability, by Skovgaard's conditional form of Barndorff-Nielsen's formula. Welch's
statistic is replaced by its tangent at that point.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]

_ITERATIONS = 30
_CHUNK_ELEMENTS = 2**16
_TINY = 1e-300


def tail_probability(values: Array, positive: NDArray[np.bool_], strata: NDArray[np.intp], observed: Array) -> Array:
    """The chance of a Welch's statistic this far from 0, for standardised values in order of their strata."""
    width = max(1, _CHUNK_ELEMENTS // len(values))
    found = np.zeros(values.shape[1])
    with np.errstate(all="ignore"):
        for left in range(0, values.shape[1], width):
            block = slice(left, left + width)
            for sign in (1, -1):
                found[block] += _Tilt(sign * values[:, block], positive, strata).upper_tail(observed[block])
    return found.clip(_TINY, 1)


class _Tilt:
    def __init__(self, values: Array, positive: NDArray[np.bool_], strata: NDArray[np.intp]) -> None:
        self._values, self._squares, self._strata = values, values**2, strata
        self._starts = np.flatnonzero(np.diff(strata, prepend=-1))
        self._sizes, self._chosen = np.bincount(strata)[:, None], np.bincount(strata, positive)[:, None]
        self._share = self._chosen / self._sizes

    def upper_tail(self, observed: Array) -> Array:
        offsets, strength = special.logit(self._share) + 0 * observed, np.zeros_like(observed)
        chances, tangent = self._share[self._strata] + 0 * observed, self._values
        for iteration in range(_ITERATIONS):
            statistic, slope, direction = self._statistic(chances)
            # Half steps: the tangent and the point that it leads to could otherwise chase each other.
            tangent = direction if iteration == 0 else (tangent + direction) / 2
            variance = self._conditional_variance(chances, tangent)
            step = (observed - statistic) / (slope * variance + _TINY)
            if (np.abs(step) < 1e-3 * strength).all():
                break
            strength = (strength + np.nan_to_num(step).clip(-strength / 2, 1 + strength / 2)).clip(max=1e4)
            offsets, chances = self._balanced(offsets, strength * tangent)
        return self._probability(chances, strength, tangent)

    def _by_stratum(self, terms: Array) -> Array:
        return np.add.reduceat(terms, self._starts)

    def _balanced(self, offsets: Array, pull: Array) -> tuple[Array, Array]:
        """The chances under this pull at which each stratum expects its own number of the concept's examples."""
        for _ in range(8):
            chances = special.expit(offsets[self._strata] + pull)
            missing = self._chosen - self._by_stratum(chances)
            if np.abs(missing).max() < 1e-3:
                break
            limit = 1 + np.abs(pull).mean(0) / 4
            offsets = offsets + (missing / (self._by_stratum(chances * (1 - chances)) + 1e-9)).clip(-limit, limit)
        return offsets, chances

    def _statistic(self, chances: Array) -> tuple[Array, Array, Array]:
        """Welch's statistic of the expected sums, and its gradient as a length and a direction of unit spread."""
        size, rest = self._chosen.sum(), len(chances) - self._chosen.sum()
        own, other = 1 / (size * (size - 1)), 1 / (rest * (rest - 1))
        total, squares = (chances * self._values).sum(0), (chances * self._squares).sum(0)
        variance = squares * (own - other) + other * self._squares.sum(0) - total**2 * (own / size + other / rest)
        error = np.sqrt(np.maximum(variance, 1e-12))
        statistic = total * (1 / size + 1 / rest) / error
        by_total = (1 / size + 1 / rest) / error + statistic * total * (own / size + other / rest) / error**2
        gradient = by_total * self._values - statistic * (own - other) / (2 * error**2) * self._squares
        length = gradient.std(0) + _TINY
        return statistic, length, (gradient - gradient.mean(0)) / length

    def _conditional_variance(self, chances: Array, tangent: Array) -> Array:
        weights = chances * (1 - chances)
        explained = self._by_stratum(weights * tangent) ** 2 / (self._by_stratum(weights) + _TINY)
        variance: Array = np.maximum((weights * tangent**2).sum(0) - explained.sum(0), 0)
        return variance

    def _probability(self, chances: Array, strength: Array, tangent: Array) -> Array:
        share = self._share[self._strata]
        divergence = (special.rel_entr(chances, share) + special.rel_entr(1 - chances, 1 - share)).sum(0)
        root = np.sqrt(2 * divergence)
        narrowing = np.log(self._by_stratum(chances * (1 - chances)) / (self._chosen * (1 - self._share))).sum(0)
        log_spread = np.log(strength) + (np.log(self._conditional_variance(chances, tangent)) + narrowing) / 2
        estimate = np.nan_to_num(special.log_ndtr(-root - (log_spread - np.log(root)) / root), nan=0)
        # No result is rarer than one arrangement. Chernoff's bound takes over at the edge, where the formula fails.
        arrangements = special.gammaln(self._sizes + 1) - special.gammaln(self._chosen + 1)
        arrangements = (arrangements - special.gammaln(self._sizes - self._chosen + 1)).sum()
        entropy = (self._sizes * (special.entr(self._share) + special.entr(1 - self._share))).sum()
        bounded: Array = np.maximum(np.minimum(estimate, entropy - arrangements - divergence), -arrangements)
        return np.exp(bounded)
