"""Units: the pixels, tokens, patches or words that are removed from the inputs as a whole, and their attributions."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.adapters.tokens import word_ids_of
from explainmetrics.core.checks import as_index, check_count
from explainmetrics.core.types import ArrayLike, ChannelDim, FeatureNames, Flags
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.maps import Block, InputMaps, Maps, ranked
from explainmetrics.data.nested import fresh, tensors_in
from explainmetrics.data.regions import enlarged, is_coarser
from explainmetrics.model.layout import Layout, channel_axes, masks_of
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole, pick_features

# A patch size, one for each dimension, an id per feature, the name of an input that holds such ids, or a function from
# the inputs to them.
OneSegments = int | tuple[int, ...] | ArrayLike | str | Callable[[Any], ArrayLike] | None
Segments = TypeAliasType("Segments", OneSegments | tuple[OneSegments, ...])
Counts = NDArray[np.int64]


class AlignedMaps(NamedTuple):
    """Maps at the size of the inputs that they belong to, masked to what may be removed."""

    roles: list[InputRole]
    layouts: list[Layout]
    maps: Maps
    signed: bool


def read_maps(
    intact: Pass,
    attributions: Sequence[Tensor],
    mask: Flags | None,
    channel_dim: ChannelDim,
    names: FeatureNames | None,
    signed: bool,
) -> AlignedMaps:
    """Match the attributions to the model's inputs, resize them, and mask what may not be removed."""
    roles = pick_features(intact.facts.roles, names)
    if len(roles) != len(attributions):
        used = ", ".join(role.what for role in roles) or "no tensor with a row per sample"
        raise ValueError(
            f"Got attributions for {len(attributions)} inputs, but the model uses {used}. Give a tuple with "
            "attributions for each, or name the inputs that they belong to in `features`."
        )
    positions = [role.position for role in roles]
    if any(intact.sample_axis(position) for position in positions):
        raise ValueError("Features are removed from inputs that have the samples first. Transpose in `forward=`.")
    layouts = intact.layouts(positions)
    for role, layout, x in zip(roles, layouts, attributions, strict=True):
        if channel_dim == "auto" and role.is_float:
            intact.scores.check_one_class(x, layout.shape)
    return AlignedMaps(roles, layouts, _maps(attributions, layouts, mask, channel_dim, signed), signed)


class Features:
    """The features of a batch, grouped into the units that are removed as a whole.

    Attributes:
        roles: The inputs that hold them, with their ``layouts``.
        shapes: For each input, the shape in which one sample's map broadcasts over its channels.
        units: A column per unit, with its attribution. Without ``unit_of``, each feature is a unit.
    """

    def __init__(self, maps: AlignedMaps, unit_of: Tensor | None) -> None:
        self.roles, self.layouts, self._maps, self._unit_of = maps.roles, maps.layouts, maps.maps, unit_of
        self.shapes = [
            _broadcast_shape(part, layout) for part, layout in zip(self._maps.parts, self.layouts, strict=True)
        ]
        self._block = self.units = self._maps.block(slice(None), signed=maps.signed)
        if unit_of is not None:
            self.units = _gathered(self._block._replace(values=self._summed_over_channels()), unit_of)

    def top(self, counts: Counts) -> Tensor:
        """Return a ``(k, B, n)`` mask of each sample's highest-attribution units, for ``(k, B)`` counts."""
        return self._ranks < torch.from_numpy(counts).to(self._ranks)[..., None]

    @cached_property
    def counts(self) -> Counts:
        """Each sample's number of units."""
        if self.units.mask is None:  # avoids a device synchronisation
            return np.full(len(self.units.values), self.units.values.shape[1])
        return self.units.count.numpy(force=True)

    @cached_property
    def _ranks(self) -> Tensor:
        """Each unit's rank from 0, highest attribution first and padding last."""
        values, mask = ranked(self.units), self.units.mask
        # Break ties by a fixed shuffle of the non-padding units, so that padding does not change the order.
        shuffle, keys = _order_of_ties(values.shape[1], values.device)
        shuffle = shuffle.expand_as(values) if mask is None else keys[(mask.cumsum(1) - 1).clamp(min=0)].argsort(dim=1)
        order = shuffle.gather(1, values.gather(1, shuffle).argsort(dim=1, descending=True, stable=True))
        places = torch.arange(values.shape[1], dtype=torch.int32, device=values.device).expand_as(order)
        return torch.empty_like(places).scatter_(1, order, places)

    @cached_property
    def totals(self) -> Tensor:
        """The sum of the attributions over each unit's elements, up to a factor per sample."""
        return self._summed_over_channels() if self._unit_of is None else self.units.values

    @cached_property
    def means(self) -> Tensor:
        """The mean attribution of each unit's features, up to a factor per sample."""
        if self._unit_of is None:
            return self.units.values
        sizes = _gathered(self._block._replace(values=torch.ones_like(self._block.values)), self._unit_of).values
        return _gathered(self._block, self._unit_of).values / sizes.clamp(min=1)

    @cached_property
    def sizes(self) -> Tensor:
        """Each unit's number of elements, channels included."""
        ones = torch.ones_like(self._block.values).split(self._maps.widths, dim=1)
        each = torch.cat([x * part.values.shape[1] for x, part in zip(ones, self._maps.parts, strict=True)], dim=1)
        return each if self._unit_of is None else _gathered(self._block._replace(values=each), self._unit_of).values

    def spread(self, per_unit: Tensor) -> list[Tensor]:
        """Expand ``(..., B, n)`` per-unit values to a tensor per input, 0 or false at whatever is never removed."""
        values, real = per_unit, self._block.mask
        if self._unit_of is not None:
            values, real = (
                per_unit.gather(-1, self._unit_of.clamp(min=0).expand(*per_unit.shape[:-1], -1)),
                self._unit_of >= 0,
            )
        pieces = (values if real is None else values * real).split(self._maps.widths, dim=-1)
        return [piece.reshape(*piece.shape[:-1], *shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def _summed_over_channels(self) -> Tensor:
        """Return per-feature sums over channels, up to a factor. With several inputs, the block holds channel means."""
        pieces = zip(self._block.values.split(self._maps.widths, dim=1), self._maps.parts, strict=True)
        if len(self._maps.parts) == 1:
            return self._block.values
        return torch.cat([piece * part.values.shape[1] for piece, part in pieces], dim=1)


@lru_cache(maxsize=4)
def _order_of_ties(width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a fixed random permutation and its inverse."""
    shuffle, turns = np.random.default_rng(0).random(width).argsort(), np.empty(width, np.int64)
    turns[shuffle] = np.arange(width)
    return torch.from_numpy(shuffle).to(device), torch.from_numpy(turns).to(device)


def _gathered(block: Block, unit_of: Tensor) -> Block:
    """Sum a block's per-feature values into per-unit values."""
    count = unit_of.amax(1) + 1
    width = max(1, int(count.max()))
    totals = block.values.new_zeros(len(unit_of), width)
    totals.scatter_add_(1, unit_of.clamp(min=0), block.values.where(unit_of >= 0, 0))
    return Block(totals, torch.arange(width, device=count.device) < count[:, None], count, block.valid & (count > 0))


def _maps(
    attributions: Sequence[Tensor], inputs: Sequence[Layout], mask: Flags | None, channel_dim: ChannelDim, signed: bool
) -> Maps:
    """Return the maps at the inputs' size, masked to the removable features: no padding and no special tokens."""
    tensors = [_at_full_length(x, layout) for x, layout in zip(attributions, inputs, strict=True)]
    layouts = [layout.of_attributions(tuple(x.shape)) for layout, x in zip(inputs, tensors, strict=True)]
    axes = list(channel_axes(layouts, channel_dim))
    for number, (part, layout) in enumerate(zip(Maps(tuple(tensors), None, tuple(axes)).parts, inputs, strict=True)):
        if (
            len(layout.shape) == len(part.shape) + 2
            and len(part.shape) > 1
            and not _candidate_channel_dims(part, layout)
        ):
            axis = layout.channels or layout.channel_axis("auto") or 1
            size = layout.shape[1:axis] + layout.shape[axis + 1 :]
            if is_coarser(part.shape, size):
                tensors[number], axes[number] = enlarged(part, size, signed=signed).movedim(1, axis), axis
                layouts[number] = layout.of_attributions(tuple(tensors[number].shape))
    if mask is not None:
        layouts = [layout.with_padding(None) for layout in layouts]
    maps = Maps(tuple(tensors), mask, tuple(axes))
    maps.restrict(masks_of(layouts, tuple(axes), keep_special=False))
    return maps


def _at_full_length(maps: Tensor, inputs: Layout) -> Tensor:
    """Upsample a time series' coarse one-channel map to the input's length. Return any other map unchanged."""
    axis = inputs.channels
    if axis is None or not maps.ndim == len(inputs.shape) == 3 or maps.shape[axis] != 1:
        return maps
    length = inputs.shape[3 - axis]
    if not 1 < maps.shape[3 - axis] < length:
        return maps
    return enlarged(InputMaps(maps.movedim(axis, 1), 1), [length], signed=True).movedim(1, axis)


def _candidate_channel_dims(part: InputMaps, inputs: Layout) -> list[int]:
    """Return the dimensions that could be the input's channels, since the map has the shape of the others."""
    candidates = [axis for axis in (inputs.channels, part.axis, 1, len(inputs.shape) - 1) if axis is not None]
    if part.axis is not None and part.values.movedim(1, part.axis).shape == inputs.shape:
        candidates = [part.axis]
    return [axis for axis in candidates if inputs.shape[1:axis] + inputs.shape[axis + 1 :] == part.shape]


def _broadcast_shape(part: InputMaps, inputs: Layout) -> tuple[int, ...]:
    """Return the shape in which one sample's map broadcasts over the input's channels."""
    if part.shape == inputs.shape[1:] or (part.shape, len(inputs.shape)) == ((1,), 1):
        return inputs.shape[1:]
    axis = inputs.channels
    if axis is not None and part.shape == (*inputs.shape[1:axis], 1, *inputs.shape[axis + 1 :]):
        return part.shape  # one value for all of a time series' channels
    fits = _candidate_channel_dims(part, inputs)
    if fits and (fits[0] in (inputs.channels, part.axis) or len(set(fits)) == 1):
        return (*part.shape[: fits[0] - 1], 1, *part.shape[fits[0] - 1 :])
    raise ValueError(
        f"Cannot line up maps of shape {(len(part.values), *part.shape)} (after channel averaging) with `inputs` of "
        f"shape {inputs.shape}. Resize the attributions to the inputs' shape, and set `channel_dim`."
    )


def segment_ids(segments: Sequence[OneSegments], maps: Maps, batch: Batch, tokenizer: object) -> Tensor | None:
    """Return ``(B, n_features)`` unit ids, from 0 in each sample and -1 if never removed. None without segments."""
    if all(given is None for given in segments):
        return None
    masks = [None] * len(segments) if maps.mask is None else maps.mask.split(maps.widths, dim=1)
    numbered, offset = [], torch.zeros(maps.size, 1, dtype=torch.long, device=maps.device)
    for given, part, real in zip(segments, maps.parts, masks, strict=True):
        if given is None or as_index(given) is not None or _is_patch_shape(given, part.shape):
            sides = given if isinstance(given, tuple) else (1 if given is None else given,) * len(part.shape)
            ids = _patches([check_count("segments", side) for side in sides], part.shape, real, maps.device)
        elif isinstance(given, str) or callable(given):
            ids = _broadcast_ids(_from_inputs(given, batch, tokenizer), maps.size, part.shape)
        else:
            ids = as_tensor(given, "segments")
            ids = _broadcast_ids(
                batch.own_rows(ids, "segments") if ids.ndim > len(part.shape) else ids, maps.size, part.shape
            )
        ids = ids.to(maps.device).expand(maps.size, -1)
        dense = _renumbered(ids if real is None else ids.where(real, -1))
        numbered.append((dense + offset).where(dense >= 0, -1))
        offset = offset + dense.amax(1, keepdim=True) + 1
    return torch.cat(numbered, dim=1)


def _from_inputs(given: str | Callable[[Any], ArrayLike], batch: Batch, tokenizer: object) -> Tensor:
    """Return the segment ids from a function of the inputs, or from the input with this key."""
    if callable(given):
        return as_tensor(given(fresh(batch.model_inputs)), "segments")
    if given == "word_ids" and given not in batch.names and tokenizer is not None:
        tensors = tensors_in(batch.inputs)
        return word_ids_of(tokenizer, tensors[batch.names.index("input_ids") if "input_ids" in batch.names else 0])
    if given not in batch.names:
        raise ValueError(
            f"`segments` is {given!r}, which is not the key of one of the inputs: {list(batch.names)}."
            + " Pass the `tokenizer`, which shows the words." * (given == "word_ids")
        )
    return tensors_in(batch.inputs)[batch.names.index(given)]


def _is_patch_shape(given: object, shape: tuple[int, ...]) -> bool:
    """Check for a tuple with a patch size for each dimension of an image or a volume."""
    return isinstance(given, tuple) and len(given) == len(shape) > 1 and None not in map(as_index, given)


def _patches(sides: Sequence[int], shape: tuple[int, ...], real: Tensor | None, device: torch.device) -> Tensor:
    """Return a patch id for each feature of a flattened map, for patches with these ``sides``."""
    if len(shape) == 1 and real is not None:  # counted along the real tokens, wherever the padding is
        return (real.cumsum(1) - 1) // sides[0]
    ids = torch.zeros((), dtype=torch.long, device=device)
    for length, side in zip(shape, sides, strict=True):
        ids = ids[..., None] * length + torch.arange(length, device=device) // side
    return ids.reshape(1, -1)


def _broadcast_ids(ids: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    """Broadcast ids to ``(B, n_features)``. Ids with no more dimensions than one map apply to every sample."""
    if ids.is_floating_point():
        raise ValueError(f"`segments` must be integers, got {ids.dtype}. Use -1 for features that are never removed.")
    try:
        flat = ids.squeeze(1) if ids.ndim == len(shape) + 2 else ids
        return flat.long().expand(size, *shape).reshape(size, -1)
    except RuntimeError as error:
        raise ValueError(
            f"`segments` has shape {tuple(ids.shape)}, but the maps have shape {(size, *shape)} after channel "
            "averaging. Give a patch size, a tuple with one for each dimension, an id per feature, or a function from "
            "the inputs to their ids."
        ) from error


def _renumbered(ids: Tensor) -> Tensor:
    """Renumber each row's ids consecutively from 0. Negative ids become -1."""
    ordered, order = ids.sort(1)
    is_new = torch.cat([ordered[:, :1] >= 0, (ordered[:, 1:] != ordered[:, :-1]) & (ordered[:, 1:] >= 0)], dim=1)
    return torch.empty_like(ordered).scatter_(1, order, is_new.cumsum(1) - 1)
