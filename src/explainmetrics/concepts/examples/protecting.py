"""Keeping the user's samples as they were, though a ``collate_fn`` changes them."""

from copy import copy

import numpy as np
from torch import Tensor

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.nested import is_numbers
from explainmetrics.data.objects import parts_of, with_parts

DEPTH = 3  # of the containers and objects around a sample's arrays
_LARGE = 2**20  # elements


def copied(samples: list[object]) -> list[object]:
    """Copy samples, since a ``collate_fn`` may pop their entries or change their arrays in place.

    A large array that every sample holds, such as a table of embeddings, is copied only once.
    """
    with logging_errors("Copying the samples' arrays", raises_out_of_memory=True):  # a frozen class may refuse
        shared = {key: _with_own_arrays(x, {}) for key, x in _large_arrays_in_all(samples).items()}
        samples = [_with_own_arrays(x, shared) for x in samples]
    with logging_errors("Copying the samples"):
        samples = [x if isinstance(x, tuple) else copy(x) for x in samples]
    return samples


def _large_arrays_in_all(samples: list[object]) -> dict[int, object]:
    found = (_large_arrays(x) for x in samples if x is not None)
    common = next(found, {})
    while common and (other := next(found, None)) is not None:
        common = {key: x for key, x in common.items() if key in other}
    return common


def _large_arrays(value: object, depth: int = DEPTH) -> dict[int, object]:
    if isinstance(value, Tensor | np.ndarray):
        return {id(value): value} if (value.numel() if isinstance(value, Tensor) else value.size) >= _LARGE else {}
    return {key: x for part in _parts(value, depth).values() for key, x in _large_arrays(part, depth - 1).items()}


def _with_own_arrays(value: object, shared: dict[int, object], depth: int = DEPTH) -> object:
    if id(value) in shared:
        return shared[id(value)]
    if isinstance(value, Tensor | np.ndarray):
        return value.clone() if isinstance(value, Tensor) else value.copy()
    parts = _parts(value, depth)
    changes = {key: own for key, x in parts.items() if (own := _with_own_arrays(x, shared, depth - 1)) is not x}
    return with_parts(value, changes) if changes else value


def _parts(value: object, depth: int) -> dict[object, object]:
    return parts_of(value) if depth and not is_numbers(value) else {}
