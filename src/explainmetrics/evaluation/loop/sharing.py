"""Finding the evaluators that can share the forward and backward passes over a batch."""

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.evaluation.loop.evaluator import Evaluator, Readings

_SHARED_OPTIONS = ("task", "forward", "mask", "batch_size", "max_samples", "tokenizer")


def sharing_groups(readings: Readings) -> list[tuple[list[Evaluator], Batch]]:
    """Group the evaluators that explain the same outputs for the same tensors. Return each group with its batch."""
    groups: list[tuple[list[Evaluator], Batch]] = []
    for evaluator, batch in readings.items():
        for index, (group, group_batch) in enumerate(groups):
            alike = all(getattr(evaluator.options, x) == getattr(group[0].options, x) for x in _SHARED_OPTIONS)
            alike &= evaluator.options.max_samples is None or evaluator.options.seed == group[0].options.seed
            if alike and _have_same_tensors(batch, group_batch):
                groups[index] = [*group, evaluator], batch if group_batch.regions is None else group_batch
                break
        else:
            groups.append(([evaluator], batch))
    return groups


def _have_same_tensors(first: Batch, second: Batch) -> bool:
    """Check whether two batches hold the same tensor objects, as they often do with different ``unpack`` functions."""
    tensors = [[id(tensor) for tensor in tensors_in(batch.inputs)] for batch in (first, second)]
    same_inputs = first.inputs is second.inputs or (bool(tensors[0]) and tensors[0] == tensors[1])
    same_regions = first.regions is second.regions or first.regions is None or second.regions is None
    return (
        same_inputs
        and same_regions
        and first.labels is second.labels
        and (first.names, first.target, first.loss) == (second.names, second.target, second.loss)
    )
