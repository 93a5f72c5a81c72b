"""Hosting the runner ourselves, for data that no Trainer iterates."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import torch
from tqdm.auto import tqdm

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime, raising_on_every_rank
from explainmetrics.core.types import Data, Model
from explainmetrics.evaluation.regrouping import joined
from explainmetrics.evaluation.runner import Evaluator, Readings, Runner
from explainmetrics.evaluation.source import OwnSource
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.execution.modes import is_sharded


def run(
    model: Model, data: Data, evaluator: Evaluator, runtime: Runtime, title: str, *, regions: bool = False
) -> OwnSource:
    """Be the host: take an evaluator through ``data``. With ``regions``, a tuple of three is not three batches."""
    options = evaluator.options
    with keep_random_state(runtime.device), torch.inference_mode(False), torch.no_grad():
        with raising_on_every_rank("Reading the data", runtime):
            source = OwnSource(
                data, options.step, options.seed, runtime, unpacks=options.unpack is not None, regions=regions
            )
        source.follow_earlier_ranks()
        if options.max_samples is not None:
            source.narrow_to(options.max_samples, may_skip=not is_sharded(owner(model)))
        runner = Runner(model, [evaluator], [source], runtime)
        batches = _readings(runner, source, evaluator, title if runtime.progress else None)
        with raising_on_every_rank("Reading the data", runtime):
            first = next(batches, {})
        runner.start(first, source.whole)
        with raising_on_every_rank("The evaluation", runtime):
            own = (batch for readings in chain([first], batches) for batch in runner.chosen(readings).values())
            usual_size = sum(batch.size or 0 for batch in first.values())
            for batch in joined(own, partial(runner.rows_that_fit, evaluator, usual_size)):
                runner.update({evaluator: batch})
        runner.finish()
    return source


def _readings(runner: Runner, source: OwnSource, evaluator: Evaluator, title: str | None) -> Iterator[Readings]:
    """Those of the batches that are not empty. None is drawn that the evaluator would not take."""
    total = min(filter(None, (source.length, evaluator.max_batches)), default=None)
    for item in tqdm(iter(source), title, total, leave=False, disable=title is None):
        readings = runner.read(item)
        if readings[evaluator].size != 0:
            yield readings
        if not evaluator.takes(source.number + 1):
            return
