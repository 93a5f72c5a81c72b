"""How concentrated a map is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import check_count
from explainmetrics.core.maps import Block, ChannelDim, Maps
from explainmetrics.core.rows import row_sort, row_sum
from explainmetrics.functional import _cpu_formulas as cpu
from explainmetrics.functional._scoring import Reduction, score


def sparseness(
    attributions: Any,
    *,
    mask: Any = None,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The Gini index of each map's magnitudes: 0 if uniform, ``(n - 1) / n`` if one-hot.

    A sample with NaN or inf in a real feature, or with no real feature, scores NaN. The result is
    differentiable, and float32 unless the input is float64.

    Args:
        attributions: A tensor or array ``(B, ...)``, or a tuple of them for a model with several inputs.
        mask: True at real features, shaped like the maps after channel averaging. A tuple for a tuple.
        channel_dim: The axis that magnitudes are averaged over. ``"auto"`` finds it in a 4-D batch of
            images and flattens other ranks. ``None`` makes every element a feature. A tuple gives one
            setting per input.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The most rows scored at once. It never changes a result.

    Example:
        >>> sparseness(torch.tensor([[1.0, 2.0, 3.0, 4.0], [0.0, 0.0, 0.0, -9.0]]), reduction="none")
        tensor([0.2500, 0.7500])
    """
    return score(_gini, cpu.gini, Maps(attributions, mask, channel_dim), reduction, batch_size)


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
    attributions: Any,
    *,
    mask: Any = None,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """The entropy, in nats, of each map's shares of magnitude: 0 if one-hot, ``log(n)`` if uniform or zero.

    The arguments are those of :func:`sparseness`.

    Example:
        >>> complexity(torch.tensor([[1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0]]), reduction="none").exp()
        tensor([2., 4.])
    """
    return score(_entropy, cpu.entropy, Maps(attributions, mask, channel_dim), reduction, batch_size)


def _entropy(block: Block) -> Tensor:
    total = row_sum(block.values)
    shares = block.values / total.where(total > 0, 1)[:, None]
    entropy = row_sum(shares * shares.clamp(min=torch.finfo(shares.dtype).tiny).log()).abs()
    return entropy.where(total > 0, block.count.to(total.dtype).log())


def lorenz_curve(attributions: Any, *, mask: Any = None, channel_dim: ChannelDim = "auto", points: int = 101) -> Tensor:
    """The share of each map's magnitude that its weakest features hold, as ``(B, points)``.

    Points are evenly spaced from none of the features to all. The Gini index is twice the area between
    this curve and the diagonal.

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
