"""What the axes of a tensor hold, according to the operations that write and read it."""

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

# A tensor, and for each of its axes the one of the tensor in question that it stands for.
_View = tuple[Node, frozenset[tuple[int, int]]]


class _Verdict(NamedTuple):
    """One operation's channel axis, as an axis of the tensor in question; None if it is none of them."""

    operation: str
    axis: int | None
    channels: int


def find_channels(node: Node) -> int | None:
    """The channel axis that the tensor's writers agree on. Its readers decide where they do not."""
    written = {verdict.axis for verdict in _verdicts(node, backwards=True)} - {None}
    if len(written) == 1:
        return written.pop()
    read = {verdict.axis for verdict in _verdicts(node, backwards=False)} - {None}
    agreed = read & written if written else read
    return agreed.pop() if len(agreed) == 1 else None


def find_image_channels(node: Node) -> Axis:
    """The axis to average in an input: images and volumes have one, and series and tables do not.

    ``"auto"`` says that no 2-D or 3-D convolution shows it.
    """
    if len(node.shape) < 4:
        return None
    verdicts = [v for v in _verdicts(node, backwards=False) if v.operation.endswith(("2d", "3d"))]
    axes = {verdict.axis for verdict in verdicts if verdict.axis is not None or verdict.channels == 1}
    return axes.pop() if len(axes) == 1 else "auto"


def _verdicts(node: Node, *, backwards: bool) -> Iterator[_Verdict]:
    """From the first operation that has a channel axis, on each path out of the tensor."""

    def steps(node: Node) -> list[Step]:
        if backwards:
            return [node.writer] if node.writer else []
        return node.readers

    def onwards(view: _View) -> Iterator[_View]:
        node, axes = view[0], dict(view[1])
        for step in steps(node):
            if channel_axis_of(step, node) is not None:
                continue
            for other in step.inputs if backwards else step.outputs:
                if backwards:
                    pairs = axis_links(step, other, node)
                else:
                    pairs = [(theirs, ours) for ours, theirs in axis_links(step, node, other)]
                if kept := frozenset((theirs, axes[ours]) for theirs, ours in pairs if ours in axes):
                    yield other, kept

    itself = frozenset((axis, axis) for axis in range(len(node.shape)))
    for other, axes in reachable([(node, itself)], onwards):
        for step in steps(other):
            axis = channel_axis_of(step, other)
            if axis is not None and other is (step.outputs[0] if backwards else main_input(step)):
                yield _Verdict(step.name, dict(axes).get(axis), other.shape[axis])


def main_input(step: Step) -> Node | None:
    """The operand that has the operation's channels, unlike a bias, a mask or an embedding's ids."""
    if step.name == "embedding":
        return None
    return step.inputs[1] if step.name == "addmm" else step.inputs[0]


def sequence_axes(trace: Trace) -> set[NodeAxis]:
    """The axes that torch's attention and recurrent layers run along."""
    found = set()
    for step in trace.steps:
        if step.name in (ATTENTION, *RECURRENT) and len(step.inputs[0].shape) == 3:
            batch_first = step.name in RECURRENT and step.args[-1] is True
            found.add((step.inputs[0], 1 if batch_first else 0))
    return found


def learned_positions(node: Node, axis: int) -> list[bool]:
    """For each position, whether it began as a weight that was joined to the input, like a ViT's class token."""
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
    """The steps, latest first, that have put a tensor's samples in sorted order and have not been undone."""
    while True:
        steps = (other.writer for other in reachable([node], sources) if other.writer and not other.is_weight)
        step = next((step for step in steps if _sorted_by(step) is not None), None)
        if step is None or not _sorted_by(step):
            return
        yield step
        node = step.inputs[0]


def _sorted_by(step: Step) -> bool | None:
    """True if ``step`` orders rows by the result of a sort, False if by its inverse, and None if it does neither."""
    if step.name not in ("getitem", "index_select") or len(step.inputs) != 2:
        return None
    values, index = step.inputs
    if len(index.shape) != 1 or index.shape[0] not in values.shape[:2] or not (made := _before_casts(index).writer):
        return None
    if made.name in ("scatter", "setitem"):  # one way to invert an order
        return False if any(map(_is_order, made.inputs)) else None
    return not _is_order(made.inputs[0]) if _is_order(index) else None


def _is_order(node: Node) -> bool:
    node = _before_casts(node)
    return node.writer is not None and node.writer.name in ("sort", "argsort") and node is node.writer.outputs[-1]


def _before_casts(node: Node) -> Node:
    while node.writer and node.writer.inputs and node.writer.name in (*CASTING, *COPYING):
        node = node.writer.inputs[0]
    return node
