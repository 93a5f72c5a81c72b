"""Keeping the user's samples and collator as they were, though a ``collate_fn`` changes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from types import MethodType

import numpy as np
from torch import Tensor

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import CollateFn
from explainmetrics.data.nested import is_numbers
from explainmetrics.data.objects import parts_of, with_parts
from explainmetrics.model.execution.state_guard import save_attributes

DEPTH = 3  # of the containers and objects around a sample's arrays


@contextmanager
def keeping_collator(collate_fn: CollateFn | None) -> Iterator[None]:
    """Restore the attributes of a ``collate_fn``'s object on exit, since training may share it."""
    owner = collate_fn.__self__ if isinstance(collate_fn, MethodType) else collate_fn
    restore = save_attributes([owner] if isinstance(getattr(owner, "__dict__", None), dict) else [])
    try:
        yield
    finally:
        restore()


def copied(samples: list[object]) -> list[object]:
    """Copy samples, since a ``collate_fn`` may pop their entries or change their arrays in place."""
    arrays: dict[int, object] = {}  # by id, as the samples may share a large one

    def with_own_arrays(value: object, depth: int) -> object:
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in arrays:
                arrays[id(value)] = value.clone() if isinstance(value, Tensor) else value.copy()
            return arrays[id(value)]
        parts = parts_of(value) if depth and not is_numbers(value) else {}
        changes = {key: own for key, x in parts.items() if (own := with_own_arrays(x, depth - 1)) is not x}
        return with_parts(value, changes) if changes else value

    with logging_errors("Copying the samples' arrays", raises_out_of_memory=True):  # a frozen class may refuse
        samples = [with_own_arrays(x, DEPTH) for x in samples]
    with logging_errors("Copying the samples"):
        samples = [x if isinstance(x, tuple) else copy(x) for x in samples]
    return samples
