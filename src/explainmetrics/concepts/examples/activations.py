"""Running the concept examples through the model once, shared out among the ranks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.core.runtime import Host

Activations = dict[str, Tensor]  # by layer
# From a set, and the first and the step of its batches to run, to each one's number and activations.
Activate = Callable[[ExampleSet, int, int], Iterable[tuple[int, Activations]]]
Key = tuple[int, int]  # a set's number and a batch's


def collect(
    sets: Sequence[ExampleSet], activate: Activate, host: Host, device: torch.device, *, spare_rows: int
) -> list[Activations]:
    """Each set's activations, whole on every rank.

    ``spare_rows`` is what the rest of the study will hold, in examples' worth of memory.
    """
    if host.world_size == 1:
        pieces = _run(sets, activate, host, [host.rank], spare_rows)
    else:
        idle: list[Any] = [None] * host.world_size
        dist.all_gather_object(idle, host.idle)
        workers = [rank for rank in range(host.world_size) if not idle[rank] or all(idle)]
        try:
            pieces, failure = _run(sets, activate, host, workers, spare_rows), None
        except Exception as error:  # told to the other ranks first, or they would wait for this one
            pieces, failure = {}, error
        pieces = _exchange(pieces, failure, host, device)
    result = [_join(pieces, number, examples) for number, examples in enumerate(sets)]
    for examples, joined in zip(sets, result, strict=True):
        for layer, values in joined.items():
            check_shape(layer, examples.what, values.shape[1:], sets[0].what, result[0][layer].shape[1:])
    return result


def _join(pieces: dict[Key, Activations], number: int, examples: ExampleSet) -> Activations:
    """Take one set's batches out of ``pieces``, as one."""
    mine = [pieces.pop(key) for key in sorted(pieces) if key[0] == number]
    check_size(examples.what, sum(len(next(iter(piece.values()))) for piece in mine))
    for piece in mine:
        for layer, values in piece.items():
            check_shape(layer, examples.what, values.shape[1:], "Its first batch", mine[0][layer].shape[1:])
    return mine[0] if len(mine) == 1 else {layer: torch.cat([piece[layer] for piece in mine]) for layer in mine[0]}


def check_shape(layer: str, what: str, shape: Sequence[int], other: str, expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(
            f"{what} has activations of shape {tuple(shape)} at layer {layer!r}, but {other[0].lower()}{other[1:]} "
            f'had {tuple(expected)}. Use inputs of one size, or `pool="mean"`.'
        )


def _run(
    sets: Sequence[ExampleSet], activate: Activate, host: Host, workers: list[int], spare_rows: int
) -> dict[Key, Activations]:
    pieces: dict[Key, Activations] = {}
    sizes, offset, free = [examples.expected_size for examples in sets], 0, None
    with tqdm(desc="Concept examples", total=sum(sizes) or None, disable=not host.progress, leave=False) as bar:
        for number, examples in enumerate(sets if host.rank in workers else ()):
            seen = 0
            # Whole batches are dealt out, so an example has the same neighbours on any number of ranks.
            for index, piece in activate(examples, (workers.index(host.rank) - offset) % len(workers), len(workers)):
                pieces[number, index] = piece
                first = next(iter(piece.values()))
                free = free_bytes(first.device, host.local_size) if free is None else free
                seen += len(first)
                if examples.size is None:
                    sizes[number] = max(sizes[number], seen * len(workers))
                # Joining copies the batches, and the allocator may keep their memory.
                copies = max(sizes) if host.world_size == 1 else sum(sizes)
                rows, row_bytes = sum(sizes) + copies + spare_rows, sum(x[0].nbytes for x in piece.values())
                check_fits(rows * row_bytes, free, f"A study of {sum(sizes):,} examples at {list(piece)}")
                bar.update(len(first))
            offset += examples.num_batches or 1
            if host.world_size == 1:  # now, so that the next set can reuse that memory
                pieces[number, 0] = _join(pieces, number, examples)
    return pieces


def _exchange(
    pieces: dict[Key, Activations], failure: Exception | None, host: Host, device: torch.device
) -> dict[Key, Activations]:
    layout = {key: {layer: (x.shape, x.dtype) for layer, x in piece.items()} for key, piece in pieces.items()}
    everyone: list[Any] = [None] * host.world_size
    dist.all_gather_object(everyone, (layout, failure and f"{type(failure).__name__}: {failure}"))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(everyone):
        if message:
            raise RuntimeError(f"The concept examples failed on rank {rank}. {message}")
    for rank, (layout, _) in enumerate(everyone):
        for key, layers in layout.items():
            piece = pieces.setdefault(key, {})
            for layer, (shape, dtype) in layers.items():
                mine = rank == host.rank
                piece[layer] = piece[layer].contiguous() if mine else torch.empty(shape, dtype=dtype, device=device)
                dist.broadcast(piece[layer], rank)
    return pieces
