"""Comparing settings by value."""

from collections.abc import Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor


def same_value(a: Any, b: Any) -> bool:
    """Compare two settings by value, whatever containers or number types hold them."""
    if a is b:
        return True
    if isinstance(a, partial) and isinstance(b, partial):
        return same_value((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):  # such as two closures from one factory
        captured = [[cell.cell_contents for cell in f.__closure__ or () if cell.cell_contents is not f] for f in (a, b)]
        return a.__code__ == b.__code__ and same_value((a.__defaults__, captured[0]), (b.__defaults__, captured[1]))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
    if hasattr(a, "iloc") and hasattr(b, "iloc"):  # pandas objects, whose index and columns must match too
        return same_value(a.to_dict(), b.to_dict())
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.allclose(a.cpu().double(), b.cpu().double(), 0, 0, equal_nan=True)
    a, b = (x.tolist() if hasattr(x, "tolist") else x for x in (a, b))
    if isinstance(a, tuple | list | range) and isinstance(b, tuple | list | range):
        return len(a) == len(b) and all(map(same_value, a, b))
    return (a == b) is True or (a != a and b != b) is True  # NaN stands for a missing value
