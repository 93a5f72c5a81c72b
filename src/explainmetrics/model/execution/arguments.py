"""Converting the arguments of a module's call to a batch's inputs, and back.

Inputs are plain containers of tensors, so that they can be sliced, repeated and perturbed. Any other object among the
arguments becomes a dict of its attributes, with one extra entry from which the object is rebuilt.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from explainmetrics.data.nested import Constant, count_rows, is_numbers
from explainmetrics.data.objects import holds_tensors, parts_of, with_parts
from explainmetrics.data.texts import is_texts

_OBJECT, _SIGNATURE = "__object__", "__signature__"


class Arguments(NamedTuple):
    """The arguments of one call by name, and the names of those that were passed by position."""

    values: dict[str, object]
    positional: tuple[str, ...]

    @classmethod
    def of(cls, names: list[str], args: tuple[object, ...], kwargs: Mapping[str, object]) -> "Arguments":
        """Name a call's arguments by the function's parameter ``names``. Extra positional ones get their index."""
        positional = tuple(names[n] if n < len(names) else str(n) for n in range(len(args)))
        return cls({**dict(zip(positional, args, strict=True)), **kwargs}, positional)

    @property
    def data(self) -> dict[str, object]:
        """The arguments that hold samples, as opposed to options."""
        return {name: value for name, value in self.values.items() if holds_data(value)}

    @property
    def signature(self) -> "Signature":
        data = self.data
        options = {name: Constant(value) for name, value in self.values.items() if name not in data}
        only = next(iter(data)) if len(data) == 1 else None
        return Signature(self.positional, options, only, only is not None and isinstance(data[only], Tensor))

    def split(self) -> tuple[list[object], dict[str, object]]:
        """Return ``(args, kwargs)``."""
        kwargs = dict(self.values)
        return [kwargs.pop(name) for name in self.positional], kwargs

    def as_plain_inputs(self) -> object:
        """Return the tensor, tuple or dict that stands for ``model(x)``, ``model(*xs)`` or ``model(**xs)``, or None."""
        args, kwargs = self.split()
        if (args and kwargs) or not all(isinstance(value, Tensor | None) for value in self.values.values()):
            return None
        return kwargs or (args[0] if len(args) == 1 else tuple(args))

    def as_inputs(self, usual: "Signature | None", *, has_rows: bool) -> object:
        """Return the only data argument, or a dict of the data arguments by name.

        The result is always a dict that also carries the signature if that differs from the ``usual`` one, or if the
        inputs have no row per sample and so must never be split.
        """
        signature, data = self.signature, {name: _to_containers(value) for name, value in self.data.items()}
        if signature != usual or not has_rows:
            rows = count_rows(data)
            has_batch_size_option = any(type(x.value) is int and x.value == rows for x in signature.options.values())
            return {**data, _SIGNATURE: Constant(signature, forbids_cutting=has_batch_size_option or not has_rows)}
        return data if signature.only_data is None else data[signature.only_data]


@dataclass(frozen=True)
class Signature:
    """Everything about a call except its data.

    Attributes:
        positional: The names of the arguments that are passed by position.
        options: The arguments that hold no data.
        only_data: The name of the data argument, if there is exactly one.
        takes_one_tensor: Whether that argument is a tensor.
    """

    positional: tuple[str, ...]
    options: dict[str, Constant]
    only_data: str | None
    takes_one_tensor: bool

    def with_simple_options(self) -> "Signature":
        """Return a copy with only the options that can surely be pickled."""
        simple = {name: x for name, x in self.options.items() if isinstance(x.value, int | float | str | None)}
        return replace(self, options=simple)


def arguments_from(inputs: Any, usual: Signature | None) -> Arguments | None:
    """Reverse :meth:`Arguments.as_inputs`. Return None if neither the inputs nor ``usual`` have a signature."""
    if isinstance(inputs, dict) and _SIGNATURE in inputs:
        signature, data = inputs[_SIGNATURE].value, {key: x for key, x in inputs.items() if key != _SIGNATURE}
    elif usual is None:
        return None
    elif usual.only_data is not None:
        signature, data = usual, {usual.only_data: inputs}
    elif isinstance(inputs, Mapping):
        signature, data = usual, dict(inputs)
    else:  # concept examples may come as a tuple
        names = [name for name in usual.positional if name not in usual.options]
        signature, data = usual, dict(zip(names, inputs if isinstance(inputs, tuple) else [inputs], strict=False))
    return Arguments(_from_containers({**signature.options, **data}), signature.positional)


def holds_data(value: object) -> bool:
    """Check for tensors, or for a list of texts or numbers, at any depth."""
    if _is_column(value) or holds_tensors(value):
        return True
    return type(value) in (dict, list, tuple) and any(map(holds_data, parts_of(value).values()))


def _is_column(value: object) -> bool:
    """Check for a non-empty sequence of texts or list of numbers. A tuple of numbers is usually a shape instead."""
    return (is_texts(value) or (type(value) is list and is_numbers(value))) and len(value) > 0


def _to_containers(value: object) -> object:
    """Convert an argument to plain containers, and wrap whatever holds no data in a ``Constant``."""
    if isinstance(value, Tensor):
        return value if value.shape[:1] != (0,) else Constant(value)  # a placeholder, such as `torch.empty(0)`
    if value is None or isinstance(value, int | float | str) or _is_column(value):
        return value
    if not holds_data(value):
        return Constant(value)
    parts = parts_of(value)
    if type(value) in (dict, list, tuple):
        return with_parts(value, {key: _to_containers(part) for key, part in parts.items()})
    data = {key: _to_containers(part) for key, part in parts.items() if holds_tensors(part)}
    return {**data, _OBJECT: Constant(value)}


def _from_containers(value: Any) -> Any:
    """Rebuild an argument from the result of :func:`_to_containers`."""
    if isinstance(value, Constant):
        return value.value
    if type(value) not in (dict, list, tuple) or _is_column(value):
        return value
    parts = {key: _from_containers(part) for key, part in parts_of(value).items()}
    return with_parts(parts.pop(_OBJECT) if _OBJECT in parts else value, parts)
