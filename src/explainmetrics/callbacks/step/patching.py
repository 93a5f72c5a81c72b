"""Replacing an object's method for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MISSING = object()


def patch(owner: object, name: str, replacement: object) -> Callable[[], None]:
    """Shadow an attribute on one instance, and return the function that undoes it."""
    attributes = vars(owner)
    before = attributes.get(name, _MISSING)
    attributes[name] = replacement

    def undo() -> None:
        if attributes.get(name) is not replacement:  # it was undone already, or the owner has assigned its own
            return
        if before is _MISSING:
            del attributes[name]
        else:
            attributes[name] = before

    return undo


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    undo = patch(owner, name, replacement)
    try:
        yield
    finally:
        undo()
