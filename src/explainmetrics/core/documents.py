"""Saving and loading results as strict JSON, which any language can read."""

import base64
import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.core.files import check_version, read_bytes, write_bytes
from explainmetrics.core.types import FilePath
from explainmetrics.core.version import __version__

T = TypeVar("T")
Document = dict[str, Any]


def save_document(path: FilePath, kind: str, format_version: int, contents: Mapping[str, object]) -> None:
    """Write ``contents`` to a JSON file atomically, along with its kind, format version and library versions."""
    libraries = {"explainmetrics": __version__, "torch": str(torch.__version__)}
    text = json.dumps({"kind": kind, "version": format_version, "written_by": libraries, **contents}, allow_nan=False)
    write_bytes(path, text.encode())


def load_document(path: FilePath, kind: str, format_version: int, read: Callable[[Document], T]) -> T:
    """Load a JSON file, check its kind and format version, and return ``read(contents)``."""
    try:
        document = json.loads(read_bytes(path))
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a saved {kind}: it is cut short, or is not JSON.") from error
    check_version(document, f"a saved {kind}", format_version)
    if document.get("kind") != kind:
        raise ValueError(f"{path} holds no {kind}, but: {document.get('kind')}. Open it with that class's `load`.")
    try:
        return read(document)
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as a saved {kind}: it has been changed ({error!r}).") from error


def from_number(value: T) -> T | str | None:
    """Encode a number for JSON, which has no NaN or infinity: NaN becomes None, and an infinity a string."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


def to_number(value: float | str | None) -> float:
    """Decode a number that :func:`from_number` has encoded."""
    return math.nan if value is None else float(value)


def from_floats(values: Tensor) -> list[object]:
    """Encode a tensor as a flat list of JSON values, as :func:`from_number` does for one number."""
    numbers: list[object] = values.flatten().tolist()
    for index in (~values.flatten().isfinite()).nonzero()[:, 0].tolist():
        numbers[index] = from_number(numbers[index])
    return numbers


def to_floats(numbers: list[object]) -> Tensor:
    """Decode a list from :func:`from_floats` into a 1-D float32 tensor."""
    return torch.from_numpy(np.array(numbers, dtype=np.float32))


def from_array(array: NDArray[Any]) -> Document:
    """Encode an array as compressed base64. Images and vectors would be several times larger as lists of numbers."""
    array = array.astype(array.dtype.newbyteorder("<"))
    packed = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "zlib_base64": packed}


def to_array(stored: Document) -> NDArray[Any]:
    """Decode an array that :func:`from_array` has encoded."""
    dtype = np.dtype(stored["dtype"])
    flat = np.frombuffer(zlib.decompress(base64.b64decode(stored["zlib_base64"])), dtype.newbyteorder("<"))
    return flat.reshape(stored["shape"]).astype(dtype)
