"""Reading attribution maps: channel dimensions, padding masks, and models with several inputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index, check_choice, check_count, float_dtype
from explainmetrics.core.faults import defer_check
from explainmetrics.core.rows import row_count, row_peak, row_ranks, row_sum, unit_scale
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, Axis, ChannelDim, Flags, Reduction
from explainmetrics.data.conversion import as_tensor

_MAX_CHANNELS = 4
# Elements scored at once: what a CPU's cache holds, or enough to keep an accelerator busy.
_CPU_BLOCK, _DEVICE_BLOCK = 2**20, 2**24


class Block(NamedTuple):
    """The attribution maps of some samples, flattened to one row each, which is the form that metric formulas take.

    Attributes:
        values: ``(b, n)`` channel means, each row multiplied by a positive factor of its own. Padding is 0.
        mask: ``(b, n)``, true at real features; None if all are real.
        count: ``(b,)``, the number of real features.
        valid: ``(b,)``, false for a sample with NaN, inf or no real feature. Its score is discarded.
        regions: ``(b, n)``, true at the region's real features; None if no regions were given.
    """

    values: Tensor
    mask: Tensor | None
    count: Tensor  # type: ignore[assignment]
    valid: Tensor
    regions: Tensor | None = None


def ranked(block: Block) -> Tensor:
    """Return the ``(b, n)`` values to rank features by, with ``-inf`` at padding so that it ranks lowest."""
    values = block.values.detach()
    return values if block.mask is None else values.where(block.mask, -torch.inf)


def centred_ranks(block: Block) -> Tensor:
    """Return each real feature's rank minus the mean rank, and 0 at padding, as ``(b, n)``.

    The cosine similarity of two such rows is Spearman's correlation.
    """
    # Padding ranks lowest, so the real features' mean rank is known.
    centred = row_ranks(ranked(block)) - (2 * block.values.shape[1] - block.count[:, None] + 1) / 2
    return centred if block.mask is None else centred.where(block.mask, 0)


class InputMaps(NamedTuple):
    """One input's attributions as a ``(B, channels, *positions)`` view, and their original channel dimension."""

    values: Tensor
    axis: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one map, without the batch and channel dimensions."""
        return tuple(self.values.shape[2:])


class Maps:
    """A validated batch of attribution maps. Nothing is copied until :meth:`block` is called."""

    @uncompiled
    def __init__(
        self, attributions: Attributions, mask: Flags | None, channel_dim: ChannelDim, regions: Flags | None = None
    ) -> None:
        tensors = read_attributions(attributions)
        axes = per_input(channel_dim, len(tensors))
        self.parts = [_input_maps(x, axis) for x, axis in zip(tensors, axes, strict=True)]
        self.size, self.device, self.dtype = len(tensors[0]), tensors[0].device, float_dtype(*tensors)
        self.widths = [math.prod(part.shape) for part in self.parts]
        self.elements = sum(math.prod(x.shape[1:]) for x in tensors)
        self._has_invalid_flags: Tensor | None = None  # per sample: its mask or region is not boolean or 0/1
        self.mask = None if mask is None else self._flat_mask(mask, "mask", missing=True)
        self.regions = None if regions is None else self._flat_mask(regions, "regions", missing=False)

    def slices(self, batch_size: int | None, elements: int | None = None) -> Iterator[slice]:
        """Return row slices of at most ``batch_size`` samples and about ``elements`` values each."""
        elements = elements or (_CPU_BLOCK if self.device.type == "cpu" else _DEVICE_BLOCK)
        return row_slices(self.size, elements // max(1, self.elements), batch_size)

    def block(self, rows: slice | Tensor, *, signed: bool = False) -> Block:
        """Return the given rows as a ``Block``. Unless ``signed``, take absolute values before the channel mean."""
        mask = None if self.mask is None else self.mask[rows]
        masks = [None] * len(self.parts) if mask is None else mask.split(self.widths, dim=1)
        parts = []
        for part, real in zip(self.parts, masks, strict=True):
            if math.prod(part.values.shape[1:]):
                x = part.values[rows].to(self.dtype)
                x = x.reshape(*x.shape[:2], -1)
                x = x if real is None else x.where(real[:, None], 0)
                parts.append(x if signed else x.abs())
        # Rescale before summing the channels, to avoid overflow and underflow.
        peak = torch.stack([row_peak(x) if signed else x.detach().amax((1, 2)) for x in parts]).amax(0)
        scale = unit_scale(peak)[:, None, None]
        sums = [row_sum(x * scale if signed else x.mul_(scale)) for x in parts]
        values = sums[0]
        if len(parts) > 1:
            values = torch.cat([total / x.shape[1] for total, x in zip(sums, parts, strict=True)], dim=1)
        count = torch.full_like(peak, values.shape[1], dtype=torch.long) if mask is None else row_count(mask)
        regions = None if self.regions is None else self.regions[rows]
        if regions is not None and mask is not None:
            regions = regions & mask
        valid = peak.isfinite() & (count > 0)
        return Block(
            values,
            mask,
            count,
            valid if self._has_invalid_flags is None else valid & ~self._has_invalid_flags[rows],
            regions,
        )

    def restrict(self, mask: Flags | None) -> None:
        """Also mask out the features at which ``mask`` is false, in place."""
        if mask is not None:
            flags = self._flat_mask(mask, "mask", missing=True)
            self.mask = flags if self.mask is None else self.mask & flags

    def blank(self) -> Tensor:
        """Return ``(B,)`` NaN scores."""
        return torch.full((self.size,), torch.nan, dtype=self.dtype, device=self.device)

    def _as_bool(self, flags: Tensor, name: str) -> Tensor:
        """Convert a 0/1 mask to booleans, and reject any other values."""
        if flags.dtype == torch.bool:
            return flags
        on = flags.bool()
        wrong, message = flags != on, f"`{name}` must be boolean or 0/1. Say which values count, as in `{name} > 0`."
        if "cpu" in (flags.device.type, self.device.type):
            if wrong.numpy(force=True).any():
                raise ValueError(message)
        else:  # checking now would synchronize, so the sample scores NaN, and a metric raises in `compute`
            defer_check(wrong, message)
            self._has_invalid_flags = (
                wrong.any(1) if self._has_invalid_flags is None else self._has_invalid_flags | wrong.any(1)
            )
        return on

    def _flat_mask(self, value: Flags, name: str, *, missing: bool) -> Tensor:
        """Flatten and concatenate each input's mask into ``(B, n)`` booleans. None stands for all ``missing``."""
        items = value if isinstance(value, tuple) else (value,)
        if len(items) != len(self.parts):
            raise ValueError(
                f"`{name}` must be a tuple with an entry (or None) for each of the {len(self.parts)} inputs."
            )
        flags = []
        for item, part, width in zip(items, self.parts, self.widths, strict=True):
            if item is None:
                flags.append(torch.full((self.size, width), missing, device=self.device))
                continue
            tensor, shape = as_tensor(item, name), (self.size, *part.shape)
            if tensor.shape[:1] != shape[:1] or _squeezed(tensor.shape) != _squeezed(shape):
                raise ValueError(
                    f"`{name}` has shape {tuple(tensor.shape)}, but the maps have shape {shape} after channel "
                    "averaging. Match that shape, or name the axis to average with `channel_dim`."
                )
            flags.append(self._as_bool(tensor.reshape(self.size, width), name).to(self.device))
        return flags[0] if len(flags) == 1 else torch.cat(flags, dim=1)


def read_attributions(attributions: Attributions) -> tuple[Tensor, ...]:
    """Validate attributions, and return a ``(B, ...)`` tensor for each model input."""
    items = attributions if isinstance(attributions, tuple) else (attributions,)
    if not items:
        raise ValueError("`attributions` is an empty tuple. Pass a tensor of shape (B, ...) per input.")
    tensors = tuple(as_tensor(item, "attributions") for item in items)
    if len(tensors) > 1:  # beside other inputs, one number per sample is one feature
        tensors = tuple(x[:, None] if x.ndim == 1 else x for x in tensors)
    for tensor in tensors:
        if tensor.ndim < 2:
            raise ValueError(
                f"`attributions` must have shape (B, ...), got {tuple(tensor.shape)}. "
                "Give a single map a batch axis with `[None]`."
            )
    if len(sizes := {len(x) for x in tensors}) > 1:
        raise ValueError(f"The tuple of `attributions` mixes batch sizes {sorted(sizes)}: give one.")
    return tensors


def row_slices(size: int, rows_that_fit: int, batch_size: int | None) -> Iterator[slice]:
    """Split ``size`` rows into slices of at most ``rows_that_fit`` and ``batch_size`` rows, but at least one."""
    step = max(1, rows_that_fit)
    if batch_size is not None:
        step = min(step, check_count("batch_size", batch_size))
    return (slice(start, start + step) for start in range(0, size, step))


def chunk_ranges(count: int, step: int) -> list[range]:
    """Split ``range(count)`` into consecutive ranges of at most ``step`` numbers."""
    return [range(start, min(count, start + step)) for start in range(0, count, step)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape[1:] if size != 1]


def check_channel_dim(channel_dim: object) -> None:
    for axis in channel_dim if isinstance(channel_dim, tuple) else (channel_dim,):
        if axis is not None and axis != "auto" and not as_index(axis):
            raise ValueError(f"`channel_dim` must be 'auto', None or an axis other than 0, got {axis!r}.")


def per_input(channel_dim: ChannelDim, inputs: int) -> tuple[Axis, ...]:
    """Return a tuple with one ``channel_dim`` for each of the model's inputs."""
    axes = channel_dim if isinstance(channel_dim, tuple) else (channel_dim,) * inputs
    if len(axes) != inputs:
        raise ValueError(f"`channel_dim` has {len(axes)} entries for {inputs} inputs: give one each.")
    return axes


def channel_axis(shape: tuple[int, ...], channel_dim: Axis) -> int | None:
    """Resolve ``channel_dim`` from the maps' shape alone, without a model. Return None if they have no channels."""
    check_channel_dim(channel_dim)
    if channel_dim is None:
        return None
    if channel_dim != "auto":
        if not -len(shape) < channel_dim < len(shape):
            raise ValueError(f"`channel_dim` {channel_dim} is not a non-batch axis of shape {shape}.")
        return int(channel_dim) % len(shape)
    if len(shape) not in (4, 5):  # neither images nor volumes
        return None
    small = [axis for axis in (1, len(shape) - 1) if shape[axis] <= _MAX_CHANNELS]
    if len(small) == 1 or shape[1] == 1:
        return small[0]
    raise ValueError(
        f"Cannot tell which axis of `attributions` of shape {shape} holds the channels. Pass "
        "`channel_dim=1` or `channel_dim=-1`, or `channel_dim=None` to make every element a feature."
    )


def _input_maps(values: Tensor, channel_dim: Axis) -> InputMaps:
    axis = channel_axis(tuple(values.shape), channel_dim)
    return InputMaps(values.unsqueeze(1) if axis is None else values.movedim(axis, 1), axis)


def reduce(scores: Tensor, reduction: Reduction) -> Tensor:
    check_choice("reduction", reduction, get_args(Reduction))
    if reduction == "none":
        return scores
    if scores.requires_grad:  # a loss leaves out the samples without a score, as cross-entropy does a label of -100
        total = scores.nansum()
        return total / (~scores.isnan()).sum().clamp(min=1) if reduction == "mean" else total
    return scores.mean() if reduction == "mean" else scores.sum()
