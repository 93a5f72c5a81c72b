"""The evaluator behind ``evaluate``: it scores each batch under several explainers, which share model passes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.rows import row_peak
from explainmetrics.core.runtime import Runtime
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation import fingerprints
from explainmetrics.evaluation.attributions import (
    AttributionOptions,
    Explaining,
    metric_needing_regions,
    need_attributions,
)
from explainmetrics.evaluation.baseline_notes import baseline_notes
from explainmetrics.evaluation.displacement import displaced
from explainmetrics.evaluation.extremes import Extremes
from explainmetrics.evaluation.groups import Groups
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator
from explainmetrics.evaluation.map_sizes import at_input_size, feature_shapes, resize_control
from explainmetrics.evaluation.named_arguments import updater_for
from explainmetrics.evaluation.naming import NamedExplainer
from explainmetrics.evaluation.records import SampleRecorder
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.controls import Control, EdgeExplainer, RandomExplainer, reads_images
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.given import CANNOT_EXPLAIN_AGAIN
from explainmetrics.explainers.no_maps import NoMaps
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.functional.edits import Edited, unedited_decisions, unedited_scores
from explainmetrics.metrics.edits import EditEffect
from explainmetrics.metrics.localisation import RegionMetric
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.metrics.reexplaining import ExplainerMetric
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.results.rows import RANDOM
from explainmetrics.results.sample_records import MetricFacts, SampleRecords, ScoreTable

_UNEQUAL_SIZES_NOTE = (
    "Metric {!r} scores the maps of explainer {!r} at another size than the first explainer's, since one of them has "
    "no place on the input. Do not compare the two."
)


class _Cell:
    """One explainer under one metric: a copy of the metric that keeps every sample's score."""

    def __init__(self, name: str, metric: SampleMetric) -> None:
        self._name, self.metric = name, metric._per_sample_copy()
        self.intake = updater_for(name, self.metric)

    def scores(self, labelled: Tensor, *, may_have_more: bool) -> Tensor:
        """Return ``(N,)`` scores, NaN where ``labelled`` is False. ``may_have_more`` drops surplus trailing scores."""
        recorded, count = self.metric.local_scores().cpu(), int(labelled.sum())
        if len(recorded) < count or (len(recorded) > count and not may_have_more):
            raise ValueError(f"Metric {self._name!r} recorded {len(recorded)} scores for {count} samples.")
        return recorded.new_full(labelled.shape, torch.nan).masked_scatter_(labelled, recorded[:count])


class TableEvaluator(Evaluator):
    """Scores each explainer's maps and, with ``controls``, its displaced maps and the random and edge controls.

    Attributes:
        records: The recorder of everything about the samples but their scores.
        skips_scores: While this is set, batches go only through the model and the edits, for their fingerprints.
    """

    options: AttributionOptions
    takes_joined_batches = True

    def __init__(
        self,
        explainer_specs: Mapping[str, NamedExplainer],
        metrics: Mapping[str, SampleMetric],
        options: AttributionOptions,
        groups: Groups | None,
        *,
        controls: bool,
        examples: int,
        blank: SampleRecords,
        keeps_fingerprints: bool,
    ) -> None:
        """Set up the metrics. ``blank`` holds the run's settings and no samples, and is the result's template."""
        self._metrics, self.options, self.target = metrics, options, options.target
        self._groups, self._has_controls, self.needs_regions = groups, controls, metric_needing_regions(metrics)
        self._blank, self._examples, self._unscored = blank, examples, list[tuple[str, str]]()
        self._keeps_fingerprints, self.skips_scores = keeps_fingerprints, False
        self._ranges: dict[str, tuple[float | None, float | None]] = {}
        self._explainers: dict[str, Explaining] = {}
        self._cells: dict[tuple[str, str], _Cell] = {}
        self._displaced: dict[tuple[str, str], _Cell] = {}
        for name, named in explainer_specs.items():
            self._add_explainer(name, named)
        self._user_explainers = [
            name for name, x in explainer_specs.items() if not isinstance(x.explainer, Control)
        ] or list(explainer_specs)
        self._baseline_notes = baseline_notes({name: x.explainer for name, x in explainer_specs.items()}, metrics)
        self.takes_gradients = need_attributions(metrics)
        self._reads_sign = any(cell.intake.reads_sign for cell in self._cells.values())
        self.records = SampleRecorder(groups, reads_texts=isinstance(options.forward, Adapter))
        self._notes, self._width = list[str](), cast(int | None, None)
        self._extremes = {name: Extremes(examples, options.names) for name in self._user_explainers}

    def read(self, item: object) -> Batch:
        batch = super().read(item) if self._groups is None else self._groups.read(item, super().read)
        return self.records.read(item, batch)

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        for explaining in self._explainers.values():
            explaining.start(bind)
        self.model = next(iter(self._explainers.values())).model
        if self._has_controls:
            self._add_controls(bind, first)
        for cell in (*self._cells.values(), *self._displaced.values()):
            cell.metric.to(runtime.device)

    def gradient_needs(self) -> list[GradientNeed]:
        return [need for explaining in self._explainers.values() for need in explaining.gradient_needs()]

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        if self.skips_scores:
            request = Request(self.model, batch, self.options.features, self.options.seed, cache)
            explained = ExplainedBatch.by(NoMaps(), request, reads_sign=False)
            self.records.add(explained, None, fingerprints=self._fingerprints(explained, {}))
            return
        by_explainer = {}
        for name, explaining in self._explainers.items():
            by_explainer[name] = explained = explaining.explain(batch, cache, reads_sign=self._reads_sign)
            batch = explained.batch  # reuse the target classes that the first explainer picked
        with keep_random_state(explained.has_class.device):  # a user's `score` may draw random numbers
            scores = {
                name: self._score(name, {key: metric._with_own_channel_dim(x) for key, x in by_explainer.items()})
                for name, metric in self._metrics.items()
            }
        edits = self._edits(explained)
        predicted = predictions = _predictions(explained) if edits else None
        if predicted is None and self._examples and cache.scores is not None:
            predicted = cache.scores.predicted()
        for name, extremes in self._extremes.items():
            extremes.see(
                by_explainer[name],
                {x: metric_scores[name] for x, metric_scores in scores.items() if name in metric_scores},
                predicted,
                {x: edited.prepared for x, edited in edits.items()},
            )
        self._notes += [note for note in batch.notes if note not in self._notes]
        self._width = explained.facts.width
        maps = {name: by_explainer[name] for name in self._user_explainers if self.takes_gradients}
        self.records.add(
            explained,
            predictions,
            blank={name: _is_blank(x) for name, x in maps.items()},
            fingerprints=self._fingerprints(explained, maps) if self._keeps_fingerprints else {},
        )

    def _edits(self, explained: ExplainedBatch) -> dict[str, Edited]:
        """Return the edited batches by the name of their metric."""
        metrics = {name: cell.metric for (_, name), cell in self._cells.items()}
        return {name: x._edited(explained) for name, x in metrics.items() if isinstance(x, EditEffect)}

    def _fingerprints(self, explained: ExplainedBatch, maps: Mapping[str, ExplainedBatch]) -> dict[str, Tensor]:
        found = {"the model": fingerprints.of_outputs(explained)}
        for name, edited in self._edits(explained).items():
            for option, batch in zip(("edit", "control"), edited.returned, strict=False):
                found[f"the {option} of metric {name!r}"] = fingerprints.of_inputs(batch)
        return found | {f"explainer {name!r}": fingerprints.of_maps(x) for name, x in maps.items()}

    def discard(self, source: int) -> None:
        self.records.clear()
        self._extremes = {name: Extremes(self._examples, self.options.names) for name in self._user_explainers}
        for cell in (*self._cells.values(), *self._displaced.values()):
            cell.metric.reset()

    def compute(self, batches: int | None = None) -> SampleRecords:
        """Return this rank's records. ``batches`` limits them to the batches completed before an interruption."""
        columns = self.records.columns(len(self.records) if batches is None else batches)
        missing = torch.full(columns["labelled"].shape, torch.nan, dtype=torch.float32)
        scores, chance = (
            {explainer: dict.fromkeys(self._metrics, missing) for explainer in self._explainers},
            ScoreTable(),
        )
        for table, cells in () if self.skips_scores else ((scores, self._cells), (chance, self._displaced)):
            for (explainer, metric), cell in cells.items():
                cell_scores = cell.scores(columns["labelled"], may_have_more=batches is not None)
                table.setdefault(explainer, {})[metric] = cell_scores
        unscored_notes = [
            f"Metric {y!r} has no score for explainer {x!r}: {CANNOT_EXPLAIN_AGAIN}." for x, y in self._unscored
        ]
        return replace(
            self._blank,
            **columns,
            scores=scores,
            chance=chance,
            metrics={name: self._with_range(name, facts) for name, facts in self._blank.metrics.items()},
            facts=[fact for explaining in self._explainers.values() for fact in explaining.conclusions()],
            notes=[*self._notes, *unscored_notes, *self._baseline_notes],
            examples={name: extremes.examples() for name, extremes in self._extremes.items()},
            class_names=self.options.names.completed_by(self.model, self._width).classes,
            unscored=self._unscored,
            data_size=self.records.extent.size,
            is_placed=self.records.is_placed,
        )

    def _with_range(self, metric: str, facts: MetricFacts) -> MetricFacts:
        lowest, highest = self._ranges.get(metric, (facts.lowest, facts.highest))
        return facts._replace(lowest=lowest, highest=highest)

    def _add_explainer(self, explainer: str, named: NamedExplainer) -> Explaining:
        for name, metric in self._metrics.items():
            if isinstance(metric, ExplainerMetric) and not named.explainer.can_explain_again:
                self._unscored.append((explainer, name))
                continue
            self._cells[explainer, name] = _Cell(name, metric)
            is_tested = metric.tested_against_chance is not False and metric.higher_is_better is not None
            if self._has_controls and is_tested and explainer != RANDOM:
                self._displaced[explainer, name] = _Cell(name, metric)
        return self._explainers.setdefault(explainer, Explaining(named.explainer, named.layer, self.options))

    def _add_controls(self, bind: BindLayers, first: Batch | None) -> None:
        """Add the random explainer and, for images, the edge detector, unless the user has passed them."""
        if RANDOM not in self._explainers:  # at a layer if all explainers are, since raw texts have no input map
            layers = [self._explainers[name].layer_of_maps for name in self._user_explainers]
            self._add_explainer(RANDOM, NamedExplainer(RandomExplainer(), None if None in layers else layers[0])).start(
                bind
            )
        if "edges" in self._explainers or first is None:
            return
        if reads_images(Request(self.model, self.model.prepare(first), self.options.features)):
            self._add_explainer("edges", NamedExplainer(EdgeExplainer(), None)).start(bind)

    def _score(self, name: str, by_explainer: dict[str, ExplainedBatch]) -> dict[str, Tensor]:
        """Update the metric ``name`` for every explainer. Return the batch's ``(B,)`` scores by explainer."""
        metric, scores = self._metrics[name], {}
        # Model and region metrics resize the maps themselves, and a custom `update` expects the explainer's shape.
        if not isinstance(metric, ModelMetric | RegionMetric) and metric.takes_explained_batch:
            by_explainer = self._to_common_size(name, by_explainer)
        for explainer, explained in by_explainer.items():
            if (cell := self._cells.get((explainer, name))) is None:
                continue
            with cell.metric._capture_scores(cast(Tensor, explained.counted)) as captured:
                cell.intake.update_explained(explained)
            if name not in self._ranges:
                self._ranges[name] = cell.metric._score_range(cell.metric._with_own_options(explained))
            if captured:
                scores[explainer] = captured[0]
            if (control := self._displaced.get((explainer, name))) is not None:
                moved = explained.once(("displaced", explained.axes), partial(displaced, explained))
                control.intake.update_explained(moved)
        return scores

    def _to_common_size(self, metric: str, by_explainer: dict[str, ExplainedBatch]) -> dict[str, ExplainedBatch]:
        """Resize all maps, controls included, to the size that the user's explainers share, or else to the input's."""
        if len(by_explainer) == 1:
            return by_explainer
        signed = self._metrics[metric].reads_sign
        if len({feature_shapes(by_explainer[name]) for name in self._user_explainers}) > 1:
            by_explainer = {name: at_input_size(x, signed=signed) for name, x in by_explainer.items()}
        wanted, resized = feature_shapes(by_explainer[self._user_explainers[0]]), {}
        for name, explained in by_explainer.items():
            differs = (shapes := feature_shapes(explained)) != wanted
            if differs and name not in self._user_explainers and len(shapes) == len(wanted) == 1 and wanted[0]:
                explained = resize_control(explained, by_explainer[self._user_explainers[0]], signed=signed)
            elif (
                differs
                and name in self._user_explainers
                and (note := _UNEQUAL_SIZES_NOTE.format(metric, name)) not in self._notes
            ):
                self._notes.append(note)
            resized[name] = explained
        return resized


def _is_blank(explained: ExplainedBatch) -> Tensor:
    """Return a ``(B,)`` mask of the samples whose attributions are all zero."""
    peaks = [row_peak(x[:, None]) for x in explained.maps if x.numel()]
    return torch.stack(peaks).amax(0) == 0 if peaks else torch.zeros_like(explained.has_class)


def _predictions(explained: ExplainedBatch) -> Tensor | None:
    """Return the ``(B,)`` predicted classes, or None if there are no class labels to compare them with."""
    batch = explained.batch
    if batch.labels is None or batch.follows_positions or explained.task.name not in ("binary", "multiclass"):
        return None
    decisions = unedited_decisions(explained)
    return unedited_scores(explained).predicted() if decisions is None else decisions
