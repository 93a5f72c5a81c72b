"""Reading what a function takes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache


def parameter_names(function: Callable[..., object]) -> list[str]:
    """The names that a function's or a module's arguments get, up to any ``*args``."""
    function = getattr(function, "forward", function)
    if inspect.ismethod(function):  # most are their class's, and reading a signature takes long
        return _class_parameter_names(function.__func__)[1:]
    return _parameter_names(function)


def _parameter_names(function: Callable[..., object]) -> list[str]:
    names = []
    with suppress(ValueError):  # a built-in has no signature
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                break
            names.append(parameter.name)
    return names


_class_parameter_names = lru_cache(maxsize=1024)(_parameter_names)
