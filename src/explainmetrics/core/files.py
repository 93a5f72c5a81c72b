"""Atomic file writes, safe loading of ``torch.save`` files, and format version checks."""

import os
import pickle
import shutil
import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

import torch

from explainmetrics.core.types import FilePath

File = FilePath | IO[bytes]


def load(file: File, what: str) -> object:
    """Load a ``torch.save`` file onto the CPU without running any code in it. ``what`` names it in errors."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return load(stream, what)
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
        raise ValueError(
            f"Cannot read {getattr(file, 'name', 'the file')} as {what}: {cause}. Save it again."
        ) from error


def save(value: object, file: File) -> None:
    """Save ``value`` with ``torch.save``. A path is written atomically."""
    with atomic_write(file) if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
        torch.save(value, stream)


@contextmanager
def atomic_write(file: FilePath) -> Iterator[IO[bytes]]:
    """Open a file for an atomic write: even after a crash, it holds either its old contents or all the new ones."""
    path = Path(file).resolve()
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
