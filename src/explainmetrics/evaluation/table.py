"""Scoring each batch under several explainers, which share whatever they can."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Layer, Model
from explainmetrics.evaluation.attributions import AttributionEvaluator, AttributionOptions, Known
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.controls import EdgeExplainer, reads_images
from explainmetrics.explainers.gradient import GradientCache, TakenGradients
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.bound import BoundModel


class Entrant(NamedTuple):
    """An explainer, and the layer that it explains."""

    explainer: Explainer
    layer: Layer | None


class LocalScores(NamedTuple):
    """One rank's scores on the CPU, by explainer and metric, and which of its samples have a class to explain."""

    scores: dict[str, dict[str, Tensor]]
    labelled: Tensor


class TableEvaluator:
    """An attribution evaluator for each explainer, with copies of the metrics that keep every score."""

    def __init__(
        self, entrants: Mapping[str, Entrant], metrics: Mapping[str, SampleMetric], options: AttributionOptions
    ) -> None:
        self._metrics, self._options = metrics, options
        self._evaluators = {name: self._evaluator(entrant) for name, entrant in entrants.items()}
        self._bound: list[BoundModel] = []
        self._labelled: list[Tensor] = []

    @property
    def leader(self) -> AttributionEvaluator:
        """The first explainer's evaluator, which reads the batches and picks the classes for all."""
        return next(iter(self._evaluators.values()))

    def ensure_started(self, model: Model, runtime: Runtime, first: Batch, *, edges_for_images: bool) -> None:
        bound = self._bound
        if bound:
            return
        for evaluator in self._evaluators.values():
            evaluator.start(model, runtime, 1, first, bound)
        if edges_for_images and reads_images(Request(bound[0], bound[0].prepare(first), self._options.features)):
            self._evaluators["edges"] = self._evaluator(Entrant(EdgeExplainer(), None))
            self._evaluators["edges"].start(model, runtime, 1, first, bound)

    def update(self, batch: Batch, real: slice, limit: int | None) -> None:
        """Score a batch's ``real`` rows, in pieces of at most ``limit``."""
        model = self.leader.model
        for piece, rows in model.pieces(model.adapt(batch), real, limit):
            self._score(piece, rows)

    def _score(self, batch: Batch, real: slice) -> None:
        known = Known(None, {})
        taken: dict[BoundModel, TakenGradients] = {}
        for evaluator in self._evaluators.values():
            if evaluator.request is not None and evaluator.model not in taken:
                sharers = [x.request for x in self._evaluators.values() if x.model is evaluator.model and x.request]
                if len(sharers) > 1:
                    known.results.setdefault(GradientCache, GradientCache())
                taken[evaluator.model] = evaluator.take_gradients(batch, sharers, known)
            explained = evaluator.update(batch, 0, real, taken.get(evaluator.model), known)
            known = known._replace(classes=explained.explanation.classes)
        self._labelled.append(explained.counted[real])

    def compute(self) -> LocalScores:
        labelled = torch.cat([torch.zeros(0, dtype=torch.bool), *(flags.cpu() for flags in self._labelled)])
        scores: dict[str, dict[str, Tensor]] = {}
        for explainer, evaluator in self._evaluators.items():
            evaluator.raise_faults()
            for name, metric in evaluator.metrics[0].items():
                assert isinstance(metric, SampleMetric)
                found = metric.local_scores().cpu()
                if len(found) != labelled.sum():
                    raise ValueError(f"Metric {name!r} recorded {len(found)} scores for {int(labelled.sum())} samples.")
                scores.setdefault(explainer, {})[name] = torch.full(labelled.shape, torch.nan).masked_scatter_(
                    labelled, found
                )
        return LocalScores(scores, labelled)

    def _evaluator(self, entrant: Entrant) -> AttributionEvaluator:
        metrics = {name: metric.keeping_scores() for name, metric in self._metrics.items()}
        return AttributionEvaluator(
            metrics, entrant.explainer, [] if entrant.layer is None else [entrant.layer], self._options
        )
