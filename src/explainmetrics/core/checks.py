"""Argument checks, and small helpers for error messages, dtypes and devices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

_MOST_CLASSES = 2**20
MOST_REPEATS = 200_000  # more than a step for each value of a 224 x 224 image


def as_index(value: object) -> int | None:
    """Return a Python, NumPy or 0-d tensor integer as an ``int``, and None for anything else, including a bool."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return the argument ``name`` as an ``int``. Raise unless it is an integer of at least ``minimum``."""
    count = as_index(value)
    if count is None or count < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return count


def check_class_count(name: str, value: object) -> int:
    """Validate a number of classes like :func:`check_count`, and raise if no model has that many."""
    if (count := check_count(name, value)) > _MOST_CLASSES:
        raise ValueError(f"`{name}` stands for {count:,} classes, and at most {_MOST_CLASSES:,} can be scored.")
    return count


def check_repeats(name: str, value: object, minimum: int = 1) -> int:
    """Validate a number of forward passes or fits like :func:`check_count`, and raise if it is too large to run."""
    count = check_count(name, value, minimum)
    if count > MOST_REPEATS:
        raise ValueError(
            f"`{name}` is {count:,}, too many to finish or to fit in memory. Use at most {MOST_REPEATS:,}."
        )
    return count


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"`alpha` must lie between 0 and 1, got {alpha!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def float_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype to compute in: float64 if any tensor has it, else float32. Half precision is never used."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def distinct(names: Iterable[object]) -> list[str]:
    """Return the names as strings. Raise if two of them are equal as strings."""
    texts = [str(name) for name in names]
    if len(set(texts)) < len(texts):
        raise ValueError(f"The name {max(texts, key=texts.count)!r} is used twice. Give each a name of its own.")
    return texts


def describe(value: object) -> str:
    """Describe a value's type and shape in a few words, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, Sequence) else "")


@cache
def device_for_64_bit(device: torch.device) -> torch.device:
    """Return the device for 64-bit arithmetic: ``device`` itself, or the CPU for MPS.

    MPS has no float64, and cannot add int64 values by index.
    """
    return torch.device("cpu") if torch.empty(0, device=device).is_mps else device
