"""Where a study runs: on its own, or as one rank of a training run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Host:
    rank: int = 0
    world_size: int = 1
    local_size: int = 1  # the ranks that share this machine's memory
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext  # wraps each pass through the model
    prepare: Callable[[Any], Any] = lambda batch: batch  # what is done to a validation batch before its step
    transforms: bool = False  # whether that runs the user's own hooks
    idle: bool = False  # this rank got no batch, so its weights may no longer be the evaluated ones
    progress: bool = False
