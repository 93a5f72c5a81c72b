"""Finding the examples of one set that are copies, or nearly copies, of each other."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from torch import Tensor

from explainmetrics.concepts.fitting.matrix import ExampleMatrix
from explainmetrics.concepts.fitting.sampling import Ids

_NEAR = 0.3  # of the set's median distance
_BEYOND, _FEW_MORE = 1.5, 1.4  # even along a line, 1.5 times the distance takes in 1.5 times the pairs
_COMPARED_AT_ONCE = 1024


def find_sources(activations: Tensor, strata: Ids | None = None) -> Ids:
    """A number for each of ``(n, d)`` examples, the same for those that average linkage joins at a short distance.

    Each stratum is searched on its own, or its examples, being alike, would pass for copies.
    """
    sources = np.arange(len(activations))
    if not activations.sum().isfinite():
        return sources
    generator = np.random.default_rng(0)
    strata = np.zeros_like(sources) if strata is None else strata
    for stratum in np.flatnonzero(np.bincount(strata) > 1):
        members = np.flatnonzero(strata == stratum)
        is_small = len(members) <= _COMPARED_AT_ONCE
        sample = _distances(activations, members if is_small else generator.choice(members, _COMPARED_AT_ONCE, False))
        near = _near(sample)
        for rows in _neighbourhoods(activations, members, generator):
            distances = sample if is_small else _distances(activations, rows)
            if distances.min() <= near:
                clusters = hierarchy.fcluster(hierarchy.linkage(distances, "average"), near, "distance")
                _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
                sources[rows] = rows[first][inverse]
    return sources


def _near(distances: NDArray[np.float64]) -> float:
    """The largest short distance that has far more pairs below it than just beyond it.

    With few features, independent examples also lie close, but their pairs only grow in number with the distance.
    """
    for near in _NEAR * np.median(distances) / _BEYOND ** np.arange(16):
        if (distances <= _BEYOND * near).sum() <= _FEW_MORE * (distances <= near).sum():
            return float(near)
    return 0.0


def _neighbourhoods(activations: Tensor, rows: Ids, generator: np.random.Generator) -> Iterator[Ids]:
    """Halve a large set again and again, so that the time stays about linear. Few close pairs are parted."""
    if len(rows) <= _COMPARED_AT_ONCE:
        yield np.sort(rows)
        return
    one, other = activations[generator.choice(rows, 2, replace=False).tolist()]
    pieces = torch.from_numpy(rows).split(max(1, 2**22 // activations.shape[1]))
    along = torch.cat([activations[piece] @ (one - other) for piece in pieces]).numpy(force=True)
    order = along.argsort(kind="stable")
    middle = np.arange(len(rows) // 3, 2 * len(rows) // 3)
    cut = middle[np.diff(along[order])[middle].argmax()] + 1  # at the widest gap
    for half in (order[:cut], order[cut:]):
        yield from _neighbourhoods(activations, rows[half], generator)


def _distances(activations: Tensor, rows: Ids) -> NDArray[np.float64]:
    chosen = activations if len(rows) == len(activations) else activations[torch.from_numpy(rows)]
    gram = ExampleMatrix([chosen], [0], chosen[0]).gram({}).numpy(force=True)
    squares = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    squares[squares < 1e-10 * squares.max()] = 0  # the same example in another batch differs by rounding
    return np.sqrt(squareform(squares, checks=False))  # type: ignore[no-any-return]
