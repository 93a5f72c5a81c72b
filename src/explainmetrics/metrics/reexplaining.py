"""The base of the metrics that run an explainer again."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from explainmetrics.core.types import Flags, Inputs, Labels, Layer, Model
from explainmetrics.explainers.base import ExplainedBatch
from explainmetrics.explainers.choose import Method, explained_layer, make_explainer
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.layers import layer_names
from explainmetrics.perturbation.reexplaining import ExplainerKeywords, explain_and_score


class ExplainerMetric(ModelMetric):
    """The options and the ``update`` that the robustness and randomisation metrics share.

    For :func:`~explainmetrics.evaluate` and the callback, leave out the first four, which those supply.

    Args:
        model: A module or function, which stays out of the metric's ``state_dict``.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        layer: Explain at this layer's output.
        attribute_kwargs: Keywords for the explainer.
        kwargs: ``forward``, ``features``, ``seed`` (by default the evaluator's, or 0), and the options of
            :class:`SampleMetric`.
    """

    _settings: tuple[str, ...] = (*ModelMetric._settings, "explainer", "layer")

    def __init__(
        self,
        model: Model | None = None,
        explainer: Method | None = None,
        *,
        layer: Layer | None = None,
        attribute_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        self.layer = None if layer is None or model is None else layer_names(owner(model), [layer])[0]
        self.attribute_kwargs = dict(attribute_kwargs or {})
        self._shared = _Shared(explainer)
        if explainer is not None:
            make_explainer(explainer, self.attribute_kwargs)
        elif layer is not None or attribute_kwargs:
            raise ValueError("`layer` and `attribute_kwargs` belong to an `explainer`. Pass them where you pass that.")

    @property
    def explainer(self) -> Method | None:
        return self._shared.explainer

    @abstractmethod
    def _measure(self, explained: ExplainedBatch) -> Tensor:
        """A score per sample."""

    def update(self, inputs: Inputs, labels: Labels | None = None, mask: Flags | None = None) -> None:
        """Explain a batch for its ``labels``, or else for the predictions, and add its scores."""
        if self.model is None or self.explainer is None:
            raise ValueError(
                f"On its own, it needs a model and an explainer, as in `{type(self).__name__}(model, 'saliency')`."
            )
        options = ExplainerKeywords(
            mask=mask,
            channel_dim=self.channel_dim,
            batch_size=self.batch_size,
            features=self.features,
            seed=self.seed or 0,
        )
        explainer = make_explainer(self.explainer, self.attribute_kwargs)
        model = self._bound(layer=explained_layer(explainer, self.model, self.layer))
        self.record(explain_and_score(self._measure, model, explainer, inputs, labels, options))

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Add a batch that an evaluator has explained, with its model and its explainer."""
        if (
            self.explainer is not None
            or self.features is not None
            or self._bound_beside(explained) is not explained.model
        ):
            raise ValueError(
                f"`evaluate` and the callback score their own model and explainer. Pass `{type(self).__name__}()` "
                "without a model, an explainer, `forward` or `features`."
            )
        channel_dim = explained.channel_axes(self.channel_dim)
        with self.updating():
            seed = explained.seed if self.seed is None else self.seed
            scores = self._measure(replace(explained, channel_dim=channel_dim, seed=seed))
            self.record(scores[explained.counted.to(scores.device)])


class _Shared(NamedTuple):
    """An explainer may hold the live model, so copies of the metric share it."""

    explainer: Method | None

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self
