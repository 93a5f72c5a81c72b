"""The base of the metrics that run a model."""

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
    """Refers to a model without owning it. An evaluator brings its own."""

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
        """Which side of a single output is followed is for its experiments to ask."""
        return False

    @property
    def model(self) -> Model | None:
        return self._model.get()

    def _forget_model(self) -> None:
        self._model.unbind()
        self._num_seen = 0

    def _add_scores(
        self, bound: BoundModel, inputs: Inputs, labels: Labels | None, mask: object, score: Callable[[Request], Tensor]
    ) -> None:
        """Score a batch whose samples are numbered on from the last one's, and record the scores."""
        with bound.tasks.rolling_back_on_error():
            batch = bound.prepare_batch(inputs, labels, mask)
            batch = batch.starting_at(self._num_seen, batch.size or 1)
            scores = score(Request(bound, batch, self.features, self.seed or 0))
        self.record(scores)
        self._num_seen += len(scores)

    def _bind(self, model: Model | None, forward: Forward | None, **options: Any) -> BoundModel:
        """Its own model, or else the given one."""
        model = model if self.model is None else self.model
        if model is None:
            raise ValueError(f"Outside `evaluate` and the callback, a model is needed: `{type(self).__name__}(model)`.")
        return self._model.bind(model, forward=self._forward.get() or forward, **options)

    def _has_other_model(self, evaluators: BoundModel) -> bool:
        """Whether it was given another model than the evaluator's, or another way to call it."""
        return self._forward.get() is not None or (
            self.model is not None and unwrap(self.model) is not evaluators.model
        )

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        model, batch = explained.model, explained.batch
        if self._has_other_model(model):
            own = self._bind(
                model.model, None, batch_size=self.batch_size or model.batch_size, tokenizer=model.tokenizer
            )
            model = replace(own, precision=model.precision, hints=model.hints)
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

    def _check_task_fits(self, own: Task, explained: ExplainedBatch) -> None:
        """A metric's task holds for that metric alone, so it cannot change what is explained for all."""
        runs, batch = explained.task, explained.batch
        changes_side = isinstance(batch.target, str) and own.has_two_sides != runs.has_two_sides
        if own.name != runs.name and (runs.source == "user" or changes_side or batch.follows_positions):
            raise ValueError(
                f'{type(self).__name__} has `task="{self.task}"`, which the batch was not explained for. Pass `task` '
                "to `evaluate` or the callback, where it holds for every metric."
            )
