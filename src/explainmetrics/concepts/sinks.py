"""Finding sinks: positions of a sequence that are many times the others' size in nearly every example.

A decoder's first token is one, whatever the word. A mean that includes it measures little but the length of the text.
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

# Positions among a sample's real ones, counted from the end if negative.
Sinks = tuple[int, ...]

_TIMES, _NEARLY_EVERY = 3, 0.9
_MOST = 4  # a larger stretch is content
_EXAMPLES, _FEW = 16, 4
_ALIKE = 0.25  # of its size, by which a sink may differ from example to example


class Outliers(NamedTuple):
    """One example's outsized positions, with their values where those must be alike."""

    length: int
    large: dict[int, Tensor | None]


class SinkSearch:
    """Notes the outsized positions of some data's first examples, at each layer that is a sequence."""

    def __init__(self, channel_dim: Axis) -> None:
        self._channel_dim, self._seen = channel_dim, 0
        self._outliers: dict[str, list[Outliers]] = defaultdict(list)

    def see(self, model: BoundModel, batch: Batch) -> bool:
        """Whether it has now seen enough."""
        if batch.size == 0:
            return False
        facts = model.facts(batch)
        layers = [name for name in model.layers if facts.sites[name].ndim == 3]
        if not layers:
            return True
        if batch.size is not None and facts.batching == "any":
            batch = batch.rows(slice(max(2, _EXAMPLES - self._seen)), batch.size)
        for found in model.retrying(partial(_activations, model, batch), batch):
            rows = range(found.size)[found.batch.real][: max(0, _EXAMPLES - self._seen)]
            for name, layout in zip(model.layers, found.layouts(list(model.layers)), strict=True):
                if name in layers:
                    values = self._real_positions(found.values(name), layout)
                    self._outliers[name] += [_outliers(values[row], facts.sites[name]) for row in rows]
            self._seen += len(rows)
        return self._seen >= _EXAMPLES

    def _real_positions(self, values: Tensor, layout: Layout) -> list[Tensor]:
        """``(positions, channels)`` for each example."""
        values = values.movedim(layout.channel_axis(self._channel_dim) or -1, -1).float().cpu()
        real = layout.mask(self._channel_dim)
        return list(values) if real is None else [row[flags] for row, flags in zip(values, real.cpu(), strict=True)]

    def at(self, layer: str) -> list[Outliers]:
        """For the examples that have several positions to compare."""
        return [example for example in self._outliers[layer] if example.length > 1]


def _activations(model: BoundModel, batch: Batch) -> list[Pass]:
    pieces = chain.from_iterable(map(partial(split_to_fixed_size, model), split_by_batch_size(model, batch)))
    return [model.activations(piece, masks=True, stop_early=True) for piece in pieces]


def _outliers(values: Tensor, site: Site) -> Outliers:
    """Outside token models a peak may be the signal, so it must lie at an end, and be alike in the examples."""
    length, sizes = len(values), values.norm(dim=1)
    if length < 2:
        return Outliers(length, {})
    usual = sizes.sort(descending=True).values[min(_MOST, length // 2)]
    large = ((sizes > _TIMES * usual) & (usual > 0)).nonzero()[:, 0].tolist()
    if site.is_tokens:
        return Outliers(length, dict.fromkeys(large))
    first, last = (max(1, count) for count in site.learned)
    return Outliers(length, {place: values[place].clone() for place in large if not first <= place < length - last})


def sinks_at(layer: str, searches: Sequence[SinkSearch]) -> Sinks:
    """Each is counted from the nearer end, if both would do. Very few examples can show only the first position."""
    examples = [example for search in searches for example in search.at(layer)]
    votes = Counter(name for length, large in examples for place in large for name in (place, place - length))
    common = [name for name, count in votes.items() if count >= _NEARLY_EVERY * len(examples)]
    by_places: dict[tuple[int, ...], int] = {}
    for name in sorted(common, key=lambda name: max(name, ~name)):
        if (len(examples) >= _FEW or name == 0) and _are_alike([x.large.get(name % x.length) for x in examples]):
            by_places.setdefault(tuple(name % length for length, _ in examples), name)
    return tuple(by_places.values())


def _are_alike(values: Sequence[Tensor | None]) -> bool:
    rows = torch.stack([x for x in values if x is not None] or [torch.ones(1)])
    return bool((rows - rows.mean(0)).norm(dim=1).max() <= _ALIKE * rows.mean(0).norm())


def read_sinks(sinks: Literal["auto"] | Sequence[int], pool: object) -> Sinks | None:
    """The user's option; None if they are to be found."""
    if isinstance(sinks, str) and sinks == "auto":
        return None if pool == "mean" else ()
    places = [as_index(place) for place in sinks] if isinstance(sinks, Iterable) else [None]
    if None in places or (places and pool != "mean"):
        raise ValueError(
            f'`sinks` must be "auto", or a list of positions to leave out of `pool="mean"`; got {sinks!r}.'
        )
    return tuple(place for place in places if place is not None)


def sinks_fact(layer: str, sinks: Sinks, evidence: str) -> DescriptionRow:
    return DescriptionRow(
        f"sinks of layer {layer!r}", f"positions {list(sinks)}" if sinks else "none", evidence, "sinks"
    )
