"""Finding, mapping, slicing and concatenating the tensors in a model's nested inputs or outputs."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import count
from numbers import Number
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from explainmetrics.core.subclasses import as_plain, is_subclassed
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.texts import are_chats, as_chats, is_chat, is_texts

T = TypeVar("T")


class Constant:
    """A wrapper for any object in a batch's inputs that must not be searched for tensors, converted or sliced.

    Attributes:
        forbids_cutting: Whether the other inputs must not be sliced either, because their first dimension is not a
            batch dimension even if its sizes agree.
    """

    def __init__(self, value: Any, *, forbids_cutting: bool = False) -> None:
        self.value, self.forbids_cutting = value, forbids_cutting

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        is_simple = all(isinstance(x, Number | str) or is_numbers(x) for x in (self.value, other.value))
        return self.value is other.value or (is_simple and self.value == other.value)


def map_tensors(value: T, function: Callable[[Tensor], Tensor]) -> T:
    """Return the same nested structure with ``function`` applied to every tensor."""
    if isinstance(value, Tensor):
        return cast(T, function(value))
    if value is None:
        return value
    items: Any = value
    if type(value) is dict:  # a fast path for common containers, since `apply_to_collection` is slow
        return cast(T, {key: map_tensors(item, function) for key, item in items.items()})
    if type(value) in (tuple, list):
        return cast(T, type(items)([map_tensors(item, function) for item in items]))
    return cast(T, apply_to_collection(value, Tensor, function, allow_frozen=True))


def tensors_in(value: object) -> list[Tensor]:
    """Return all tensors in a fixed order. A tensor's position in the inputs is its index in this list."""
    return [value] if isinstance(value, Tensor) else [tensor for _, tensor in keyed_tensors(value)]


def keyed_tensors(value: object, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with the innermost key that it is stored under, or ``""``. No container is copied."""
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from keyed_tensors(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from keyed_tensors(item, key)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from keyed_tensors({field.name: getattr(value, field.name) for field in fields(value) if field.init})


def with_tensors(value: T, replacements: Mapping[int, Tensor]) -> T:
    """Return a copy of ``value`` with some tensors replaced, by their index in :func:`tensors_in`."""
    positions = count()
    return map_tensors(value, lambda tensor: replacements.get(next(positions), tensor))


def fresh(value: T) -> T:
    """Detach and clone every tensor, so that a model may modify it in place and it is no inference tensor.

    Autograd rejects inference tensors.
    """
    return map_tensors(value, lambda tensor: tensor.detach().clone())


def without_subclasses(value: T) -> T:
    """Replace tensor subclasses by plain views. A container that holds none is returned as it is."""
    return map_tensors(value, as_plain) if any(map(is_subclassed, tensors_in(value))) else value


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array__")


def is_numbers(value: object) -> TypeGuard[Sequence[float]]:
    """Check for a list or tuple that holds only numbers."""
    return isinstance(value, list | tuple) and all(isinstance(item, Number) for item in value)


def listed(value: T) -> T | list[object]:
    """Convert a column or array of texts, chats or paths to a list. Return anything else unchanged."""
    if isinstance(value, Sequence) and hasattr(value, "column_name"):  # a column of a `datasets.Dataset`
        return listed(cast(T, value[:]))  # gives a tensor or an array if the dataset has that format
    if are_chats(value):
        return list(as_chats(value))
    if is_array(value) and not isinstance(value, Tensor) and np.ndim(value) == 1:  # type: ignore[arg-type]
        items: list[object] = np.asarray(value[:1]).tolist()  # type: ignore[index]
        if items and (isinstance(items[0], str | os.PathLike) or is_chat(items[0])):
            return listed(list(value))  # type: ignore[call-overload]
    return value


def plain(value: object) -> object:
    """Return the same structure with mappings (such as a tokenizer's) as dicts, and arrays and frames as tensors."""
    if isinstance(value, Tensor | str):
        return value
    value = listed(value)
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(plain, value))
    if is_array(value) and not isinstance(value, np.generic):
        return as_tensor(value, "inputs")
    return apply_to_collection(value, np.ndarray, as_tensor, "inputs", allow_frozen=True)


def count_rows(value: object) -> int | None:
    """Return the batch size that all tensors and lists of texts share, or None if they share none."""
    lengths = _lengths(value)
    return lengths.pop() if len(lengths) == 1 else None


def _lengths(value: object) -> set[int | None]:
    """Return the length of every tensor and list of texts, plus None if anything cannot be sliced by sample."""
    if isinstance(value, Tensor):
        return {len(value)} if value.ndim else set()
    if value is None or isinstance(value, Number | str):  # an option, the same for all samples
        return set()
    if isinstance(value, Constant):
        return {None} if value.forbids_cutting else set()
    if is_texts(value):
        return {len(value)}
    if isinstance(value, Mapping):
        return {length for item in value.values() for length in _lengths(item)}
    if isinstance(value, list | tuple) and not is_numbers(value):
        return {length for item in value for length in _lengths(item)}
    return {None}


def take(value: T, rows: Tensor | slice, size: int) -> T:
    """Select ``rows`` from each tensor or list of length ``size``, and leave everything else unchanged."""
    if (is_texts(value) or is_numbers(value)) and len(value) == size:
        return cast(T, [value[row] for row in _rows_of(torch.arange(size), rows).tolist()])
    if isinstance(value, dict):
        return cast(T, {key: take(item, rows, size) for key, item in value.items()})
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return cast(T, type(value)(take(item, rows, size) for item in value))
    return map_tensors(value, lambda tensor: _rows_of(tensor, rows) if tensor.shape[:1] == (size,) else tensor)


def repeated(value: T, copies: int) -> T:
    """Tile the batch ``copies`` times. Even one copy is a clone, so a model may modify it in place."""
    if isinstance(value, Tensor) and value.ndim:
        return cast(T, value.repeat(copies, *[1] * (value.ndim - 1)))
    if copies == 1 or value is None:
        return map_tensors(value, Tensor.clone)
    size = count_rows(value)
    assert size is not None
    return take(map_tensors(value, lambda x: x if x.ndim else x.clone()), torch.arange(size).repeat(copies), size)


def concatenated(parts: Sequence[Any]) -> Any:
    """Join containers of the same structure along the batch dimension. Constants are taken from the first."""
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts)) if first.ndim else first
    if is_texts(first):
        return [text for part in parts for text in part]
    if isinstance(first, dict):
        return {key: concatenated([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple | list):
        items = [concatenated(columns) for columns in zip(*parts, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return first


def _rows_of(tensor: Tensor, rows: Tensor | slice) -> Tensor:
    return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device)]
