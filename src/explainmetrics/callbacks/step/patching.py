"""Replacing an object's method for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

_MISSING = object()


class _Shadow:
    """Stands in for a method on one instance. A deep copy of that instance gets its own method."""

    def __init__(self, replacement: Callable[..., object], method: object, shadowed: object) -> None:
        self.replacement, self.shadowed = replacement, shadowed
        self.__wrapped__ = method  # some models read their own signature

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.replacement(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return deepcopy(self.__wrapped__, memo)


def patch(owner: object, name: str, replacement: Callable[..., object]) -> Callable[[], None]:
    """Shadow a method on one instance, and return the function that undoes it."""
    attributes = vars(owner)
    attributes[name] = shadow = _Shadow(replacement, getattr(owner, name, None), attributes.get(name, _MISSING))

    def undo() -> None:
        if attributes.get(name) is not shadow:  # it was undone already, or the owner has assigned its own
            return
        if shadow.shadowed is _MISSING:
            del attributes[name]
        else:
            attributes[name] = shadow.shadowed

    return undo


@contextmanager
def patched(owner: object, name: str, replacement: Callable[..., object]) -> Iterator[None]:
    undo = patch(owner, name, replacement)
    try:
        yield
    finally:
        undo()


def hide_patches_from_pickle(owner: Any) -> Callable[[], None]:
    """Keep the shadows out of the state that ``torch.save`` and ``copy`` take. Return the function that undoes it."""
    get_state = owner.__getstate__

    def state_without_shadows() -> object:
        state = get_state()
        if not isinstance(state, dict):
            return state
        return {name: x for name, value in state.items() if (x := _unshadowed(value)) is not _MISSING}

    return patch(owner, "__getstate__", state_without_shadows)


def _unshadowed(value: object) -> object:
    return _unshadowed(value.shadowed) if isinstance(value, _Shadow) else value
