"""Explaining batches, and scoring the explanations with several metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import check_count
from explainmetrics.core.faults import Faults, collecting, raise_first
from explainmetrics.core.maps import check_channel_dim
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import ChannelDim, FeatureNames, Forward, Layer, MaskOf, Memo, Model, TargetRule, Unpack
from explainmetrics.evaluation.data import read_item
from explainmetrics.evaluation.feeding import feed, reads_sign, wanted
from explainmetrics.explainers.base import ExplainedBatch, Explainer, Explanation, Request, model_for
from explainmetrics.explainers.choose import explained_layer
from explainmetrics.explainers.gradient import GradientExplainer, GradientRequest, TakenGradients, take_gradients
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import check_special_tokens
from explainmetrics.model.task import Clues, TaskOption, check_target_rule, check_task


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
    seed: int
    task: TaskOption

    def __post_init__(self) -> None:
        check_target_rule(self.target)
        check_task(self.task)
        check_channel_dim(self.channel_dim)
        check_count("seed", self.seed, 0)


class Known(NamedTuple):
    """What other explainers' evaluators have found for a batch: its classes, and the results of passes."""

    classes: Tensor | None
    results: Memo


class AttributionEvaluator:
    """One run over some sources of batches. The given metrics take the first source, and clones take the others."""

    def __init__(
        self, metrics: Mapping[str, Metric], explainer: Explainer, layers: Sequence[Layer], options: AttributionOptions
    ) -> None:
        self._explainer, self._layers, self._options = explainer, layers, options
        self._wanted = {name: wanted(name, metric) for name, metric in metrics.items()}
        self._reads_sign = any(map(reads_sign, metrics.values()))
        self._has_counted: dict[int, Tensor] = {}
        self._faults: Faults = {}
        self.metrics = [dict(metrics)]

    @property
    def request(self) -> GradientRequest | None:
        """The gradients that it can take from a pass that others share."""
        if not isinstance(self._explainer, GradientExplainer):
            return None
        options = self._options
        return GradientRequest(
            self._layers,
            options.features,
            self._explainer.times_input,
            options.target,
            options.forward,
            options.unpack,
            options.mask,
        )

    def read(self, batch: object) -> Batch:
        needed = [name for name, names in self._wanted.items() if "regions" in names]
        read = read_item(batch, self._options.unpack, self._options.mask, regions=bool(needed))
        if needed and read.regions is None:
            raise ValueError(
                f"Metric {needed[0]!r} needs `regions`, and the batch has none. Add them as its third item or "
                "its 'regions' entry, or have `unpack` return `(inputs, labels, regions)`."
            )
        return replace(read, target=self._options.target)

    def start(
        self, model: Model, runtime: Runtime, sources: int, first: Batch | None, bound: list[BoundModel] | None = None
    ) -> None:
        """``bound`` collects the bound models of several evaluators, so that those at one layer probe it once."""
        layer = explained_layer(self._explainer, model, next(iter(self._layers), None))
        self._runtime = runtime
        self.model = BoundModel(
            model, layer, forward=self._options.forward, precision=runtime.precision, clues=Clues(self._options.task)
        )
        if first is not None:
            self.model.note_labels(first)
        if bound is not None:
            bound.append(self.model)
            self.model = next(other for other in bound if other.layers == self.model.layers)
        for metric in self.metrics[0].values():
            metric.to(runtime.device).reset()
        self.metrics += [{name: metric.clone() for name, metric in self.metrics[0].items()} for _ in range(sources - 1)]

    def take_gradients(self, batch: Batch, requests: Sequence[GradientRequest], known: Known) -> TakenGradients:
        with collecting(self._faults):
            return take_gradients(self.model, replace(batch, classes=known.classes), requests)

    def update(
        self,
        batch: Batch,
        source: int = 0,
        real: slice = slice(None),
        taken: TakenGradients | None = None,
        known: Known | None = None,
    ) -> ExplainedBatch:
        """Explain a batch once, from the gradients ``taken`` if there are any, and score its ``real`` rows."""
        options, known = self._options, known or Known(None, {})
        with collecting(self._faults):
            explanation = self._explain(replace(batch, classes=known.classes), taken)
            asked = Request(self.model if taken is None else taken.model, batch)
            self._explainer.require_side(asked, reads_sign=self._reads_sign)
        if options.ignore_special_tokens:
            check_special_tokens(explanation.layouts)
        counted = torch.zeros_like(explanation.classes, dtype=torch.bool)
        counted[real] = explanation.classes[real] >= 0
        self._has_counted[source] = counted.any() | self._has_counted.get(source, False)
        explained = ExplainedBatch(
            batch,
            explanation,
            counted,
            self.model,
            self._explainer,
            options.features,
            options.channel_dim,
            keep_special=not options.ignore_special_tokens,
            seed=options.seed,
            unscaled_precision=self._runtime.unscaled_precision,
            of_batch=known.results,
        )
        with collecting(self._faults):
            for name, metric in self.metrics[source].items():
                feed(metric, self._wanted[name], explained)
        return explained

    def compute(self, source: int = 0) -> dict[str, object]:
        """Each metric's result over every rank."""
        results = {name: metric.compute() for name, metric in self.metrics[source].items()}
        self.raise_faults()
        return results

    def has_counted(self, source: int) -> bool:
        """Whether this rank had any sample with a class to explain."""
        return bool(self._has_counted.get(source, False))

    def raise_faults(self) -> None:
        raise_first(self._faults)

    def _explain(self, batch: Batch, taken: TakenGradients | None) -> Explanation:
        explainer, request = self._explainer, self.request
        if taken is not None and request is not None and isinstance(explainer, GradientExplainer):
            return explainer.from_gradients(taken, request)
        model = model_for(explainer, self.model, self._runtime.unscaled_precision)
        batch = batch if model is self.model else model.prepare(batch)
        return explainer.explain(Request(model, batch, self._options.features, self._options.seed))
