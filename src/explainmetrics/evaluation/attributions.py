"""Explaining batches, and scoring the explanations with several metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor
from torchmetrics import Metric

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import ChannelDim, FeatureNames, Layer, TargetRule
from explainmetrics.data.batch import Batch
from explainmetrics.data.maps import check_channel_dim
from explainmetrics.evaluation.extremes import Extremes
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator, ReadingKwargs, ReadingOptions
from explainmetrics.evaluation.named_arguments import update_argument_names, updater_for
from explainmetrics.evaluation.pictures import Names
from explainmetrics.explainer_registry import explained_layer
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.controls import EdgeExplainer
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.no_maps import NoMaps
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.metrics.base import GuardedMetric
from explainmetrics.metrics.concentration import Sparseness
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.description import DescriptionRow, conclusions, summary
from explainmetrics.model.layout import check_special_tokens
from explainmetrics.model.task import check_target_rule


class AttributionKwargs(ReadingKwargs, total=False):
    """The fields of :class:`AttributionOptions` as keyword arguments."""

    target: TargetRule
    features: FeatureNames | None
    channel_dim: ChannelDim
    ignore_special_tokens: bool
    column_names: Sequence[str] | None
    class_names: Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class AttributionOptions(ReadingOptions):
    """What to explain in each batch. :func:`evaluate` describes each option."""

    target: TargetRule = "label"
    features: FeatureNames | None = None
    channel_dim: ChannelDim = "auto"
    ignore_special_tokens: bool = False
    column_names: Sequence[str] | None = None
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_target_rule(self.target)
        check_channel_dim(self.channel_dim)

    @property
    def names(self) -> Names:
        """The tokenizer, column names and class names that label the example pictures."""
        return Names(self.tokenizer, _names_as_list(self.column_names), _names_as_list(self.class_names))


def _names_as_list(names: Sequence[str] | None) -> list[str] | None:
    """Return the names as a list. Also accept a mapping from index to name, such as a config's ``id2label``."""
    if isinstance(names, Mapping):
        if {str(key) for key in names} != {str(number) for number in range(len(names))}:
            raise ValueError(f"A mapping of names needs the keys 0 to {len(names) - 1}. Or pass the names as a list.")
        return [str(names[key]) for key in sorted(names, key=int)]
    return None if names is None else [str(name) for name in names]


class Explaining:
    """The state of one explainer during one run.

    Attributes:
        model: The model, hooked at the explained layer. Set by :meth:`start`.
    """

    def __init__(self, explainer: Explainer, layer: Layer | None, options: AttributionOptions) -> None:
        self._explainer, self._layer, self._options = explainer, layer, options
        self._last: Request | None = None

    def start(self, bind: BindLayers) -> None:
        """Resolve the layer to explain, and bind the model to it."""
        layer = explained_layer(self._explainer, bind([]).model, self._layer)
        self.model = bind([] if layer is None else [layer])

    @property
    def layer_of_maps(self) -> str | None:
        """The name of the layer that the maps belong to, or None for maps of the inputs."""
        return None if self._explainer.maps_in_input_space else next(iter(self.model.layers), None)

    def gradient_needs(self) -> list[GradientNeed]:
        """Return the gradients that the explainer can take from a shared backward pass."""
        need = self._explainer.gradient_need(self.model, self._options.features)
        return [] if need is None else [need]

    def explain(self, batch: Batch, cache: PassCache, *, reads_sign: bool) -> ExplainedBatch:
        """Return the batch with its attributions. ``reads_sign`` says whether any metric uses their sign."""
        options = self._options
        request = Request(self.model, batch, options.features, options.seed, cache)
        explained = ExplainedBatch.by(self._explainer, request, reads_sign=reads_sign)
        if options.ignore_special_tokens and not isinstance(self._explainer, EdgeExplainer | NoMaps):
            check_special_tokens(explained.layouts or ())
        self._last = replace(request, cache=PassCache())
        return replace(explained, axes=options.channel_dim, keep_special=not options.ignore_special_tokens)

    def summary(self) -> str | None:
        """Say in one line what was explained. Return None before the first batch."""
        if (request := self._last) is None or not self.model.facts(request.batch).width:
            return None
        return summary(
            self.model, request.batch, request.features, [] if self.layer_of_maps is None else [self.layer_of_maps]
        )

    def conclusions(self) -> list[DescriptionRow]:
        """Return the :func:`describe` rows for this rank's last batch, or an empty list if it had none."""
        if (request := self._last) is None:
            return []
        layers = [] if self.layer_of_maps is None else [self.layer_of_maps]
        model_rows = conclusions(self.model, request.batch, request.features, self._options.channel_dim, layers)
        return [*model_rows, *self._explainer.conclusions(request)]


def need_attributions(metrics: Mapping[str, Metric]) -> bool:
    """Check whether any of the metrics reads attributions."""
    return any(not isinstance(x, SampleMetric) or x.reads_attributions for x in metrics.values())


def metric_needing_regions(metrics: Mapping[str, Metric]) -> str | None:
    """Return ``"Metric 'name'"`` for the first metric that needs regions, for error messages. None if none does."""
    return next(
        (f"Metric {name!r}" for name, x in metrics.items() if "regions" in update_argument_names(name, x)), None
    )


class AttributionEvaluator(Evaluator):
    """An evaluator that explains each batch once and updates all its metrics with the result.

    The given metrics serve the first source (DataLoader), and each further source gets clones of them.

    Attributes:
        extremes: For each source, the best and worst samples under the metric that ``ranked_by`` names. Empty unless
            figures are logged.
    """

    options: AttributionOptions

    def __init__(
        self, metrics: Mapping[str, Metric], explainer: Explainer, layer: Layer | None, options: AttributionOptions
    ) -> None:
        self._explaining, self.options, self.target = Explaining(explainer, layer, options), options, options.target
        self._intakes = [[updater_for(name, metric) for name, metric in metrics.items()]]
        self._reads_sign = any(intake.reads_sign for intake in self._intakes[0])
        self.needs_regions, self.takes_gradients = metric_needing_regions(metrics), need_attributions(metrics)
        self.explains_inputs = self.takes_gradients and layer is None and options.features is None
        self.takes_joined_batches = explainer.explains_rows_alone and all(
            isinstance(x, SampleMetric) and x.takes_explained_batch for x in metrics.values()
        )
        self._has_counted: dict[int, Tensor] = {}
        self.metrics = [dict(metrics)]
        self.extremes: list[Extremes] = []
        self.ranked_by = next((name for name, x in metrics.items() if isinstance(x, SampleMetric)), "sparseness")

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        self._explaining.start(bind)
        self.model = self._explaining.model
        for metric in self.metrics[0].values():
            metric.to(runtime.device).reset()
        self.metrics += [{name: metric.clone() for name, metric in self.metrics[0].items()} for _ in range(sources - 1)]
        self._intakes += [[updater_for(name, metric) for name, metric in clones.items()] for clones in self.metrics[1:]]

    def gradient_needs(self) -> list[GradientNeed]:
        return self._explaining.gradient_needs()

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        explained = self._explaining.explain(batch, cache, reads_sign=self._reads_sign)
        assert explained.counted is not None
        self._has_counted[source] = explained.counted.any() | self._has_counted.get(source, False)
        if not self.extremes:
            self._score(explained, source)
            return
        metric = self.metrics[source].get(self.ranked_by)
        ranking = metric if isinstance(metric, SampleMetric) else Sparseness().to(explained.counted.device)
        with ranking._capture_scores(explained.counted) as captured:
            self._score(explained, source)
            if ranking is not metric:
                ranking.update_explained(explained)
        scores = cache.scores or self.model.run(explained.batch, []).scores
        if captured:
            self.extremes[source].see(
                ranking._with_own_channel_dim(explained), {self.ranked_by: captured[0]}, scores.predicted()
            )

    def _score(self, explained: ExplainedBatch, source: int) -> None:
        with keep_random_state(explained.has_class.device):  # a user's `score` may draw random numbers
            for intake in self._intakes[source]:
                intake.update_explained(explained)

    def summary(self) -> str | None:
        return self._explaining.summary()

    def metrics_of(self, source: int) -> list[Metric]:
        return list(self.metrics[source].values())

    def raise_deferred_errors(self) -> None:
        for metric in (part for metrics in self.metrics for x in metrics.values() for part in x.modules()):
            if isinstance(metric, GuardedMetric):
                metric.raise_deferred_errors()

    def discard(self, source: int) -> None:
        for metric in self.metrics[source].values():
            metric.reset()

    def compute(self, source: int, runtime: Runtime) -> dict[str, object]:
        """Return each metric's result, synced across ranks."""
        results = {}
        for name, metric in self.metrics[source].items():
            runtime.gather(None)  # raises if a rank has failed, since the metric's sync would then hang
            results[name] = metric.compute()
        return results

    def has_counted(self, source: int) -> bool:
        """Check whether this rank had any sample with a class to explain."""
        return bool(self._has_counted.get(source, False))
