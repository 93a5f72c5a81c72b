"""Turning what users pass into tensors and options, or into an error that says what to pass."""

import warnings
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(value: Any, name: str) -> Tensor:
    """A dense real tensor that shares ``value``'s memory where it can, so it must not be written to."""
    if hasattr(type(value), "tensor"):  # pytorch-concepts' AnnotatedTensor
        value = value.tensor
    tensor = value if isinstance(value, Tensor) else _from_array(value, name)
    if tensor.is_complex():
        raise TypeError(f"`{name}` must be real, got {tensor.dtype}. Take `.abs()` or `.real` first.")
    if tensor.is_nested:
        raise TypeError(f"`{name}` is a nested tensor. Pad it to one shape, and mask the padding.")
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _from_array(value: Any, name: str) -> Tensor:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"`{name}` is a masked array. Pass its `.data`, with `mask=~array.mask`.")
    if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value):
        raise TypeError(
            f"`{name}` is a {type(value).__name__} of arrays, which may be samples or a model's several "
            "inputs. Stack samples with `torch.stack`; give the attributions of several inputs as a tuple."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"`{name}` must be a tensor or array of numbers, got {type(value).__name__} of {array.dtype}.")
    dtype = np.dtype(np.float64) if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    array = array.astype(dtype, copy=any(step < 0 or step % array.itemsize for step in array.strides))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_index(value: Any) -> int | None:
    """``value`` as an ``int`` if it is Python's, NumPy's or a 0-d integer; a bool is none of these."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    count = as_index(value)
    if count is None or count < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return count


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def float_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype to compute in: float64 only for those who brought it, and never half."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
