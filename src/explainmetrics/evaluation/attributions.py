"""Explaining batches, and scoring the explanations with several metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchmetrics import Metric

from explainmetrics.core.batch import Batch, read_batch
from explainmetrics.core.maps import check_channel_dim
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import ChannelDim, FeatureNames, Forward, Layer, MaskOf, TargetRule, Unpack
from explainmetrics.evaluation.feeding import feed, reads_sign, wanted
from explainmetrics.explainers.base import ExplainedBatch, Explainer
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import check_special_tokens
from explainmetrics.model.targets import ClassChooser, check_target_rule


@dataclass(frozen=True)
class AttributionOptions:
    """What to explain, and how to read the model and its batches. The callback documents each."""

    target: TargetRule
    features: FeatureNames | None
    channel_dim: ChannelDim
    ignore_special_tokens: bool
    forward: Forward | None
    unpack: Unpack | None
    mask: MaskOf | None

    def __post_init__(self) -> None:
        check_target_rule(self.target)
        check_channel_dim(self.channel_dim)


class AttributionEvaluator:
    """One run over some sources of batches. The given metrics take the first source, and clones take the others."""

    def __init__(
        self, metrics: Mapping[str, Metric], explainer: Explainer, layers: Sequence[Layer], options: AttributionOptions
    ) -> None:
        self._explainer, self._layers, self._options = explainer, layers, options
        self._wanted = {name: wanted(name, metric) for name, metric in metrics.items()}
        self._chooser = ClassChooser(options.target, signs_matter=any(map(reads_sign, metrics.values())))
        self.metrics = [dict(metrics)]

    def read(self, batch: object) -> Batch:
        needed = [name for name, names in self._wanted.items() if "regions" in names]
        read = read_batch(batch, self._options.unpack, self._options.mask, regions=bool(needed))
        if needed and read.regions is None:
            raise ValueError(
                f"Metric {needed[0]!r} needs `regions`, and the batch has none. Add them as its third item or "
                "its 'regions' entry, or have `unpack` return `(inputs, labels, regions)`."
            )
        return read

    def start(self, model: nn.Module, runtime: Runtime, sources: int, first: Batch | None) -> None:
        layers, own_layer = self._layers, self._explainer.own_layer
        if not layers and own_layer is not None and own_layer in model.modules():
            layers = [own_layer]
        self._runtime = runtime
        self._model = BoundModel(model, layers or None, forward=self._options.forward, precision=runtime.precision)
        for metric in self.metrics[0].values():
            metric.to(runtime.device).reset()
        self.metrics += [{name: metric.clone() for name, metric in self.metrics[0].items()} for _ in range(sources - 1)]

    def update(self, batch: Batch, source: int = 0, real: slice = slice(None)) -> ExplainedBatch:
        """Explain a batch once, and give its ``real`` rows to every metric."""
        options, model, inputs = self._options, self._model, batch
        if not self._explainer.scales_gradients and self._runtime.unscaled_precision is not None:
            model, inputs = model.at_precision(self._runtime.unscaled_precision), model.prepare(batch)
        explanation = self._explainer.explain(model, inputs, self._chooser, options.features)
        if options.ignore_special_tokens:
            check_special_tokens(explanation.layouts)
        counted = torch.zeros_like(explanation.classes, dtype=torch.bool)
        counted[real] = explanation.classes[real] >= 0
        explained = ExplainedBatch(
            batch,
            explanation,
            counted,
            self._model,
            self._explainer,
            options.features,
            options.channel_dim,
            keep_special=not options.ignore_special_tokens,
        )
        for name, metric in self.metrics[source].items():
            feed(metric, self._wanted[name], explained)
        return explained

    def compute(self, source: int = 0) -> dict[str, object]:
        """Each metric's result over every rank."""
        return {name: metric.compute() for name, metric in self.metrics[source].items()}
