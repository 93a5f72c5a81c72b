"""The base class of metrics that run a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_count
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import FeatureNames, Forward, Inputs, Labels, Model
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.metrics.kwargs import SampleMetricKwargs
from explainmetrics.metrics.model_reference import ModelReference
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import unwrap
from explainmetrics.model.task import Task, TaskOption, check_task


class ModelMetric(SampleMetric):
    """Base class for metrics that run a model without owning it. ``evaluate`` and the callbacks can supply theirs.

    Args:
        model: A module or function, which is kept out of the metric's ``state_dict``.
        forward: ``forward(model, inputs)`` or an adapter, for a model that is called in another way. In ``evaluate``
            and the callbacks, this and the next three options default to theirs.
        features: The names or positions of the inputs that are explained. The others stay fixed.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the labels.
        seed: Seeds the metric's random draws.
        kwargs: The options of :class:`SampleMetric`.
    """

    _settings: tuple[str, ...] = ("channel_dim", "features", "seed", "task")
    nan_causes = "NaN or inf in the attributions or the model's output, no label, or no real feature"
    _num_seen = 0  # the next sample's index, which seeds a random edit or explainer

    @takes_options_of(SampleMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        *,
        forward: Forward | None = None,
        features: FeatureNames | None = None,
        task: TaskOption = "auto",
        seed: int | None = None,
        **kwargs: Unpack[SampleMetricKwargs],
    ) -> None:
        super().__init__(**kwargs)
        check_task(task)
        self.task = task
        self.features, self.seed = features, None if seed is None else check_count("seed", seed, 0)
        self._model, self._forward = ModelReference(model), ModelReference(forward)

    @property
    def reads_sign(self) -> bool:
        """False, because the metric's experiments check for themselves which class a single output is read for."""
        return False

    @property
    def model(self) -> Model | None:
        return self._model.get()

    def _merge_settings(self) -> dict[str, object]:
        return super()._merge_settings() | {"forward": self._forward.get()}

    def _forget_model(self) -> None:
        self._model.unbind()
        self._num_seen = 0

    def _add_scores(
        self, bound: BoundModel, inputs: Inputs, labels: Labels | None, mask: object, score: Callable[[Request], Tensor]
    ) -> None:
        """Score a batch and record the scores. Sample indices continue from the previous batch."""
        with bound.tasks.rolling_back_on_error():
            batch = bound.prepare_batch(inputs, labels, mask)
            batch = batch.starting_at(self._num_seen, batch.size or 1)
            scores = score(Request(bound, batch, self.features, self.seed or 0))
        self.record(scores)
        self._num_seen += len(scores)

    def _bind(self, model: Model | None, forward: Forward | None, **options: Any) -> BoundModel:
        """Bind and return the metric's own model, or ``model`` if it has none."""
        model = model if self.model is None else self.model
        if model is None:
            raise ValueError(f"Outside `evaluate` and the callback, a model is needed: `{type(self).__name__}(model)`.")
        return self._model.bind(model, forward=self._forward.get() or forward, **options)

    def _has_other_model(self, evaluator_model: BoundModel) -> bool:
        """Return whether the metric has its own ``forward``, or a model other than the evaluator's."""
        return self._forward.get() is not None or (
            self.model is not None and unwrap(self.model) is not evaluator_model.model
        )

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        model, batch = explained.model, explained.batch
        if self._has_other_model(model):
            own_model = self._bind(
                model.model, None, batch_size=self.batch_size or model.batch_size, tokenizer=model.tokenizer
            )
            model = replace(own_model, precision=model.precision, hints=model.hints)
            batch = model.prepare(batch)
        if self.task != "auto":
            model = replace(model, hints=replace(model.hints, stated=self.task))
            self._check_task_fits(model.task(explained.facts, batch), explained)
        return replace(
            super()._with_own_options(explained),
            bound=model,
            batch=batch,
            features=explained.features if self.features is None else self.features,
            seed=explained.seed if self.seed is None else self.seed,
        )

    def _check_task_fits(self, metric_task: Task, explained: ExplainedBatch) -> None:
        """Raise if the metric's ``task`` conflicts with the task that the batch was explained for.

        A metric's ``task`` applies to that metric alone, so it cannot change the maps that all metrics share.
        """
        run_task, batch = explained.task, explained.batch
        changes_side = (
            isinstance(batch.target, str) and metric_task.is_single_output_binary != run_task.is_single_output_binary
        )
        if metric_task.name != run_task.name and (run_task.source == "user" or changes_side or batch.follows_positions):
            raise ValueError(
                f'{type(self).__name__} has `task="{self.task}"`, which the batch was not explained for. Pass `task` '
                "to `evaluate` or the callback, where it holds for every metric."
            )
