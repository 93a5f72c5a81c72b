"""Finding the evaluators that can share the passes over a batch."""

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.evaluation.loop.evaluator import Evaluator, Readings

_SHARED_OPTIONS = ("task", "forward", "mask", "batch_size", "max_samples", "tokenizer")


def sharing_groups(readings: Readings) -> list[tuple[list[Evaluator], Batch]]:
    """The evaluators that follow the same outputs of the same tensors, each group with a batch that serves all."""
    groups: list[tuple[list[Evaluator], Batch]] = []
    for evaluator, batch in readings.items():
        for number, (group, theirs) in enumerate(groups):
            alike = all(getattr(evaluator.options, x) == getattr(group[0].options, x) for x in _SHARED_OPTIONS)
            alike &= evaluator.options.max_samples is None or evaluator.options.seed == group[0].options.seed
            if alike and _hold_the_same(batch, theirs):
                groups[number] = [*group, evaluator], batch if theirs.regions is None else theirs
                break
        else:
            groups.append(([evaluator], batch))
    return groups


def _hold_the_same(ours: Batch, theirs: Batch) -> bool:
    """Two ways to unpack a batch often pick the very same tensors."""
    tensors = [[id(tensor) for tensor in tensors_in(batch.inputs)] for batch in (ours, theirs)]
    same_inputs = ours.inputs is theirs.inputs or (bool(tensors[0]) and tensors[0] == tensors[1])
    same_regions = ours.regions is theirs.regions or ours.regions is None or theirs.regions is None
    return (
        same_inputs
        and same_regions
        and ours.labels is theirs.labels
        and (ours.names, ours.target, ours.loss) == (theirs.names, theirs.target, theirs.loss)
    )
