"""Converting arrays, DataFrames and SHAP values to tensors."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.subclasses import as_plain
from explainmetrics.data.frames import Columns, is_frame


def unannotated(value: object) -> object:
    """Return the tensor inside a pytorch-concepts ``AnnotatedTensor``, and any other value unchanged."""
    return getattr(value, "tensor") if hasattr(type(value), "tensor") else value  # noqa: B009


def as_tensor(value: object, name: str) -> Tensor:
    """Convert the argument ``name`` to a dense, real tensor. It may share ``value``'s memory, so do not modify it."""
    if isinstance(value, dict) and name == "baseline":
        raise TypeError("`baseline` is a dict. For a value by column name, pass `pandas.Series(baseline)`.")
    value = _shap_values(value, name) if hasattr(type(value), "base_values") else unannotated(value)
    if not isinstance(value, Tensor) and is_frame(value):
        columns = Columns.of(value)
        value = columns.encoded(value) if name == "inputs" or columns.have_stable_codes else value
    tensor = as_plain(value) if isinstance(value, Tensor) else _from_array(value, name)
    if tensor.is_complex():
        raise TypeError(f"`{name}` must be real, got {tensor.dtype}. Take `.abs()` or `.real` first.")
    if tensor.is_nested:
        raise TypeError(f"`{name}` is a nested tensor. Pad it to one shape, and mask the padding.")
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _shap_values(explanation: Any, name: str) -> object:
    """Return the values of a SHAP ``Explanation``. Raise if they are for several outputs.

    Values per output have one more dimension than the explained data.
    """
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
