"""Functions that measure how concentrated an attribution map is."""

from typing import get_args

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice, check_count
from explainmetrics.core.rows import row_sort, row_sum
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, ChannelDim, Flags, Reduction
from explainmetrics.data.maps import Block, Maps, reduce, row_slices
from explainmetrics.functional._cpu_gini import gini_on_cpu
from explainmetrics.functional._scoring import score_all, score_maps, score_rows


@uncompiled
def sparseness(
    attributions: Attributions,
    *,
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Compute the Gini index of each map's magnitudes: 0 if uniform, ``(n - 1) / n`` if one-hot.

    A sample with NaN or inf in a real feature, or with no real feature, scores NaN. The result is
    differentiable, and float32 unless the input is float64.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        mask: True at real features and false at padding, shaped like the maps after channel averaging. Pass a tuple if
            ``attributions`` is one.
        channel_dim: The dimension that magnitudes are averaged over. ``"auto"`` detects it in a batch of images or
            volumes, and flattens any other shape. ``None`` makes every element a feature. A tuple gives one
            setting per input.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> sparseness(torch.tensor([[1.0, 2.0, 3.0, 4.0], [0.0, 0.0, 0.0, -9.0]]), reduction="none")
        tensor([0.2500, 0.7500])
    """
    maps = Maps(attributions, mask, channel_dim)
    needs_graph = torch.is_grad_enabled() and any(part.values.requires_grad for part in maps.parts)
    if needs_graph or maps.device.type != "cpu" or not maps.size * maps.elements:
        return reduce(score_all(_gini, maps, batch_size), reduction)
    return _sparseness_on_cpu(maps, reduction, batch_size)


def _sparseness_on_cpu(maps: Maps, reduction: Reduction, batch_size: int | None) -> Tensor:
    check_choice("reduction", reduction, get_args(Reduction))
    scores, finite = gini_on_cpu(maps, batch_size)
    non_finite = np.flatnonzero(~finite)  # invalid or overflowed: the torch kernel rescales, so it can tell which
    for chunk in row_slices(len(non_finite), 2**20 // maps.elements, batch_size):
        scores[non_finite[chunk]] = score_rows(_gini, maps, torch.from_numpy(non_finite[chunk])).numpy()
    # Reduce in NumPy: a torch reduction would wake torch's threads, which then busy-wait during the next call.
    result = scores if reduction == "none" else scores.mean() if reduction == "mean" else scores.sum()
    return torch.from_numpy(np.asarray(result, np.float32 if maps.dtype == torch.float32 else np.float64))


def _gini(block: Block) -> Tensor:
    ordered, count = row_sort(block.values), block.count.clamp(min=1)[:, None]
    width = ordered.shape[1]
    # Padding sorts to the front, so ranks count down from the end; 2i - n - 1 is then exact in integers.
    offsets = torch.arange(1 - 2 * width, 0, 2, device=ordered.device)
    weights = (offsets + (count if block.mask is not None else count[:1])).to(ordered.dtype)
    uniform = ordered.gather(1, width - count)[:, 0] == ordered[:, -1]
    total = row_sum(ordered).where(~uniform, 1) * count[:, 0]
    return (row_sum(ordered * weights) / total).clamp(min=0).where(~uniform, 0)


def complexity(
    attributions: Attributions,
    *,
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Compute the entropy, in nats, of each map's normalised magnitudes: 0 if one-hot, ``log(n)`` if uniform or zero.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        mask: True at real features and false at padding, shaped like the maps after channel averaging.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it in images and volumes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> complexity(torch.tensor([[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0]]), reduction="none").exp()
        tensor([2., 4.])
    """
    return score_maps(
        _entropy, attributions, mask=mask, channel_dim=channel_dim, reduction=reduction, batch_size=batch_size
    )


def _entropy(block: Block) -> Tensor:
    total = row_sum(block.values)
    shares = block.values / total.where(total > 0, 1)[:, None]
    entropy = row_sum(shares.clamp(min=torch.finfo(shares.dtype).tiny).log_().mul_(shares)).abs()
    return entropy.where(total > 0, block.count.to(total.dtype).log())


def lorenz_curve(
    attributions: Attributions, *, mask: Flags | None = None, channel_dim: ChannelDim = "auto", points: int = 101
) -> Tensor:
    """Compute each map's Lorenz curve: the fraction of its total magnitude that its weakest features hold.

    Points are evenly spaced from none of the features to all. The Gini index is twice the area between
    this curve and the diagonal.

    Returns:
        A ``(B, points)`` tensor. The row of a sample with NaN or inf attributions, or with only padding, is NaN.

    Example:
        >>> lorenz_curve(torch.tensor([[1.0, 2.0, 3.0, 4.0]]), points=5)
        tensor([[0.0000, 0.1000, 0.3000, 0.6000, 1.0000]])
    """
    maps = Maps(attributions, mask, channel_dim)
    grid = np.linspace(0, 1, check_count("points", points, 2))
    curves = np.full((maps.size, points), np.nan)
    for row in range(maps.size if maps.elements else 0):
        block = maps.block(slice(row, row + 1))
        if block.valid:
            ordered = np.sort(block.values[0].numpy(force=True))[-int(block.count) :]
            mass = np.r_[0, np.cumsum(ordered if ordered[-1] else ordered + 1, dtype=np.float64)]
            curves[row] = np.interp(grid, np.linspace(0, 1, len(mass)), mass / mass[-1])
    return torch.from_numpy(curves).to(maps.device, maps.dtype)
