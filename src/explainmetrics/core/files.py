"""Reading and atomically writing paths and URLs, safe loading of ``torch.save`` files, and version checks."""

import io
import os
import pickle
import posixpath
import shutil
import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, cast

import fsspec
import numpy as np
import torch
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

from explainmetrics.core.types import FilePath

File = FilePath | IO[bytes]


def load(file: File, what: str) -> object:
    """Load a ``torch.save`` file onto the CPU without running any code in it. ``what`` names it in errors."""
    if isinstance(file, str | os.PathLike):
        system, name = _locate(file)
        with system.open(name, "rb") as stream:
            return _load(stream, what, os.fspath(file))
    return _load(file, what, getattr(file, "name", "the file"))


def _load(file: IO[bytes], what: str, name: str) -> object:
    start = file.tell()
    beginning = file.read(2)
    file.seek(start)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (EOFError, LookupError, OSError, RuntimeError, ValueError, pickle.UnpicklingError, struct.error) as error:
        cause = "it was not saved by torch, or it holds objects other than tensors"
        if not beginning:
            cause = "it is empty"
        elif beginning == b"PK" and not isinstance(error, pickle.UnpicklingError):  # torch writes zip archives
            cause = "it is cut short or damaged, or is another program's archive"
        raise ValueError(f"Cannot read {name} as {what}: {cause}. Save it again.") from error


def save(value: object, file: File) -> None:
    """Save ``value`` with ``torch.save``. A path is written atomically."""
    with _atomic_write(file) if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
        torch.save(value, stream)


def load_array(path: FilePath) -> NDArray[Any]:
    """Load a ``.npy`` file. A local one is memory-mapped."""
    system, name = _locate(path)
    loaded = np.load(name, mmap_mode="r") if _is_local(system) else np.load(io.BytesIO(system.cat_file(name)))
    return cast(NDArray[Any], loaded)


def _locate(path: FilePath) -> tuple[Any, str]:
    """Return the fsspec file system of a path or a URL, and the file's name in it. ``~`` is the home folder."""
    return cast(tuple[Any, str], fsspec.core.url_to_fs(os.fspath(path)))


def exists(path: FilePath) -> bool:
    system, name = _locate(path)
    return bool(system.exists(name))


def remove(path: FilePath) -> None:
    """Delete a file if it exists."""
    system, name = _locate(path)
    with suppress(FileNotFoundError):
        system.rm_file(name)


def read_bytes(path: FilePath) -> bytes:
    system, name = _locate(path)
    return cast(bytes, system.cat_file(name))


def write_bytes(path: FilePath, contents: bytes) -> None:
    """Write a file atomically, and create its folder if necessary."""
    system, name = _locate(path)
    system.makedirs(posixpath.dirname(name), exist_ok=True)
    with _atomic_write(path) as stream:
        stream.write(contents)


def _is_local(system: Any) -> bool:
    return isinstance(system, LocalFileSystem)


@contextmanager
def _atomic_write(file: FilePath) -> Iterator[IO[bytes]]:
    """Open a file for an atomic write: even after a crash, it holds either its old contents or all the new ones."""
    system, name = _locate(file)
    if not _is_local(system):  # an object store replaces an object only once its upload is complete
        yield (buffer := io.BytesIO())
        system.pipe_file(name, buffer.getvalue())
        return
    path = Path(name).resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_version(stored: object, what: str, current: int) -> None:
    """Raise unless ``stored`` is a dict whose format version is at most ``current``."""
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise ValueError(f"This is not {what} saved by explainmetrics.")
    if stored["version"] > current:
        raise ValueError(
            f"This is {what} in format {stored['version']}, and this release reads up to {current}. "
            "Upgrade explainmetrics."
        )
