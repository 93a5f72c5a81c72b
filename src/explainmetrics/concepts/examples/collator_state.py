"""Restoring the state that a ``collate_fn`` keeps, such as a count of batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType

from explainmetrics.core.types import CollateFn
from explainmetrics.model.execution.state_guard import save_attributes


@contextmanager
def keeping_collator(collate_fn: CollateFn | None) -> Iterator[None]:
    """Restore the attributes of a ``collate_fn``'s object on exit, since training may share it."""
    restore = save_attributes(_owners(collate_fn))
    try:
        yield
    finally:
        restore()


def _owners(function: object) -> list[object]:
    if isinstance(function, partial):
        return [x for part in (function.func, *function.args, *function.keywords.values()) for x in _owners(part)]
    owner = function.__self__ if isinstance(function, MethodType) else function
    return [owner] if callable(function) and isinstance(getattr(owner, "__dict__", None), dict) else []
