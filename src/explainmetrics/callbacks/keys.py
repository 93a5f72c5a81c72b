"""Checks for log keys that a logger would mishandle, and protection of monitors from NaN values."""

import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from lightning.pytorch import Trainer

_MLFLOW_DELETES = re.compile(r"[^a-zA-Z0-9_/. -]")  # what Lightning's MLflow logger takes out of a key
_MLFLOW_MAX_KEY_LENGTH = 250 - len("test/") - len("/dataloader_idx_00")


def is_a(item: object, class_name: str) -> bool:
    """Check ``isinstance`` by class name, which is the same in both Lightning packages."""
    return any(kind.__name__ == class_name for kind in type(item).__mro__)


def check_keys(keys: Sequence[str], trainer: Trainer) -> None:
    """Raise if an MLflow logger cannot log ``keys``: those of all our callbacks, without the stage and the loader."""
    if any(is_a(logger, "MLFlowLogger") for logger in trainer.loggers):
        for fault in _mlflow_key_problems(keys):
            raise ValueError(
                f"MLflow cannot log {fault}. Rename the concept, class or metric: MLflow keeps only ASCII letters, "
                "digits, spaces and `_-.`, and takes a `/` for a folder."
            )


def _mlflow_key_problems(keys: Sequence[str]) -> Iterator[str]:
    """Yield a description of each key that MLflow would reject or confuse with another."""
    series: dict[str, str] = {}
    for key in keys:
        kept = _MLFLOW_DELETES.sub("", key)
        if any(part in ("", ".", "..") for part in kept.split("/")):
            yield f"'val/{key}', of which it would keep 'val/{kept}'"
        if len(kept) > _MLFLOW_MAX_KEY_LENGTH:
            yield f"'val/{key}', which is longer than {_MLFLOW_MAX_KEY_LENGTH} characters"
        if series.setdefault(kept, key) != key:
            yield f"'val/{key}' and 'val/{series[kept]}' apart, since both become 'val/{kept}'"
    for kept, key in series.items():
        for folder in map(str, PurePosixPath(kept).parents):
            if folder in series:
                yield f"both 'val/{series[folder]}' and 'val/{key}', which makes a folder of it"


def monitors_of(trainer: Trainer, keys: Sequence[str]) -> Iterator[tuple[object, str]]:
    """Yield each callback or learning-rate scheduler config that monitors one of ``keys``, with its full key."""
    for watcher in (*trainer.callbacks, *trainer.lr_scheduler_configs):  # type: ignore[attr-defined]
        monitor = getattr(watcher, "monitor", None)
        if isinstance(monitor, str) and any(f"{monitor}/".startswith(f"val/{key}/") for key in keys):
            yield watcher, monitor


class Pause(NamedTuple):
    """A paused monitor, with the ``names`` of its overridden attributes and their values from ``before``."""

    watcher: object
    names: Sequence[str]
    before: dict[str, object]

    def end(self) -> None:
        """Restore the monitor's attributes."""
        for name in self.names:
            vars(self.watcher).pop(name, None)
        vars(self.watcher).update(self.before)


def pause_monitors(trainer: Trainer, keys: Sequence[str]) -> list[Pause]:
    """Pause ``EarlyStopping`` and ``ReduceLROnPlateau``, which would count a failed run's NaN as a bad result."""
    pauses = []
    for watcher, _ in monitors_of(trainer, keys):
        changes: dict[str, object] = {"frequency": sys.maxsize} if is_a(watcher, "LRSchedulerConfig") else {}
        if is_a(watcher, "EarlyStopping"):
            changes = {"on_validation_end": _skip, "on_train_epoch_end": _skip}
        pauses.append(Pause(watcher, list(changes), {x: vars(watcher)[x] for x in changes if x in vars(watcher)}))
        vars(watcher).update(changes)
    return pauses


def _skip(*args: object) -> None:
    """Do nothing, in place of a hook. Unlike a lambda, this function can be pickled."""


def check_skipping(trainer: Trainer, keys: Sequence[str]) -> None:
    """Raise if ``EarlyStopping`` would stop at the NaN of an epoch that ``every_n_epochs`` skips."""
    for watcher, monitor in monitors_of(trainer, keys):
        if getattr(watcher, "check_finite", False):
            raise ValueError(
                f"With `every_n_epochs`, {monitor!r} is NaN in the skipped epochs, at which EarlyStopping would stop. "
                "Give it `check_finite=False`, and a `patience` that counts those epochs too."
            )
