"""The base of the metrics that run a model."""

from typing import Any

from explainmetrics.core.checks import check_count
from explainmetrics.core.types import FeatureNames, Forward, Layer, Model
from explainmetrics.explainers.base import ExplainedBatch
from explainmetrics.metrics.model_reference import ModelReference
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import unwrap
from explainmetrics.model.task import Clues, TaskOption, check_task


class ModelMetric(SampleMetric):
    """Refers to a model without owning it. An evaluator calls ``update_explained``, which brings its own."""

    _settings: tuple[str, ...] = ("channel_dim", "features", "seed", "task")
    _nan_causes = "NaN or inf in the attributions or the model's output, no label, or no real feature"

    def __init__(
        self,
        model: Model | None = None,
        *,
        forward: Forward | None = None,
        features: FeatureNames | None = None,
        task: TaskOption = "auto",
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_task(task)
        self.task = task
        self.features, self.seed = features, None if seed is None else check_count("seed", seed, 0)
        self._model, self._forward = ModelReference(model), ModelReference(forward)

    @property
    def reads_sign(self) -> bool:
        return False

    @property
    def model(self) -> Model | None:
        return self._model.get()

    def _bound(
        self, model: Model | None = None, forward: Forward | None = None, layer: Layer | None = None
    ) -> BoundModel:
        """Its own model, or else the given one."""
        model = model if self.model is None else self.model
        if model is None:
            raise ValueError(f"Outside `evaluate` and the callback, a model is needed: `{type(self).__name__}(model)`.")
        return self._model.bind(model, self._forward.get() or forward, layer=layer, clues=self._clues())

    def _clues(self) -> Clues:
        return Clues(self.task)

    def _bound_beside(self, explained: ExplainedBatch) -> BoundModel:
        """The evaluator's model, unless this metric was given another, or another way to call it."""
        model = explained.model
        is_other = self.model is not None and unwrap(self.model) is not model.model
        if not is_other and self._forward.get() is None:
            return model
        return self._bound(model.model).at_precision(model.precision)
