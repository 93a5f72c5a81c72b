"""Functions that measure whether an attribution map points at the ground-truth region."""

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
    """Compute the pointing game: a sample scores 1 if its map's maximum lies in its region, and 0 otherwise.

    If several features tie for the maximum, it scores the fraction of them that lie in the region.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the ground-truth region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)``
            boxes in the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        tolerance: A maximum within this distance of the region, in pixels or tokens, is a hit too.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> pointing_game(torch.tensor([[0.0, 5.0, 1.0, 5.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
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
    """Compute the fraction of each map's total magnitude that lies in its region. An all-zero map counts as uniform.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the ground-truth region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)``
            boxes in the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> relevance_mass_accuracy(torch.tensor([[1.0, -2.0, 1.0, 0.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.7500)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=False)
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
    """Compute the fraction of each map's top K features that lie in its region, where K is the region's size.

    Ties count by their expected value under random tie-breaking.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the ground-truth region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)``
            boxes in the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> relevance_rank_accuracy(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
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
    """Compute each map's AUROC: the probability that a feature inside the region outranks one outside it.

    A tie counts as one half.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the ground-truth region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)``
            boxes in the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> region_auroc(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5000)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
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
    """Compute each map's average precision as a detector of its region.

    For each feature in the region, the precision is taken among the features that rank at least as high. The score is
    the mean of these precisions.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        regions: True inside the ground-truth region, at the maps' resolution or a finer one; or ``(x1, y1, x2, y2)``
            boxes in the maps' pixels, as ``(B, 4)`` or ``(B, K, 4)``. An empty region scores NaN.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        absolute: Rank features by magnitude, not by signed value.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> region_average_precision(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]))
        tensor(0.5833)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
    return reduce(score_all(_average_precision, maps, batch_size, signed=not absolute), reduction)


def check_tolerance(tolerance: float) -> float:
    if not 0 <= tolerance < torch.inf:
        raise ValueError(f"`tolerance` must be a distance of 0 or more, got {tolerance!r}.")
    return tolerance


def match_resolution(
    attributions: Attributions, regions: Flags | None, mask: Flags | None, channel_dim: ChannelDim, *, signed: bool
) -> Maps:
    """Return the maps and regions at the same resolution: boxes become masks, and coarser maps are upsampled."""
    if regions is None:
        raise TypeError("`regions` is None. Pass a boolean mask of each sample's true region.")
    unmasked = Maps(attributions, None, channel_dim)
    if len(unmasked.parts) > 1 or isinstance(regions, tuple):
        return Maps(attributions, mask, channel_dim, regions)
    (part,), flags = unmasked.parts, as_tensor(stacked_boxes(regions), "regions")
    if are_boxes(flags, part.shape) and not is_coarser(part.shape, flags.shape[1:]):
        return Maps(attributions, mask, channel_dim, filled_boxes(flags, part.shape))
    size = flags.shape[2:] if flags.ndim == len(part.shape) + 2 and flags.shape[1] == 1 else flags.shape[1:]
    if is_coarser(part.shape, size):
        return Maps(enlarged(part, size, signed=signed), mask, 1, flags)
    return Maps(attributions, mask, channel_dim, flags)


@unless_region_is_empty
def _mass(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    """Return the fraction of each row's total magnitude that lies in its region."""
    total = row_sum(block.values)
    share = row_sum(block.values * regions.view(torch.uint8)) / total.where(total > 0, 1)
    return share.where(total > 0, size.to(total.dtype) / block.count)


@unless_region_is_empty
def _pointing(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    return _fraction_inside(row_maxima(ranked(block)), regions, block.values.dtype)


@unless_region_is_empty
def _rank(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    """Return the fraction of each row's top ``size`` features that lie in its region."""
    return hits_among_top(block, regions, size) / size


def hits_among_top(block: Block, regions: Tensor, count: Tensor) -> Tensor:
    """Return how many of each row's top ``count`` features lie in its region. Ties count by their expected value."""
    values = ranked(block)
    threshold = row_sort(values).gather(1, values.shape[1] - count.clamp(min=1)[:, None])
    above = values > threshold
    return row_count(above & regions) + (count - row_count(above)) * _fraction_inside(
        values == threshold, regions, values.dtype
    )


@unless_region_is_empty
def _auroc(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    inside, is_inside = _sorted_inside(block, regions, size)
    outside = row_sort(ranked(block).masked_fill(regions, torch.inf))
    padding = (block.values.shape[1] - block.count)[:, None]
    twice_outranked = (
        torch.searchsorted(outside, inside) + torch.searchsorted(outside, inside, right=True) - 2 * padding
    )
    pairs = size * (block.count - size)
    return (twice_outranked * is_inside).sum(1).to(inside.dtype) / (2 * pairs)


@unless_region_is_empty
def _average_precision(block: Block, regions: Tensor, size: Tensor) -> Tensor:
    inside, is_inside = _sorted_inside(block, regions, size)
    width = inside.shape[1]
    hits = width - torch.searchsorted(inside, inside)
    retrieved = width - torch.searchsorted(row_sort(ranked(block)), inside)
    return row_sum((hits.to(inside.dtype) / retrieved).where(is_inside, 0).flip(1)) / size


def _sorted_inside(block: Block, regions: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the region's values, sorted ascending at the end of each row, and a mask of the positions they fill."""
    width = regions.shape[1]
    inside = row_sort(block.values.detach().masked_fill(~regions, -torch.inf))
    return inside, torch.arange(width, device=size.device) >= width - size[:, None]


def _fraction_inside(chosen: Tensor, regions: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the fraction of each row's ``chosen`` features that lie in its region."""
    return row_count(chosen & regions).to(dtype) / row_count(chosen)
