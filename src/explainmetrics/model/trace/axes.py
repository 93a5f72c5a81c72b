"""Inferring the channel and sequence axes of a tensor from the operations that produce and read it."""

from collections.abc import Iterator
from typing import NamedTuple

from explainmetrics.core.types import Axis
from explainmetrics.model.trace.graph import Node, Step, Trace, reachable, sources
from explainmetrics.model.trace.links import (
    ATTENTION,
    CASTING,
    COPYING,
    RECURRENT,
    NodeAxis,
    axis_links,
    channel_axis_of,
    earlier_axes,
)

# A tensor reached from the one being inspected, with the pairs (its axis, the inspected tensor's matching axis).
_View = tuple[Node, frozenset[tuple[int, int]]]


class _ChannelVote(NamedTuple):
    """One operation's channel axis, mapped back to the inspected tensor. It is None if no axis there matches."""

    operation: str
    axis: int | None
    channels: int


def find_channels(node: Node) -> int | None:
    """Return the tensor's channel axis, or None if it is ambiguous.

    The operations that produce the tensor decide. If they do not agree on one axis, those that read it do.
    """
    written = {vote.axis for vote in _channel_votes(node, backwards=True)} - {None}
    if len(written) == 1:
        return written.pop()
    read = {vote.axis for vote in _channel_votes(node, backwards=False)} - {None}
    agreed = read & written if written else read
    return agreed.pop() if len(agreed) == 1 else None


def find_image_channels(node: Node) -> Axis:
    """Return the channel axis to average over in an image or volume input, and None for series and tables.

    Return ``"auto"`` if no 2-D or 3-D convolution reveals the axis.
    """
    if len(node.shape) < 4:
        return None
    votes = [vote for vote in _channel_votes(node, backwards=False) if vote.operation.endswith(("2d", "3d"))]
    axes = {vote.axis for vote in votes if vote.axis is not None or vote.channels == 1}
    return axes.pop() if len(axes) == 1 else "auto"


def _channel_votes(node: Node, *, backwards: bool) -> Iterator[_ChannelVote]:
    """Follow each path from the tensor to the first operation that has a channel axis, and yield that axis."""

    def steps(node: Node) -> list[Step]:
        if backwards:
            return [node.writer] if node.writer else []
        return node.readers

    def next_views(view: _View) -> Iterator[_View]:
        node, axes = view[0], dict(view[1])
        for step in steps(node):
            if channel_axis_of(step, node) is not None:
                continue
            for other in step.inputs if backwards else step.outputs:
                if backwards:
                    pairs = axis_links(step, other, node)
                else:
                    pairs = [(there, here) for here, there in axis_links(step, node, other)]
                if kept := frozenset((there, axes[here]) for there, here in pairs if here in axes):
                    yield other, kept

    identity = frozenset((axis, axis) for axis in range(len(node.shape)))
    for other, axes in reachable([(node, identity)], next_views):
        for step in steps(other):
            axis = channel_axis_of(step, other)
            if axis is not None and other is (step.outputs[0] if backwards else main_input(step)):
                yield _ChannelVote(step.name, dict(axes).get(axis), other.shape[axis])


def main_input(step: Step) -> Node | None:
    """Return the operand that carries the operation's channels, unlike a bias, a mask or an embedding's ids."""
    if step.name == "embedding":
        return None
    return step.inputs[1] if step.name == "addmm" else step.inputs[0]


def sequence_axes(trace: Trace) -> set[NodeAxis]:
    """Return the sequence axes of the inputs of torch's attention and recurrent layers."""
    axes = set()
    for step in trace.steps:
        if step.name in (ATTENTION, *RECURRENT) and len(step.inputs[0].shape) == 3:
            batch_first = step.name in RECURRENT and step.args[-1] is True
            axes.add((step.inputs[0], 1 if batch_first else 0))
    return axes


def learned_positions(node: Node, axis: int) -> list[bool]:
    """Return for each position whether it is a parameter concatenated to the input, like a ViT's class token."""
    length = node.shape[axis]
    if node.is_weight:
        return [True] * length

    def same_length(place: NodeAxis) -> Iterator[NodeAxis]:
        return (other for other in earlier_axes(place) if other[0].shape[other[1]] == length)

    for other, other_axis in reachable([(node, axis)], same_length):
        step = other.writer
        if step is None or not step.inputs or len(step.inputs[0].shape) != len(other.shape):
            continue
        if step.inputs[0].shape[other_axis] == length:
            continue
        if step.name == "cat":
            return [flag for part in step.inputs for flag in learned_positions(part, other_axis)]
        index = step.argument(1, "index")
        if step.name == "getitem" and isinstance(index, list) and all(isinstance(item, slice) for item in index):
            chosen: slice = index[other_axis]
            return learned_positions(step.inputs[0], other_axis)[chosen]
    return [False] * length


def sorting_steps(node: Node) -> Iterator[Step]:
    """Yield the steps, latest first, that sorted a tensor's samples and have not been undone."""
    while True:
        steps = (other.writer for other in reachable([node], sources) if other.writer and not other.is_weight)
        step = next((step for step in steps if _sorted_by(step) is not None), None)
        if step is None or not _sorted_by(step):
            return
        yield step
        node = step.inputs[0]


def _sorted_by(step: Step) -> bool | None:
    """Return True if ``step`` indexes rows by a sort's indices, False if by their inverse, and None if by neither."""
    if step.name not in ("getitem", "index_select") or len(step.inputs) != 2:
        return None
    values, index = step.inputs
    if len(index.shape) != 1 or index.shape[0] not in values.shape[:2] or not (writer := _before_casts(index).writer):
        return None
    if writer.name in ("scatter", "setitem"):  # one way to invert an order
        return False if any(map(_is_sort_indices, writer.inputs)) else None
    return not _is_sort_indices(writer.inputs[0]) if _is_sort_indices(index) else None


def _is_sort_indices(node: Node) -> bool:
    """Check whether the tensor holds the indices from ``sort`` or ``argsort``."""
    node = _before_casts(node)
    return node.writer is not None and node.writer.name in ("sort", "argsort") and node is node.writer.outputs[-1]


def _before_casts(node: Node) -> Node:
    while node.writer and node.writer.inputs and node.writer.name in (*CASTING, *COPYING):
        node = node.writer.inputs[0]
    return node
