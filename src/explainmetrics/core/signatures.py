"""Inspecting function signatures, and exposing the options that a function forwards."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])


def parameter_names(function: Callable[..., object]) -> list[str]:
    """Return the parameter names of a function or of a module's ``forward``, up to any ``*args`` or ``**kwargs``."""
    function = getattr(function, "forward", function)
    if inspect.ismethod(function):  # cached per underlying function, since `inspect.signature` is slow
        return _class_parameter_names(function.__func__)[1:]
    return _parameter_names(function)


def takes_any_keyword(function: Callable[..., object]) -> bool:
    """Check whether a function or a module's ``forward`` accepts ``**kwargs``."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return any(x.kind is x.VAR_KEYWORD for x in parameters)


def _parameter_names(function: Callable[..., object]) -> list[str]:
    names = []
    with suppress(ValueError):  # a built-in has no signature
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                break
            names.append(parameter.name)
    return names


_class_parameter_names = lru_cache(maxsize=1024)(_parameter_names)


def check_keywords(given: Iterable[str], known: Collection[str], where: str = "", remedy: str = "") -> None:
    """Raise a ``TypeError`` for a misspelt option, as Python does. ``where`` says what takes it, as in " for X"."""
    if unknown := sorted(set(given).difference(known)):
        others = f"The options are: {', '.join(sorted(known))}." if known else "It takes none."
        raise TypeError(f"Got the unknown keyword {unknown[0]!r}{where}. {others} {remedy}".rstrip())


def takes_options_of(*sources: Callable[..., object], without: Collection[str] = ()) -> Callable[[F], F]:
    """Decorate a function that forwards its ``**options`` to ``sources``, adding their options to its signature.

    Each option and its default are then defined once, and ``help`` and LightningCLI still show them. The options named
    in ``without`` are left out.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        named = {name: x for name, x in signature.parameters.items() if x.kind is not x.VAR_KEYWORD}
        forwarded = [x for source in sources for x in inspect.signature(source).parameters.values()]
        for option in forwarded:
            if option.default is not option.empty and option.name not in without:
                named.setdefault(option.name, option.replace(kind=option.KEYWORD_ONLY))
        var_keyword = [x for x in forwarded if x.kind is x.VAR_KEYWORD][:1]

        @wraps(function)
        def checked(*args: object, **kwargs: object) -> object:
            if not var_keyword:  # otherwise the source that accepts `**kwargs` checks them
                check_keywords(kwargs, [name for name, x in named.items() if name != "self"])
            return function(*args, **kwargs)

        vars(checked)["__signature__"] = signature.replace(parameters=[*named.values(), *var_keyword])
        return cast(F, checked)

    return decorate
