"""Applying a formula to every map of a batch, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from explainmetrics.core.rows import row_count
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, ChannelDim, Flags, Reduction
from explainmetrics.data.maps import Block, Maps, reduce

Formula = Callable[[Block], Tensor]


def score_rows(formula: Formula, maps: Maps, rows: slice | Tensor, *, signed: bool = False) -> Tensor:
    """Return the formula's score for each of the given ``rows``, with NaN for an invalid map."""
    block = maps.block(rows, signed=signed)
    return formula(block).to(maps.dtype).where(block.valid, torch.nan)


def score_all(formula: Formula, maps: Maps, batch_size: int | None, *, signed: bool = False) -> Tensor:
    """Return the formula's ``(B,)`` scores, computed in chunks to bound memory."""
    if not maps.size * maps.elements:
        return maps.blank()
    return torch.cat([score_rows(formula, maps, rows, signed=signed) for rows in maps.slices(batch_size)])


@uncompiled
def score_maps(
    formula: Formula,
    attributions: Attributions,
    *,
    mask: Flags | None = None,
    regions: Flags | None = None,
    signed: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Score each map with a formula of your own.

    Args:
        formula: Takes a :class:`Block` and returns a score per row, which must not depend on the row's scale.
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        regions: A boolean mask of the same shape, which the formula gets as ``block.regions``.
        signed: Give the formula signed channel means instead of the means of magnitudes.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``. A sample with NaN or inf attributions, or with
        only padding, scores NaN.

    Example:
        >>> score_maps(lambda block: block.values.amax(1) / block.values.sum(1), torch.tensor([[1.0, -3.0]]))
        tensor(0.7500)
    """
    maps = Maps(attributions, mask, channel_dim, regions)
    return reduce(score_all(formula, maps, batch_size, signed=signed), reduction)


def unless_region_is_empty(formula: Callable[[Block, Tensor, Tensor], Tensor]) -> Formula:
    """Wrap ``formula(block, regions, region_sizes)`` so that a sample with an empty region scores NaN."""

    def guarded(block: Block) -> Tensor:
        assert block.regions is not None
        size = row_count(block.regions)
        return formula(block, block.regions, size).where(size > 0, torch.nan)

    return guarded
