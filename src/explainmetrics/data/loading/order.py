"""Restoring what a pass changes inside a sampler or a stream, and that decides the order of the next pass.

It is restored in place, since a deeper copy would be parted from the threads and bound methods that write to it.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Sampler

from explainmetrics.data.loading.references import MOST_ITEMS, attributes_of

Restore = Callable[[], None]
_DICTS = (dict, defaultdict, OrderedDict)
_CONTAINERS = (list, deque, set, *_DICTS)
_ARRAYS = (np.ndarray, Tensor)
_MOST_ELEMENTS = 2**24  # in all the lists and arrays that are saved


@contextmanager
def keeping_order(sources: Iterable[object] = (), sampler: object = None) -> Iterator[None]:
    """Restore the samplers and streams of these loaders or streams on exit, and a ``sampler`` without a loader.

    A sampler is restored whole. In a stream only shuffles and counters are undone, as it may hold files and caches.
    """
    saved = _SavedOrder()
    saved.add_sampler(sampler)
    for source in sources:
        saved.add_source(source)
    try:
        yield
    finally:
        for restore in saved.restores:
            restore()


class _SavedOrder:
    def __init__(self) -> None:
        self.restores: list[Restore] = []
        self._seen: dict[int, object] = {}
        self._room = _MOST_ELEMENTS

    def add_source(self, source: object) -> None:
        if isinstance(source, DataLoader):
            self.add_source(source.dataset)
            self._is_new(source.dataset)  # a sampler may hold it
            self.add_sampler(source.batch_sampler)
            self.add_sampler(source.sampler)
        elif isinstance(source, IterableDataset) and self._is_new(source):
            for part in list(dict.values(attributes_of(source))):
                self._add_part(part, in_sampler=False)

    def add_sampler(self, sampler: object) -> None:
        attributes = attributes_of(sampler)
        if attributes and self._is_new(sampler):
            for name in ("sampler", "batch_sampler"):
                self.add_sampler(dict.get(attributes, name))
            self._add_part(attributes, in_sampler=True)

    def _add_part(self, part: Any, *, in_sampler: bool) -> None:
        kind = type(part)
        if issubclass(kind, Sampler):
            self.add_sampler(part)
        elif issubclass(kind, IterableDataset):
            self.add_source(part)
        elif kind is tuple or kind in _CONTAINERS or kind in _ARRAYS:
            if self._is_new(part):
                self._add_collection(part, in_sampler=in_sampler)
        elif _is_counter(attributes := attributes_of(part)) and self._is_new(part):
            self.restores.append(partial(attributes.update, dict(attributes)))

    def _add_collection(self, part: Any, *, in_sampler: bool) -> None:
        self._save([part], in_sampler=in_sampler)
        items = [] if type(part) in _ARRAYS else list(part.values() if type(part) in _DICTS else part)
        if len(items) <= MOST_ITEMS:
            for item in items:
                self._add_part(item, in_sampler=in_sampler)
        elif in_sampler:  # buckets of indices. A stream's many items are samples.
            self._save([x for x in items if type(x) in (list, deque, *_ARRAYS)], in_sampler=True)

    def _save(self, parts: list[Any], *, in_sampler: bool) -> None:
        """Save those of the parts that may hold an order, if there is room for them all."""
        arrays = [x for x in parts if type(x) in _ARRAYS and _is_indices(x)]
        containers = [x for x in parts if type(x) in (_CONTAINERS if in_sampler else (list,))]
        size = sum(map(len, chain(arrays, containers)))
        if size > self._room:
            return
        self._room -= size
        if arrays:
            copies = [x.clone() if isinstance(x, Tensor) else x.copy() for x in arrays]
            self.restores.append(partial(_restore_arrays, arrays, copies, in_sampler=in_sampler))
        if containers:
            contents = list(map(_flat, containers))
            self.restores.append(partial(_restore_containers, containers, contents, in_sampler=in_sampler))

    def _is_new(self, item: object) -> bool:
        is_new = id(item) not in self._seen
        self._seen[id(item)] = item
        return is_new


def _is_counter(attributes: dict[str, object]) -> bool:
    """Check for an object of numbers alone, such as a stage that shuffles by its count of epochs."""
    return type(attributes) is dict and {*map(type, attributes.values())} in ({int}, {int, float})


def _is_indices(array: Any) -> bool:
    is_integers = array.dtype in (torch.int32, torch.int64) if isinstance(array, Tensor) else array.dtype.kind in "iu"
    return bool(is_integers and array.ndim == 1)


def _flat(container: Any) -> tuple[object, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _restore_arrays(arrays: list[Any], copies: list[Any], *, in_sampler: bool) -> None:
    for array, before in zip(arrays, copies, strict=True):
        if array.shape != before.shape or (array == before).all():
            continue
        if in_sampler or sorted(array.tolist()) == sorted(before.tolist()):
            array[:] = before


def _restore_containers(containers: list[Any], contents: list[tuple[object, ...]], *, in_sampler: bool) -> None:
    for container, before in zip(containers, contents, strict=True):
        now = _flat(container)
        if len(now) == len(before) and all(map(is_, now, before)):
            continue
        if not in_sampler and sorted(map(id, now)) != sorted(map(id, before)):
            continue
        container.clear()
        if isinstance(container, dict):
            container.update(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        else:
            (container.update if isinstance(container, set) else container.extend)(before)
