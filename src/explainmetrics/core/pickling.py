"""Pickling the lambdas among a callback's options, since some frameworks save their callbacks with the model."""

import inspect
from collections.abc import Callable

import cloudpickle
from torch import nn
from typing_extensions import Self


class PicklesLambdas:
    """Lets an object be pickled though some of its attributes are lambdas or local functions."""

    def __getstate__(self) -> dict[str, object]:
        return {name: _ByValue(x) if _needs_value(x) else x for name, x in vars(self).items()}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class _ByValue:
    """Turns back into its function when it is loaded or deep-copied."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[object, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self._function),)

    def __deepcopy__(self, memo: object) -> object:
        return self._function


def _needs_value(value: object) -> bool:
    """A function that has captured a model is left to fail, since it would go on with a copy that never trains."""
    if not inspect.isfunction(value) or "<" not in value.__qualname__:
        return False
    captured = inspect.getclosurevars(value)
    return not any(isinstance(x, nn.Module) for x in (*captured.nonlocals.values(), *captured.globals.values()))
