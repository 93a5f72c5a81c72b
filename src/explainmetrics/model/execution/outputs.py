"""Finding the table of scores, and a named output in it, in what a model returns."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from explainmetrics.core.checks import as_index, describe
from explainmetrics.data.conversion import as_tensor, unannotated

OutputName = int | str | tuple[str, object]

_REMEDY = "Have the `head`, or `forward=lambda model, inputs: ...`, return just the logits."


class Output(NamedTuple):
    """A ``(B, n_outputs)`` table, and the column that a target named in it.

    Attributes:
        source: The model's own tensor, of which ``table`` is a view.
        concept: The columns of the concept that ``column`` belongs to: all of them, unless it was named.
    """

    source: Tensor
    table: Tensor
    column: int
    concept: range


def check_target(target: object) -> OutputName:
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


def find_output(outputs: object, target: OutputName = 0, size: int | None = None) -> Output:
    """``size`` is B, if known: for one sample, a model that ends in ``squeeze()`` drops that axis."""
    if isinstance(target, int):
        found = _whole_table(outputs, size)
        if found.source.ndim < 2 and len(found.concept) == 1:  # a vector has no columns to choose from
            return found
        return found._replace(column=check_column(target, len(found.concept)))
    name, state = (target, None) if isinstance(target, str) else target
    if isinstance(outputs, Mapping):
        return _in_mapping(outputs, name, state, size)
    annotations = getattr(outputs, "annotations", None) or getattr(outputs, "annotation", None)
    if annotations is None:
        raise TypeError(
            f"`target` {target!r} is a name, but the output is {describe(outputs)}. Pass a column index, or "
            "return a mapping or a pytorch-concepts AnnotatedTensor."
        )
    span = annotations.get_slice(name)
    concept = range(span.start, span.stop)
    if state is None:
        _check_single(name, len(concept))
    column = concept[0 if state is None else annotations.get_state_index(name, state)]
    return _whole_table(outputs, size)._replace(column=column, concept=concept)


def find_tensor(outputs: object, ranks: Collection[int] = range(1, 6)) -> Tensor:
    """The outputs as they are, under a usual name, or alone among a tuple's or mapping's floats of these ``ranks``."""
    found = as_tensor(outputs, "outputs") if isinstance(outputs, np.ndarray) else outputs
    if isinstance(outputs, Mapping) and "logits" in outputs:
        found = outputs["logits"]
    elif hasattr(outputs, "logits"):
        found = outputs.logits
    elif isinstance(outputs, Mapping) and outputs.keys() == {"out", "aux"}:  # torchvision's segmentation models
        found = outputs["out"]
    elif isinstance(outputs, Mapping | tuple | list):
        items = outputs.values() if isinstance(outputs, Mapping) else outputs
        floats = [x for x in items if isinstance(x, Tensor) and x.is_floating_point()]
        fitting = floats if len(floats) == 1 else [x for x in floats if x.ndim in ranks]
        found = fitting[0] if len(fitting) == 1 and fitting[0].ndim else None
    if not isinstance(unannotated(found), Tensor):
        raise TypeError(f"Cannot tell which part of the model's output, {describe(outputs)}, to use. {_REMEDY}")
    return as_tensor(found, "outputs")


def _whole_table(outputs: object, size: int | None) -> Output:
    source = table = find_tensor(outputs, (1, 2))
    if source.ndim > 2:
        raise ValueError(
            f"Expected outputs of shape (B, n_outputs) or (B,), got {describe(source)}, which has positions. Say which "
            "to follow, with `forward=NextToken()` for a language model, `forward=TokenClassification(index)`, "
            "`forward=Segmentation(index)`, or a `forward` or `head` of your own that pools them."
        )
    if source.ndim < 2:
        table = source.reshape(1, -1) if size == 1 else source.reshape(-1, 1)
    return Output(source, table, 0, range(table.shape[1]))


def _in_mapping(outputs: Mapping[object, object], name: object, state: object, size: int | None) -> Output:
    if name not in outputs:
        raise ValueError(f"Unknown `target` {name!r}: the output has {list(outputs)}.")
    entry = outputs[name]
    if isinstance(entry, Mapping) and state is not None:
        return _in_mapping(entry, state, None, size)
    found = _whole_table(entry, size)
    if state is None:
        _check_single(name, len(found.concept))
        return found
    if (index := as_index(state)) is None:
        raise ValueError(f"The columns of {name!r} have no names: give state {state!r} as an index.")
    return found._replace(column=check_column(index, len(found.concept)))


def _check_single(name: object, width: int) -> None:
    if width != 1:
        raise ValueError(f"{name!r} is categorical, with {width} states. Pass `target=({name!r}, state)`.")
