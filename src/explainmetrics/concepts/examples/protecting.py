"""Keeping the user's samples as they were, though a ``collate_fn`` changes them."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import CollateFn
from explainmetrics.data.loading.loaders import has_stock_iteration, private_copy
from explainmetrics.data.loading.references import is_users_module
from explainmetrics.data.loading.samples import PLAIN_COLLATE_FNS
from explainmetrics.data.nested import is_numbers
from explainmetrics.data.objects import copy_of, parts_of, with_parts

T = TypeVar("T")

DEPTH = 3  # of the containers and objects around a sample's arrays
_LARGE = 2**20  # elements
_MOST_FIELDS = 1000  # of a sample. A larger dict is a vocabulary or the like.
_RECORDS = (Mapping, list, tuple, SimpleNamespace)


def collate_copies(collate_fn: CollateFn, samples: object) -> object:
    """Call a ``collate_fn`` on copies of a list of samples, or on a copy of a batch that the dataset has made."""
    copies: Any = _copied(samples) if type(samples) is list else _copied([samples])[0]
    return collate_fn(copies)


def protected_copy(source: T) -> T:
    """Return a private copy of a source of examples, whose own ``collate_fn`` may pad or pop plain lists and dicts.

    It gets the user's other objects as they are, so that a DataLoader stays the way to load examples of any kind.
    """
    loader = private_copy(source)
    is_stock = isinstance(loader, DataLoader) and loader is not source and has_stock_iteration(loader, DataLoader)
    if is_stock and (collate_fn := vars(loader)["collate_fn"]) not in PLAIN_COLLATE_FNS:
        vars(loader)["collate_fn"] = partial(_collate_own_containers, collate_fn)
    return loader


def _collate_own_containers(collate_fn: CollateFn, samples: Any) -> object:
    return collate_fn(_with_own_containers(samples, DEPTH + 1))


def _with_own_containers(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind not in (dict, list, tuple) or _is_lookup_table(value):
        return value
    if not depth or (kind is not dict and not {dict, list, tuple} & {*map(type, value)}):
        return kind(value)
    if kind is dict:
        return {key: _with_own_containers(x, depth - 1) for key, x in value.items()}
    return kind(_with_own_containers(x, depth - 1) for x in value)


def _is_lookup_table(value: object) -> bool:
    return isinstance(value, dict) and len(value) > _MOST_FIELDS


def _copied(samples: list[object]) -> list[object]:
    """Copy samples, since a ``collate_fn`` may pop their entries, extend their lists or change their arrays in place.

    A large array that every sample holds, such as a table of embeddings, is copied only once.
    """
    with logging_errors("Copying the samples' parts", raises_out_of_memory=True):  # a frozen class may refuse
        shared = {key: _with_own_parts(x, {}) for key, x in _large_arrays_in_all(samples).items()}
        samples = [_with_own_parts(x, shared) for x in samples]
    with logging_errors("Copying the samples"):
        samples = [x if isinstance(x, tuple) else copy_of(x) for x in samples]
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


def _with_own_parts(value: object, shared: dict[int, object], depth: int = DEPTH, *, is_data: bool = True) -> object:
    """Copy the arrays in a value, and its lists and dicts while it ``is_data``."""
    if id(value) in shared or _is_lookup_table(value):
        return shared.get(id(value), value)
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable else value  # a read-only one may be a large mapped file
    parts = _parts(value, depth)
    is_data = is_data and (isinstance(value, _RECORDS) or (bool(parts) and _is_users_record(type(value))))
    owned = {key: _with_own_parts(x, shared, depth - 1, is_data=is_data) for key, x in parts.items()}
    changes = {key: x for key, x in owned.items() if x is not parts[key]}
    return with_parts(value, changes) if changes or (is_data and isinstance(value, list | dict)) else value


def _is_users_record(kind: type) -> bool:
    """Check for a class that only holds data. A library's object, such as a lazy PIL image, may share an open file."""
    return is_dataclass(kind) or is_users_module(kind.__module__)


def _parts(value: object, depth: int) -> dict[object, object]:
    return parts_of(value) if depth and not is_numbers(value) and not _is_lookup_table(value) else {}
