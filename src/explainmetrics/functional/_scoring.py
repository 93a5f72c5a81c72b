"""Applying a formula to every map of a batch, in bounded memory."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice
from explainmetrics.core.maps import Block, ChannelDim, Maps
from explainmetrics.core.torch_private import uncompiled

Reduction = Literal["mean", "sum", "none"]
Formula = Callable[[Block], Tensor]
CpuFormula = Callable[[Maps, int | None, bool], Any]

REDUCTIONS = ("mean", "sum", "none")


def reduce(scores: Tensor, reduction: Reduction) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    return scores if reduction == "none" else scores.mean() if reduction == "mean" else scores.sum()


@uncompiled
def score(
    formula: Formula,
    on_cpu: CpuFormula | None,
    maps: Maps,
    reduction: Reduction,
    batch_size: int | None,
    signed: bool = False,
) -> Tensor:
    """``on_cpu`` is the same formula in NumPy, used where no gradient is wanted."""

    def by_torch(rows: slice | Tensor) -> Tensor:
        block = maps.block(rows, signed=signed)
        return formula(block).to(maps.dtype).where(block.valid, torch.nan)

    check_choice("reduction", reduction, REDUCTIONS)
    if not maps.size * maps.elements:
        return reduce(maps.blank(), reduction)
    graph = torch.is_grad_enabled() and any(part.values.requires_grad for part in maps.parts)
    if on_cpu is None or graph or maps.device.type != "cpu":
        return reduce(torch.cat([by_torch(rows) for rows in maps.slices(batch_size)]), reduction)
    with np.errstate(all="ignore"):
        scores = on_cpu(maps, batch_size, signed)
    unsure = np.flatnonzero(np.isnan(scores))  # invalid, or merely huge: torch rescales, and can tell
    for piece in maps.slices(batch_size) if len(unsure) else ():
        if len(rows := unsure[piece]):
            scores[rows] = by_torch(torch.from_numpy(rows)).numpy()
    # Still in NumPy: a torch reduction would wake its threads, which then spin through the next call.
    if reduction != "none":
        scores = scores.sum(dtype=np.float64) / (maps.size if reduction == "mean" else 1)
    return torch.from_numpy(np.asarray(scores, np.float32 if maps.dtype == torch.float32 else np.float64))


def score_maps(
    formula: Formula,
    attributions: Any,
    *,
    mask: Any = None,
    regions: Any = None,
    signed: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Score each map with ``formula``, with the input handling of :func:`sparseness`.

    ``formula`` takes a :class:`Block` and returns a score per row, which must not depend on the row's
    scale. It sees magnitudes unless ``signed`` is set.

    Example:
        >>> score_maps(lambda block: block.values.amax(1) / block.values.sum(1), torch.tensor([[1.0, -3.0]]))
        tensor(0.7500)
    """
    return score(formula, None, Maps(attributions, mask, channel_dim, regions), reduction, batch_size, signed)
