"""Tensors inside objects of any class, such as a framework's batch, a graph or a model's output."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from numbers import Number
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")
# The keys, indices and attribute names that lead to a part of an object.
Path = tuple[Any, ...]

_NOT_SEARCHED = (Number, str, bytes, type, ModuleType, nn.Module, Dataset, DataLoader)
_MAX_DEPTH = 8  # also stops the search in a reference cycle


def parts_of(value: object) -> dict[Any, object]:
    """Return a container's items or an object's attributes, by key, index or name."""
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if value is None or isinstance(value, (Tensor, *_NOT_SEARCHED)) or inspect.isroutine(value):
        return {}
    parts = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(type(value)):
        try:
            parts[name] = slot.__get__(value)
        except AttributeError:  # it was never assigned
            continue
    return parts


def with_parts(value: T, changes: Mapping[Any, object]) -> T:
    """Return a shallow copy with some items or attributes replaced. Constructors are skipped: they may reject them."""
    kind: Any = type(value)
    if isinstance(value, dict | list):
        changed: Any = copy_of(value)
        for key, part in changes.items():
            changed[key] = part
        return cast(T, changed)
    parts = {**parts_of(value), **changes}
    new = _builtin_new(kind)
    if isinstance(value, tuple):
        changed = new(kind, parts.values())
        getattr(changed, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return cast(T, changed)
    changed, slots = new(kind), dict(_slots(kind))
    for name, part in parts.items():
        if name in slots:
            slots[name].__set__(changed, part)
        else:
            vars(changed)[name] = part
    return cast(T, changed)


def copy_of(value: T) -> T:
    """Return a shallow copy. That of a dict with ``self.__dict__ = self`` has its own entries as attributes."""
    clone = copy(value)
    if isinstance(value, dict) and attribute_of(value, "__dict__") is value:
        object.__setattr__(clone, "__dict__", clone)
    return clone


def attribute_of(value: object, name: str) -> Any:
    """Return an attribute, or None. A ``__getattr__`` that looks up entries may raise ``KeyError`` for it."""
    try:
        return getattr(value, name, None)
    except KeyError:
        return None


def part_at(value: object, path: Path) -> object:
    """Return the item or attribute that ``path`` leads to."""
    for key in path:
        value = parts_of(value)[key]
    return value


def tensors_by_path(value: object, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Yield every tensor in ``value`` with the path to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif len(path) < _MAX_DEPTH:
        for key, part in parts_of(value).items():
            yield from tensors_by_path(part, (*path, key))


def map_object_tensors(value: T, function: Callable[[Tensor], Tensor], depth: int = 0) -> T:
    """Apply ``function`` to every tensor. Containers are copied, and so are the objects that hold a tensor."""
    if isinstance(value, Tensor):
        return cast(T, function(value))
    parts = parts_of(value) if depth < _MAX_DEPTH else {}
    if not parts or not (type(value) in (dict, list, tuple) or holds_tensors(value)):
        return value
    return with_parts(value, {key: map_object_tensors(part, function, depth + 1) for key, part in parts.items()})


def holds_tensors(value: object) -> bool:
    return next(tensors_by_path(value), None) is not None


def _builtin_new(kind: Any) -> Callable[..., Any]:
    """Return the ``__new__`` of the built-in class that ``kind`` extends. ``__base__`` passes over mixins."""
    return _builtin_new(kind.__base__) if inspect.isfunction(kind.__new__) else kind.__new__


def _slots(kind: type) -> Iterator[tuple[str, MemberDescriptorType]]:
    """Yield the name and descriptor of each ``__slots__`` attribute of a class and its bases."""
    for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
        yield from ((name, x) for name, x in vars(base).items() if isinstance(x, MemberDescriptorType))
