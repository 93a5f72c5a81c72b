"""Scoring each batch under several explainers, which share whatever they can."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Layer
from explainmetrics.evaluation.attributions import AttributionEvaluator, AttributionOptions
from explainmetrics.evaluation.runner import Bind, Evaluator
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.controls import EdgeExplainer, reads_images
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.description import Fact


class Entrant(NamedTuple):
    """An explainer, and the layer that it explains."""

    explainer: Explainer
    layer: Layer | None


class LocalScores(NamedTuple):
    """One rank's scores on the CPU, by explainer and metric, with its samples' positions and which have a class."""

    scores: dict[str, dict[str, Tensor]]
    positions: Tensor
    labelled: Tensor
    facts: list[Fact]


class TableEvaluator(Evaluator):
    """An attribution evaluator for each explainer, with copies of the metrics that keep every score."""

    options: AttributionOptions

    def __init__(
        self,
        entrants: Mapping[str, Entrant],
        metrics: Mapping[str, SampleMetric],
        options: AttributionOptions,
        *,
        edges_for_images: bool,
    ) -> None:
        self._metrics, self.options, self.target = metrics, options, options.target
        self._evaluators = {name: self._evaluator(entrant) for name, entrant in entrants.items()}
        self.needs_regions = next(iter(self._evaluators.values())).needs_regions
        self._may_add_edges = edges_for_images
        self._positions, self._labelled = [torch.zeros(0, dtype=torch.long)], [torch.zeros(0, dtype=torch.bool)]

    def start(self, bind: Bind, runtime: Runtime, sources: int, first: Batch | None) -> None:
        for evaluator in self._evaluators.values():
            evaluator.start(bind, runtime, sources, first)
        self.model = next(iter(self._evaluators.values())).model
        if not self._may_add_edges or first is None:
            return
        if reads_images(Request(self.model, self.model.prepare(first), self.options.features)):
            self._evaluators["edges"] = self._evaluator(Entrant(EdgeExplainer(), None))
            self._evaluators["edges"].start(bind, runtime, sources, first)

    def gradient_needs(self) -> list[GradientNeed]:
        return [need for evaluator in self._evaluators.values() for need in evaluator.gradient_needs()]

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        for evaluator in self._evaluators.values():
            explained = evaluator.update(batch, source, cache)
            batch = explained.batch  # with the classes, which the first explainer picks for all
        self._positions.append(batch.positions_of(explained.size)[batch.real])
        self._labelled.append(explained.has_class[batch.real])

    def compute(self) -> LocalScores:
        labelled = torch.cat([flags.cpu() for flags in self._labelled])
        scores: dict[str, dict[str, Tensor]] = {}
        for explainer, evaluator in self._evaluators.items():
            for name, metric in evaluator.metrics[0].items():
                assert isinstance(metric, SampleMetric)
                found = metric.local_scores().cpu()
                if len(found) != labelled.sum():
                    raise ValueError(f"Metric {name!r} recorded {len(found)} scores for {int(labelled.sum())} samples.")
                blank = found.new_full(labelled.shape, torch.nan)
                scores.setdefault(explainer, {})[name] = blank.masked_scatter_(labelled, found)
        facts = [fact for evaluator in self._evaluators.values() for fact in evaluator.conclusions()]
        return LocalScores(scores, torch.cat(self._positions), labelled, facts)

    def _evaluator(self, entrant: Entrant) -> AttributionEvaluator:
        metrics = {name: metric.keeping_scores() for name, metric in self._metrics.items()}
        return AttributionEvaluator(metrics, entrant.explainer, entrant.layer, self.options)
