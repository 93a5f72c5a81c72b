"""Extracting the scores, and the column that ``target`` names, from a model's output."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from explainmetrics.core.checks import as_index, describe
from explainmetrics.data.conversion import as_tensor, unannotated
from explainmetrics.data.objects import attribute_of

OutputName = int | str | tuple[str, object]

_REMEDY = "Have the `head`, or `forward=lambda model, inputs: ...`, return just the logits."


class Output(NamedTuple):
    """A ``(B, n_outputs)`` table of scores, and the column that ``target`` selects in it.

    Attributes:
        source: The model's own tensor, of which ``table`` is a view.
        concept: The columns of the concept that ``column`` belongs to. All columns, unless ``target`` is a name.
    """

    source: Tensor
    table: Tensor
    column: int
    concept: range


def check_target(target: object) -> OutputName:
    """Validate ``target``, and return it as an index, a name or a ``(concept, state)`` tuple."""
    if isinstance(target, str):
        return target
    if isinstance(target, tuple | list) and len(target) == 2 and isinstance(target[0], str):
        return target[0], target[1]
    if (index := as_index(target)) is None:
        raise TypeError(f"`target` must be an integer, a name or a (concept, state) pair, got {target!r}.")
    return index


def check_column(index: int, width: int) -> int:
    """Return ``index`` as a non-negative column index. Raise if it is out of range."""
    if not -width <= index < width:
        raise ValueError(f"`target` {index} is out of range for {width} outputs: use 0 to {width - 1}.")
    return index % width


def find_output(outputs: object, target: OutputName = 0, size: int | None = None) -> Output:
    """Return the ``(B, n_outputs)`` scores in a model's output, with the column for ``target``.

    ``size`` is the batch size, if known. It matters for a single sample, where a model that ends in ``squeeze()`` drops
    the batch dimension.
    """
    if isinstance(target, int):
        output = _whole_table(outputs, size)
        if output.source.ndim < 2 and len(output.concept) == 1:  # a vector has no columns to choose from
            return output
        return output._replace(column=check_column(target, len(output.concept)))
    name, state = (target, None) if isinstance(target, str) else target
    if isinstance(outputs, Mapping):
        return _in_mapping(outputs, name, state, size)
    annotations = attribute_of(outputs, "annotations") or attribute_of(outputs, "annotation")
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
    """Return the main tensor of a model's output, and raise if that is ambiguous.

    It is the output itself, an entry with a usual name such as ``logits``, or the only float tensor in a tuple or
    mapping. Among several, it is the only one whose number of dimensions is in ``ranks``.
    """
    tensor = as_tensor(outputs, "outputs") if isinstance(outputs, np.ndarray) else outputs
    if isinstance(outputs, Mapping) and "logits" in outputs:
        tensor = outputs["logits"]
    elif (logits := attribute_of(outputs, "logits")) is not None:
        tensor = logits
    elif isinstance(outputs, Mapping) and outputs.keys() == {"out", "aux"}:  # torchvision's segmentation models
        tensor = outputs["out"]
    elif isinstance(outputs, Mapping | tuple | list):
        items = outputs.values() if isinstance(outputs, Mapping) else outputs
        floats = [x for x in items if isinstance(x, Tensor) and x.is_floating_point()]
        candidates = floats if len(floats) == 1 else [x for x in floats if x.ndim in ranks]
        tensor = candidates[0] if len(candidates) == 1 and candidates[0].ndim else None
    if not isinstance(unannotated(tensor), Tensor):
        raise TypeError(f"Cannot tell which part of the model's output, {describe(outputs)}, to use. {_REMEDY}")
    return as_tensor(tensor, "outputs")


def _whole_table(outputs: object, size: int | None) -> Output:
    """Return the output's main tensor as a ``(B, n_outputs)`` table."""
    source = table = find_tensor(outputs, (1, 2))
    if source.ndim > 2:
        raise ValueError(
            f"Expected outputs of shape (B, n_outputs) or (B,), got {describe(source)}, which has positions. Say which "
            "to follow, with `forward=Answer(tokenizer)` or `forward=NextToken()` for a language model, "
            "`forward=TokenClassification(index)`, `forward=Segmentation(index)`, or a `forward` or `head` of your own "
            "that pools them."
        )
    if source.ndim < 2:
        table = source.reshape(1, -1) if size == 1 else source.reshape(-1, 1)
    return Output(source, table, 0, range(table.shape[1]))


def _in_mapping(outputs: Mapping[object, object], name: object, state: object, size: int | None) -> Output:
    """Look up the concept ``name``, and its ``state`` if given, in a mapping of outputs."""
    if name not in outputs:
        raise ValueError(f"Unknown `target` {name!r}: the output has {list(outputs)}.")
    entry = outputs[name]
    if isinstance(entry, Mapping) and state is not None:
        return _in_mapping(entry, state, None, size)
    output = _whole_table(entry, size)
    if state is None:
        _check_single(name, len(output.concept))
        return output
    if (index := as_index(state)) is None:
        raise ValueError(f"The columns of {name!r} have no names: give state {state!r} as an index.")
    return output._replace(column=check_column(index, len(output.concept)))


def _check_single(name: object, width: int) -> None:
    if width != 1:
        raise ValueError(f"{name!r} is categorical, with {width} states. Pass `target=({name!r}, state)`.")
