"""Restoring the state that a ``collate_fn`` keeps, such as a count of batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from explainmetrics.data.loading.references import attributes_of, globals_of, is_users_module, names_in
from explainmetrics.model.execution.state_guard import CONTAINERS, save_attributes, save_contents


@contextmanager
def keeping_collators(collate_fns: Iterable[object]) -> Iterator[None]:
    """Restore the objects and variables that these functions work with on exit, since training may share them."""
    queue, seen = list(collate_fns), set[int]()
    with ExitStack() as restoring:
        for item in queue:
            if id(item) not in seen:
                seen.add(id(item))
                queue += _used_by(item)
                if (restore := _save(item)) is not None:
                    restoring.callback(restore)
        yield


def _used_by(item: Any) -> list[object]:
    """Return what a function names, or what an object may call.

    An object's other parts are left out: a reader's count of frames must stay in step with its open file.
    """
    kind = type(item)
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind is partial:
        return [item.func, *filter(_may_keep_state, [*item.args, *item.keywords.values()])]
    if _is_users_function(item):
        cells = [x.cell_contents for x in _cells_of(item)]
        return list(filter(_may_keep_state, [*cells, *globals_of(item), *(item.__defaults__ or ())]))
    return list(filter(callable, dict.values(attributes_of(item)))) if is_users_module(kind.__module__) else []


def _may_keep_state(value: object) -> bool:
    return callable(value) or type(value) in CONTAINERS or is_users_module(type(value).__module__)


def _save(item: Any) -> Callable[[], None] | None:
    """Save an object's attributes, a container's items or a function's variables, and return what restores them."""
    if type(item) in CONTAINERS:
        return save_contents([item])
    if not _is_users_function(item):
        attributes = attributes_of(item)
        return save_attributes([item]) if attributes and type(attributes) is dict else None
    cells, namespace = [(cell, cell.cell_contents) for cell in _cells_of(item)], item.__globals__
    variables = {name: namespace[name] for name in names_in(item.__code__) if name in namespace}

    def restore() -> None:
        namespace.update(variables)
        for cell, value in cells:
            cell.cell_contents = value

    return restore


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users_module(value.__module__)


def _cells_of(function: FunctionType) -> list[CellType]:
    return [x for x in function.__closure__ or () if _is_assigned(x)]


def _is_assigned(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
