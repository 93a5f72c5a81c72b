"""Functions that compare a text's top tokens with a human-marked rationale (ERASER; DeYoung et al., 2020)."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from explainmetrics.core.checks import as_index
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Attributions, ChannelDim, Flags, Reduction
from explainmetrics.data.maps import Block, reduce
from explainmetrics.functional._scoring import score_all, unless_region_is_empty
from explainmetrics.functional.localisation import hits_among_top, match_resolution


@uncompiled
def token_f1(
    attributions: Attributions,
    regions: Flags,
    *,
    k: float | None = None,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Compute the F1 score of each text's top ``k`` tokens against its rationale. Ties count by their expected overlap.

    Args:
        attributions: A tensor or array ``(B, T)``, or ``(B, T, E)`` with ``channel_dim=-1``.
        regions: True at the rationale's tokens. An empty rationale scores NaN.
        k: The number of top tokens, or if below 1, their fraction of each text. The default is the rationale's length.
        mask: True at real tokens. Set it to false at padding and at special tokens.
        absolute: Rank tokens by magnitude, not by signed value.
        channel_dim: The dimension to average over, or ``None`` for none.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> token_f1(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]), k=3)
        tensor(0.8000)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
    formula = unless_region_is_empty(partial(_overlap, check_k(k), lambda hits, size_sum: 2 * hits / size_sum))
    return reduce(score_all(formula, maps, batch_size, signed=not absolute), reduction)


@uncompiled
def token_iou(
    attributions: Attributions,
    regions: Flags,
    *,
    k: float | None = None,
    mask: Flags | None = None,
    absolute: bool = False,
    channel_dim: ChannelDim = "auto",
    reduction: Reduction = "mean",
    batch_size: int | None = None,
) -> Tensor:
    """Compute the intersection over union of each text's top ``k`` tokens and its rationale.

    Args:
        attributions: A tensor or array ``(B, T)``, or ``(B, T, E)`` with ``channel_dim=-1``.
        regions: True at the rationale's tokens. An empty rationale scores NaN.
        k: The number of top tokens, or if below 1, their fraction of each text. The default is the rationale's length.
        mask: True at real tokens. Set it to false at padding and at special tokens.
        absolute: Rank tokens by magnitude, not by signed value.
        channel_dim: The dimension to average over, or ``None`` for none.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        batch_size: The maximum number of samples scored at once. It never changes a result.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> token_iou(torch.tensor([[4.0, 3.0, 2.0, 1.0]]), torch.tensor([[0, 1, 1, 0]]), k=3)
        tensor(0.6667)
    """
    maps = match_resolution(attributions, regions, mask, channel_dim, signed=not absolute)
    formula = unless_region_is_empty(partial(_overlap, check_k(k), lambda hits, size_sum: hits / (size_sum - hits)))
    return reduce(score_all(formula, maps, batch_size, signed=not absolute), reduction)


def check_k(k: float | None) -> float | None:
    """Return ``k`` if it is None, a fraction between 0 and 1, or a positive integer. Otherwise raise."""
    if k is not None and not 0 < k < 1 and (as_index(k) or 0) < 1:
        raise ValueError(f"`k` must be a number of tokens, a share between 0 and 1, or None; got {k!r}.")
    return k


def _overlap(
    k: float | None, score: Callable[[Tensor, Tensor], Tensor], block: Block, regions: Tensor, size: Tensor
) -> Tensor:
    """Return ``score(overlap size, sum of both set sizes)`` for each row's top ``k`` tokens and its rationale."""
    num_top = size
    if k is not None:
        num_top = block.count.clamp(max=int(k)) if k >= 1 else (k * block.count + 0.5).long().clamp(min=1)
    return score(hits_among_top(block, regions, num_top), num_top + size)
