"""The process that an evaluation runs in: its device, its precision, and communication with the other ranks."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from explainmetrics.core.types import CollateFn, MaskFn, UnpackFn

T = TypeVar("T")
BatchT = TypeVar("BatchT")  # `data.batch.Batch`, which `core` may not import
Precision = Callable[[], AbstractContextManager[object]]

_IS_REPORTED, _IS_FATAL = "is_known_to_all_ranks", "has_broken_a_sharded_pass"


class ExampleReader(Protocol[BatchT]):
    """An object that prepares batches of concept examples. ``what`` names their concept set in errors."""

    def read_whole(self, item: object, what: str, unpack: UnpackFn | None, mask: MaskFn | None) -> BatchT:
        """Read a batch that has the same structure as the evaluated batches."""

    def read_bare(self, batch: BatchT, what: str, *, is_loaded: bool) -> BatchT:
        """Check and return a batch of inputs without labels.

        ``is_loaded`` says that they come from a dataset, and so may not yet be preprocessed for the model.
        """


class Collation(NamedTuple):
    """The evaluated DataLoader's own ``collate_fn``, its ``batch_size`` if it has one, and its dataset.

    Without ``takes_lists``, automatic batching is disabled, and the function gets one item of the dataset. With
    ``is_wrapped``, the batches pass through other code, which may change them.
    """

    collate_fn: CollateFn
    batch_size: int | None
    dataset: object
    takes_lists: bool = True
    is_wrapped: bool = False


class _Failure(NamedTuple):
    """The message that a rank sends in place of its value when it has raised an error."""

    message: str


class _NextPass(NamedTuple):
    """The message that a rank sends before each forward pass of a sharded model."""


def is_fatal(error: Exception) -> bool:
    """Check whether an error interrupted a sharded model's pass, after which the run cannot continue."""
    return hasattr(error, _IS_FATAL) or (isinstance(error.__cause__, Exception) and is_fatal(error.__cause__))


def _mark_reported(error: Exception) -> Exception:
    """Mark an error as known to all ranks, so that it is not sent to them again."""
    setattr(error, _IS_REPORTED, True)
    return error


@dataclass(frozen=True)
class Runtime:
    """This process's device and rank, and how the loop that drives it (such as a Trainer) treats batches and passes.

    Attributes:
        local_size: The number of ranks that share this machine's memory.
        precision: Returns the context manager, such as autocast, that wraps each pass through the model.
        unscaled_precision: Replaces ``precision`` for explainers whose gradients cannot be scaled to avoid float16
            underflow.
        example_reader: Preprocesses concept examples as the loop preprocesses evaluated batches. None if it does not.
        collation: How to collate datasets of concept examples. None if the evaluated data is collated by default.
        places_batches: Whether the loop has already moved each evaluated batch to its device and dtype.
        progress: Whether to show progress bars.
        group: The process group, or None for the default one.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    precision: Precision = nullcontext
    unscaled_precision: Precision | None = None
    example_reader: ExampleReader[Any] | None = None
    collation: Collation | None = None
    places_batches: bool = False
    progress: bool = False
    group: dist.ProcessGroup | None = None

    @classmethod
    def of_group(cls, device: torch.device | None, group: dist.ProcessGroup | None, *, progress: bool) -> "Runtime":
        """Return the runtime of this rank in the user's process group, or of a single process if ``group`` is None."""
        rank, size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        local_size = min(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        return cls(device or torch.device("cpu"), rank, size, local_size, progress=progress and rank == 0, group=group)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order. All ranks must call this.

        Raise if another rank has failed inside :meth:`failing_together` before reaching this call.
        """
        gathered = self._all_gather(value)
        for rank, item in enumerate(gathered):
            if isinstance(item, _Failure):
                raise _mark_reported(RuntimeError(f"The run failed on rank {rank}. {item.message}"))
        if len({isinstance(item, _NextPass) for item in gathered}) > 1:
            raise _mark_reported(RuntimeError("A sharded model needs every rank in each pass, and only some run it."))
        return gathered

    def for_sharded_model(self) -> "Runtime":
        """Return a runtime with a barrier before each pass, so that no rank hangs in one after another has failed."""

        @contextmanager
        def after_barrier(precision: Precision) -> Iterator[None]:
            self.gather(_NextPass())
            try:
                with precision():
                    yield
            except Exception as error:
                setattr(error, _IS_FATAL, True)
                raise

        unscaled = self.unscaled_precision and partial(after_barrier, self.unscaled_precision)
        return replace(self, precision=partial(after_barrier, self.precision), unscaled_precision=unscaled)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on all ranks if the block raises on one.

        The failing rank sends its error to the other ranks' next :meth:`gather`. So any other collective in the block
        must come after a ``gather``, or it could wait for a rank that has left.
        """
        try:
            yield
        except Exception as error:
            if self.world_size > 1 and not hasattr(error, _IS_REPORTED) and not is_fatal(error):
                self._all_gather(_Failure(f"{type(error).__name__}: {error}"))
                _mark_reported(error)
            raise
        self.gather(None)

    def _all_gather(self, value: T) -> list[T]:
        gathered = [value] * self.world_size
        if self.world_size > 1:
            # NCCL sends objects from the current device, which a plain script may have left at 0 on every rank.
            on_device = getattr(torch.get_device_module(self.device), "device", nullcontext)
            with on_device(self.device):
                dist.all_gather_object(gathered, value, self.group)
        return gathered
