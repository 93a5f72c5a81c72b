"""Pickling the lambdas among a callback's options, since some frameworks save their callbacks with the model."""

import inspect
from collections.abc import Callable

import cloudpickle
from torch import nn
from typing_extensions import Self


class PicklesLambdas:
    """A mixin that makes an object picklable even if some of its attributes are lambdas or local functions."""

    def __getstate__(self) -> dict[str, object]:
        return {name: _ByValue(x) if _needs_cloudpickle(x) else x for name, x in vars(self).items()}

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        return clone


class _ByValue:
    """A wrapper that pickles a function with cloudpickle. Unpickling or deep-copying it gives the function back."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[object, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)

    def __deepcopy__(self, memo: object) -> object:
        return self._function


def _needs_cloudpickle(value: object) -> bool:
    """Check for a lambda or local function that captures no module.

    One that captures a module is left to fail in pickle, since it would otherwise be restored with a copy of the model
    that never trains.
    """
    if not inspect.isfunction(value) or "<" not in value.__qualname__:
        return False
    captured = inspect.getclosurevars(value)
    return not any(isinstance(x, nn.Module) for x in (*captured.nonlocals.values(), *captured.globals.values()))
