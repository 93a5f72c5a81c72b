"""Whether a map points at the right place."""

from collections.abc import Callable

import torch
from torch import Tensor

from explainmetrics.core.maps import Block, Maps, ranked
from explainmetrics.core.rows import row_count, row_sort, row_sum
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, ChannelDim, Flags, Reduction
from explainmetrics.functional._scoring import Formula, reduce, score_all


@uncompiled
def pointing_game(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """1 if a map's maximum lies in its region, else 0. Tied maxima give the share of them that do.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, shaped like the maps after channel averaging. An empty one scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> pointing_game(torch.tensor([[0.0, 5.0, 1.0, 5.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = _maps(attributions, regions, mask, channel_dim)
    return reduce(score_all(_pointing, maps, batch_size, signed=not absolute), reduction)


@uncompiled
def relevance_mass_accuracy(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The share of a map's magnitude that lies in its region. An all-zero map counts as uniform.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, shaped like the maps after channel averaging. An empty one scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> relevance_mass_accuracy(torch.tensor([[1.0, -2.0, 1.0, 0.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.7500)
    """
    maps = _maps(attributions, regions, mask, channel_dim)
    return reduce(score_all(_mass, maps, batch_size), reduction)


@uncompiled
def relevance_rank_accuracy(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The share of a map's top K features that lie in its region of size K. Ties count by expectation.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, shaped like the maps after channel averaging. An empty one scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> relevance_rank_accuracy(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = _maps(attributions, regions, mask, channel_dim)
    return reduce(score_all(_rank, maps, batch_size, signed=not absolute), reduction)


def _maps(attributions: Attributions, regions: Flags | None, mask: Flags | None, channel_dim: ChannelDim) -> Maps:
    if regions is None:
        raise TypeError("`regions` is None. Pass a boolean mask of each sample's true region.")
    return Maps(attributions, mask, channel_dim, regions)


def _unless_empty(formula: Callable[[Block, Tensor, Tensor], Tensor]) -> Formula:
    """Give a formula the regions and their sizes."""

    def guarded(block: Block) -> Tensor:
        assert block.regions is not None
        size = row_count(block.regions)
        return formula(block, block.regions, size).where(size > 0, torch.nan)

    return guarded


@_unless_empty
def _mass(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    total = row_sum(block.values)
    share = row_sum(block.values * regions) / total.where(total > 0, 1)
    return share.where(total > 0, size.to(total.dtype) / block.count)


@_unless_empty
def _pointing(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    values = ranked(block)
    return _share(values == values.amax(1, keepdim=True), regions, values.dtype)


@_unless_empty
def _rank(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    values = ranked(block)
    last = row_sort(values).gather(1, values.shape[1] - size.clamp(min=1)[:, None])
    above = values > last
    tied = (size - row_count(above)) * _share(values == last, regions, values.dtype)
    return (row_count(above & regions) + tied) / size


def _share(chosen: Tensor, regions: Tensor, dtype: torch.dtype) -> Tensor:
    return row_count(chosen & regions).to(dtype) / row_count(chosen)
