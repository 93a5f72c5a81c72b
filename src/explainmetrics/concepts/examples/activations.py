"""Running the concept examples through the model once, with the work split among the ranks."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.core.runtime import Runtime

Activations = dict[str, Tensor]  # by layer, and under the key `SKETCH` a sample of the inputs' values
SKETCH = "."  # which is no layer's name
# `activate(examples, first, step)` yields the index and activations of every `step`-th batch from `first`.
Activate = Callable[[ExampleSet, int, int], Iterable[tuple[int, Activations]]]
Batches = dict[int, Activations]  # one set's activations, by batch index; empty for a batch that was skipped


def collect(
    sets: Sequence[ExampleSet], activate: Activate, runtime: Runtime, *, is_idle: bool, sharded: bool, spare_rows: int
) -> list[Activations]:
    """Return each set's activations by layer. Every rank gets all of them.

    A rank ``is_idle`` if it got no batch to evaluate, so that its weights may no longer be the evaluated ones.
    ``spare_rows`` is the memory that the rest of the study needs, in units of one example's activations.
    """
    budget = _MemoryBudget(sets, runtime, spare_rows, runtime.world_size if sharded else 1)
    with tqdm(desc="Concept examples", total=budget.examples or None, disable=not runtime.progress, leave=False) as bar:

        def run(number: int, first: int, step: int) -> Batches:
            batches: Batches = {index: {} for index in range(first, sets[number].num_batches or 0, step)}
            for index, activations in activate(sets[number], first, step):
                batches[index] = activations
                budget.add(number, activations, step)
                bar.update(_batch_size(activations))
            return batches

        if runtime.world_size == 1:  # concatenate each set right away, so that the next can reuse its memory
            result = [_concatenate(run(number, 0, 1), examples) for number, examples in enumerate(sets)]
        else:
            shared = _run_shards(sets, run, runtime) if sharded else _run_round_robin(sets, run, runtime, is_idle)
            result = [_concatenate(batches, examples) for batches, examples in zip(shared, sets, strict=True)]
    for examples, joined in zip(sets, result, strict=True):
        for layer, values in joined.items():
            check_shape(layer, examples.what, values.shape[1:], sets[0].what, result[0][layer].shape[1:])
    return result


def check_shape(layer: str, what: str, shape: Sequence[int], other: str, expected: Sequence[int]) -> None:
    """Raise if the activations of ``what`` differ in shape from the activations of ``other``."""
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{what} has activations of shape {tuple(shape)} at layer {layer!r}, but {other[0].lower()}{other[1:]} "
            f'had {tuple(expected)}. Use inputs of one size, or `pool="mean"`.'
        )


class _MemoryBudget:
    """Estimates a study's memory, and raises as soon as a batch shows that the activations will not fit."""

    def __init__(self, sets: Sequence[ExampleSet], runtime: Runtime, spare_rows: int, shares: int) -> None:
        self._sizes = [shares * examples.expected_size for examples in sets]
        self._is_stream = [examples.size is None for examples in sets]
        self._seen = [0] * len(sets)
        self._runtime, self._spare_rows = runtime, spare_rows
        self._free: float | None = None

    @property
    def examples(self) -> int:
        return sum(self._sizes)

    def add(self, number: int, activations: Activations, workers: int) -> None:
        """Update the estimate with one batch of the set at index ``number``, and raise if it is too large."""
        if self._free is None:
            self._free = free_bytes(next(iter(activations.values())).device, self._runtime.local_size)
        self._seen[number] += _batch_size(activations) * workers
        if self._is_stream[number]:
            self._sizes[number] = max(self._sizes[number], self._seen[number])
        # Concatenating copies the batches, and the allocator may keep their memory.
        copies = max(self._sizes) if self._runtime.world_size == 1 else self.examples
        row_bytes = sum(values[0].nbytes for values in activations.values())
        needed = (self.examples + copies + self._spare_rows) * row_bytes
        layers = [layer for layer in activations if layer != SKETCH]
        check_fits(needed, self._free, f"A study of {self.examples:,} examples at {layers}")


def _batch_size(activations: Activations) -> int:
    return len(next(iter(activations.values()), ()))


def _concatenate(batches: Batches, examples: ExampleSet) -> Activations:
    """Concatenate ``batches`` into one tensor per layer, and empty the dict to free its memory."""
    ordered = [batches.pop(number) for number in sorted(batches)]
    examples.rows_per_batch = list(map(_batch_size, ordered))
    check_size(examples.what, sum(examples.rows_per_batch))
    ordered = list(filter(None, ordered))
    for activations in ordered:
        for layer, values in activations.items():
            check_shape(layer, examples.what, values.shape[1:], "Its first batch", ordered[0][layer].shape[1:])
    if len(ordered) == 1:
        return ordered[0]
    return {layer: torch.cat([activations[layer] for activations in ordered]) for layer in ordered[0]}


def _run_round_robin(
    sets: Sequence[ExampleSet], run: Callable[[int, int, int], Batches], runtime: Runtime, is_idle: bool
) -> list[Batches]:
    """Split the batches of sets that every rank holds among the ranks, and return all activations.

    Whole batches are assigned round-robin, so an example is in the same batch for any number of ranks.
    """
    idle = runtime.gather(is_idle)
    workers = [rank for rank in range(runtime.world_size) if not idle[rank] or all(idle)]
    local: list[Batches] = [{} for _ in sets]
    if runtime.rank in workers:
        turn = workers.index(runtime.rank)
        for number, examples in enumerate(sets):
            local[number] = run(number, turn % len(workers), len(workers))
            turn -= examples.num_batches or 1
    return [_exchange(batches, runtime) for batches in local]


def _run_shards(sets: Sequence[ExampleSet], run: Callable[[int, int, int], Batches], runtime: Runtime) -> list[Batches]:
    """Run each rank's own shard of every set, and return all activations, with the batches in rank order."""
    local = [run(number, 0, 1) for number in range(len(sets))]
    return [_exchange({(runtime.rank << 32) + n: x for n, x in batches.items()}, runtime) for batches in local]


def _exchange(local: Batches, runtime: Runtime) -> Batches:
    """Broadcast each rank's batches of one set, and return the batches of all ranks."""
    metadata = [(number, layer, x.shape, x.dtype) for number, batch in local.items() for layer, x in batch.items()]
    gathered: Batches = {}
    broadcasts = []
    for rank, (numbers, entries) in enumerate(runtime.gather((list(local), metadata))):
        gathered |= {number: {} for number in numbers}
        for number, layer, shape, dtype in entries:
            if rank == runtime.rank:
                values = local[number].pop(layer).contiguous()
            else:
                values = torch.empty(shape, dtype=dtype, device=runtime.device)
            gathered[number][layer] = values
            broadcasts.append((rank, values))
    runtime.gather(None)  # a rank that ran out of memory here would not join the broadcasts
    for rank, values in broadcasts:
        dist.broadcast(values, group=runtime.group, group_src=rank)
    return gathered
