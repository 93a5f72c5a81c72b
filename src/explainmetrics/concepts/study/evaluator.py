"""A study on one set of weights: fit the CAVs, then stream samples past them."""

import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric

from explainmetrics.concepts.examples.activations import collect
from explainmetrics.concepts.examples.comparisons import ConceptSets
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.concepts.sinks import SinkSearch, sinks_at, sinks_fact
from explainmetrics.concepts.study.directions import Directions, FittedDirections, FixedDirections
from explainmetrics.concepts.study.example_passes import ExamplePasses
from explainmetrics.concepts.study.fixed_cavs import layers_seen_to_train
from explainmetrics.concepts.study.gradient_sums import GradientSums
from explainmetrics.concepts.study.impact import Subtraction
from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.summary import summarise
from explainmetrics.core.checks import wide_device
from explainmetrics.core.rows import per_row
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import Layer
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import indices_on
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache, TakenGradients
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import Description, conclusions
from explainmetrics.model.execution.gradients import Selection
from explainmetrics.model.passes import Pass
from explainmetrics.model.pooling import pooled_layouts
from explainmetrics.model.sizing import split_to_fixed_size
from explainmetrics.model.task import TaskHints
from explainmetrics.plots.pictures import Picture

_SINKS = "The mean at layer {!r} leaves out the sinks at the positions {}, which would drown the others."
_ASSUMED_CLASSES = (
    "There are no labels, so `impact` takes logits to be those of exclusive classes, unless the model shows otherwise. "
    "Pass `task` to confirm or to change that."
)


class TCAVEvaluator(Evaluator):
    """One run of a study over some sources of batches. Every rank must start and compute it.

    Attributes:
        trained_layers: If it ``looks_for_training``, those up to which some weight requires a gradient.
    """

    takes_joined_batches = True
    looks_for_training = False
    trained_layers: Sequence[str] = ()

    def __init__(self, study: Study, layers: Sequence[Layer]) -> None:
        self._pictures: dict[str, list[Picture]] = {}
        self._study, self._given_layers = study, layers
        self._targets = TargetClasses(study.classes, unpacks=study.options.unpack is not None)
        self._has_run = False
        self._last: tuple[BoundModel, Batch] | None = None
        self.options, self.has_examples = study.options, study.concepts is not None

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        """Fit the CAVs."""
        study, self._runtime, self.model = self._study, runtime, bind(self._given_layers)
        self._layers = list(self.model.layers)
        self._needs_task = study.options.impact and study.options.activation == "auto"
        has_no_hint = self._needs_task and self.model.hints == TaskHints()
        self._assumes_classes = has_no_hint and study.classes is not None
        if has_no_hint:  # but `targets`, which are classes, or None for a regression
            hints = TaskHints(is_classifier=True) if self._assumes_classes else TaskHints("regression")
            self.model = replace(self.model, hints=hints)
        if len(self._layers) < len(study.layers):
            raise ValueError(f"`layer` names a layer twice: {self._layers}. List each once.")
        study.check_origins(self.model.module, self._layers)
        directions: Sequence[Directions] = [FixedDirections(cavs.vectors, runtime.device) for cavs in study.fixed]
        if study.concepts is None:
            self._find_sinks(partial(self._search_data, first), first)
            if self.looks_for_training and first is not None and first.size != 0 and not self.model.is_sharded:
                with logging_errors("Looking for weights that train"):  # a warning is not worth a run
                    self.trained_layers = layers_seen_to_train(self.model, self.model.prepare(first))
        else:
            directions = self._fit(study.concepts, first)
        self._directions = dict(zip(self._layers, directions, strict=True))
        self._sums = [self._empty_sums() for _ in range(sources)]

    def gradient_needs(self) -> list[GradientNeed]:
        return [GradientNeed(tuple(self._layers), is_study=True)]

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        """It takes one forward and one backward pass if no sample has several targets, or the one that others share."""
        if batch.size == 0:
            return
        taken = cache.shared_gradients(batch) if batch.labels is not None or self._study.classes is None else None
        model = self.model if taken is None else taken.model
        self._last = replace(model, hints=self.model.hints), batch
        if self._needs_task:
            self.model.task(model.facts(batch), batch).require(batch)
        batch = self._targets.with_read_labels(batch, model)
        if taken is not None and (batch.labels is not None or self._study.classes is None):
            self._score_taken(batch, taken, self._sums[source])
            return
        batch = self._targets.without_others(batch, self.model)
        if batch.real == slice(0) and self._has_run and not self.model.is_sharded:
            return  # a first batch runs anyway, to show that the set-up makes sense
        self._has_run = True
        for piece in split_to_fixed_size(self.model, batch):
            self._score(piece, self._sums[source])

    def metrics_of(self, source: int) -> list[Metric]:
        return list(self._sums[source].values())

    def discard(self, source: int) -> None:
        self._sums[source] = self._empty_sums()

    def compute(self, source: int = 0, *, warns: bool) -> TCAVReport:
        """With ``warns``, whatever limits the result is a warning too."""
        with torch.inference_mode(False):
            if self._runtime.world_size > 1:
                self._runtime.gather(None)  # a rank that has failed would not join the sync
                for sums in self._sums[source].values():
                    sums.sync(process_group=self._runtime.group)
            report = summarise(self._study, self._directions, self._sums[source])
        facts = (
            [] if self._last is None else conclusions(*self._last, None, self._study.options.channel_dim, inputs=False)
        )
        notes = [*report.notes, _ASSUMED_CLASSES] if self._assumes_classes else report.notes
        if notes and warns:
            warnings.warn(" ".join(notes[:10]), stacklevel=4)
        cavs = {layer: replace(x, sinks=self._poolings[layer].sinks) for layer, x in report.cavs.items()}
        sinks = {layer: pooling.sinks for layer, pooling in self._poolings.items() if pooling.pool == "mean"}
        evidence = "the first examples' sizes" if self._study.sinks is None else "your option"
        facts = [*facts, *(sinks_fact(layer, found, evidence) for layer, found in sinks.items())]
        notes = [*notes, *(_SINKS.format(layer, list(found)) for layer, found in sinks.items() if found)]
        return TCAVReport(report.rows, notes, cavs, Description(facts), self._pictures)

    def _find_sinks(self, search: Callable[[], list[SinkSearch]], first: Batch | None) -> None:
        """Unless the user or the CAVs name them. A rank without batches may not have the evaluated weights."""
        study = self._study
        known = [study.sinks] * len(self._layers)
        if study.sinks is None and study.fixed:
            known = [cavs.sinks for cavs in study.fixed]
        searches = []
        if None in known:
            own = search()
            everyones = self._runtime.gather((own, first is not None))
            searches = [x for theirs, is_busy in everyones if is_busy for x in theirs] or own
        self._poolings = {
            layer: replace(study.pooling, sinks=sinks_at(layer, searches) if sinks is None else sinks)
            for layer, sinks in zip(self._layers, known, strict=True)
        }

    def _search_data(self, first: Batch | None) -> list[SinkSearch]:
        search = SinkSearch(self._study.options.channel_dim)
        if first is not None:
            search.see(self.model, self.model.prepare(first))
        return [search]

    def _fit(self, concepts: ConceptSets, first: Batch | None) -> list[FittedDirections]:
        study, runtime = self._study, self._runtime
        # Each target's summed gradient is int64, with a default, and copies from every rank when it syncs.
        copies = 2 if runtime.world_size == 1 else 4 + 2 * runtime.world_size
        # Then come each concept's CAV and difference of means, and the working copies of a batch's gradients.
        spare_rows = 2 * copies * len(study.targets) + 3 * len(concepts.names) + 6 * study.options.step
        sharded = study.options.sharded_examples
        if self.model.is_sharded:  # it needs every rank in every pass
            if sharded:
                raise ValueError("A sharded model needs all examples on every rank. Leave `sharded_examples` out.")
            runtime = replace(runtime, rank=0, world_size=1)
        checks = not all(self._runtime.gather(study.is_checked))
        has_scale = checks and study.options.check_scale and first is not None and first.size != 0
        like = self.model.prepare(first) if has_scale and first is not None else None
        columns = max(self._runtime.gather(() if first is None else first.columns), key=len)
        passes, ends = (
            ExamplePasses(study, self.model, self._runtime, like, columns),
            (concepts.sets[0], concepts.sets[-1]),
        )
        passes.draw(concepts)
        concepts = concepts.of_all_ranks(self._runtime)
        if checks and not sharded:
            passes.check_same_on_every_rank(concepts.sets)
        # What is large in a concept's examples alone, and not in the negatives, is that concept.
        self._find_sinks(lambda: [passes.search(examples) for examples in dict.fromkeys(ends)], first)
        activate = partial(passes.activate, self._poolings)
        sets = collect(concepts.sets, activate, runtime, is_idle=first is None, sharded=sharded, spare_rows=spare_rows)
        self._pictures = dict(ChainMap(*self._runtime.gather(passes.pictures)))
        study.is_checked = True
        shuffles = study.options.num_runs if study.options.test == "ttest" else 0
        fitted = []
        for layer in self._layers:
            blocks = [activations.pop(layer) for activations in sets]
            fitted.append(
                FittedDirections(
                    concepts, blocks, study.options.solver, study.options.seed, study.options.num_runs, shuffles
                )
            )
        return fitted

    def _empty_sums(self) -> dict[str, GradientSums]:
        targets, device = len(self._study.targets), wide_device(self._runtime.device)
        return {
            layer: GradientSums(targets, found, impact=self._study.options.impact).to(device)
            for layer, found in self._directions.items()
        }

    def _score(self, batch: Batch, sums: Mapping[str, GradientSums]) -> None:
        with self.model.differentiate(batch, self._layers) as (found, differentiator):
            found.check_against_step()
            selection = self._targets.select(found.scores, batch)
            for targets, gradients in differentiator.of_selection(selection):
                self._add(targets, gradients, found, sums)
        self._add_impact(found, selection, sums)

    def _score_taken(self, batch: Batch, taken: TakenGradients, sums: Mapping[str, GradientSums]) -> None:
        scores = taken.found.scores
        selection = self._targets.select(scores, batch)
        targets = selection.members.byte().argmax(1).where(selection.members.any(1), -1)
        gradients = [taken.gradients[layer] for layer in self._layers]
        if scores.is_single:  # its two classes have opposite gradients, and either may have been taken
            wanted = indices_on(targets.device, tuple(self._study.classes or [1]))[targets.clamp(min=0)]
            sign = torch.where(wanted == taken.classes.clamp(min=0), 1, -1)
            gradients = [gradient * per_row(sign, gradient) for gradient in gradients]
        self._add(targets, gradients, taken.found, sums)
        self._add_impact(taken.found, selection, sums)

    def _add_impact(self, intact: Pass, selection: Selection, sums: Mapping[str, GradientSums]) -> None:
        study = self._study
        for layer, directions in self._directions.items():
            if study.options.impact and isinstance(directions, FittedDirections):
                subtraction = Subtraction(self.model, intact, layer, self._poolings[layer], study.options.activation)
                for concept, difference in enumerate(directions.differences):
                    for found in subtraction.falls(difference, study.classes or [1], selection):
                        sums[layer].add_falls(directions, concept, *found)

    def _add(self, targets: Tensor, gradients: Sequence[Tensor], found: Pass, sums: Mapping[str, GradientSums]) -> None:
        layouts = pooled_layouts(found, self._layers, self._study.options.pool)
        for layer, gradient in zip(self._layers, gradients, strict=True):
            pooled = self._poolings[layer].gradients(gradient, layouts.get(layer), found.facts.coarsest)
            sums[layer].update(layer, self._directions[layer], targets.to(pooled.device), pooled)
