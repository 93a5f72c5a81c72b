"""Copying a loader, sampler or stream without its data."""

from collections import OrderedDict, defaultdict, deque
from copy import copy
from numbers import Number
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, Sampler

from explainmetrics.data.loading.references import MOST_ITEMS, attributes_of

T = TypeVar("T")

# The attributes in which torchdata's loaders and samplers and `datasets` streams track progress, with initial values.
_INITIAL_STATE = {
    "_iterator": None,
    "next_iter_state": None,
    "_initial_iter_for_state_dict": False,
    "next_yielded": None,
    "_starting_state_dict": None,
}
_CONTAINERS = (list, tuple, deque, set, dict, defaultdict, OrderedDict)
_ARRAYS = (np.ndarray, Tensor)
_MOST_ELEMENTS = 2**22  # a larger array is taken for data, and stays shared


def copy_with_state(item: T) -> T:
    """Return a copy of a sampler or stream with its own lists, dicts and arrays, which iterating it may shuffle.

    The samplers, streams and counters inside it are copied too. Return ``item`` itself if it cannot be copied.
    """
    return cast(T, _copy_object(item, {}))


def _copy_object(item: object, copies: dict[int, object]) -> object:
    clone = copies[id(item)] = shallow_copy(item)
    if clone is not item:
        shared = deque if isinstance(item, IterableDataset) else None  # a thread may be feeding a stream through it
        vars(clone).update({name: _copy_part(x, copies) for name, x in vars(clone).items() if type(x) is not shared})
    return clone


def _copy_part(value: Any, copies: dict[int, object]) -> object:
    """Copy a value if it may hold the state of an iteration. ``copies`` keeps what was shared, shared."""
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind in _CONTAINERS:
        return _copy_container(value, copies)
    if kind in _ARRAYS and _size(value) <= _MOST_ELEMENTS:
        return copies.setdefault(id(value), value.clone() if kind is Tensor else value.copy(order="K"))
    is_stateful = issubclass(kind, Sampler | IterableDataset) or _is_counter(value)
    return _copy_object(value, copies) if is_stateful else value


def _copy_container(container: Any, copies: dict[int, object]) -> object:
    clone = copies[id(container)] = copy(container)
    if type(container) is set or _holds_samples(container) or _is_indices(container):
        return clone
    if isinstance(container, dict):
        clone.update({key: _copy_part(x, copies) for key, x in container.items()})
    elif type(container) is tuple:
        clone = copies[id(container)] = tuple(_copy_part(x, copies) for x in container)
    else:
        clone.clear()
        clone.extend(_copy_part(x, copies) for x in container)
    return clone


def _holds_samples(container: Any) -> bool:
    """Check for many items that are not buckets of indices. The first stands for all."""
    if len(container) <= MOST_ITEMS:
        return False
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return type(first) not in (list, deque, *_ARRAYS) or len(container) * _size(first) > _MOST_ELEMENTS


def _is_indices(container: Any) -> bool:
    return type(container) is list and set(map(type, container)) <= {int, np.int64}


def _size(value: Any) -> int:
    return int(np.prod(value.shape)) if type(value) in _ARRAYS else len(value)


def _is_counter(value: object) -> bool:
    """Check for an object of numbers and texts alone, such as a stage that shuffles by its count of epochs."""
    attributes = dict.values(attributes_of(value))
    return bool(attributes) and all(x is None or isinstance(x, Number | str) for x in attributes)


def shallow_copy(item: T) -> T:
    """Return a new object with the same attributes, and with any known iteration state reset.

    Return ``item`` itself if it has state outside ``__dict__``, or a ``__del__`` that could close shared files.
    ``copy.copy`` is avoided because it calls the pickling methods, in which datasets drop their open files.
    """
    kind = type(item)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if kind.__new__ is not object.__new__ or has_slots or hasattr(kind, "__del__") or not kind.__dictoffset__:
        return item
    clone = object.__new__(kind)
    is_stateful = any(base.__module__.split(".")[0] in ("torchdata", "datasets") for base in kind.__mro__)
    vars(clone).update(
        vars(item), **{name: x for name, x in _INITIAL_STATE.items() if is_stateful and name in vars(item)}
    )
    return clone
