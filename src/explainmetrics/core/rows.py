"""Row-wise sums, ranks and rescaling that give a row the same bits in any batch, and avoid overflow."""

import math

import numpy as np
import torch
from torch import Tensor


def row_sum(values: Tensor) -> Tensor:
    """Sum over dimension 1 by pairwise addition.

    ``torch.sum`` picks its order from the batch's shape and the thread count, which changes the last bits. This order
    is fixed, ignores trailing zeros, and keeps float32 accurate on long rows.
    """
    may_overwrite = False
    while (size := values.shape[1]) > 1:
        half = 1 << ((size - 1).bit_length() - 1)
        rest = values[:, half:]
        values = values[:, :half] if may_overwrite else values[:, :half].clone()
        values[:, : size - half].add_(rest)
        may_overwrite = not values.requires_grad
    return values[:, 0]


def row_count(flags: Tensor) -> Tensor:
    """Count the true entries in each row of a boolean matrix. Return ``(B,)`` int64."""
    if _suits_numpy(flags) and flags.shape[1] >= 2**13:
        return torch.tensor([np.count_nonzero(row) for row in flags.numpy()], dtype=torch.long, device="cpu")
    return flags.view(torch.uint8).sum(1, dtype=torch.int32).long()  # torch is slow with booleans


def row_maxima(values: Tensor) -> Tensor:
    """Return a ``(B, n)`` boolean mask that is true wherever a row has its maximum."""
    highest = values.amax(1, keepdim=True)
    return torch.from_numpy(values.numpy() == highest.numpy()) if _suits_numpy(values) else values == highest


def row_peak(values: Tensor) -> Tensor:
    """Return each sample's largest absolute value as ``(B,)``, or NaN for a sample that contains NaN."""
    values, axes = values.detach(), tuple(range(1, values.ndim))
    return torch.maximum(values.amax(axes), -values.amin(axes))


def unit_scale(peak: Tensor) -> Tensor:
    """Return the power of two that scales ``peak`` to about 1. Multiplying by it causes no rounding error."""
    limit = -math.log2(torch.finfo(peak.dtype).tiny)
    return torch.exp2(-peak.log2().floor().clamp(-limit, limit))


def row_sort(values: Tensor) -> Tensor:
    """Sort each row in ascending order."""
    return torch.from_numpy(np.sort(values.numpy())) if _suits_numpy(values) else values.sort().values


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """Reshape ``(B,)`` values to ``(B, 1, ...)`` on the device of ``like``, so that they broadcast against it."""
    return values.to(like.device).reshape(-1, *[1] * (like.ndim - 1))


def row_ranks(values: Tensor) -> Tensor:
    """Return each value's rank within its row, starting at 1. Ties get their mean rank."""
    order = torch.from_numpy(np.argsort(values.numpy())) if _suits_numpy(values) else values.argsort(1)
    ordered = values.gather(1, order)
    is_new = ordered != ordered.roll(1, dims=1)
    num_below = (torch.arange(values.shape[1], device=values.device) * is_new).cummax(1).values
    ones = torch.ones_like(values, dtype=torch.int32)
    num_tied = torch.zeros_like(ones).scatter_add_(1, num_below, ones).gather(1, num_below)
    return torch.empty_like(values).scatter_(1, order, (num_tied.to(values.dtype) + 1) / 2 + num_below)


def row_cosine(first: Tensor, second: Tensor, *, centred: bool = False) -> Tensor:
    """Return the ``(B,)`` cosine similarities of corresponding rows, with 0 where either row has zero norm.

    With ``centred``, each row's mean is subtracted first, which gives Pearson's correlation.
    """
    rows = []
    for values in (first, second):
        if centred:  # subtract the first value before the mean, so that a constant row becomes exactly 0
            values = values - values[:, :1]
            values = values - row_sum(values)[:, None] / values.shape[1]
        rows.append(values * unit_scale(row_peak(values))[:, None])
    squares = row_sum(rows[0].square()) * row_sum(rows[1].square())
    return (row_sum(rows[0] * rows[1]) / squares.where(squares != 0, 1).sqrt()).clamp(-1, 1)


def _suits_numpy(values: Tensor) -> bool:
    """Check whether NumPy can be used. Its sorts and comparisons are vectorised, unlike torch's on the CPU."""
    return values.device.type == "cpu" and not values.requires_grad


def any_along(flags: Tensor, axis: int) -> Tensor:
    """Reduce with ``any`` over all dimensions but the batch dimension and ``axis``. Return ``(B, length)``."""
    return flags.movedim(axis, 1).reshape(len(flags), flags.shape[axis], -1).any(2)
