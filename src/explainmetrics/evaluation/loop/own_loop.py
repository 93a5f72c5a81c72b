"""The loop that drives the runner when no Trainer supplies the batches."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data, Model
from explainmetrics.data.loading.order import keeping_order
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.loading.source import IteratedSource
from explainmetrics.evaluation.loop.evaluator import Evaluator, Readings
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.loop.regrouping import joined
from explainmetrics.evaluation.loop.runner import Runner
from explainmetrics.evaluation.resuming import Progress
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.execution.estimators import Estimator
from explainmetrics.model.execution.modes import is_sharded

_SECONDS_BETWEEN_CHECKS = 2.0
_ESTIMATOR_ROWS = 2**14


def run(
    model: Model,
    data: Data,
    evaluators: Sequence[Evaluator],
    runtime: Runtime,
    title: str,
    *,
    regions: bool = False,
    progress: Progress | None = None,
    failures: Failures | None = None,
) -> IteratedSource:
    """Run the evaluators over ``data``, and return the source that it was read through.

    With ``regions``, a tuple of three means ``(inputs, labels, regions)`` and not three batches.
    """
    lead, has_shards = evaluators[0], is_sharded(owner(model))
    goes_on = isinstance(data, Iterator) and not isinstance(data, Dataset)  # so its draws must not repeat
    with (
        runtime.failing_together(),
        OwnGenerators(None if goes_on else data, model).kept(),
        keeping_order([data]),
        keep_random_state(runtime.device),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        unpacks, options = lead.options.unpack is not None, lead.options
        source = IteratedSource(
            data, _rows_per_batch(model, evaluators), options.seed, runtime, unpacks=unpacks, regions=regions
        )
        source.offset_by_lower_ranks()
        if any(evaluator.options.max_samples for evaluator in evaluators):
            source.find_population()
        if options.max_samples is not None and len(evaluators) == 1 and not has_shards:
            source.skip_all_but(options.max_samples)
        runner = Runner(model, evaluators, [source], runtime, failures)
        batches = _read_batches(runner, source, evaluators, title if runtime.progress else None)
        first = runner.start(lambda: next(batches, {}), source.whole)
        read = chain([first], batches if has_shards else _with_periodic_sync(batches, runtime))
        work: Iterable[Readings] = filter(None, map(runner.chosen, read))
        if len(evaluators) == 1 and lead in first and not has_shards:
            fitting = partial(runner.rows_that_fit, lead, sum(batch.size or 0 for batch in first.values()))
            work = ({lead: batch} for batch in joined((readings[lead] for readings in work), fitting))
        if progress is not None:  # after joining, so that a saved batch is checked with the rounding that it had
            work = progress.remaining(work, runner)
        with nullcontext() if progress is None else progress.saving_on_error(runner):
            for readings in _in_lockstep(work, runtime) if has_shards else work:
                runner.update(readings)
                if progress is not None:
                    progress.note_batch(runner)
            runner.finish()
    return source


def _rows_per_batch(model: Model, evaluators: Sequence[Evaluator]) -> int:
    """Return the batch size for data that is not batched. A call of an estimator costs as much as many rows do."""
    (lead, *others), options = evaluators, evaluators[0].options
    only_predicts = not (others or lead.takes_gradients) and Estimator.of(model, options.forward) is not None
    return _ESTIMATOR_ROWS if only_predicts and not (options.batch_size or lead.max_batches) else options.step


def _read_batches(
    runner: Runner, source: IteratedSource, evaluators: Sequence[Evaluator], title: str | None
) -> Iterator[Readings]:
    """Yield the non-empty batches until every evaluator has failed or reached ``max_batches``."""
    total = min(filter(None, (source.length, evaluators[0].max_batches)), default=None)
    items = islice(source, None)  # tqdm would close the user's generator, which may go on
    for item in tqdm(items, title, total, leave=False, disable=title is None):
        if readings := {evaluator: batch for evaluator, batch in runner.read(item).items() if batch.size != 0}:
            yield readings
        if not any(runner.takes(evaluator, source.number + 1) for evaluator in evaluators):
            return


def _with_periodic_sync(work: Iterable[Readings], runtime: Runtime) -> Iterator[Readings]:
    """Yield the batches, and sync the ranks every few seconds.

    All ranks then learn of a failure soon, and none waits long in one collective for a slower rank.
    """
    last = time.monotonic()
    for readings in work:
        yield readings
        if time.monotonic() - last > _SECONDS_BETWEEN_CHECKS:
            runtime.gather(True)
            last = time.monotonic()
    while any(runtime.gather(False)):
        pass


def _in_lockstep(work: Iterable[Readings], runtime: Runtime) -> Iterator[Readings]:
    """Yield equally many batches on all ranks, since a sharded model needs every rank in each forward pass.

    A rank that has run out repeats its last batch, which does not count.
    """
    batches = iter(work)
    last: Readings = {}
    while any(runtime.gather((readings := next(batches, None)) is not None)):
        last = readings or {evaluator: replace(batch, real=slice(0)) for evaluator, batch in last.items()}
        yield last
