"""Restoring the state that a ``collate_fn`` keeps, such as a count of batches, since training may share it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Number
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from explainmetrics.core.types import CollateFn
from explainmetrics.data.loading.references import MOST_ITEMS, attributes_of, is_users_module, names_in
from explainmetrics.model.execution.state_guard import save_attributes


@contextmanager
def keeping_collator(collate_fn: CollateFn | None) -> Iterator[None]:
    """Restore the attributes of a ``collate_fn``'s object on exit."""
    restore = save_attributes(_owners(collate_fn))
    try:
        yield
    finally:
        restore()


def _owners(function: Any) -> list[object]:
    if issubclass(type(function), partial):
        return [x for part in (function.func, *function.args, *function.keywords.values()) for x in _owners(part)]
    owner = function.__self__ if type(function) is MethodType else function
    return [owner] if callable(function) and attributes_of(owner) else []


@contextmanager
def keeping_counters(collate_fns: Iterable[object]) -> Iterator[None]:
    """Restore the numbers that these functions keep in their variables, or in the objects that they use.

    If more than numbers has changed in one place, as in a cache or a growing vocabulary, all of it is left in step.
    """
    saved = list(_places_used_by(collate_fns))
    names = {name for place, _ in saved if type(place) is FunctionType for name in names_in(place.__code__)}
    try:
        yield
    finally:
        for place, before in saved:
            now = _variables_in(place)
            if now.keys() != before.keys() or any(x.length != before[key].length for key, x in now.items()):
                continue
            changed = [(old, new) for key, new in now.items() if (old := before[key]).value is not new.value]
            if all(_is_numbers(x.value) for pair in changed for x in pair):
                # A dataset's other numbers belong to `__getitem__`, and may be positions in an open file.
                for old, _ in changed:
                    if old.key in names or not issubclass(type(place), Dataset):
                        old.restore()


class _Variable(NamedTuple):
    """A value in a dict, a list or a closure's cell, with its length if it is a container that can grow."""

    holder: Any
    key: object
    value: object
    length: int | None

    def restore(self) -> None:
        if type(self.holder) is CellType:
            self.holder.cell_contents = self.value
        else:
            self.holder[self.key] = self.value


def _places_used_by(collate_fns: Iterable[object]) -> Iterator[tuple[object, dict[object, _Variable]]]:
    """Yield the user's functions, the objects that they name and what those may call, each with its variables."""
    queue, seen = list(collate_fns), set[int]()
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        variables = _variables_in(item)
        yield item, variables
        values = [x.value for x in variables.values()]
        if type(item) is MethodType:
            queue += item.__self__, item.__func__
        elif type(item) is partial:
            queue += item.func, *item.args, *item.keywords.values()
        elif type(item) is FunctionType:
            queue += values
        elif type(item) not in (dict, list):
            queue += (x for x in values if callable(x) or type(x) in (dict, list))


def _variables_in(place: Any) -> dict[object, _Variable]:
    """Return a function's variables, a small container's items or an object's attributes. A library's are left out."""
    kind, entries = type(place), list[tuple[object, object, object]]()
    if kind in (dict, list) and len(place) <= MOST_ITEMS:
        entries = [(place, key, x) for key, x in (place.items() if kind is dict else enumerate(place))]
    elif kind is FunctionType and is_users_module(place.__module__):
        namespace, cells = place.__globals__, zip(place.__code__.co_freevars, place.__closure__ or (), strict=True)
        entries = [(namespace, name, namespace[name]) for name in names_in(place.__code__) if name in namespace]
        entries += [(cell, name, _contents_of(cell)) for name, cell in cells]
    elif is_users_module(kind.__module__):
        attributes = attributes_of(place)
        entries = [(attributes, name, x) for name, x in dict.items(attributes)]
    return {(id(holder), key): _Variable(holder, key, x, _length(x)) for holder, key, x in entries}


def _contents_of(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return None


def _length(value: Any) -> int | None:
    return len(value) if issubclass(type(value), dict | list | set) else None


def _is_numbers(value: object) -> bool:
    return all(isinstance(x, Number) for x in (value if type(value) is tuple else [value]))
