"""The exact, constant-memory state of any metric that gives each sample a score."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from explainmetrics.core.checks import check_choice, check_count
from explainmetrics.core.maps import ChannelDim, check_channel_dim
from explainmetrics.functional._scoring import REDUCTIONS, Reduction
from explainmetrics.metrics.base import GuardedMetric, NanStrategy

ONE = 2**32  # fixed-point unit: integer sums are the same in any order, and hold 2**31 samples


def fixed_sums(scores: Tensor) -> Tensor:
    """Sums over samples of: whole parts, fractions in units of 1 / ONE, finite scores, other scores."""
    finite = scores.abs() < torch.inf
    scores = scores.float().nan_to_num(0, 0, 0)
    return torch.stack([scores, (scores.frac() * ONE).round(), finite, ~finite]).long().sum(1)


class SampleMetric(GuardedMetric):
    """The base of metrics with a score per sample: call :meth:`record` from ``update``.

    Args:
        batch_size: The most rows scored at once. ``None`` picks a bound.
        channel_dim: As for :func:`~explainmetrics.functional.sparseness`.
        reduction: ``"mean"`` and ``"sum"`` take constant memory. ``"none"`` keeps every score.
        nan_strategy: A sample without a score makes the result NaN, with a warning (``"propagate"``),
            or is left out (``"ignore"``).
        kwargs: Passed to ``torchmetrics.Metric``.
    """

    _settings: tuple[str, ...] = ("channel_dim",)
    _nan_causes = "NaN or inf attributions, or no real feature"
    totals: Tensor
    scores: list[Tensor]

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        channel_dim: ChannelDim = "auto",
        reduction: Reduction = "mean",
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Any,
    ) -> None:
        super().__init__(nan_strategy, **kwargs)
        check_channel_dim(channel_dim)
        check_choice("reduction", reduction, REDUCTIONS)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.channel_dim, self.reduction = channel_dim, reduction
        if reduction == "none":
            self.add_state("scores", [], "cat")
        else:
            self.add_state("totals", torch.zeros(4, dtype=torch.long), "sum")

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that make a functional twin return a score per sample with these settings."""
        return {"channel_dim": self.channel_dim, "batch_size": self.batch_size, "reduction": "none"}

    def record(self, scores: Tensor) -> None:
        """Add ``(B,)`` scores, NaN where a sample has none."""
        if scores.ndim != 1:
            raise ValueError(f"Expected a score per sample, of shape (B,), got {tuple(scores.shape)}.")
        scores = scores.detach().float().to(self.device)
        if self.reduction == "none":
            self.scores.append(scores)
        else:  # out of place: after a reset in inference mode, the old tensor is read-only
            self.totals = self.totals + fixed_sums(scores)

    def compute(self) -> Tensor:
        """The mean, the sum or all of the scores so far, over every rank."""
        if self.reduction == "none":
            scores = dim_zero_cat(self.scores) if len(self.scores) else self._result([])
            finite = scores.isfinite()
            self._propagates(int((~finite).sum()), len(scores))
            return scores[finite] if self.nan_strategy == "ignore" else scores
        whole, fraction, count, invalid = self.totals.tolist()
        divisor = count if self.reduction == "mean" else 1
        if self._propagates(invalid, count + invalid) or not divisor:
            return self._result(math.nan)
        return self._result((whole * ONE + fraction) / (divisor * ONE))

    def _result(self, value: float | list[float]) -> Tensor:
        return torch.tensor(value, dtype=torch.float32, device=self.device)

    def _propagates(self, invalid: int, seen: int) -> bool:
        if not invalid or self.nan_strategy == "ignore":
            return False
        warnings.warn(
            f"{type(self).__name__} is NaN for {invalid} of {seen} samples ({self._nan_causes}). "
            "`nan_strategy='ignore'` leaves them out.",
            stacklevel=2,
        )
        return True
