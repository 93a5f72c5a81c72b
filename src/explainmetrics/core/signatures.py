"""Reading what a function takes, and showing the options that it hands on."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])


def parameter_names(function: Callable[..., object]) -> list[str]:
    """The names that a function's or a module's arguments get, up to any ``*args``."""
    function = getattr(function, "forward", function)
    if inspect.ismethod(function):  # most are their class's, and reading a signature takes long
        return _class_parameter_names(function.__func__)[1:]
    return _parameter_names(function)


def takes_any_keyword(function: Callable[..., object]) -> bool:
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
    """For a function that hands its ``**options`` on to ``sources``: spell theirs out in its signature.

    So an option and its default stand in one place, and ``help`` and LightningCLI still show them.
    """

    def decorate(function: F) -> F:
        own = inspect.signature(function)
        named = {name: x for name, x in own.parameters.items() if x.kind is not x.VAR_KEYWORD}
        theirs = [x for source in sources for x in inspect.signature(source).parameters.values()]
        for option in theirs:
            if option.default is not option.empty and option.name not in without:
                named.setdefault(option.name, option.replace(kind=option.KEYWORD_ONLY))
        further = [x for x in theirs if x.kind is x.VAR_KEYWORD][:1]

        @wraps(function)
        def checked(*args: object, **kwargs: object) -> object:
            if not further:  # otherwise the function that takes the rest checks them
                check_keywords(kwargs, [name for name, x in named.items() if name != "self"])
            return function(*args, **kwargs)

        vars(checked)["__signature__"] = own.replace(parameters=[*named.values(), *further])
        return cast(F, checked)

    return decorate
