"""Finding the concept examples that share a source, because they are duplicates or near-duplicates."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from torch import Tensor

from explainmetrics.concepts.fitting.matrix import ExampleMatrix
from explainmetrics.concepts.fitting.sampling import ExampleIndices
from explainmetrics.data.keys import numbered
from explainmetrics.data.nested import tensors_in

_NEAR = 0.3  # the largest distance of near-duplicates, as a fraction of the set's median distance
# For independent examples, even in one dimension, 1.5 times the distance covers 1.5 times as many pairs.
_DISTANCE_RATIO, _MAX_PAIR_RATIO = 1.5, 1.4
_COMPARED_AT_ONCE = 1024
_LARGE_CLUSTER = 10
_SKETCH_WIDTH, _STRIDE = 256, 2654435761  # a large prime scatters the sampled elements over the input


def sketch_of(inputs: object, size: int) -> Tensor:
    """Return a ``(size, 256)`` sample of each row's input values, enough to tell whether two rows are alike."""
    sketch = torch.zeros(size, _SKETCH_WIDTH, dtype=torch.float32, device="cpu")
    for x in tensors_in(inputs):
        if x.shape[:1] == (size,) and x.numel() and x.layout == torch.strided and not x.is_complex():
            flat = x.detach().reshape(size, -1)
            if flat.shape[1] > _SKETCH_WIDTH and x.is_floating_point():
                flat = flat[:, torch.arange(_SKETCH_WIDTH, device=x.device) * _STRIDE % flat.shape[1]]
            values = flat[:, :_SKETCH_WIDTH].float().nan_to_num(0, 0, 0)
            sketch = sketch.to(x.device)
            sketch[:, : values.shape[1]] += values if x.is_floating_point() else values.sin()  # ids have no size
    return sketch


def find_sources(activations: Tensor, sketches: Tensor, strata: ExampleIndices | None = None) -> ExampleIndices:
    """Return a source id for each of the ``(n, d)`` examples. Near-duplicates share an id.

    A late layer may draw many unrelated examples together, such as those of one class. So a large cluster stays one
    source only as far as the ``sketches`` of its inputs are near-duplicates too.
    """
    sources = _clusters(activations, strata)
    if not (is_large := np.bincount(sources)[sources] > _LARGE_CLUSTER).any():
        return sources
    by_inputs = np.where(is_large, _clusters(sketches, strata), 0)
    return numbered(list(zip(sources.tolist(), by_inputs.tolist(), strict=True)))


def _clusters(activations: Tensor, strata: ExampleIndices | None) -> ExampleIndices:
    """Return a cluster id for each of the ``(n, d)`` rows, by average linkage.

    Each stratum is searched separately. Otherwise its examples, which are similar, would look like duplicates.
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
        near = _duplicate_threshold(sample)
        for rows in _neighbourhoods(activations, members, generator):
            distances = sample if is_small else _distances(activations, rows)
            if distances.min() <= near:
                clusters = hierarchy.fcluster(hierarchy.linkage(distances, "average"), near, "distance")
                _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
                sources[rows] = rows[first][inverse]
    return sources


def _duplicate_threshold(distances: NDArray[np.float64]) -> float:
    """Return the distance up to which examples count as near-duplicates, or 0 if there is no such distance.

    It is the largest short distance that has far more pairs below it than just beyond it.

    With few features, independent examples also lie close, but their pairs only grow in number with the distance.
    """
    for near in _NEAR * np.median(distances) / _DISTANCE_RATIO ** np.arange(16):
        if (distances <= _DISTANCE_RATIO * near).sum() <= _MAX_PAIR_RATIO * (distances <= near).sum():
            return float(near)
    return 0.0


def _neighbourhoods(
    activations: Tensor, rows: ExampleIndices, generator: np.random.Generator
) -> Iterator[ExampleIndices]:
    """Split a large set recursively along random directions, and yield the indices of each part.

    That keeps the search about linear in time, and separates few close pairs.
    """
    if len(rows) <= _COMPARED_AT_ONCE:
        yield np.sort(rows)
        return
    one, other = activations[generator.choice(rows, 2, replace=False).tolist()]
    pieces = torch.from_numpy(rows).split(max(1, 2**22 // activations.shape[1]))
    projections = torch.cat([activations[piece] @ (one - other) for piece in pieces]).numpy(force=True)
    order = projections.argsort(kind="stable")
    middle = np.arange(len(rows) // 3, 2 * len(rows) // 3)
    split = middle[np.diff(projections[order])[middle].argmax()] + 1  # at the widest gap
    for half in (order[:split], order[split:]):
        yield from _neighbourhoods(activations, rows[half], generator)


def _distances(activations: Tensor, rows: ExampleIndices) -> NDArray[np.float64]:
    """Return the pairwise Euclidean distances of these rows, in SciPy's condensed form."""
    chosen = activations if len(rows) == len(activations) else activations[torch.from_numpy(rows)]
    gram = ExampleMatrix([chosen], [0], chosen[0]).gram({}).numpy(force=True)
    squares = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    squares[squares < 1e-10 * squares.max()] = 0  # the same example in another batch differs by rounding
    return np.sqrt(squareform(squares, checks=False))  # type: ignore[no-any-return]
