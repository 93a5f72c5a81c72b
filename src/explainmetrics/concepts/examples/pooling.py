"""Turning a layer's output, and its gradient, into one vector per sample."""

from typing import Literal

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import float_dtype
from explainmetrics.model.axes import channel_axis

Pool = Literal["mean", "first"] | None


def pool_positions(
    values: Tensor,
    pool: Pool,
    model: nn.Module,
    layer: nn.Module,
    mask: Tensor | None,
    axis: int | str,
    *,
    gradient: bool,
) -> Tensor:
    """``(B, channels)``; unpooled values keep their shape, to be compared before they are flattened.

    Moving every real position by v moves their mean by v, so the mean's gradient is the positions' sum.
    """
    values = values.to(float_dtype(values))
    if pool is None or values.ndim <= 2:
        return values if values.ndim > 1 else values[:, None]
    if pool == "first" and values.ndim > 3:
        raise ValueError(f'`pool="first"` is for sequences, got shape {tuple(values.shape)}. Use `pool="mean"`.')
    axis = axis if isinstance(axis, int) else channel_axis(model, layer, values)
    values = values.movedim(axis, -1)
    if mask is not None and mask.shape != values.shape[:-1]:
        if values.ndim == 3 and not mask.all():
            raise ValueError(
                f"The padding mask has shape {tuple(mask.shape)}, but the layer's positions have shape "
                f"{tuple(values.shape[:-1])}. Pass `mask=lambda inputs: ...` to mark its real positions."
            )
        mask = None  # it belongs to another input, or marks no padding
    values = values.flatten(1, -2)
    if mask is None:
        return values[:, 0].clone() if pool == "first" else values.sum(1) if gradient else values.mean(1)
    mask = mask.flatten(1).to(values.device)
    if pool == "first":  # the first real token, also under left padding
        return values[torch.arange(len(values), device=values.device), mask.byte().argmax(1)]
    total = values.where(mask[..., None], 0).sum(1)
    return total if gradient else total / mask.sum(1, keepdim=True)
