"""Finding the logits, and the target among them, in what a model returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index, as_tensor
from explainmetrics.model.inputs import describe

Target = int | str | tuple[str, Any] | Tensor


class Column(NamedTuple):
    """A target: one column of a ``(B, n_outputs)`` table."""

    table: Tensor
    number: int
    takes_indices: bool = True  # false where class indices could mean columns or one concept's states


def logits(outputs: Any, size: int | None = None) -> Tensor:
    """The ``(B, n_outputs)`` table in a tensor, in ``.logits``, or alone in a tuple or mapping.

    ``size`` is B, if known: for one sample, a model that ends in ``squeeze()`` drops that axis.
    """
    found = outputs
    if isinstance(outputs, Mapping) and "logits" in outputs:
        found = outputs["logits"]
    elif hasattr(outputs, "logits"):
        found = outputs.logits
    elif isinstance(outputs, Mapping | tuple | list):
        items = outputs.values() if isinstance(outputs, Mapping) else outputs
        tables = [x for x in items if isinstance(x, Tensor) and x.is_floating_point() and x.ndim in (1, 2)]
        found = tables[0] if len(tables) == 1 else None
    remedy = "Have the `head`, or `forward=lambda model, inputs: ...`, return just the logits."
    if not isinstance(found, Tensor) and not hasattr(type(found), "tensor"):
        raise TypeError(f"Cannot tell which part of the model's output, {describe(outputs)}, to use. {remedy}")
    table = as_tensor(found, "outputs")
    if table.ndim == 0 or (table.ndim == 1 and size == 1):
        return table.reshape(1, -1)
    if table.ndim > 2:
        raise ValueError(f"Expected outputs of shape (B, n_outputs) or (B,), got {describe(table)}. {remedy}")
    return table if table.ndim == 2 else table[:, None]


def class_logits(table: Tensor) -> Tensor:
    """A column per class: a single output is a binary logit, for class 1 and against class 0."""
    return torch.cat([-table, table], dim=1) if table.shape[1] == 1 else table


def check_target(target: Any) -> int | str | tuple[str, Any]:
    if isinstance(target, str):
        return target
    if isinstance(target, tuple | list) and len(target) == 2 and isinstance(target[0], str):
        return target[0], target[1]
    if (index := as_index(target)) is None:
        raise TypeError(f"`target` must be an integer, a name or a (concept, state) pair, got {target!r}.")
    return index


def check_column(index: int, width: int) -> int:
    if not -width <= index < width:
        raise ValueError(f"`target` {index} is out of range for {width} outputs: use 0 to {width - 1}.")
    return index % width


def find_target(outputs: Any, target: Target, size: int | None = None) -> Column:
    checked = check_target(target)
    if isinstance(checked, int):
        table = logits(outputs, size)
        ignored = getattr(outputs, "ndim", 2) < 2 and table.shape[1] == 1
        return Column(table, 0 if ignored else check_column(checked, table.shape[1]))
    name, state = (checked, None) if isinstance(checked, str) else checked
    if isinstance(outputs, Mapping):
        return _in_mapping(outputs, name, state)
    annotations = getattr(outputs, "annotations", None) or getattr(outputs, "annotation", None)
    if annotations is None:
        raise TypeError(
            f"`target` {target!r} is a name, but the output is {describe(outputs)}. Pass a column index, or "
            "return a mapping or a pytorch-concepts AnnotatedTensor."
        )
    table, span = logits(outputs), annotations.get_slice(name)
    width = span.stop - span.start
    if state is None:
        _check_single(name, width)
        return Column(table, span.start)
    return Column(table, span.start + annotations.get_state_index(name, state), width == table.shape[1])


def _in_mapping(outputs: Mapping[Any, Any], name: Any, state: Any) -> Column:
    if name not in outputs:
        raise ValueError(f"Unknown `target` {name!r}: the output has {list(outputs)}.")
    if isinstance(outputs[name], Mapping) and state is not None:
        return _in_mapping(outputs[name], state, None)
    table = logits(outputs[name])
    if state is None:
        _check_single(name, table.shape[1])
        return Column(table, 0)
    if (index := as_index(state)) is None:
        raise ValueError(f"The columns of {name!r} have no names: give state {state!r} as an index.")
    return Column(table, check_column(index, table.shape[1]))


def _check_single(name: str, width: int) -> None:
    if width != 1:
        raise ValueError(f"{name!r} is categorical, with {width} states. Pass `target=({name!r}, state)`.")
