"""The evaluator that runs a TCAV study on one set of weights: it fits the CAVs, then scores batches against them."""

import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torchmetrics import Metric

from explainmetrics.concepts.examples.activations import SKETCH, collect
from explainmetrics.concepts.examples.comparisons import ConceptSets
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.concepts.sinks import SinkSearch, describe_sinks, sinks_at
from explainmetrics.concepts.study.directions import Directions, FittedDirections, FixedDirections
from explainmetrics.concepts.study.example_passes import ExamplePasses
from explainmetrics.concepts.study.fixed_cavs import trainable_layers_by_forward
from explainmetrics.concepts.study.gradient_sums import GradientSums
from explainmetrics.concepts.study.impact import Subtraction
from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.summary import summarise
from explainmetrics.core.checks import device_for_64_bit
from explainmetrics.core.rows import per_row
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import Layer
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import indices_on
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator
from explainmetrics.explainers.pass_cache import BatchGradients, GradientNeed, PassCache
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import Description, conclusions, summary
from explainmetrics.model.execution.gradients import Selection
from explainmetrics.model.passes import Pass
from explainmetrics.model.pooling import pooled_layouts
from explainmetrics.model.sizing import split_to_fixed_size
from explainmetrics.model.task import TaskHints
from explainmetrics.plots.pictures import Picture

_SINKS = "The mean at layer {!r} leaves out the sinks at the positions {}, which would dominate it."
_ASSUMED_CLASSES = (
    "There are no labels, so `impact` takes logits to be those of exclusive classes, unless the model shows otherwise. "
    "Pass `task` to confirm or to change that."
)


class TCAVEvaluator(Evaluator):
    """One run of a study over one or more DataLoaders (sources). Every rank must call ``start`` and ``compute``.

    Attributes:
        trained_layers: The layers whose output depends on a trainable weight. Set only if ``detects_trainable_layers``.
    """

    takes_joined_batches = True
    detects_trainable_layers = False
    trained_layers: Sequence[str] = ()

    def __init__(self, study: Study, layers: Sequence[Layer]) -> None:
        self._pictures: dict[str, list[Picture]] = {}
        self._study, self._given_layers = study, layers
        self._targets = TargetClasses(study.classes, unpacks=study.options.unpack is not None)
        self._has_run = False
        self._last: tuple[BoundModel, Batch] | None = None
        self.options, self.has_examples = study.options, study.concepts is not None

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        """Bind the model, fit the CAVs or take the fixed ones, and create empty sums for each source."""
        study, self._runtime, self.model = self._study, runtime, bind(self._given_layers)
        self._layers = list(self.model.layers)
        self._needs_task = study.options.impact and study.options.activation == "auto"
        has_no_hint = self._needs_task and self.model.hints == TaskHints()
        self._assumes_classes = has_no_hint and study.classes is not None
        if has_no_hint:  # infer the task from `targets`: class indices, or None for a regression
            hints = TaskHints(is_classifier=True) if self._assumes_classes else TaskHints("regression")
            self.model = replace(self.model, hints=hints)
        if len(self._layers) < len(study.layers):
            raise ValueError(f"`layer` names a layer twice: {self._layers}. List each once.")
        study.check_origins(self.model.module, self._layers)
        directions: Sequence[Directions] = [FixedDirections(cavs.vectors, runtime.device) for cavs in study.fixed]
        if study.concepts is None:
            self._find_sinks(partial(self._search_data, first), first)
            if self.detects_trainable_layers and first is not None and first.size != 0 and not self.model.is_sharded:
                # This only decides on a warning, so it must not fail the run.
                with logging_errors("Looking for weights that train"):
                    self.trained_layers = trainable_layers_by_forward(self.model, self.model.prepare(first))
        else:
            with study.concepts.keeping_state(self._runtime):
                directions = self._fit(study.concepts, first)
        self._directions = dict(zip(self._layers, directions, strict=True))
        self._sums = [self._empty_sums() for _ in range(sources)]

    def gradient_needs(self) -> list[GradientNeed]:
        return [GradientNeed(tuple(self._layers), is_study=True)]

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        """Add a batch's gradients to the sums of its source.

        It reuses the gradients that evaluators share through ``cache`` where it can. Otherwise it takes one forward and
        one backward pass, unless a sample counts for several targets.
        """
        if batch.size == 0:
            return
        shared = cache.shared_gradients(batch) if batch.labels is not None or self._study.classes is None else None
        model = self.model if shared is None else shared.model
        self._last = replace(model, hints=self.model.hints), batch
        if self._needs_task:
            self.model.task(model.facts(batch), batch).require(batch)
        batch = self._targets.with_parsed_labels(batch, model)
        if shared is not None and (batch.labels is not None or self._study.classes is None):
            self._score_shared(batch, shared, self._sums[source])
            return
        batch = self._targets.drop_other_classes(batch, self.model)
        if batch.real == slice(0) and self._has_run and not self.model.is_sharded:
            return  # no sample to score; the first batch runs regardless, to validate the set-up
        self._has_run = True
        for piece in split_to_fixed_size(self.model, batch):
            self._score(piece, self._sums[source])

    def summary(self) -> str | None:
        return None if self._last is None else summary(*self._last, None, self._layers)

    def metrics_of(self, source: int) -> list[Metric]:
        return list(self._sums[source].values())

    def discard(self, source: int) -> None:
        self._sums[source] = self._empty_sums()

    def compute(self, source: int = 0, *, warns: bool) -> TCAVReport:
        """Sync one source's sums across ranks and return its report. With ``warns``, also warn of its limitations."""
        with torch.inference_mode(False):
            if self._runtime.world_size > 1:
                self._runtime.gather(None)  # a rank that has failed would not join the sync
                for sums in self._sums[source].values():
                    sums.sync(process_group=self._runtime.group)
            report = summarise(self._study, self._directions, self._sums[source])
        facts = (
            [] if self._last is None else conclusions(*self._last, None, self._study.options.channel_dim, self._layers)
        )
        notes = [*report.notes, _ASSUMED_CLASSES] if self._assumes_classes else report.notes
        if notes and warns:
            warnings.warn(" ".join(notes[:10]), stacklevel=4)
        cavs = {layer: replace(fitted, sinks=self._poolings[layer].sinks) for layer, fitted in report.cavs.items()}
        sinks = {layer: pooling.sinks for layer, pooling in self._poolings.items() if pooling.pool == "mean"}
        evidence = "the first examples' sizes" if self._study.sinks is None else "your option"
        facts = [*facts, *(describe_sinks(layer, positions, evidence) for layer, positions in sinks.items())]
        notes = [*notes, *(_SINKS.format(layer, list(positions)) for layer, positions in sinks.items() if positions)]
        return TCAVReport(report.rows, notes, cavs, Description(facts), self._pictures)

    def _find_sinks(self, search: Callable[[], list[SinkSearch]], first: Batch | None) -> None:
        """Set each layer's pooling, with the sinks: outlier positions that mean pooling leaves out.

        It calls ``search`` unless the user or the fixed CAVs name the sinks. Results from ranks without batches are
        ignored if there are others, since such ranks may not hold the evaluated weights.
        """
        study = self._study
        known = [study.sinks] * len(self._layers)
        if study.sinks is None and study.fixed:
            known = [cavs.sinks for cavs in study.fixed]
        searches = []
        if None in known:
            local = search()
            gathered = self._runtime.gather((local, first is not None))
            searches = [x for of_rank, has_batches in gathered if has_batches for x in of_rank] or local
        self._poolings = {
            layer: replace(study.pooling, sinks=sinks_at(layer, searches) if sinks is None else sinks)
            for layer, sinks in zip(self._layers, known, strict=True)
        }

    def _search_data(self, first: Batch | None) -> list[SinkSearch]:
        """Search the first evaluated batch for sinks, since fixed CAVs come without examples."""
        search = SinkSearch(self._study.options.channel_dim)
        if first is not None:
            search.see(self.model, self.model.prepare(first))
        return [search]

    def _fit(self, concepts: ConceptSets, first: Batch | None) -> list[FittedDirections]:
        """Run the concept examples through the model, and return the fitted CAVs of each layer."""
        study, runtime = self._study, self._runtime
        # Memory estimate: each target's summed gradient is an int64 state, plus its default and the copies of a sync.
        copies = 2 if runtime.world_size == 1 else 4 + 2 * runtime.world_size
        # Add each concept's CAV and difference of means, and the working copies of a batch's gradients.
        spare_rows = 2 * copies * len(study.targets) + 3 * len(concepts.names) + 6 * study.options.step
        sharded = study.options.sharded_examples
        if self.model.is_sharded:  # it needs every rank in every pass
            if sharded:
                raise ValueError("A sharded model needs all examples on every rank. Leave `sharded_examples` out.")
            runtime = replace(runtime, rank=0, world_size=1)
        needs_checks = not all(self._runtime.gather(study.is_checked))
        checks_scale = needs_checks and study.options.check_scale and first is not None and first.size != 0
        reference = self.model.prepare(first) if checks_scale and first is not None else None
        columns = max(self._runtime.gather(() if first is None else first.columns), key=len)
        passes, first_and_last = (
            ExamplePasses(study, self.model, self._runtime, reference, columns),
            (concepts.sets[0], concepts.sets[-1]),
        )
        passes.draw(concepts)
        concepts = concepts.gathered_from_ranks(self._runtime)
        if needs_checks:
            concepts.choose_batches(self._runtime)
        if needs_checks and not sharded:
            passes.check_same_on_every_rank(concepts.sets)
        # Search the negatives too: a position that is large only in a concept's examples is the concept, not a sink.
        self._find_sinks(lambda: [passes.search(examples) for examples in dict.fromkeys(first_and_last)], first)
        activate = partial(passes.activate, self._poolings)
        run = partial(collect, concepts.sets, activate, runtime, is_idle=first is None, sharded=sharded)
        sets = run(spare_rows=spare_rows)
        # Only a batch of one shows which rows were cut from an example, or that it was dropped.
        if unclear := set(chain(*runtime.gather([n for n, x in enumerate(concepts.sets) if x.hides_sources]))):
            for number in unclear:
                concepts.sets[number].load_one_at_a_time()
            del sets
            sets = run(spare_rows=spare_rows)
        self._pictures = dict(ChainMap(*self._runtime.gather(passes.pictures)))
        study.is_checked = True
        shuffles = study.options.num_runs if study.options.test == "ttest" else 0
        fitted, sketches = [], [activations[SKETCH] for activations in sets]
        for layer in self._layers:
            blocks = [activations.pop(layer) for activations in sets]
            fitted.append(
                FittedDirections(
                    concepts,
                    blocks,
                    sketches,
                    study.options.solver,
                    study.options.seed,
                    study.options.num_runs,
                    shuffles,
                )
            )
        return fitted

    def _empty_sums(self) -> dict[str, GradientSums]:
        targets, device = len(self._study.targets), device_for_64_bit(self._runtime.device)
        return {
            layer: GradientSums(targets, directions, impact=self._study.options.impact).to(device)
            for layer, directions in self._directions.items()
        }

    def _score(self, batch: Batch, sums: Mapping[str, GradientSums]) -> None:
        """Run the forward and backward passes for a batch, and add its gradients to ``sums``."""
        with self.model.differentiate(batch, self._layers) as (forward_pass, differentiator):
            forward_pass.check_against_step()
            selection = self._targets.select(forward_pass.scores, batch)
            for targets, gradients in differentiator.of_selection(selection):
                self._add(targets, gradients, forward_pass, sums)
        self._add_impact(forward_pass, selection, sums)

    def _score_shared(self, batch: Batch, taken: BatchGradients, sums: Mapping[str, GradientSums]) -> None:
        """Add gradients that were already computed in the shared pass to ``sums``."""
        scores = taken.found.scores
        selection = self._targets.select(scores, batch)
        targets = selection.members.byte().argmax(1).where(selection.members.any(1), -1)
        gradients = [taken.gradients[layer] for layer in self._layers]
        if scores.is_single:  # one logit: the two classes have opposite gradients, and the pass used either
            wanted = indices_on(targets.device, tuple(self._study.classes or [1]))[targets.clamp(min=0)]
            sign = torch.where(wanted == taken.classes.clamp(min=0), 1, -1)
            gradients = [gradient * per_row(sign, gradient) for gradient in gradients]
        self._add(targets, gradients, taken.found, sums)
        self._add_impact(taken.found, selection, sums)

    def _add_impact(self, intact: Pass, selection: Selection, sums: Mapping[str, GradientSums]) -> None:
        """With ``impact``, rerun the batch with each concept subtracted, and add the drops in output to ``sums``."""
        study = self._study
        for layer, directions in self._directions.items():
            if study.options.impact and isinstance(directions, FittedDirections):
                subtraction = Subtraction(self.model, intact, layer, self._poolings[layer], study.options.activation)
                for concept, difference in enumerate(directions.differences):
                    for falls in subtraction.falls(difference, study.classes or [1], selection):
                        sums[layer].add_falls(directions, concept, *falls)

    def _add(
        self, targets: Tensor, gradients: Sequence[Tensor], forward_pass: Pass, sums: Mapping[str, GradientSums]
    ) -> None:
        """Pool each layer's gradients, and add them to that layer's sums."""
        layouts = pooled_layouts(forward_pass, self._layers, self._study.options.pool)
        for layer, gradient in zip(self._layers, gradients, strict=True):
            pooled = self._poolings[layer].gradients(gradient, layouts.get(layer), forward_pass.facts.coarsest)
            sums[layer].update(layer, self._directions[layer], targets.to(pooled.device), pooled)
