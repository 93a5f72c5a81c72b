"""Turning what users pass into tensors and options, or into an error that says what to pass."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.frames import Columns, is_frame
from explainmetrics.core.subclasses import as_plain

MOST_REPEATS = 200_000  # more than a step for each value of a 224 x 224 image


def unannotated(value: object) -> object:
    """The tensor inside a pytorch-concepts ``AnnotatedTensor``; any other value as it is."""
    return getattr(value, "tensor") if hasattr(type(value), "tensor") else value  # noqa: B009


def as_tensor(value: object, name: str) -> Tensor:
    """A dense real tensor that shares ``value``'s memory where it can, so it must not be written to."""
    value = _shap_values(value, name) if hasattr(type(value), "base_values") else unannotated(value)
    if not isinstance(value, Tensor) and is_frame(value):
        columns = Columns.of(value)
        value = columns.encoded(value) if name == "inputs" or columns.have_own_codes else value
    tensor = as_plain(value) if isinstance(value, Tensor) else _from_array(value, name)
    if tensor.is_complex():
        raise TypeError(f"`{name}` must be real, got {tensor.dtype}. Take `.abs()` or `.real` first.")
    if tensor.is_nested:
        raise TypeError(f"`{name}` is a nested tensor. Pad it to one shape, and mask the padding.")
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _shap_values(explanation: Any, name: str) -> object:
    """The values of a SHAP ``Explanation``, which have one axis more than its data if they are for several outputs."""
    values, data = np.asarray(explanation.values), explanation.data
    has_outputs = np.ndim(explanation.base_values) > 1 if data is None else values.ndim > np.ndim(data)
    if has_outputs and values.shape[-1] > 1:
        raise ValueError(
            f"`{name}` holds SHAP values for {values.shape[-1]} classes. Pick the class, as in `explanation[..., 1]`."
        )
    return values[..., 0] if has_outputs and data is not None else values


def _from_array(value: object, name: str) -> Tensor:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"`{name}` is a masked array. Pass its `.data`, with `mask=~array.mask`.")
    if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value):
        raise TypeError(
            f"`{name}` is a {type(value).__name__} of arrays, which may be samples or a model's several "
            "inputs. Stack samples with `torch.stack`; give the attributions of several inputs as a tuple. If there is "
            "an array per class, pick the class."
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or array.shape != tuple(getattr(value, "shape", array.shape)):
        hint = " If its `.values` are the numbers, pass those." if hasattr(value, "values") else ""
        raise TypeError(
            f"`{name}` must be a tensor or array of numbers, but this {type(value).__name__} converts to "
            f"{array.dtype} of shape {array.shape}.{hint}"
        )
    dtype = np.dtype(np.float64) if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    array = array.astype(dtype, copy=any(step < 0 or step % array.itemsize for step in array.strides))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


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
