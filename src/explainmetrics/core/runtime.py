"""Where a measurement runs: on its own, or as one rank of a training run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch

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
        progress: Whether to show progress bars.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    precision: Precision = nullcontext
    unscaled_precision: Precision | None = None
    prepare: Callable[[object], object] = lambda batch: batch
    has_batch_hooks: bool = False
    progress: bool = False


def gather_objects(value: T, world_size: int) -> list[T]:
    """Every rank's value. All ranks must call this."""
    everyones = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(everyones, value)
    return everyones
