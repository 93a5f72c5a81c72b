"""A saddlepoint approximation of permutation p-values that are too small to estimate by sampling.

The distribution of the labels is exponentially tilted, by a logistic weight per unit, until the expected statistic
equals the observed one. The divergence of the tilted distribution from the null gives the probability, by Skovgaard's
conditional form of Barndorff-Nielsen's formula. Welch's statistic is linearised at that point.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]

_ITERATIONS = 30
_CHUNK_ELEMENTS = 2**16
_TINY = 1e-300


def tail_probability(values: Array, positive: NDArray[np.bool_], strata: NDArray[np.intp], observed: Array) -> Array:
    """Return the two-sided probability of a Welch's statistic as extreme as ``observed``, for each column.

    ``values`` has shape ``(n, columns)``, and must be standardised and sorted by stratum.
    """
    width = max(1, _CHUNK_ELEMENTS // len(values))
    p_values = np.zeros(values.shape[1])
    with np.errstate(all="ignore"):
        for left in range(0, values.shape[1], width):
            block = slice(left, left + width)
            for sign in (1, -1):
                p_values[block] += _Tilt(sign * values[:, block], positive, strata).upper_tail(observed[block])
    return p_values.clip(_TINY, 1)


class _Tilt:
    """The exponential tilting of the permutation distribution, for a block of columns."""

    def __init__(self, values: Array, positive: NDArray[np.bool_], strata: NDArray[np.intp]) -> None:
        self._values, self._squares, self._strata = values, values**2, strata
        self._starts = np.flatnonzero(np.diff(strata, prepend=-1))
        self._sizes, self._num_positive = np.bincount(strata)[:, None], np.bincount(strata, positive)[:, None]
        self._share = self._num_positive / self._sizes

    def upper_tail(self, observed: Array) -> Array:
        """Return the probability that each column's statistic is at least ``observed``."""
        offsets, strength = special.logit(self._share) + 0 * observed, np.zeros_like(observed)
        chances, tangent = self._share[self._strata] + 0 * observed, self._values
        for iteration in range(_ITERATIONS):
            statistic, slope, direction = self._statistic(chances)
            # Damp the update: the tangent and the saddlepoint depend on each other, and could oscillate.
            tangent = direction if iteration == 0 else (tangent + direction) / 2
            variance = self._conditional_variance(chances, tangent)
            step = (observed - statistic) / (slope * variance + _TINY)
            if (np.abs(step) < 1e-3 * strength).all():
                break
            strength = (strength + np.nan_to_num(step).clip(-strength / 2, 1 + strength / 2)).clip(max=1e4)
            offsets, chances = self._balanced(offsets, strength * tangent)
        return self._probability(chances, strength, tangent)

    def _sum_by_stratum(self, terms: Array) -> Array:
        return np.add.reduceat(terms, self._starts)

    def _balanced(self, offsets: Array, tilt: Array) -> tuple[Array, Array]:
        """Return offsets and label probabilities at which each stratum expects its actual number of positives."""
        for _ in range(8):
            chances = special.expit(offsets[self._strata] + tilt)
            missing = self._num_positive - self._sum_by_stratum(chances)
            if np.abs(missing).max() < 1e-3:
                break
            limit = 1 + np.abs(tilt).mean(0) / 4
            offsets = offsets + (missing / (self._sum_by_stratum(chances * (1 - chances)) + 1e-9)).clip(-limit, limit)
        return offsets, chances

    def _statistic(self, chances: Array) -> tuple[Array, Array, Array]:
        """Return Welch's statistic of the expected sums, and its gradient as a scale and a standardised direction."""
        size, rest = self._num_positive.sum(), len(chances) - self._num_positive.sum()
        positive_weight, negative_weight = 1 / (size * (size - 1)), 1 / (rest * (rest - 1))
        total, squares = (chances * self._values).sum(0), (chances * self._squares).sum(0)
        variance = (
            squares * (positive_weight - negative_weight)
            + negative_weight * self._squares.sum(0)
            - total**2 * (positive_weight / size + negative_weight / rest)
        )
        error = np.sqrt(np.maximum(variance, 1e-12))
        statistic = total * (1 / size + 1 / rest) / error
        by_total = (1 / size + 1 / rest) / error + statistic * total * (
            positive_weight / size + negative_weight / rest
        ) / error**2
        gradient = (
            by_total * self._values - statistic * (positive_weight - negative_weight) / (2 * error**2) * self._squares
        )
        length = gradient.std(0) + _TINY
        return statistic, length, (gradient - gradient.mean(0)) / length

    def _conditional_variance(self, chances: Array, tangent: Array) -> Array:
        """Return the variance of the linearised statistic, given each stratum's number of positives."""
        weights = chances * (1 - chances)
        explained = self._sum_by_stratum(weights * tangent) ** 2 / (self._sum_by_stratum(weights) + _TINY)
        variance: Array = np.maximum((weights * tangent**2).sum(0) - explained.sum(0), 0)
        return variance

    def _probability(self, chances: Array, strength: Array, tangent: Array) -> Array:
        """Evaluate the saddlepoint formula at the tilted label probabilities ``chances``."""
        share = self._share[self._strata]
        divergence = (special.rel_entr(chances, share) + special.rel_entr(1 - chances, 1 - share)).sum(0)
        root = np.sqrt(2 * divergence)
        narrowing = np.log(
            self._sum_by_stratum(chances * (1 - chances)) / (self._num_positive * (1 - self._share))
        ).sum(0)
        log_spread = np.log(strength) + (np.log(self._conditional_variance(chances, tangent)) + narrowing) / 2
        estimate = np.nan_to_num(special.log_ndtr(-root - (log_spread - np.log(root)) / root), nan=0)
        # No result is rarer than one permutation. Chernoff's bound takes over at the edge, where the formula fails.
        arrangements = special.gammaln(self._sizes + 1) - special.gammaln(self._num_positive + 1)
        arrangements = (arrangements - special.gammaln(self._sizes - self._num_positive + 1)).sum()
        entropy = (self._sizes * (special.entr(self._share) + special.entr(1 - self._share))).sum()
        bounded: Array = np.maximum(np.minimum(estimate, entropy - arrangements - divergence), -arrangements)
        return np.exp(bounded)
