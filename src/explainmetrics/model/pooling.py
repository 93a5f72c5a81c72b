"""Turning a layer's output, and its gradient, into one vector per sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index, check_choice, float_dtype
from explainmetrics.core.faults import refuse
from explainmetrics.core.rows import row_peak, unit_scale
from explainmetrics.data.labels import indices_on
from explainmetrics.model.layout import Layout, check_special_tokens
from explainmetrics.model.passes import Pass

PoolName = Literal["mean", "first", "last"]
Pool = PoolName | None

# A sum this small relative to the L2 norm of its terms is only rounding error, as in front of an instance norm.
# cuDNN convolves float32 in TF32, which rounds as float16 does.
_CANCELLED, _CANCELLED_IN_BFLOAT16 = 4 * 2**-10, 4 * 2**-7


@dataclass(frozen=True)
class Pooling:
    """The settings that pool a layer's output to ``(B, channels)``.

    With ``pool=None``, values keep their shape, so that shapes can be compared before flattening. ``sinks`` are the
    positions that the mean leaves out because their activations are huge, such as a decoder's first token. They index
    the real positions, from the end if negative.
    """

    pool: Pool
    channel_dim: int | Literal["auto"]
    ignore_special_tokens: bool
    sinks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, (None, *get_args(PoolName)))
        if self.channel_dim != "auto" and not as_index(self.channel_dim):
            raise ValueError(f"`channel_dim` must be 'auto' or an axis other than 0, got {self.channel_dim!r}.")
        if self.ignore_special_tokens and self.pool is None:
            raise ValueError('`ignore_special_tokens` leaves tokens out of a pool. Pass `pool="mean"` with it.')

    def activations(self, values: Tensor, layout: Layout | None) -> Tensor:
        """Return a layer's output pooled to ``(B, channels)``, or in its own shape if ``layout`` is None."""
        return self._pooled(values, layout, None)

    def gradients(self, values: Tensor, layout: Layout | None, coarsest: torch.dtype) -> Tensor:
        """Return the gradient with respect to the pooled activations, in the same shape as those.

        Moving every real position by v moves their mean by v, so the mean's gradient is the sum over the positions.
        """
        return self._pooled(values, layout, _CANCELLED_IN_BFLOAT16 if coarsest == torch.bfloat16 else _CANCELLED)

    def mask(self, layout: Layout, device: torch.device) -> Tensor | None:
        """Return a mask of the pooled positions, in the layer's shape without channels, or None if all are pooled."""
        mask = layout.mask(self.channel_dim, keep_special=not self.ignore_special_tokens)
        if not self.sinks or len(layout.shape) <= 2:
            return None if mask is None else mask.to(device)
        shape = [length for axis, length in enumerate(layout.shape) if axis != layout.channel_axis(self.channel_dim)]
        real = layout.mask(self.channel_dim)
        real = torch.ones(shape, dtype=torch.bool, device=device) if real is None else real.to(device)
        from_start = real.flatten(1).cumsum(1) - 1
        indices = torch.stack([from_start, from_start - from_start[:, -1:] - 1])
        is_sink = (indices[..., None] == indices_on(device, self.sinks)).any(3).any(0).view(shape)
        return (real if mask is None else mask.to(device)) & ~is_sink

    def _pooled(self, values: Tensor, layout: Layout | None, tolerance: float | None) -> Tensor:
        """Pool over the positions. Given a ``tolerance``, ``"mean"`` sums instead, and zeroes sums that cancel out."""
        values = values.to(float_dtype(values))
        if layout is None or values.ndim <= 2:
            return values if values.ndim > 1 else values[:, None]
        if self.pool != "mean" and values.ndim > 3:
            raise ValueError(
                f'`pool="{self.pool}"` is for sequences, got shape {tuple(values.shape)}. Use `pool="mean"`.'
            )
        if self.ignore_special_tokens:
            check_special_tokens([layout])
        axis = layout.channel_axis(self.channel_dim)
        assert axis is not None
        values = values.movedim(axis, -1).flatten(1, -2)
        mask = self.mask(layout, values.device)
        real = None if mask is None else mask.flatten(1)
        if self.pool != "mean":
            return _at_end(values, real, last=self.pool == "last")
        if real is not None:
            values = values.where(real[..., None], 0)
        if tolerance is not None:
            return _sum_or_zero(values, tolerance)
        if self.sinks and real is not None:
            refuse(
                ~real.any(1),
                f"An example has no position but the sinks {list(self.sinks)}, which would dominate and so are left "
                "out of the mean. Put a start token or a word before it, or pass `sinks=[]` to keep them.",
            )
        return values.mean(1) if real is None else values.sum(1) / real.sum(1, keepdim=True)


def pooled_layouts(found: Pass, layers: Sequence[str], pool: Pool) -> dict[str, Layout]:
    """Return the layers' layouts by name, or ``{}`` for ``pool=None``, which needs none and must not fail on one."""
    return {} if pool is None else dict(zip(layers, found.layouts(layers), strict=True))


def _at_end(values: Tensor, real: Tensor | None, *, last: bool) -> Tensor:
    """Return the values at the first or last real position, on whichever side the padding is."""
    if real is None:
        return values[:, -1 if last else 0].clone()
    position = real.shape[1] - 1 - real.flip(1).byte().argmax(1) if last else real.byte().argmax(1)
    return values[torch.arange(len(values), device=values.device), position]


def _sum_or_zero(gradients: Tensor, tolerance: float) -> Tensor:
    """Sum ``(B, positions, channels)`` gradients over the positions, and zero sums that are only rounding error."""
    scale = unit_scale(row_peak(gradients))[:, None]  # so that the squares neither vanish nor overflow
    total, terms = gradients.sum(1), (gradients * scale[..., None]).square_().sum(1).amax(1, keepdim=True).sqrt()
    return total.masked_fill(total.abs().amax(1, keepdim=True) * scale < tolerance * terms, 0)
