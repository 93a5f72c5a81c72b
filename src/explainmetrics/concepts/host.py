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
    progress: bool = False
