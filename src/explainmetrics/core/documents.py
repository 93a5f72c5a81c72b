"""Results as files of strict JSON, which any language reads."""

import base64
import json
import math
import zlib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.core.files import check_version, replacing
from explainmetrics.core.types import FilePath

T = TypeVar("T")
Document = dict[str, Any]


def save_document(path: FilePath, kind: str, format_version: int, contents: Mapping[str, object]) -> None:
    libraries = {"explainmetrics": version("explainmetrics"), "torch": str(torch.__version__)}
    text = json.dumps({"kind": kind, "version": format_version, "written_by": libraries, **contents}, allow_nan=False)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as stream:
        stream.write(text.encode())


def load_document(path: FilePath, kind: str, format_version: int, read: Callable[[Document], T]) -> T:
    """What ``read`` makes of the file's contents."""
    try:
        document = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as a saved {kind}: it is cut short, or is no JSON.") from error
    check_version(document, f"a saved {kind}", format_version)
    if document.get("kind") != kind:
        raise ValueError(f"{path} holds no {kind}, but: {document.get('kind')}. Open it with that class's `load`.")
    try:
        return read(document)
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as a saved {kind}: it has been changed ({error!r}).") from error


def from_number(value: T) -> T | str | None:
    """JSON has no NaN and no infinity."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


def to_number(value: float | str | None) -> float:
    return math.nan if value is None else float(value)


def from_floats(values: Tensor) -> list[object]:
    """A flat list."""
    numbers: list[object] = values.flatten().tolist()
    for place in (~values.flatten().isfinite()).nonzero()[:, 0].tolist():
        numbers[place] = from_number(numbers[place])
    return numbers


def to_floats(numbers: list[object]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.float32))


def from_array(array: NDArray[Any]) -> Document:
    """For pictures and vectors, which would take several times the room as text."""
    array = array.astype(array.dtype.newbyteorder("<"))
    packed = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "zlib_base64": packed}


def to_array(stored: Document) -> NDArray[Any]:
    dtype = np.dtype(stored["dtype"])
    flat = np.frombuffer(zlib.decompress(base64.b64decode(stored["zlib_base64"])), dtype.newbyteorder("<"))
    return flat.reshape(stored["shape"]).astype(dtype)
