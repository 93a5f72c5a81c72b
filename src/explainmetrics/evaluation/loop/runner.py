"""The loop body shared by all entry points: it reads and splits batches, and lets evaluators share model passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.faults import Faults, deferring_checks, raise_first
from explainmetrics.core.runtime import Runtime, is_fatal
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.core.types import Layer, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.frames import Columns
from explainmetrics.data.labels import LabelSummary
from explainmetrics.data.loading.source import Source
from explainmetrics.evaluation.loop.evaluator import Evaluator, ReadingOptions, Readings
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.loop.regrouping import narrowed
from explainmetrics.evaluation.loop.sharing import sharing_groups
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.metrics.rollback import rolling_back_on_error
from explainmetrics.model.adapter_protocol import summarise_labels
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import owner, to_device
from explainmetrics.model.execution.modes import is_sharded
from explainmetrics.model.execution.row_limit import RowLimit
from explainmetrics.model.execution.tables import TableReader
from explainmetrics.model.sizing import check_first_dim_is_samples, rows_that_fit, split_by_batch_size, split_by_memory
from explainmetrics.model.task import TaskHints


class Runner:
    """Drives evaluators through one run. The caller passes it each batch of each source, then calls :meth:`finish`.

    An evaluator whose error is caught by ``failures`` gets no more batches, and the others continue.
    """

    def __init__(
        self,
        model: Model,
        evaluators: Sequence[Evaluator],
        sources: Sequence[Source],
        runtime: Runtime,
        failures: Failures | None = None,
    ) -> None:
        self._model, self._evaluators, self.sources = model, evaluators, sources
        self._failures, self._is_sharded = failures or Failures(runtime), is_sharded(owner(model))
        self._meets_for_passes = self._is_sharded and self._failures.forgives_any(evaluators)
        self.runtime = runtime.for_sharded_model() if self._meets_for_passes else runtime
        self.has_started = self._has_finished = False
        self._bound: list[tuple[object, BoundModel]] = []
        self._limit = RowLimit()
        self._tables = {evaluator: TableReader(model, evaluator.options.forward) for evaluator in evaluators}
        self._columns: dict[Evaluator, tuple[Columns | None, ...]] = {}
        self._faults: dict[tuple[Evaluator, ...], Faults] = {}
        self._error: Exception | None = None
        for source in sources:
            source.gives_subset = any(evaluator.options.max_samples for evaluator in evaluators)

    def step(self, item: object, source: int = 0) -> Readings:
        """Evaluate one DataLoader item, starting the run if it is the first. Return each evaluator's batch."""
        read: Callable[[], Readings] = partial(self.read, item, source)
        readings = chosen = Readings()
        if not self.has_started:
            read = self.start(read).copy
        with self.defer_errors():
            if self._error is None:
                with self._failures.on_this_rank(*self._evaluators):
                    chosen = self.chosen(readings := read(), source)
                self.update(chosen, source)
        return readings

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Hold back an error until :meth:`finish`, where all ranks raise together.

        A rank that left a Trainer's loop early would make the others hang.
        """
        try:
            yield
        except Exception as error:
            if self.runtime.world_size == 1 or self._is_sharded:  # other shards are waiting in a forward pass
                raise
            self._error = self._error or error

    def read(self, item: object, source: int = 0) -> Readings:
        """Convert a DataLoader item into a :class:`Batch` for each evaluator that takes it."""
        loader = self.sources[source]
        loader.advance()
        item = loader.unambiguous(item)
        readings: Readings = {}
        for evaluator in () if item is None else self._evaluators:  # a `collate_fn` skips a batch with None
            if self.takes(evaluator, loader.number):
                reusable = (readings[other] for other in readings if self._reads_alike(evaluator, other))
                with self._failures.on_this_rank(evaluator):
                    batch = next(reusable, None) or self._read(evaluator, item, loader)
                    readings[evaluator] = replace(batch, target=evaluator.target)
        for batch in list(readings.values())[:1]:
            loader.update_checksum(batch)
        return readings

    def takes(self, evaluator: Evaluator, batch_number: int) -> bool:
        """Check whether the evaluator takes this batch: it has not failed, nor reached ``max_batches``."""
        return evaluator.takes(batch_number) and evaluator not in self._failures.causes

    def _reads_alike(self, evaluator: Evaluator, earlier: Evaluator) -> bool:
        """Check whether ``evaluator`` can reuse the batch that ``earlier`` has read."""
        options, earlier_options = evaluator.options, earlier.options
        covers_regions = bool(earlier.needs_regions) or not evaluator.needs_regions
        return covers_regions and (options.unpack, options.mask) == (earlier_options.unpack, earlier_options.mask)

    def _runtime_for(self, evaluator: Evaluator) -> Runtime:
        if not evaluator.has_examples:  # only they need the collation, which may take a search to find
            return self.runtime
        return replace(self.runtime, collation=self.runtime.collation or self.sources[0].collation)

    def _read(self, evaluator: Evaluator, item: object, source: Source) -> Batch:
        batch = self._with_own_table(source.place(source.with_xyxy_boxes(evaluator.read(item), item)), evaluator)
        return batch.in_columns(self._columns.setdefault(evaluator, batch.columns), "A batch")

    def _with_own_table(self, batch: Batch, evaluator: Evaluator) -> Batch:
        """Give the batch the table that a model outside torch takes. Return it unchanged for any other model."""
        return self._tables[evaluator].read(batch)

    def start(self, read: Callable[[], Readings], whole: Batch | None = None) -> Readings:
        """Read the first batch with ``read``, start the evaluators, and return the batch of each one that started.

        The task is inferred from the first labels of every rank, or from all labels if ``whole`` holds the entire data.
        """
        self.has_started = True
        with self.runtime.failing_together():
            firsts = read()
            has_failed = all(evaluator in self._failures.causes for evaluator in self._evaluators)
            if not firsts and not has_failed and self.runtime.world_size > 1 and self._is_sharded:
                raise ValueError("A sharded model needs every rank in each pass, and this one has no batch.")
        self._failures.agree()
        for evaluator in self._active_evaluators():
            with self._failures.on_all_ranks(evaluator):
                self._start(evaluator, firsts.get(evaluator), whole)
        return {evaluator: firsts[evaluator] for evaluator in self._active_evaluators() if evaluator in firsts}

    def _active_evaluators(self) -> list[Evaluator]:
        return [evaluator for evaluator in self._evaluators if evaluator not in self._failures.causes]

    def _start(self, evaluator: Evaluator, first: Batch | None, whole: Batch | None) -> None:
        options, labelled = evaluator.options, self._with_own_table(whole, evaluator) if whole else first
        local = labelled and summarise_labels(labelled, options.forward), labelled and labelled.loss
        summaries, losses = zip(*self.runtime.gather(local), strict=True)
        hints = TaskHints(options.task, labels=LabelSummary.joined(summaries), loss=next(filter(None, losses), None))
        bind = partial(self._bind, options, hints, None if first is None else first.size)
        evaluator.start(bind, self._runtime_for(evaluator), len(self.sources), first and self._to_device(first))
        if first is not None and self._is_sharded:  # probe the model now, while the ranks are in sync
            evaluator.model.facts(evaluator.model.prepare(first))

    def chosen(self, readings: Readings, source: int = 0) -> Readings:
        """Keep the rows in each evaluator's ``max_samples`` subset. Those with the same subset share the tensors."""
        if all(evaluator.options.max_samples is None for evaluator in readings):
            return readings
        selected: Readings = {}
        for group, whole in sharing_groups(readings):
            options, batch = group[0].options, cast(Batch | None, whole)
            if options.max_samples is not None:
                subset = self.sources[source].subset(options.max_samples, options.seed)
                batch = narrowed(self._to_device(whole), subset, group[0].model)
            if batch is not None:
                selected.update(dict.fromkeys(group, batch))
        return selected

    def update(self, readings: Readings, source: int = 0) -> None:
        """Update the evaluators that have not failed, sharing model passes where possible."""
        if self._meets_for_passes:
            self._failures.agree()
        for group, batch in sharing_groups({x: readings[x] for x in readings if x not in self._failures.causes}):
            self._update_or_retry_alone(group, batch, source)

    def _update_or_retry_alone(self, group: Sequence[Evaluator], batch: Batch, source: int) -> None:
        """Update a group. If its shared pass fails, retry each evaluator alone, since only one may be at fault."""
        guard = self.runtime.failing_together if self._meets_for_passes else nullcontext
        with self._failures.on_this_rank(*group):
            try:
                with guard():
                    self._update_within_memory(group, batch, source)
                return
            except Exception as error:
                if len(group) == 1 or is_fatal(error) or not self._failures.forgives_any(group):
                    raise
                log_error("A pass that several callbacks share", error)
        for evaluator in group if len(group) > 1 else ():
            self._update_or_retry_alone([evaluator], batch, source)

    def _update_within_memory(self, group: Sequence[Evaluator], batch: Batch, source: int) -> None:
        """Update a group. If its metrics can be rolled back, retry in smaller pieces when memory runs out."""
        metrics = [evaluator.metrics_of(source) for evaluator in group]
        can_repeat = None not in metrics

        def attempt() -> None:
            with (
                rolling_back_on_error(metric for evaluator_metrics in metrics for metric in evaluator_metrics or ()),
                deferring_checks(self._faults.setdefault(tuple(group), {})),
            ):
                self._update_group(group, self._to_device(batch), source, may_split=can_repeat)

        if can_repeat:
            group[0].model.retrying(attempt, batch)
        else:
            attempt()

    def rows_that_fit(self, evaluator: Evaluator, usual_size: int, batch: Batch) -> int:
        """Return the size up to which batches may be concatenated for the evaluator, or 0 if they must not be.

        With a ``forward`` adapter it is 0, since an adapter converts each batch as it comes.
        """
        if not evaluator.takes_joined_batches or isinstance(evaluator.options.forward, Adapter):
            return 0
        model, batch = evaluator.model, self._to_device(batch)
        if evaluator.options.max_samples is None:
            return rows_that_fit(model, batch)
        return 0 if model.facts(batch).work is None else usual_size

    def raise_deferred_errors(self) -> None:
        """Raise the errors of the deferred checks. This synchronises with the device."""
        for group, faults in self._faults.items():
            with self._failures.on_this_rank(*group):
                raise_first(faults)
        for evaluator in self._active_evaluators():
            with self._failures.on_this_rank(evaluator):
                evaluator.raise_deferred_errors()

    def finish(self) -> None:
        """End the run, and raise any deferred error. Call on every rank.

        A rank without batches starts only now, so that it joins the other ranks' collectives in the same order.
        """
        if self._has_finished:
            return
        self._has_finished = True
        if not self.has_started:
            self.start(dict)
        with self.runtime.failing_together():
            if self._error is not None:
                raise self._error
            self.raise_deferred_errors()
            for number, source in enumerate(self.sources):
                source.finish()
                for evaluator in self._active_evaluators() if source.repeats_an_earlier_rank else ():
                    evaluator.discard(number)
        self._failures.agree()

    def _update_group(self, group: Sequence[Evaluator], batch: Batch, source: int, *, may_split: bool) -> None:
        """Split the batch into pieces, and give each piece to every evaluator with one shared cache."""
        model, shared = group[0].model, None
        needs = [need for evaluator in group for need in evaluator.gradient_needs()]
        # TCAV studies alone share no pass: each skips the samples outside its targets, and takes any kind of labels.
        if len(needs) > 1 and not all(need.is_study for need in needs):
            layers = list(dict.fromkeys(layer for need in needs for layer in need.layers))
            model = shared = self._bind(group[0].options, model.hints, None, layers)
        if group[0].options.max_samples is not None:  # after subsampling, the original batch boundaries do not apply
            # Duplicate a single sample, since many models squeeze away a batch dimension of size 1.
            is_lone = batch.size == 1 and model.batch_size != 1 and not model.is_sharded
            batch = batch.rows(torch.zeros(2, dtype=torch.long), 1, slice(1)) if is_lone else replace(batch, parts=())
        check_first_dim_is_samples(model, batch)
        for whole in self._pieces_to_run(split_by_batch_size(model, batch)):
            held = model.hold(whole) if group[0].follows_outputs else whole
            for piece in self._pieces_to_run(split_by_memory(model, held)) if may_split else [held]:
                cache = PassCache(needs, shared)
                for evaluator in group:
                    evaluator.update(piece, source, cache)

    def _pieces_to_run(self, pieces: Iterable[Batch]) -> Iterable[Batch]:
        """Drop the pieces in which no row counts. For a sharded model, pad all ranks to equally many instead."""
        if not self._is_sharded:
            return (piece for piece in pieces if piece.size is None or len(range(piece.size)[piece.real]))
        local = list(pieces)
        return local + [replace(local[-1], real=slice(0))] * (max(self.runtime.gather(len(local))) - len(local))

    def _to_device(self, batch: Batch) -> Batch:
        return batch if self.runtime.places_batches else to_device(batch, self._model)

    def _bind(
        self, options: ReadingOptions, hints: TaskHints, usual_size: int | None, layers: Sequence[Layer]
    ) -> BoundModel:
        """Return the cached bound model for these options and layers, so that it is probed only once."""
        key = (
            options.forward,
            id(options.tokenizer),
            options.batch_size,
            replace(hints, is_classifier=False),
            list(layers),
        )
        if all(key != other for other, _ in self._bound):
            model = replace(
                options.bind(self._model, layers or None),
                precision=self.runtime.precision,
                unscaled_precision=self.runtime.unscaled_precision,
                usual_size=usual_size,
                takes_gradients=any(evaluator.takes_gradients for evaluator in self._evaluators),
                limit=self._limit,
            )
            model = replace(model, hints=replace(hints, is_classifier=hints.is_classifier or model.hints.is_classifier))
            self._bound.append((key, model))
        return next(model for other, model in self._bound if other == key)
