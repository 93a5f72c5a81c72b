"""Temporarily replacing a method on one object."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

_MISSING = object()


class _Shadow:
    """An instance attribute that overrides a method. A deep copy of the instance gets the unpatched method."""

    def __init__(self, replacement: Callable[..., object], method: object, shadowed: object) -> None:
        self.replacement, self.shadowed = replacement, shadowed
        self.__wrapped__ = method  # some models read their own signature

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.replacement(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return deepcopy(self.__wrapped__, memo)


def patch(owner: object, name: str, replacement: Callable[..., object]) -> Callable[[], None]:
    """Override a method on one instance, and return a function that undoes the patch."""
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
    """Apply :func:`patch` inside a ``with`` block."""
    undo = patch(owner, name, replacement)
    try:
        yield
    finally:
        undo()


def hide_patches_from_pickle(owner: Any) -> Callable[[], None]:
    """Keep patches out of the state that ``torch.save`` and ``copy`` read. Return a function that undoes this."""
    get_state = owner.__getstate__

    def state_without_shadows() -> object:
        state = get_state()
        if not isinstance(state, dict):
            return state
        return {name: x for name, value in state.items() if (x := _unshadowed(value)) is not _MISSING}

    return patch(owner, "__getstate__", state_without_shadows)


def _unshadowed(value: object) -> object:
    """Return the attribute's value from before any patch, or ``_MISSING`` if it had none."""
    return _unshadowed(value.shadowed) if isinstance(value, _Shadow) else value
