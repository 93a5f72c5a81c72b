"""Where a measurement runs: on its own, or as one rank of a training run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from explainmetrics.core.types import MaskFn, UnpackFn

T = TypeVar("T")
BatchT = TypeVar("BatchT")  # `data.batch.Batch`, which is a layer above
Precision = Callable[[], AbstractContextManager[object]]

_IS_TOLD, _IS_FATAL = "is_known_to_all_ranks", "has_broken_a_sharded_pass"


class ExampleReader(Protocol[BatchT]):
    """Reads a batch of concept examples. ``what`` names their set, for errors."""

    def read_whole(self, item: object, what: str, unpack: UnpackFn | None, mask: MaskFn | None) -> BatchT:
        """Read a batch that has the form of an evaluated one."""

    def read_bare(self, batch: BatchT, what: str, *, is_loaded: bool) -> BatchT:
        """Check inputs without labels. If they ``is_loaded`` from a dataset, they need not be finished ones."""


class _Failure(NamedTuple):
    message: str


class _NextPass(NamedTuple):
    """What a rank sends before each pass of a sharded model."""


def is_fatal(error: Exception) -> bool:
    """Check whether an error has left a sharded model in the middle of a pass, from which no run can go on."""
    return hasattr(error, _IS_FATAL) or (isinstance(error.__cause__, Exception) and is_fatal(error.__cause__))


def _told(error: Exception) -> Exception:
    setattr(error, _IS_TOLD, True)
    return error


@dataclass(frozen=True)
class Runtime:
    """The process that measures, and what its driver does to batches and passes.

    Attributes:
        local_size: The number of ranks that share this machine's memory.
        precision: Wraps each pass through the model.
        unscaled_precision: Replaces it for explainers whose gradients we cannot scale against float16's underflow.
        example_reader: Does to concept examples what the driver does to evaluated batches, if that is anything.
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
    example_reader: ExampleReader[Any] | None = None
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
        """Every rank's value. All ranks must call this, and it raises if one of them has failed in its place."""
        everyones = self._exchanged(value)
        for rank, found in enumerate(everyones):
            if isinstance(found, _Failure):
                raise _told(RuntimeError(f"The run failed on rank {rank}. {found.message}"))
        if len({isinstance(found, _NextPass) for found in everyones}) > 1:
            raise _told(RuntimeError("A sharded model needs every rank in each pass, and only some of them make one."))
        return everyones

    def for_sharded_model(self) -> "Runtime":
        """Return a runtime whose ranks meet before each pass, so that none waits inside one for a rank that failed."""

        @contextmanager
        def meeting_first(precision: Precision) -> Iterator[None]:
            self.gather(_NextPass())
            try:
                with precision():
                    yield
            except Exception as error:
                setattr(error, _IS_FATAL, True)
                raise

        unscaled = self.unscaled_precision and partial(meeting_first, self.unscaled_precision)
        return replace(self, precision=partial(meeting_first, self.precision), unscaled_precision=unscaled)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on one rank answers the others' next :meth:`gather`, so any other collective must follow one."""
        try:
            yield
        except Exception as error:
            if self.world_size > 1 and not hasattr(error, _IS_TOLD) and not is_fatal(error):
                self._exchanged(_Failure(f"{type(error).__name__}: {error}"))
                _told(error)
            raise
        self.gather(None)

    def _exchanged(self, value: T) -> list[T]:
        everyones = [value] * self.world_size
        if self.world_size > 1:
            # NCCL sends objects from the current device, which a plain script may have left at 0 on every rank.
            on_device = getattr(torch.get_device_module(self.device), "device", nullcontext)
            with on_device(self.device):
                dist.all_gather_object(everyones, value, self.group)
        return everyones
