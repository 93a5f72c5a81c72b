"""The base class of metrics that run an explainer again."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Flags, Inputs, Labels, Layer, Model
from explainmetrics.explainer_registry import Method, explained_layer, make_explainer
from explainmetrics.explainers.base import Explainer
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.given import CANNOT_EXPLAIN_AGAIN
from explainmetrics.functional.reexplaining import explain_and_score
from explainmetrics.metrics.kwargs import ModelMetricKwargs
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.layers import layer_names
from explainmetrics.model.task import TaskHints


class ExplainerMetric(ModelMetric):
    """Base class for the robustness and randomisation metrics, which explain a batch more than once.

    With :func:`~explainmetrics.evaluate` or the callback, omit the first four arguments: they are supplied for you.

    Args:
        model: A module or function, which is kept out of the metric's ``state_dict``.
        explainer: An explainer's name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        layer: Explain at this layer's output.
        attribute_kwargs: Keyword arguments for the explainer.
        kwargs: ``task``, ``forward``, ``features`` and ``seed``, which default to the evaluator's, and the options
            of :class:`SampleMetric`.
    """

    _settings: tuple[str, ...] = (*ModelMetric._settings, "explainer", "layer", "attribute_kwargs")
    tested_against_chance = False  # they compute new maps, so displacing the given ones tests nothing

    @takes_options_of(ModelMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        explainer: Method | None = None,
        *,
        layer: Layer | None = None,
        attribute_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Unpack[ModelMetricKwargs],
    ) -> None:
        super().__init__(model, **kwargs)
        self.layer = None if layer is None or model is None else layer_names(owner(model), [layer])[0]
        self.attribute_kwargs = dict(attribute_kwargs or {})
        self._shared = _Shared(explainer)
        if explainer is not None:
            self._check_can_explain(make_explainer(explainer, self.attribute_kwargs))
        elif layer is not None or attribute_kwargs:
            raise ValueError("`layer` and `attribute_kwargs` belong to an `explainer`. Pass them together with it.")

    @property
    def explainer(self) -> Method | None:
        return self._shared.explainer

    @abstractmethod
    def score(self, explained: ExplainedBatch) -> Tensor:
        """Return the batch's ``(B,)`` scores."""

    def update(self, inputs: Inputs, labels: Labels | None = None, mask: Flags | None = None) -> None:  # type: ignore[override]
        """Explain a batch for its ``(B,)`` ``labels``, or else for the predictions, and add its scores."""
        if self.model is None or self.explainer is None:
            raise ValueError(
                f"Outside `evaluate` and the callback, this metric needs a model and an explainer, "
                f"as in `{type(self).__name__}(model, 'saliency')`."
            )
        explainer = make_explainer(self.explainer, self.attribute_kwargs)
        layer = explained_layer(explainer, self.model, self.layer)
        bound = self._bind(None, None, layer=layer, hints=TaskHints(self.task), batch_size=self.batch_size)
        score = partial(explain_and_score, self.score, explainer, channel_dim=self.channel_dim)
        self._add_scores(bound, inputs, labels, mask, score)

    def _with_own_options(self, explained: ExplainedBatch) -> ExplainedBatch:
        if self.explainer is not None or self.features is not None or self._has_other_model(explained.model):
            raise ValueError(
                f"`evaluate` and the callback score their own model and explainer. Pass `{type(self).__name__}()` "
                "without a model, an explainer, `forward` or `features`."
            )
        self._check_can_explain(explained.explainer)
        return super()._with_own_options(explained)

    def _check_can_explain(self, explainer: Explainer | None) -> None:
        if explainer is not None and not explainer.can_explain_again:
            raise ValueError(
                f"{type(self).__name__} has no score: {CANNOT_EXPLAIN_AGAIN}. Pass the explainer that made them."
            )

    def _add(self, explained: ExplainedBatch) -> None:
        self._record(torch.cat([self.score(piece) for piece in explained.pieces(self.batch_size)]), explained.counted)


class _Shared(NamedTuple):
    """A wrapper that deep copies of the metric share, because an explainer may refer to the live model."""

    explainer: Method | None

    def __deepcopy__(self, memo: object) -> "_Shared":
        return self
