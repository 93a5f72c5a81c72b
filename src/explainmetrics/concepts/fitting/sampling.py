"""Groups and strata of a concept's examples, and the folds, bootstrap resamples and label shuffles drawn from them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from explainmetrics.core.types import Floats

ExampleIndices = NDArray[np.intp]

_FOLDS = 5
_ENOUGH_HELD_OUT = 1000  # per side; beyond it, further folds only cost time


class Sampling(NamedTuple):
    """The label, group and stratum of each example, as ``(n,)`` arrays.

    Attributes:
        sides: 1 if it shows the concept, -1 if it does not, and 0 if that is unknown.
        groups: Its source. Folds, resamples and permutations move whole sources.
        strata: It is compared only with examples of the same stratum.
    """

    sides: ExampleIndices
    groups: ExampleIndices
    strata: ExampleIndices

    @classmethod
    def independent(cls, positive: NDArray[np.bool_]) -> "Sampling":
        """Return a sampling in which each example is its own group, all in one stratum."""
        return cls(np.where(positive, 1, -1), np.arange(len(positive)), np.zeros(len(positive), np.intp))

    def cells(self, rows: ExampleIndices) -> ExampleIndices:
        """Return an id for each row's (stratum, side) pair, numbered from 0 among these rows."""
        return np.unique(2 * self.strata[rows] + (self.sides[rows] > 0), return_inverse=True)[1]

    def balance(self, counts: Floats | None = None) -> Floats:
        """Return ``(n,)`` example weights under which the stratum does not predict the side.

        ``counts`` is how often each example is used, by default once.
        """
        counts = np.abs(self.sides) * (1.0 if counts is None else counts)
        if not self.strata.any():
            return counts
        positives, negatives = (
            np.bincount(self.strata, counts * (self.sides == side))[self.strata] for side in (1, -1)
        )
        return 2 * counts * np.where(self.sides > 0, negatives, positives) / np.maximum(positives + negatives, 1)  # type: ignore[no-any-return]


class SamplingPlan(NamedTuple):
    """``(fits, n)`` weights and signs. Rows are the fit on all examples, then the folds, resamples and shuffles."""

    weights: Floats
    signs: Floats
    held_out: Floats  # (folds, n): each held-out example's weight in the accuracy


def plan_fits(sampling: Sampling, seed: int, resamples: int, shuffles: int) -> SamplingPlan:
    """Draw the folds, bootstrap resamples and label shuffles for one concept.

    The plan depends only on the seed and on this concept's own examples, never on other concepts.
    """
    groups = np.unique(sampling.groups, return_inverse=True)[1]
    has_positive, has_negative = (np.bincount(groups, sampling.sides == side) > 0 for side in (1, -1))
    if min(has_positive.sum(), has_negative.sum()) < 2:  # one source cannot be both fitted and held out
        return plan_fits(sampling._replace(groups=np.arange(len(groups))), seed, resamples, shuffles)
    folds = min(_FOLDS, int(has_positive.sum()), int(has_negative.sum()))
    smaller = min((sampling.sides == side).sum() for side in (1, -1))
    used_folds = min(folds, math.ceil(_ENOUGH_HELD_OUT * folds / smaller))
    counts = np.ones((1 + used_folds + resamples + shuffles, len(has_positive)))
    for stream, kind in (
        (0, has_positive & ~has_negative),
        (1, has_negative & ~has_positive),
        (4, has_positive & has_negative),
    ):
        if len(members := np.flatnonzero(kind)):
            generator = np.random.default_rng([seed, stream])
            counts[1 : 1 + used_folds, members] = (
                generator.permutation(len(members)) % folds != np.arange(used_folds)[:, None]
            )
            draws = generator.multinomial(len(members), np.full(len(members), 1 / len(members)), resamples)
            counts[1 + used_folds : 1 + used_folds + resamples, members] = draws
    weights = np.stack([sampling.balance(row[groups]) for row in counts])
    signs = np.tile(np.where(sampling.sides > 0, 1.0, -1.0), (len(weights), 1))
    known = np.flatnonzero(sampling.sides)
    shuffled = signs[len(signs) - shuffles :]
    shuffled[:, known] = np.random.default_rng([seed, 2]).permuted(shuffled[:, known], axis=1)
    return SamplingPlan(weights, signs, weights[0] * (counts[1 : 1 + used_folds, groups] == 0))
