"""Copying a loader, sampler or stream without its data."""

from typing import TypeVar

T = TypeVar("T")

# The attributes in which torchdata's loaders and samplers and `datasets` streams track progress, with initial values.
_INITIAL_STATE = {
    "_iterator": None,
    "next_iter_state": None,
    "_initial_iter_for_state_dict": False,
    "next_yielded": None,
    "_starting_state_dict": None,
}


def shallow_copy(item: T) -> T:
    """Return a new object with the same attributes, and with any known iteration state reset.

    Return ``item`` itself if it has state outside ``__dict__``, or a ``__del__`` that could close shared files.
    ``copy.copy`` is avoided because it calls the pickling methods, in which datasets drop their open files.
    """
    kind = type(item)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if kind.__new__ is not object.__new__ or has_slots or hasattr(kind, "__del__") or not hasattr(item, "__dict__"):
        return item
    clone = object.__new__(kind)
    is_stateful = any(base.__module__.split(".")[0] in ("torchdata", "datasets") for base in kind.__mro__)
    vars(clone).update(
        vars(item), **{name: x for name, x in _INITIAL_STATE.items() if is_stateful and name in vars(item)}
    )
    return clone
