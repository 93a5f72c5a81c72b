"""The exact, constant-memory state of any metric that gives each sample a score."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple, TypedDict, get_args

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat
from typing_extensions import Self

from explainmetrics.core.checks import check_choice, check_count
from explainmetrics.core.exact_sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.faults import raise_first
from explainmetrics.core.maps import check_channel_dim
from explainmetrics.core.types import ChannelDim, NanStrategy, Reduction
from explainmetrics.metrics.base import GuardedMetric


class BatchNotes(NamedTuple):
    """What an evaluator knows of the batch in an ``update``. No argument could get it through the wrappers.

    Attributes:
        channel_dim: What ``"auto"`` means.
        counted: The rows to record. Taking them out beforehand would wait for the device.
    """

    channel_dim: ChannelDim = "auto"
    counted: Tensor | None = None


_NO_NOTES = BatchNotes()
_NOTES: ContextVar[BatchNotes] = ContextVar("notes", default=_NO_NOTES)


@contextmanager
def noting(notes: BatchNotes) -> Iterator[None]:
    token = _NOTES.set(notes)
    try:
        yield
    finally:
        _NOTES.reset(token)


class ScoreOptions(TypedDict):
    channel_dim: ChannelDim
    batch_size: int | None
    reduction: Reduction


class SampleMetric(GuardedMetric):
    """The base of metrics with a score per sample: call :meth:`record` from ``update``.

    Args:
        batch_size: The most rows scored at once. ``None`` picks a bound.
        channel_dim: The axis to average over, or ``None`` for none. ``"auto"`` finds it in images and volumes,
            and in a callback takes it from the model.
        reduction: ``"mean"`` and ``"sum"`` take constant memory. ``"none"`` keeps every score.
        nan_strategy: A sample without a score makes the result NaN, with a warning (``"propagate"``),
            or is left out (``"ignore"``).
        kwargs: Passed to ``torchmetrics.Metric``.
    """

    _settings: tuple[str, ...] = ("channel_dim",)
    _nan_causes = "NaN or inf attributions, or no real feature"
    total: Tensor
    num_scored: Tensor
    num_nan: Tensor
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
        check_choice("reduction", reduction, get_args(Reduction))
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.channel_dim, self.reduction = channel_dim, reduction
        if reduction == "none":
            self.add_state("scores", [], "cat")
        else:
            self.add_state("total", torch.zeros(DIGITS, dtype=torch.long), "sum")
            self.add_state("num_scored", torch.tensor(0), "sum")
            self.add_state("num_nan", torch.tensor(0), "sum")

    @property
    def reads_sign(self) -> bool:
        """Whether negating the attributions can change a score."""
        return True

    @property
    def options(self) -> ScoreOptions:
        """The keywords that make a functional twin return a score per sample with these settings."""
        own = self.channel_dim
        is_open = "auto" in own if isinstance(own, tuple) else own == "auto"
        found = _NOTES.get().channel_dim
        channel_dim = found if is_open and found != "auto" else own
        return {"channel_dim": channel_dim, "batch_size": self.batch_size, "reduction": "none"}

    def record(self, scores: Tensor) -> None:
        """Add ``(B,)`` scores, NaN where a sample has none."""
        if scores.ndim != 1:
            raise ValueError(f"Expected a score per sample, of shape (B,), got {tuple(scores.shape)}.")
        scores, counted = self._here(scores.detach().float()), _NOTES.get().counted
        if self.reduction == "none":
            self.scores.append(scores if counted is None else scores[counted.to(self.device)])
            return
        finite = scores.abs() < torch.inf
        scored, invalid = finite, ~finite
        if counted is not None:
            scored, invalid = scored & counted.to(self.device), invalid & counted.to(self.device)
        # Out of place: after a reset in inference mode, the old tensors are read-only.
        self.total = self.total + exact_sum(scores.where(scored, 0))
        self.num_scored = self.num_scored + scored.sum()
        self.num_nan = self.num_nan + invalid.sum()

    def keeping_scores(self) -> Self:
        """An empty copy that keeps every score, for :meth:`local_scores`."""
        other = deepcopy(self)
        other.reduction = "none"
        other.add_state("scores", [], "cat")
        other.reset()
        return other

    def local_scores(self) -> Tensor:
        """This rank's scores as they were recorded."""
        raise_first(self._faults)
        return dim_zero_cat(self.scores) if len(self.scores) else self._result([])

    def compute(self) -> Tensor:
        """The mean, the sum or all of the scores so far, over every rank."""
        if self.reduction == "none":
            scores = dim_zero_cat(self.scores) if len(self.scores) else self._result([])
            finite = scores.isfinite()
            self._propagates(int((~finite).sum()), len(scores))
            return scores[finite] if self.nan_strategy == "ignore" else scores
        scored, invalid = int(self.num_scored), int(self.num_nan)
        divisor = scored if self.reduction == "mean" else 1
        if self._propagates(invalid, scored + invalid) or not divisor:
            return self._result(math.nan)
        return self._result(float(from_digits(self.total.tolist()) / divisor))

    def _result(self, value: float | list[float]) -> Tensor:
        return torch.tensor(value, dtype=torch.float64).float().to(self.device)

    def _propagates(self, invalid: int, seen: int) -> bool:
        if not invalid or self.nan_strategy == "ignore":
            return False
        warnings.warn(
            f"{type(self).__name__} is NaN for {invalid} of {seen} samples ({self._nan_causes}). "
            "`nan_strategy='ignore'` leaves them out.",
            stacklevel=2,
        )
        return True
