"""Whether a map points at the right place."""

import torch
from torch import Tensor

from explainmetrics.core.rows import row_count, row_maxima, row_sort, row_sum
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, ChannelDim, Flags, Reduction
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.maps import Block, Maps, ranked, reduce
from explainmetrics.data.regions import are_boxes, enlarged, filled_boxes, is_coarser, stacked_boxes, widened
from explainmetrics.functional._scoring import score_all, unless_region_is_empty


@uncompiled
def pointing_game(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    absolute: bool = False,
    tolerance: float = 0,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """1 if a map's maximum lies in its region, else 0. Tied maxima give the share of them that do.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)`` boxes in
            the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        tolerance: A maximum within this distance of the region, in pixels or tokens, is a hit too.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> pointing_game(torch.tensor([[0.0, 5.0, 1.0, 5.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = on_one_grid(attributions, regions, mask, channel_dim, signed=not absolute)
    if check_tolerance(tolerance) and maps.regions is not None:
        real = maps.regions if maps.mask is None else maps.regions & maps.mask
        parts = zip(real.split(maps.widths, dim=1), maps.parts, strict=True)
        maps.regions = torch.cat(
            [widened(x.reshape(len(x), *part.shape), tolerance).flatten(1) for x, part in parts], 1
        )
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
        regions: True inside the true region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)`` boxes in
            the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> relevance_mass_accuracy(torch.tensor([[1.0, -2.0, 1.0, 0.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.7500)
    """
    maps = on_one_grid(attributions, regions, mask, channel_dim, signed=False)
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
        regions: True inside the true region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)`` boxes in
            the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> relevance_rank_accuracy(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = on_one_grid(attributions, regions, mask, channel_dim, signed=not absolute)
    return reduce(score_all(_rank, maps, batch_size, signed=not absolute), reduction)


@uncompiled
def region_auroc(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The chance that a feature in the region outranks one outside it. A tie counts a half.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)`` boxes in
            the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> region_auroc(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = on_one_grid(attributions, regions, mask, channel_dim, signed=not absolute)
    return reduce(score_all(_auroc, maps, batch_size, signed=not absolute), reduction)


@uncompiled
def region_average_precision(
    attributions: Attributions,
    regions: Flags,
    *,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The mean, over the region's features, of the region's share among those that rank at least as high.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the true region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)`` boxes in
            the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> region_average_precision(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5833)
    """
    maps = on_one_grid(attributions, regions, mask, channel_dim, signed=not absolute)
    return reduce(score_all(_average_precision, maps, batch_size, signed=not absolute), reduction)


def check_tolerance(tolerance: float) -> float:
    if not 0 <= tolerance < torch.inf:
        raise ValueError(f"`tolerance` must be a distance of 0 or more, got {tolerance!r}.")
    return tolerance


def on_one_grid(
    attributions: Attributions, regions: Flags | None, mask: Flags | None, channel_dim: ChannelDim, *, signed: bool
) -> Maps:
    """The maps and the regions on one grid."""
    if regions is None:
        raise TypeError("`regions` is None. Pass a boolean mask of each sample's true region.")
    bare = Maps(attributions, None, channel_dim)
    if len(bare.parts) > 1 or isinstance(regions, tuple):
        return Maps(attributions, mask, channel_dim, regions)
    (part,), flags = bare.parts, as_tensor(stacked_boxes(regions), "regions")
    if are_boxes(flags, part.shape) and not is_coarser(part.shape, flags.shape[1:]):
        return Maps(attributions, mask, channel_dim, filled_boxes(flags, part.shape))
    size = flags.shape[2:] if flags.ndim == len(part.shape) + 2 and flags.shape[1] == 1 else flags.shape[1:]
    if is_coarser(part.shape, size):
        return Maps(enlarged(part, size, signed=signed), mask, 1, flags)
    return Maps(attributions, mask, channel_dim, flags)


@unless_region_is_empty
def _mass(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    total = row_sum(block.values)
    share = row_sum(block.values * regions.view(torch.uint8)) / total.where(total > 0, 1)
    return share.where(total > 0, size.to(total.dtype) / block.count)


@unless_region_is_empty
def _pointing(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    return _share(row_maxima(ranked(block)), regions, block.values.dtype)


@unless_region_is_empty
def _rank(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    return hits_among_top(block, regions, size) / size


def hits_among_top(block: Block, regions: Tensor, count: Tensor) -> Tensor:
    """How many of each row's highest ``count`` features lie in its region. Ties count by expectation."""
    values = ranked(block)
    last = row_sort(values).gather(1, values.shape[1] - count.clamp(min=1)[:, None])
    above = values > last
    return row_count(above & regions) + (count - row_count(above)) * _share(values == last, regions, values.dtype)


@unless_region_is_empty
def _auroc(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    inside, counts = _sorted_inside(block, regions, size)
    outside = row_sort(ranked(block).masked_fill(regions, torch.inf))
    padding = (block.values.shape[1] - block.count)[:, None]
    twice_beaten = torch.searchsorted(outside, inside) + torch.searchsorted(outside, inside, right=True) - 2 * padding
    pairs = size * (block.count - size)
    return (twice_beaten * counts).sum(1).to(inside.dtype) / (2 * pairs)


@unless_region_is_empty
def _average_precision(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    inside, counts = _sorted_inside(block, regions, size)
    width = inside.shape[1]
    hits = width - torch.searchsorted(inside, inside)
    taken = width - torch.searchsorted(row_sort(ranked(block)), inside)
    return row_sum((hits.to(inside.dtype) / taken).where(counts, 0).flip(1)) / size


def _sorted_inside(block: Block, regions: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The region's values in ascending order at the end of each row, and flags at those places."""
    width = regions.shape[1]
    inside = row_sort(block.values.detach().masked_fill(~regions, -torch.inf))
    return inside, torch.arange(width, device=size.device) >= width - size[:, None]


def _share(chosen: Tensor, regions: Tensor, dtype: torch.dtype) -> Tensor:
    return row_count(chosen & regions).to(dtype) / row_count(chosen)
