"""How the axes of an operation's inputs map to those of its outputs, and which axis it treats as channels."""

import math
from collections.abc import Iterator

from explainmetrics.model.trace.graph import Node, Step, reachable

NodeAxis = tuple[Node, int]

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ATTENTION = "multi_head_attention_forward"
RESHAPING = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel")
PERMUTING = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT")
CASTING = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda")
COPYING = ("clone", "contiguous", "detach", "data", "as_tensor", "dropout", "tap")
REARRANGING = (*RESHAPING, *PERMUTING, *CASTING, *COPYING, "getitem")

_SELECTING = ("getitem", "select", "unbind")
_REDUCING = ("mean", "sum", "amax", "amin", "max", "min", "logsumexp", "any", "all")
_BROADCASTING = ("add", "sub", "mul", "div", "where", "masked_fill", "expand", "expand_as", "and", "or", "lt", "le")
# An unlisted operation that keeps the number of axes is assumed to keep their order too. These are the exceptions.
_UNFOLLOWED = ("einsum", "tensordot", "rot90", "as_strided", "unfold", "fold", "cdist", "scatter_reduce")
_CONVOLUTIONS = {f"{kind}{size}d": size for kind in ("conv", "conv_transpose") for size in (1, 2, 3)}
_CHANNELS_FIRST = ("batch_norm", "group_norm", "instance_norm")
_CHANNELS_LAST = ("linear", "embedding", "lstm_cell", "gru_cell", "pad_packed_sequence", ATTENTION, *RECURRENT)


def channel_axis_of(step: Step, node: Node) -> int | None:
    """Return the channel axis of ``node``, an input or output of ``step``, or None if the step has no such axis."""
    last = len(node.shape) - 1
    if step.name in _CONVOLUTIONS:
        return last - _CONVOLUTIONS[step.name]
    if step.name in _CHANNELS_FIRST:
        return 1
    if step.name in ("layer_norm", "rms_norm"):
        normalised = step.argument(1, "normalized_shape")
        return last if not isinstance(normalised, list) or len(normalised) == 1 else None
    if step.name in ("matmul", "addmm"):
        return last if step.inputs[-1].is_weight else None
    return last if step.name in _CHANNELS_LAST else None


def axis_links(step: Step, source: Node, result: Node) -> list[tuple[int, int]]:
    """Return the pairs ``(axis of source, axis of result that it becomes)``. The two lengths may differ."""
    name, before, after = step.name, len(source.shape), len(result.shape)
    if source.is_weight or name in _UNFOLLOWED:
        return []
    if name in RESHAPING:
        return _reshape_links(source.shape, result.shape)
    if name in PERMUTING or (name in _SELECTING and before != after):
        return _stride_links(source, result) if source is step.inputs[0] else []
    if name in _REDUCING and after < before:
        removed = {axis % before for axis in _as_axis_list(step.argument(1, "dim"))}
        kept = [axis for axis in range(before) if axis not in removed]
        return list(zip(kept, range(after), strict=True)) if len(kept) == after else []
    if name == "stack":
        added = [axis % after for axis in _as_axis_list(step.argument(1, "dim", 0))]
        return list(enumerate(axis for axis in range(after) if axis not in added))
    if name in ("matmul", "addmm"):
        if before != after:
            return []
        contracted = before - 2 if source is step.inputs[-1] else before - 1
        pairs = [(axis, axis) for axis in range(before) if axis != contracted]
    elif name in (*_CHANNELS_LAST, "scaled_dot_product_attention"):  # positions are the input's, or the query's
        if source is not step.inputs[0] or result is not step.outputs[0]:
            return []
        pairs = [(axis, axis) for axis in range(min(before, after - 1))]
    elif before == after or (name in _BROADCASTING and before < after):
        pairs = [(axis, axis + after - before) for axis in range(before)]
    else:
        return []
    return [(a, b) for a, b in pairs if source.shape[a] != 1 or result.shape[b] == 1]  # a broadcast axis is new


def earlier_axes(place: NodeAxis) -> Iterator[NodeAxis]:
    """Yield the axes that this one comes from, among the inputs of the operation that produced its tensor."""
    node, axis = place
    if node.writer is not None:
        for source in node.writer.inputs:
            yield from ((source, a) for a, b in axis_links(node.writer, source, node) if b == axis)


def later_axes(place: NodeAxis) -> Iterator[NodeAxis]:
    """Yield the axes that this one becomes, among the outputs of the operations that read its tensor."""
    node, axis = place
    for step in node.readers:
        for result in step.outputs:
            yield from ((result, b) for a, b in axis_links(step, node, result) if a == axis)


def lineage(node: Node, axes: list[int]) -> set[NodeAxis]:
    """Return every axis in the graph that indexes the same things (tokens, say) as one of the given ``axes``."""
    return set(reachable([(node, axis) for axis in axes], lambda place: (*earlier_axes(place), *later_axes(place))))


def _as_axis_list(argument: object) -> list[int]:
    return [axis for axis in (argument if isinstance(argument, list) else [argument]) if isinstance(axis, int)]


def _reshape_links(before: tuple[int, ...], after: tuple[int, ...]) -> list[tuple[int, int]]:
    """Link the axes that survive a reshape: they keep their length and the product of the lengths before them."""

    def places(shape: tuple[int, ...]) -> dict[tuple[int, int], int]:
        return {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}

    old, new = places(before), places(after)
    pairs = [(old[place], new[place]) for place in old if place in new]
    # Follow positions that are flattened into the batch dimension, as in `view(-1, E)`, and later unflattened.
    if len(before) > len(after) > 0 and after[0] == before[0] * before[1] and before[1] > 1:
        pairs.append((1, 0))
    if len(after) > len(before) > 0 and before[0] == after[0] * after[1] and after[1] > 1:
        pairs.append((0, 1))
    return pairs


def _stride_links(source: Node, view: Node) -> list[tuple[int, int]]:
    """Link each axis of a view to the source's axis with the same length and stride."""
    old = {place: axis for axis, place in enumerate(zip(source.shape, source.strides, strict=False))}
    new = {place: axis for axis, place in enumerate(zip(view.shape, view.strides, strict=False))}
    return [(old[place], new[place]) for place in old if place in new]
