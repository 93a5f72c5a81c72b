"""Running the concept examples through the model once, shared out among the ranks."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.core.runtime import Runtime

Activations = dict[str, Tensor]  # by layer
# From a set, and the first and the step of its batches to run, to each one's number and activations.
Activate = Callable[[ExampleSet, int, int], Iterable[tuple[int, Activations]]]
Batches = dict[int, Activations]  # one set's, by number


def collect(
    sets: Sequence[ExampleSet], activate: Activate, runtime: Runtime, *, is_idle: bool, sharded: bool, spare_rows: int
) -> list[Activations]:
    """Each set's activations, whole on every rank.

    A rank ``is_idle`` if it got no batch to evaluate, so that its weights may no longer be the evaluated ones.
    ``spare_rows`` is what the rest of the study will hold, in examples' worth of memory.
    """
    budget = _MemoryBudget(sets, runtime, spare_rows, runtime.world_size if sharded else 1)
    with tqdm(desc="Concept examples", total=budget.examples or None, disable=not runtime.progress, leave=False) as bar:

        def run(number: int, first: int, step: int) -> Batches:
            batches = {}
            for index, activations in activate(sets[number], first, step):
                batches[index] = activations
                budget.add(number, activations, step)
                bar.update(_rows(activations))
            return batches

        if runtime.world_size == 1:  # each set is joined at once, so that the next can reuse its batches' memory
            result = [_join(run(number, 0, 1), examples) for number, examples in enumerate(sets)]
        else:
            shared = _run_own_shares(sets, run, runtime) if sharded else _run_shared_out(sets, run, runtime, is_idle)
            result = [_join(batches, examples) for batches, examples in zip(shared, sets, strict=True)]
    for examples, joined in zip(sets, result, strict=True):
        for layer, values in joined.items():
            check_shape(layer, examples.what, values.shape[1:], sets[0].what, result[0][layer].shape[1:])
    return result


def check_shape(layer: str, what: str, shape: Sequence[int], other: str, expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{what} has activations of shape {tuple(shape)} at layer {layer!r}, but {other[0].lower()}{other[1:]} "
            f'had {tuple(expected)}. Use inputs of one size, or `pool="mean"`.'
        )


class _MemoryBudget:
    """Refuses a study as soon as a batch shows that its activations cannot fit."""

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
        if self._free is None:
            self._free = free_bytes(next(iter(activations.values())).device, self._runtime.local_size)
        self._seen[number] += _rows(activations) * workers
        if self._is_stream[number]:
            self._sizes[number] = max(self._sizes[number], self._seen[number])
        # Joining copies the batches, and the allocator may keep their memory.
        copies = max(self._sizes) if self._runtime.world_size == 1 else self.examples
        row_bytes = sum(values[0].nbytes for values in activations.values())
        needed = (self.examples + copies + self._spare_rows) * row_bytes
        check_fits(needed, self._free, f"A study of {self.examples:,} examples at {list(activations)}")


def _rows(activations: Activations) -> int:
    return len(next(iter(activations.values())))


def _join(batches: Batches, examples: ExampleSet) -> Activations:
    """Empty ``batches`` into one tensor per layer."""
    ordered = [batches.pop(number) for number in sorted(batches)]
    check_size(examples.what, sum(map(_rows, ordered)))
    for activations in ordered:
        for layer, values in activations.items():
            check_shape(layer, examples.what, values.shape[1:], "Its first batch", ordered[0][layer].shape[1:])
    if len(ordered) == 1:
        return ordered[0]
    return {layer: torch.cat([activations[layer] for activations in ordered]) for layer in ordered[0]}


def _run_shared_out(
    sets: Sequence[ExampleSet], run: Callable[[int, int, int], Batches], runtime: Runtime, is_idle: bool
) -> list[Batches]:
    """Whole batches are dealt out in turn, so an example has the same neighbours on any number of ranks."""
    idle = runtime.gather(is_idle)
    workers = [rank for rank in range(runtime.world_size) if not idle[rank] or all(idle)]
    mine: list[Batches] = [{} for _ in sets]
    if runtime.rank in workers:
        turn = workers.index(runtime.rank)
        for number, examples in enumerate(sets):
            mine[number] = run(number, turn % len(workers), len(workers))
            turn -= examples.num_batches or 1
    return [_exchange(batches, runtime) for batches in mine]


def _run_own_shares(
    sets: Sequence[ExampleSet], run: Callable[[int, int, int], Batches], runtime: Runtime
) -> list[Batches]:
    """The ranks' batches follow one another."""
    mine = [run(number, 0, 1) for number in range(len(sets))]
    return [_exchange({(runtime.rank << 32) + n: x for n, x in batches.items()}, runtime) for batches in mine]


def _exchange(mine: Batches, runtime: Runtime) -> Batches:
    """Every rank's batches of one set."""
    held = [(number, layer, x.shape, x.dtype) for number, batch in mine.items() for layer, x in batch.items()]
    everyones: Batches = {}
    owned = []
    for rank, entries in enumerate(runtime.gather(held)):
        for number, layer, shape, dtype in entries:
            if rank == runtime.rank:
                values = mine[number].pop(layer).contiguous()
            else:
                values = torch.empty(shape, dtype=dtype, device=runtime.device)
            everyones.setdefault(number, {})[layer] = values
            owned.append((rank, values))
    runtime.gather(None)  # a rank without room for them would not join the broadcasts
    for rank, values in owned:
        dist.broadcast(values, group=runtime.group, group_src=rank)
    return everyones
