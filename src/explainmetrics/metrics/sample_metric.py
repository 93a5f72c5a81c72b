"""The base class of metrics that give each sample a score, with exact sums in constant memory."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypedDict, get_args

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat
from typing_extensions import Self, Unpack

from explainmetrics.core.checks import check_choice, check_count
from explainmetrics.core.exact_sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.faults import raise_first
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.types import Attributions, ChannelDim, Flags, NanStrategy, Reduction
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.maps import check_channel_dim, reduce
from explainmetrics.data.nested import tensors_in
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.metrics.base import GuardedMetric
from explainmetrics.metrics.kwargs import MetricKwargs


class ScoreOptions(TypedDict):
    """The keyword arguments that a metric passes to its functional counterpart."""

    channel_dim: ChannelDim
    batch_size: int | None
    reduction: Reduction


class SampleMetric(GuardedMetric):
    """Base class for metrics with a score per sample. Subclasses implement :meth:`score`.

    Args:
        batch_size: The maximum number of samples scored at once. ``None`` picks a limit automatically.
        channel_dim: The dimension to average over, or ``None`` for none. ``"auto"`` detects it in images and volumes,
            and in a callback takes it from the model.
        reduction: ``"mean"`` and ``"sum"`` take constant memory. ``"none"`` keeps every score.
        nan_strategy: A sample without a score makes the result NaN, with a warning (``"propagate"``),
            or is left out (``"ignore"``).
        kwargs: Passed to ``torchmetrics.Metric``.

    Attributes:
        asks: The question that the metric answers, in plain words, as shown on report pages.
        reads_attributions: False if its scores are the same under any explainer, so that no explainer needs to run.
        tested_against_chance: Whether ``evaluate`` compares its scores with the scores of displaced maps (the same
            values, moved to other positions). With ``None`` it does, unless displacing changes no score.
    """

    asks = ""
    reads_attributions = True
    tested_against_chance: bool | None = None

    _settings: tuple[str, ...] = ("channel_dim",)
    nan_causes = "NaN or inf attributions, or no real feature"
    model_axes: ChannelDim = "auto"  # the model's channel_dim, set while an evaluator calls a user-defined `update`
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
        **kwargs: Unpack[MetricKwargs],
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
    def takes_explained_batch(self) -> bool:
        """Whether evaluators can call :meth:`score` directly. False if that would bypass a subclass's ``update``."""
        return "score" in next(vars(kind) for kind in type(self).__mro__ if {"score", "update"} & vars(kind).keys())

    @property
    def options(self) -> ScoreOptions:
        """A dict of keyword arguments that make a functional metric return ``(B,)`` scores, for a custom ``update``."""
        configured = self.channel_dim
        is_auto = "auto" in configured if isinstance(configured, tuple) else configured == "auto"
        channel_dim = self.model_axes if is_auto and self.model_axes != "auto" else configured
        return {"channel_dim": channel_dim, "batch_size": self.batch_size, "reduction": "none"}

    def score(self, explained: ExplainedBatch) -> Tensor:
        """Return the batch's ``(B,)`` scores, with NaN for a sample that has none.

        ``update``, ``evaluate`` and the callbacks all call this.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `score(self, explained)`.")

    def update(self, attributions: Attributions, mask: Flags | None = None) -> None:
        """Add a batch of maps, ``(B, ...)``. ``mask`` is false at padding."""
        self._add(ExplainedBatch.of(attributions, mask=mask, channel_dim=self.options["channel_dim"]))

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Add a batch and return its value: a scalar tensor, or a score per sample with ``reduction="none"``.

        If the metric ``is_differentiable``, gradients flow from the value to the attributions.
        """
        wants_graph = self.is_differentiable and torch.is_grad_enabled()
        if not wants_graph or not any(x.requires_grad for x in tensors_in((args, kwargs))):
            return super().forward(*args, **kwargs)
        vars(self)["_attached"] = attached = list[Tensor]()
        try:
            value = super().forward(*args, **kwargs)
        finally:
            del vars(self)["_attached"]
        if not attached:  # a subclass overrides `update`
            return value
        scores = attached[-1][attached[-1].isfinite()] if self.nan_strategy == "ignore" else attached[-1]
        differentiable = reduce(scores, self.reduction).to(value)
        return value + (differentiable - differentiable.detach()).nan_to_num().reshape(value.shape)

    @contextmanager
    def _capture_scores(self, counted: Tensor) -> Iterator[list[Tensor]]:
        """Yield a list that holds, after the block, the ``(B,)`` scores recorded in it, with NaN at uncounted rows.

        The list is left empty unless the block recorded a score for every row, or for every ``counted`` row.
        """
        captured: list[Tensor] = []
        vars(self)["_noted"] = captured
        try:
            yield captured
        finally:
            del vars(self)["_noted"]
        if captured:
            scores = torch.cat(captured)
            counted = counted.to(scores.device)
            captured.clear()
            if len(scores) == len(counted):
                captured.append(scores.where(counted, torch.nan))
            elif len(scores) == counted.sum():  # a user-defined `update` gets only the counted rows
                captured.append(scores.new_full(counted.shape, torch.nan).masked_scatter_(counted, scores))

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Add a batch that an evaluator has explained."""
        with self.updating():
            self._add(self._with_own_options(explained))

    def record(self, scores: Tensor) -> None:
        """Add ``(B,)`` scores, NaN where a sample has none."""
        self._record(scores, None)

    def _with_own_channel_dim(self, explained: ExplainedBatch) -> ExplainedBatch:
        """Return an evaluator's batch with this metric's ``channel_dim``, unless that is ``"auto"``."""
        return explained if self.channel_dim == "auto" else replace(explained, axes=self.channel_dim)

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        """Return an evaluator's batch with this metric's options in place of the evaluator's."""
        return self._with_own_channel_dim(explained)

    def _score_range(self, explained: ExplainedBatch) -> tuple[float | None, float | None]:
        """Return the lowest and the highest score that this batch's model can get, or None where there is no bound."""
        return self.plot_lower_bound, self.plot_upper_bound

    def _keywords(self, explained: ExplainedBatch) -> dict[str, Any]:
        """Return the keyword arguments for a functional metric that needs no model."""
        return {**self.options, "mask": explained.mask, "channel_dim": explained.channel_dim}

    def _add(self, explained: ExplainedBatch) -> None:
        """Score a batch and record the scores, keeping their autograd graph if ``forward`` needs it."""
        attached = vars(self).get("_attached")
        with torch.enable_grad() if attached is not None else nullcontext():
            scores = self.score(explained)
        self._record(scores, explained.counted)
        if attached is not None:
            attached.append(scores)

    def _record(self, scores: Tensor, counted: Tensor | None) -> None:
        """Add the scores of the ``counted`` rows to the state. Selecting the rows beforehand would sync the device."""
        scores = as_tensor(scores, "scores")
        if scores.ndim != 1 or (counted is not None and len(scores) != len(counted)):
            raise ValueError(f"Expected a score per sample, of shape (B,), got {tuple(scores.shape)}.")
        scores = self._to_own_device(scores.detach().float())
        vars(self).get("_noted", []).append(scores)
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

    def settings_of_scores(self) -> dict[str, object]:
        """Return the options that the scores depend on, by name."""
        init_names = [name for name in parameter_names(type(self).__init__) if name in vars(self)]  # set by a subclass
        skipped = ("batch_size", "reduction")
        return {
            name: getattr(self, name) for name in (*self._settings, *init_names, "nan_strategy") if name not in skipped
        }

    def _merge_settings(self) -> dict[str, object]:
        return super()._merge_settings() | {"reduction": self.reduction == "none"}  # a mean and a sum have one state

    def _per_sample_copy(self) -> Self:
        """Return an empty copy of the metric that keeps every score, for :meth:`local_scores`."""
        settings = (getattr(self, name) for name in self._settings)  # not copied: they may be as large as the data
        other = deepcopy(self, {id(value): value for value in settings if not callable(value)})
        other.reduction = "none"
        other.add_state("scores", [], "cat")
        other.reset()
        return other

    def local_scores(self) -> Tensor:
        """Return this rank's ``(N,)`` scores in the order recorded, without syncing. Needs ``reduction="none"``."""
        raise_first(self._faults)
        return dim_zero_cat(self.scores) if len(self.scores) else self._result([])

    def compute(self) -> Tensor:
        """Return the mean or sum of the scores so far as a scalar tensor, over all ranks.

        With ``reduction="none"``, return the ``(N,)`` scores themselves.
        """
        if self.reduction == "none":
            scores = dim_zero_cat(self.scores) if len(self.scores) else self._result([])
            finite = scores.isfinite()
            self._propagates_nan(int((~finite).sum()), len(scores))
            return scores[finite] if self.nan_strategy == "ignore" else scores
        scored, invalid = int(self.num_scored), int(self.num_nan)
        divisor = scored if self.reduction == "mean" else 1
        if self._propagates_nan(invalid, scored + invalid) or not divisor:
            return self._result(math.nan)
        return self._result(float(from_digits(self.total.tolist()) / divisor))

    def _result(self, value: float | list[float]) -> Tensor:
        """Return ``value`` as a float32 tensor on this metric's device."""
        return torch.tensor(value, dtype=torch.float64).float().to(self.device)

    def _propagates_nan(self, invalid: int, num_samples: int) -> bool:
        """Return whether samples without a score make the result NaN, and warn if they do."""
        if not invalid or self.nan_strategy == "ignore":
            return False
        warnings.warn(
            f"{type(self).__name__} is NaN for {invalid} of {num_samples} samples ({self.nan_causes}). "
            "`nan_strategy='ignore'` leaves them out.",
            stacklevel=2,
        )
        return True
