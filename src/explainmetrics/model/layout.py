"""Where a tensor's channels, padding and special tokens are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from explainmetrics.core.types import Axis, ChannelDim
from explainmetrics.data.maps import channel_axis, per_input
from explainmetrics.data.nested import take


@dataclass(frozen=True)
class Layout:
    """The meaning of each dimension of one tensor, whose batch dimension comes first.

    Attributes:
        what: A description of the tensor, for error messages.
        averaged: The dimension that ``channel_dim="auto"`` averages over. ``"auto"`` infers it from the shape.
        channels: The dimension that the model treats as channels. A time series has one, but it is not averaged.
        padding: Masks that are true at real positions. The first that fits is used, and one must fit.
        special: Masks that are true at special tokens.
        doubt: Why there seems to be padding, though no mask marks it.
    """

    what: str
    shape: tuple[int, ...]
    averaged: Axis | Literal["unknown"] = "auto"
    channels: int | None = None
    padding: tuple[Tensor, ...] = ()
    special: tuple[Tensor, ...] = ()
    doubt: str | None = None

    def with_padding(self, mask: Tensor | None) -> "Layout":
        """Return this layout with ``mask`` as its padding mask, in place of those found in the model."""
        return replace(self, padding=() if mask is None else (mask,), doubt=None)

    def rows(self, rows: slice) -> "Layout":
        """Return the layout of a slice of the batch."""
        padding, special = take((self.padding, self.special), rows, self.shape[0])
        return replace(self, shape=(len(range(self.shape[0])[rows]), *self.shape[1:]), padding=padding, special=special)

    def channel_axis(self, channel_dim: Axis) -> int | None:
        """Return the dimension to average over, or None: ``channel_dim``, or for ``"auto"`` the model's."""
        chosen = self.averaged if channel_dim == "auto" else channel_dim
        if chosen == "unknown":
            raise ValueError(
                f"No operation shows which axis of {self.what}, of shape {self.shape}, holds the channels. "
                "Pass `channel_dim=-1` for (B, T, E), or `channel_dim=1` for (B, C, ...)."
            )
        return channel_axis(self.shape, chosen)

    def mask(self, channel_dim: Axis, *, keep_special: bool = True) -> Tensor | None:
        """Return a mask that is true at the positions that count, or None if all do.

        It has the tensor's shape without the averaged dimension. Special tokens count only with ``keep_special``.
        """
        if self.doubt is not None:
            raise ValueError(
                f"{self.doubt}. Pass `mask=lambda inputs: ...`, true at the real positions of {self.what}."
            )
        special = () if keep_special else self.special
        # The model may merge or shift an input's steps before masking them. That matters only if there is padding.
        has_no_padding = (
            self.what.startswith("input")
            and not any(map(self.fits, self.padding))
            and all(x.all() for x in self.padding)
        )
        if (not self.padding or has_no_padding) and not special:
            return None
        axis = self.channel_axis(channel_dim)
        real = self._first_that_fits(self.padding, "padding mask", axis) if self.padding else torch.tensor(True)
        for tokens in special:
            real = real & ~self._first_that_fits([tokens], "mask of special tokens", axis)
        real = real.expand(self.shape)
        return real if axis is None else real.select(axis, 0)

    def mask_if_it_fits(self) -> Tensor | None:
        """Return the padding mask in the tensor's full shape, or None if no mask fits."""
        return replace(self, doubt=None).mask(None) if any(map(self.fits, self.padding)) else None

    def fits(self, mask: Tensor) -> bool:
        """Check whether ``mask`` lines up with the tensor's positions in exactly one way."""
        return self._place(mask, None) is not None

    def of_attributions(self, shape: tuple[int, ...]) -> "Layout":
        """Return the layout of attributions for this tensor, which an explainer may have pooled or resized."""
        adapted = replace(self, what="the attributions", shape=shape)
        if len(shape) == len(self.shape):
            axis = self.averaged if isinstance(self.averaged, int) else self.channels
            if shape == self.shape or (axis is not None and shape[axis] in (1, self.shape[axis])):
                return adapted
        if len(self.shape) == 2 and shape[:-1] == self.shape:  # token ids, explained at their embeddings
            return replace(adapted, averaged=2, channels=2)
        if isinstance(self.averaged, int) and shape == self.shape[: self.averaged] + self.shape[self.averaged + 1 :]:
            return replace(adapted, averaged=None, channels=None)
        return replace(adapted, averaged="auto", channels=None)

    def _first_that_fits(self, masks: Sequence[Tensor], what: str, axis: int | None) -> Tensor:
        """Return the first of ``masks`` that fits, reshaped to broadcast to the tensor. Raise if none does."""
        for mask in masks:
            if (placed := self._place(mask, axis)) is not None:
                return placed
        raise ValueError(
            f"The {what} has shape {tuple(masks[0].shape)}, which does not fit {self.what}, of shape {self.shape}, "
            "in exactly one way. Pass `mask=lambda inputs: ...` to mark its real positions, or set `channel_dim`."
        )

    def _place(self, mask: Tensor, averaged: int | None) -> Tensor | None:
        """Reshape ``mask`` to broadcast to the tensor.

        Return None unless its dimensions match exactly one run of consecutive position dimensions.
        """
        if mask.shape[:1] != self.shape[:1]:
            return None
        if averaged is None and mask.shape == self.shape:
            return mask
        channels = self.channels if averaged is None else averaged
        sizes = [size for size in mask.shape[1:] if size != 1]
        positions = [axis for axis, size in enumerate(self.shape) if axis not in (0, channels) and size != 1]
        runs = [positions[start : start + len(sizes)] for start in range(len(positions) + 1 - len(sizes))]
        matching = [run for run in runs if [self.shape[axis] for axis in run] == sizes]
        if len(matching) != 1:
            return None
        return mask.reshape([size if axis in (0, *matching[0]) else 1 for axis, size in enumerate(self.shape)])


def channel_axes(layouts: Sequence[Layout], channel_dim: ChannelDim) -> tuple[int | None, ...]:
    """Return the dimension to average over, or None, for each layout."""
    asked = per_input(channel_dim, len(layouts))
    return tuple(layout.channel_axis(axis) for layout, axis in zip(layouts, asked, strict=True))


def masks_of(
    layouts: Sequence[Layout], channel_dim: ChannelDim, *, keep_special: bool
) -> tuple[Tensor | None, ...] | None:
    """Return :meth:`Layout.mask` for each layout, or None if none of them has a mask."""
    asked = per_input(channel_dim, len(layouts))
    masks = tuple(layout.mask(axis, keep_special=keep_special) for layout, axis in zip(layouts, asked, strict=True))
    return None if all(mask is None for mask in masks) else masks


def check_special_tokens(layouts: Sequence[Layout]) -> None:
    """Raise if no layout marks any special tokens."""
    if not any(layout.special for layout in layouts):
        raise ValueError(
            f"`ignore_special_tokens` is set, but nothing marks any in {layouts[0].what}. "
            "Pass `forward=Tokenized(tokenizer)`, or tokenize with `return_special_tokens_mask=True`."
        )
