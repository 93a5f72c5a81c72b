"""Base classes for metrics that perturb a model's inputs according to their attributions."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, get_args

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.exact_sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Attributions, Flags, Forward, Inputs, Labels, Model
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.labels import indices_on
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.given import explained_from_attributions
from explainmetrics.functional.faithfulness import Steps, area, curve, step_fractions
from explainmetrics.metrics.kwargs import ModelMetricKwargs, RemovalMetricKwargs, SteppedMetricKwargs
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.model.task import Activation, TaskHints, TaskName, check_activation
from explainmetrics.perturbation.baselines import Baseline
from explainmetrics.perturbation.experiment import Experiment, Removal, run_experiments
from explainmetrics.perturbation.units import Segments
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.maps import plot_perturbation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TASKS = get_args(TaskName)
_MIXED_TASKS = "The labels of different ranks, or of merged metrics, showed different tasks. Pass `task` to the metric."


class RemovalMetric(ModelMetric):
    """Base class for metrics that remove features. Subclasses implement :meth:`measure`.

    :func:`~explainmetrics.functional.perturbation_curves` describes each option in full.

    Args:
        model: A module or function, which is kept out of the metric's ``state_dict``.
        baseline: The value that replaces a removed feature: a number, a tensor, a function of the inputs, or
            ``"impute"``. The default is 0, and for token ids their padding id, or the tokenizer's blank token if
            padding would disturb the rest of the text.
        segments: Groups of features that are removed together: a patch size, a tuple with one for each dimension, or
            an id per feature.
        activation: ``"auto"`` measures the class's probability, or a regression's output. ``None`` measures raw
            outputs.
        kwargs: ``task``, ``forward``, ``features`` and ``seed``, which default to the evaluator's, and the options
            of :class:`SampleMetric`.
    """

    _settings: tuple[str, ...] = (*ModelMetric._settings, "baseline", "segments", "activation")
    tested_against_chance = True
    _range_for_probabilities: tuple[float, float] | None = None
    _unsaved = (*ModelMetric._unsaved, "tasks")
    tasks: Tensor  # a flag per task inferred from labels; synced, since each rank sees only its own labels

    @takes_options_of(ModelMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        *,
        baseline: Baseline = None,
        segments: Segments = None,
        activation: Activation = "auto",
        **kwargs: Unpack[ModelMetricKwargs],
    ) -> None:
        super().__init__(model, **kwargs)
        check_activation(activation)
        is_values = not (baseline is None or callable(baseline) or isinstance(baseline, tuple | str))
        is_values = is_values and not hasattr(baseline, "iloc")  # pandas objects are matched by column name
        self.baseline = as_tensor(baseline, "baseline").detach() if is_values else baseline
        self.segments, self.activation = segments, activation
        self.add_state("tasks", torch.zeros(len(_TASKS), dtype=torch.long), "max")

    @abstractmethod
    def measure(self, experiment: Experiment) -> Tensor:
        """Return ``(B,)`` scores. A sample without a valid map or a class gets NaN, whatever this returns."""

    def score(self, explained: ExplainedBatch) -> Tensor:
        return run_experiments(explained, self._removal, self.measure, (), self.batch_size)

    def update(  # type: ignore[override]
        self,
        attributions: Attributions,
        inputs: Inputs,
        labels: Labels | None = None,
        mask: Flags | None = None,
        *,
        model: Model | None = None,
        forward: Forward | None = None,
        keep: Tensor | None = None,
    ) -> None:
        """Add a batch: ``(B, ...)`` attributions shaped like the ``inputs``, and the ``(B,)`` explained classes.

        Without ``labels``, the predicted classes are used. ``mask`` is true at real features and false at padding.

        ``model`` and ``forward`` are used if the metric has none. ``keep`` is a ``(B,)`` mask of the samples to count.
        The others still go through the model, so that all ranks of a sharded model run the same forward passes.
        """
        bound = self._bind(
            model, forward, hints=TaskHints.of_options(self.task, self.activation), batch_size=self.batch_size
        )
        with bound.tasks.rolling_back_on_error():
            request = Request(bound, bound.prepare_batch(inputs, labels), self.features, self.seed or 0)
            self._add(replace(explained_from_attributions(attributions, request, mask, self.channel_dim), counted=keep))
        names = [task.name for task in bound.tasks.inferred() if task.is_single or self.activation == "auto"]
        self.tasks = self.tasks | indices_on(self.device, tuple(int(name in names) for name in _TASKS))

    def compute(self) -> Tensor:
        self._faults[_MIXED_TASKS] = self.tasks.sum() > 1
        return super().compute()

    @property
    def _removal(self) -> Removal:
        return Removal(self.baseline, self.segments, self.activation)

    def _score_range(self, explained: ExplainedBatch) -> tuple[float | None, float | None]:
        if self._range_for_probabilities is not None and explained.follows_probability(self.activation):
            return self._range_for_probabilities
        return super()._score_range(explained)

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        _check_has_positions(explained)
        return super()._with_own_options(explained)


def _check_has_positions(explained: ExplainedBatch) -> None:
    """Raise if the maps are of a flat hidden layer. Its units are not input columns, even if it is as wide."""
    for name in explained.model.layers:
        site = explained.facts.sites[name]
        if site.ndim == 2 and explained.maps[0].ndim == 2:
            raise ValueError(
                f"Features are removed from the inputs, and the units of {site.what} have no place among them. "
                "Leave `layer` out, or choose one with positions, such as a feature map or the embeddings."
            )


class SteppedMetric(RemovalMetric):
    """Base class for metrics that remove or restore features in order of attribution, in ``steps``."""

    _settings = (*RemovalMetric._settings, "steps")
    compares_across_models = False  # the area under a probability curve is small for any unconfident model
    _range_for_probabilities = (-1.0, 1.0)

    @takes_options_of(RemovalMetric.__init__)
    def __init__(self, model: Model | None = None, *, steps: Steps = 10, **kwargs: Unpack[RemovalMetricKwargs]) -> None:
        super().__init__(model, **kwargs)
        step_fractions(steps)
        self.steps = steps


class CurveMetric(SteppedMetric):
    """Base class for metrics that score the area under a perturbation curve, and also keep the mean curve."""

    _insert: bool
    _range_for_probabilities = (0.0, 1.0)
    _curves: Tensor | None = None  # the curves of the most recently scored batch

    curve_total: Tensor
    num_curves: Tensor
    num_nan_curves: Tensor

    @takes_options_of(SteppedMetric.__init__)
    def __init__(self, model: Model | None = None, **kwargs: Unpack[SteppedMetricKwargs]) -> None:
        super().__init__(model, **kwargs)
        self.add_state("curve_total", torch.zeros(len(step_fractions(self.steps)), DIGITS, dtype=torch.long), "sum")
        self.add_state("num_curves", torch.tensor(0), "sum")
        self.add_state("num_nan_curves", torch.tensor(0), "sum")

    def measure(self, experiment: Experiment) -> Tensor:
        return curve(experiment, self.steps, insert=self._insert)

    def score(self, explained: ExplainedBatch) -> Tensor:
        shape = (len(self.curve_total),)
        self._curves = run_experiments(explained, self._removal, self.measure, shape, self.batch_size).float()
        return area(self._curves, self.steps)

    def _add(self, explained: ExplainedBatch) -> None:
        self._curves = None
        super()._add(explained)
        self._add_curves(explained.counted)

    def _add_curves(self, counted: Tensor | None) -> None:
        if self._curves is None:  # a subclass's `score` computed no curves
            return
        curves, self._curves = self._to_own_device(self._curves), None
        curves = curves if counted is None else curves[counted.to(self.device)]
        finite = curves.isfinite().all(1)
        self.curve_total = self.curve_total + exact_sum(curves.where(finite[:, None], 0))
        self.num_curves = self.num_curves + finite.sum()
        self.num_nan_curves = self.num_nan_curves + (~finite).sum()

    def curve(self) -> Tensor:
        """Return the mean curve over all ranks, of shape ``(n_steps + 1,)``. Its first point is before any step.

        Call it on every rank, like ``compute``.
        """
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            sums, count, invalid = self.curve_total.tolist(), int(self.num_curves), int(self.num_nan_curves)
        if not count or (invalid and self.nan_strategy == "propagate"):
            return self._result([math.nan] * len(sums))
        return self._result([float(from_digits(digits) / count) for digits in sums])

    def plot_curve(self, curve: Tensor | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot a mean curve, by default the current one, and return the figure and axes.

        Pass the same ``ax`` to two metrics to compare them.
        """
        curve = self.curve() if curve is None else curve
        label = f"{type(self).__name__}, area {float(area(curve[None], self.steps)):.3f}"
        shares = [float(share) for share in step_fractions(self.steps)]
        return plot_perturbation(shares, curve.numpy(force=True), label, self.activation is not None, ax)
