"""Where a measurement runs: on its own, or as one rank of a training run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
Precision = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Runtime:
    """The process that measures, and what its driver does to batches and passes.

    Attributes:
        local_size: The number of ranks that share this machine's memory.
        precision: Wraps each pass through the model.
        unscaled_precision: Replaces it for explainers whose gradients we cannot scale against float16's underflow.
        prepare: What is done to an evaluated batch before we see it.
        has_batch_hooks: Whether ``prepare`` runs code of the user's.
        places_batches: Whether the host has put each evaluated batch on its device, in its dtype.
        progress: Whether to show progress bars.
        group: The ranks, if they are not the default group.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    precision: Precision = nullcontext
    unscaled_precision: Precision | None = None
    prepare: Callable[[object], object] = lambda batch: batch
    has_batch_hooks: bool = False
    places_batches: bool = False
    progress: bool = False
    group: dist.ProcessGroup | None = None

    @classmethod
    def of_group(cls, device: torch.device | None, group: dist.ProcessGroup | None, *, progress: bool) -> "Runtime":
        """One rank of the user's process group, or without one a process on its own."""
        rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        local_size = min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        return cls(device or torch.device("cpu"), rank, size, local_size, progress=progress and rank == 0, group=group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks must call this."""
        return gather_objects(value, self.world_size, self.group)


def gather_objects(value: T, world_size: int, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's value. All ranks must call this."""
    everyones = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(everyones, value, group)
    return everyones


@contextmanager
def raising_on_every_rank(what: str, runtime: Runtime) -> Iterator[None]:
    """For a block in which the ranks do not communicate: if one fails, the others do not wait for it afterwards."""
    try:
        yield
    except Exception as error:
        runtime.gather(f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(runtime.gather("")):
        if message:
            raise RuntimeError(f"{what} failed on rank {rank}. {message}")
