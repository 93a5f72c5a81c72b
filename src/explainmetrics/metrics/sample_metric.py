"""The exact, constant-memory state of any metric that gives each sample a score."""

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
    channel_dim: ChannelDim
    batch_size: int | None
    reduction: Reduction


class SampleMetric(GuardedMetric):
    """The base of metrics with a score per sample: write :meth:`score`.

    Args:
        batch_size: The most rows scored at once. ``None`` picks a bound.
        channel_dim: The axis to average over, or ``None`` for none. ``"auto"`` finds it in images and volumes,
            and in a callback takes it from the model.
        reduction: ``"mean"`` and ``"sum"`` take constant memory. ``"none"`` keeps every score.
        nan_strategy: A sample without a score makes the result NaN, with a warning (``"propagate"``),
            or is left out (``"ignore"``).
        kwargs: Passed to ``torchmetrics.Metric``.

    Attributes:
        asks: Its question in plain words, for the readers of a page.
        reads_attributions: False if its scores are the same under any explainer, so that none needs to run.
        tested_against_chance: Whether ``evaluate`` compares its scores with those of the same maps displaced. With
            ``None`` it does, unless that changes no score.
    """

    asks = ""
    reads_attributions = True
    tested_against_chance: bool | None = None

    _settings: tuple[str, ...] = ("channel_dim",)
    nan_causes = "NaN or inf attributions, or no real feature"
    model_axes: ChannelDim = "auto"  # lent by an evaluator, while it calls an `update` that is not ours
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
        """False for a subclass with an ``update`` of its own, which :meth:`score` would go round."""
        return "score" in next(vars(kind) for kind in type(self).__mro__ if {"score", "update"} & vars(kind).keys())

    @property
    def options(self) -> ScoreOptions:
        """In an ``update`` of your own, the keywords that make a function return a score per sample."""
        own = self.channel_dim
        is_open = "auto" in own if isinstance(own, tuple) else own == "auto"
        channel_dim = self.model_axes if is_open and self.model_axes != "auto" else own
        return {"channel_dim": channel_dim, "batch_size": self.batch_size, "reduction": "none"}

    def score(self, explained: ExplainedBatch) -> Tensor:
        """``(B,)`` scores, NaN where a sample has none. ``update``, ``evaluate`` and the callbacks all call this."""
        raise NotImplementedError(f"{type(self).__name__} must define `score(self, explained)`.")

    def update(self, attributions: Attributions, mask: Flags | None = None) -> None:
        """Add a batch of maps, ``(B, ...)``. ``mask`` is true at real features."""
        self._add(ExplainedBatch.of(attributions, mask=mask, channel_dim=self.options["channel_dim"]))

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Add a batch and return its value, which has the attributions' graph if the metric ``is_differentiable``."""
        wants_graph = self.is_differentiable and torch.is_grad_enabled()
        if not wants_graph or not any(x.requires_grad for x in tensors_in((args, kwargs))):
            return super().forward(*args, **kwargs)
        vars(self)["_attached"] = attached = list[Tensor]()
        try:
            value = super().forward(*args, **kwargs)
        finally:
            del vars(self)["_attached"]
        if not attached:  # a subclass has an `update` of its own
            return value
        scores = attached[-1][attached[-1].isfinite()] if self.nan_strategy == "ignore" else attached[-1]
        own = reduce(scores, self.reduction).to(value)
        return value + (own - own.detach()).nan_to_num().reshape(value.shape)

    @contextmanager
    def _capture_scores(self, counted: Tensor) -> Iterator[list[Tensor]]:
        """After the block, the list holds its batch's ``(B,)`` scores, if it recorded one for each ``counted`` row."""
        noted: list[Tensor] = []
        vars(self)["_noted"] = noted
        try:
            yield noted
        finally:
            del vars(self)["_noted"]
        if noted:
            scores = torch.cat(noted)
            counted = counted.to(scores.device)
            noted.clear()
            if len(scores) == len(counted):
                noted.append(scores.where(counted, torch.nan))
            elif len(scores) == counted.sum():  # an `update` of the user's gets only those rows
                noted.append(scores.new_full(counted.shape, torch.nan).masked_scatter_(counted, scores))

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Add a batch that an evaluator has explained."""
        with self.updating():
            self._add(self._with_own_options(explained))

    def record(self, scores: Tensor) -> None:
        """Add ``(B,)`` scores, NaN where a sample has none."""
        self._record(scores, None)

    def _with_own_channel_dim(self, explained: ExplainedBatch) -> ExplainedBatch:
        """An evaluator's batch with this metric's ``channel_dim``, if it has one."""
        return explained if self.channel_dim == "auto" else replace(explained, axes=self.channel_dim)

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        return self._with_own_channel_dim(explained)

    def _keywords(self, explained: ExplainedBatch) -> dict[str, Any]:
        """For a functional twin that takes only maps."""
        return {**self.options, "mask": explained.mask, "channel_dim": explained.channel_dim}

    def _add(self, explained: ExplainedBatch) -> None:
        attached = vars(self).get("_attached")
        with torch.enable_grad() if attached is not None else nullcontext():
            scores = self.score(explained)
        self._record(scores, explained.counted)
        if attached is not None:
            attached.append(scores)

    def _record(self, scores: Tensor, counted: Tensor | None) -> None:
        """Only the ``counted`` rows. Taking those out beforehand would wait for the device."""
        scores = as_tensor(scores, "scores")
        if scores.ndim != 1 or (counted is not None and len(scores) != len(counted)):
            raise ValueError(f"Expected a score per sample, of shape (B,), got {tuple(scores.shape)}.")
        scores = self._here(scores.detach().float())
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
        """The options that its scores depend on."""
        own = [name for name in parameter_names(type(self).__init__) if name in vars(self)]  # a subclass's
        skipped = ("batch_size", "reduction")
        return {name: getattr(self, name) for name in (*self._settings, *own, "nan_strategy") if name not in skipped}

    def _per_sample_copy(self) -> Self:
        """An empty copy that keeps every score, for :meth:`local_scores`."""
        settings = (getattr(self, name) for name in self._settings)  # they may be as large as the data
        other = deepcopy(self, {id(value): value for value in settings if not callable(value)})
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
            f"{type(self).__name__} is NaN for {invalid} of {seen} samples ({self.nan_causes}). "
            "`nan_strategy='ignore'` leaves them out.",
            stacklevel=2,
        )
        return True
