"""Turning what users pass into tensors and options, or into an error that says what to pass."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

MOST_REPEATS = 200_000  # more than a step for each value of a 224 x 224 image


def as_index(value: object) -> int | None:
    """``value`` as an ``int`` if it is Python's, NumPy's or a 0-d integer; a bool is none of these."""
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def check_count(name: str, value: object, minimum: int = 1) -> int:
    count = as_index(value)
    if count is None or count < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return count


def check_repeats(name: str, value: object, minimum: int = 1) -> int:
    """For a number of passes or fits, each of which takes time and memory."""
    count = check_count(name, value, minimum)
    if count > MOST_REPEATS:
        raise ValueError(f"`{name}` is {count:,}, which would not finish or not fit. Use at most {MOST_REPEATS:,}.")
    return count


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"`alpha` must lie between 0 and 1, got {alpha!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def float_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype to compute in: float64 only for those who brought it, and never half."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def distinct(names: Iterable[object]) -> list[str]:
    """Names as plain text, refusing any two that read the same."""
    texts = [str(name) for name in names]
    if len(set(texts)) < len(texts):
        raise ValueError(f"The name {max(texts, key=texts.count)!r} is used twice. Give each a name of its own.")
    return texts


def describe(value: object) -> str:
    """A value's structure in a few words, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, Sequence) else "")


@cache
def wide_device(device: torch.device) -> torch.device:
    """Where to compute in 64 bits for ``device``: MPS has no float64, and cannot add int64 by index."""
    return torch.device("cpu") if torch.empty(0, device=device).is_mps else device
