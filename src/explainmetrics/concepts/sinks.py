"""Finding sinks: sequence positions whose activation norm is many times the others' in nearly every example.

A decoder's first token is a sink, whatever the word. A mean that includes it mostly measures the length of the text.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index
from explainmetrics.core.types import Axis
from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import DescriptionRow
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.model_facts import Site
from explainmetrics.model.sizing import split_by_batch_size, split_to_fixed_size

# Indices into a sample's non-padding positions, counted from the end if negative.
Sinks = tuple[int, ...]

_NORM_RATIO, _MIN_SHARE = 3, 0.9
_MAX_SINKS = 4  # more large positions than this are content, not sinks
_EXAMPLES, _FEW = 16, 4  # examples to inspect; with fewer than _FEW, only position 0 can be a sink
_MAX_VARIATION = 0.25  # how far a sink may vary between examples, relative to its norm


class Outliers(NamedTuple):
    """One example's positions with an unusually large norm, with their activations if these must be compared."""

    length: int
    large: dict[int, Tensor | None]


class SinkSearch:
    """Records the large-norm positions of the first examples, at each layer whose output is a sequence."""

    def __init__(self, channel_dim: Axis) -> None:
        self._channel_dim, self._seen = channel_dim, 0
        self._outliers: dict[str, list[Outliers]] = defaultdict(list)

    def see(self, model: BoundModel, batch: Batch) -> bool:
        """Record the outliers in a batch. Return True once no more examples are needed."""
        if batch.size == 0:
            return False
        facts = model.facts(batch)
        layers = [name for name in model.layers if facts.sites[name].ndim == 3]
        if not layers:
            return True
        if batch.size is not None and facts.batching == "any":
            batch = batch.rows(slice(max(2, _EXAMPLES - self._seen)), batch.size)
        for forward_pass in model.retrying(partial(_activations, model, batch), batch):
            rows = range(forward_pass.size)[forward_pass.batch.real][: max(0, _EXAMPLES - self._seen)]
            for name, layout in zip(model.layers, forward_pass.layouts(list(model.layers)), strict=True):
                if name in layers:
                    values = self._real_positions(forward_pass.values(name), layout)
                    self._outliers[name] += [_outliers(values[row], facts.sites[name]) for row in rows]
            self._seen += len(rows)
        return self._seen >= _EXAMPLES

    def _real_positions(self, values: Tensor, layout: Layout) -> list[Tensor]:
        """Return each example's activations without padding, as ``(positions, channels)``."""
        values = values.movedim(layout.channel_axis(self._channel_dim) or -1, -1).float().cpu()
        real = layout.mask(self._channel_dim)
        return list(values) if real is None else [row[flags] for row, flags in zip(values, real.cpu(), strict=True)]

    def at(self, layer: str) -> list[Outliers]:
        """Return the outliers at ``layer``, for the examples that have more than one position."""
        return [example for example in self._outliers[layer] if example.length > 1]


def _activations(model: BoundModel, batch: Batch) -> list[Pass]:
    pieces = chain.from_iterable(map(partial(split_to_fixed_size, model), split_by_batch_size(model, batch)))
    return [model.activations(piece, masks=True, stop_early=True) for piece in pieces]


def _outliers(values: Tensor, site: Site) -> Outliers:
    """Find the large-norm positions in one example's ``(positions, channels)`` activations.

    Outside token models a peak may be the signal. There it only counts at either end of the sequence, and its
    activation is kept so that :func:`sinks_at` can check that it is similar across examples.
    """
    length, norms = len(values), values.norm(dim=1)
    if length < 2:
        return Outliers(length, {})
    typical_norm = norms.sort(descending=True).values[min(_MAX_SINKS, length // 2)]
    large = ((norms > _NORM_RATIO * typical_norm) & (typical_norm > 0)).nonzero()[:, 0].tolist()
    if site.is_tokens:
        return Outliers(length, dict.fromkeys(large))
    first, last = (max(1, count) for count in site.learned)
    return Outliers(length, {index: values[index].clone() for index in large if not first <= index < length - last})


def sinks_at(layer: str, searches: Sequence[SinkSearch]) -> Sinks:
    """Return the positions of ``layer`` that are outliers in nearly every example.

    A position is counted from the nearer end if both ends fit. With very few examples, only position 0 can be a sink.
    """
    examples = [example for search in searches for example in search.at(layer)]
    votes = Counter(index for length, large in examples for i in large for index in (i, i - length))
    common = [index for index, count in votes.items() if count >= _MIN_SHARE * len(examples)]
    by_positions: dict[tuple[int, ...], int] = {}
    for index in sorted(common, key=lambda index: max(index, ~index)):
        if (len(examples) >= _FEW or index == 0) and _are_alike([x.large.get(index % x.length) for x in examples]):
            by_positions.setdefault(tuple(index % length for length, _ in examples), index)
    return tuple(by_positions.values())


def _are_alike(values: Sequence[Tensor | None]) -> bool:
    """Check whether the activations all lie close to their mean. None entries are ignored."""
    rows = torch.stack([x for x in values if x is not None] or [torch.ones(1)])
    return bool((rows - rows.mean(0)).norm(dim=1).max() <= _MAX_VARIATION * rows.mean(0).norm())


def read_sinks(sinks: Literal["auto"] | Sequence[int], pool: object) -> Sinks | None:
    """Validate the ``sinks`` option. Return its positions, or None if they are to be detected."""
    if isinstance(sinks, str) and sinks == "auto":
        return None if pool == "mean" else ()
    positions = [as_index(position) for position in sinks] if isinstance(sinks, Iterable) else [None]
    if None in positions or (positions and pool != "mean"):
        raise ValueError(
            f'`sinks` must be "auto", or a list of positions to leave out of `pool="mean"`; got {sinks!r}.'
        )
    return tuple(position for position in positions if position is not None)


def describe_sinks(layer: str, sinks: Sinks, evidence: str) -> DescriptionRow:
    """Return the row that reports a layer's sinks in the model description."""
    return DescriptionRow(
        f"sinks of layer {layer!r}", f"positions {list(sinks)}" if sinks else "none", evidence, "sinks"
    )
