"""Choosing the output to follow in the model's result, and the loss that belongs to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.dataflow import descendants, float_descendants, nearest_sources, path_between
from explainmetrics.callbacks.step.labels import in_own_columns
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import input_rows
from explainmetrics.core.types import OutputChoice
from explainmetrics.data.conversion import unannotated
from explainmetrics.data.objects import Path, tensors_by_path
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker
from explainmetrics.model.trace.graph import SQUASHING, Node, Trace, ancestors
from explainmetrics.model.trace.links import CASTING, COPYING, RESHAPING

_SELECTING = ("getitem", "unbind", "masked_select", "alias", *SQUASHING, *CASTING, *COPYING, *RESHAPING)
_AGREEING = 0.7  # of the pairs of neighbouring values; a margin or a mask reorders a few, and a minus sign all


class ChosenOutput(NamedTuple):
    """The followed output.

    Attributes:
        picker: Takes it from the call's result.
        path: Where in that result it comes from, unless from several tensors.
        loss: The loss that states its task and its labels.
        keeps_columns: Whether that loss reads only some columns, which the batch's labels number as the model does.
    """

    picker: OutputPicker
    path: Path | None = None
    loss: Loss | None = None
    keeps_columns: bool = False


def choose_output(
    record: StepRecord,
    call: Call,
    choice: OutputChoice | None,
    labels: object,
    *,
    keeps_positions: bool,
    names_column: bool,
) -> ChosenOutput:
    """Choose what to follow. ``labels`` are those that the batch itself shows.

    With ``keeps_positions``, an adapter reads the output. With ``names_column``, the user's ``target`` indexes it.
    """
    if choice is None:
        paths = [_shown_by_the_step(record, call, keeps_positions=keeps_positions)]
        picker = OutputPicker(path=paths[0])
    else:
        picker, paths = OutputPicker(choice), _paths_read_by(OutputPicker(choice), call)
    if len(paths) != 1:
        return ChosenOutput(picker if keeps_positions else _as_table(picker, call))
    node, whole = call.outputs[paths[0]], output_of(picker, call)
    losses = [loss for loss in record.losses if node in nearest_sources(loss.input_node, call.outputs.values())]
    is_the_users = callable(choice) or (names_column and whole.ndim <= 2)
    indices = [] if is_the_users else [record.flow.column_indices(node, loss.input_node) for loss in losses]
    shared = indices[0] if indices and indices.count(indices[0]) == len(indices) else ()
    if keeps_positions:
        picker = replace(picker, indices=shared) if _is_crop(whole, shared) else picker
        return ChosenOutput(picker, paths[0], _stating_loss([x for x in losses if _has_all_classes(x, node)]))
    if shared and whole.ndim == 2 and (loss := _stating_loss(losses)) and isinstance(labels, Tensor):
        own = in_own_columns(record, loss, node, whole.shape[1])
        if own is not None and own.shape == labels.shape and ((own == labels) | (own < 0)).all():
            return ChosenOutput(picker, paths[0], loss, keeps_columns=True)
    picker = _as_table(replace(picker, indices=shared), call)
    output = output_of(picker, call)
    alike = [loss for loss in losses if _reads_alike(record, loss, node, output)]
    if losses and not alike and not is_the_users and not all(_reads_a_part(x, node, output) for x in losses):
        raise refusals.output_is_changed(
            call, losses[0], [x.name for x, _, _ in path_between([node], losses[0].input_node)]
        )
    return ChosenOutput(picker, paths[0], _stating_loss(alike))


def output_of(picker: OutputPicker, call: Call) -> Tensor:
    """Return the chosen output as the step got it. An ``output`` may also leave a container with one in it."""
    output = find_tensor(unannotated(picker(call.result)))
    return output if output.ndim else output[None]


def _as_table(picker: OutputPicker, call: Call) -> OutputPicker:
    output = output_of(picker, call)
    if output.ndim > 2 and sum(size > 1 for size in output.shape[1:]) > 1:
        raise refusals.has_positions(call, picker, output)
    return replace(picker, flattens=output.ndim > 2)


def _is_crop(output: Tensor, indices: Sequence[object]) -> bool:
    """Check for a cut of an image's or a volume's positions, as after padding it for the model."""
    are_slices = all(isinstance(x, slice | type(...)) for index in indices for x in index)  # type: ignore[attr-defined]
    cropped = OutputPicker(indices=tuple(indices))(output) if are_slices and output.ndim > 3 else None
    return isinstance(cropped, Tensor) and cropped.shape[:2] == output.shape[:2]


def _shown_by_the_step(record: StepRecord, call: Call, *, keeps_positions: bool) -> Path:
    """The output that a loss reads, or else that the step compares with its batch, or uses at all."""
    floats = {path: node for path, node in call.outputs.items() if node.dtype.is_floating_point}
    floats = {path: node for path, node in floats.items() if node.shape or input_rows(call) == 1 == len(floats)}
    if keeps_positions:
        floats = {path: node for path, node in floats.items() if len(node.shape) > 2} or floats
    read = {node for loss in record.losses for node in nearest_sources(loss.input_node, call.outputs.values())}
    compared = [path for path, node in floats.items() if compared_paths(record, node)]
    if candidates := [path for path, node in floats.items() if node in read]:
        # A loss of the user's own shows by being added to one of torch's.
        totals = {x for x in float_descendants(loss.input_node for loss in record.losses) if not x.shape}
        own = [] if call.holds_loss else [x for x in compared if not totals.isdisjoint(float_descendants([floats[x]]))]
        if len(candidates := list(dict.fromkeys([*own, *candidates]))) > 1:
            raise refusals.several_outputs(call, candidates, "computes a loss on each of")
    candidates = candidates or compared or [path for path, node in floats.items() if node.readers] or list(floats)
    if len(candidates) == 1:
        return candidates[0]
    usual = usual_path(call, keeps_positions=keeps_positions)
    if usual is None or usual not in candidates:
        raise refusals.several_outputs(call, candidates, "has no loss that chooses among")
    return usual


def usual_path(call: Call, *, keeps_positions: bool) -> Path | None:
    """Return where the output is that we would take from this result without seeing the step."""
    try:
        found = find_tensor(call.result) if keeps_positions else find_tensor(call.result, (1, 2))
    except TypeError:
        return None
    return next((path for path, tensor in tensors_by_path(call.result) if tensor is found), None)


def compared_paths(record: StepRecord, output: Node) -> list[Path]:
    """Return the batch's tensors that the step combines with an output, as a metric or a loss of its own does."""
    after, before = descendants([output]), ancestors(output)
    others = {path: node for path, node in record.batch_nodes.items() if node not in before}
    return [path for path, node in others.items() if not after.isdisjoint(descendants([node]))]


def _paths_read_by(picker: OutputPicker, call: Call) -> list[Path]:
    trace = Trace(nn.Module())
    nodes = {path: trace.node(tensor) for path, tensor in tensors_by_path(call.result) if path in call.outputs}
    with trace:
        output = output_of(picker, call)
    read = ancestors(trace.node(output))
    return [path for path, node in nodes.items() if node in read]


def _has_all_classes(loss: Loss, output: Node) -> bool:
    read = loss.input_node.shape
    return torch.Size(read).numel() == torch.Size(output.shape).numel() or read[:2] == output.shape[:2]


def _reads_alike(record: StepRecord, loss: Loss, node: Node, output: Tensor) -> bool:
    """Check that a loss reads the output's classes, up to a softmax, a temperature, a margin or a choice of rows."""
    if (picked := record.flow.picked_rows([node], loss.input_node)) and picked[1] == len(output):
        output = output[picked[0].to(output.device)]
    read = loss.input
    if read is not None and read.shape == (output.numel(), 2):  # one logit, as the second of two classes
        read = read[:, 1] - read[:, 0]
    if read is None or read.numel() != output.numel() or not read.numel():
        return torch.Size(loss.input_node.shape).numel() == output.numel()
    table = output.reshape(len(output), -1).float().cpu()
    read = read.reshape(table.shape).float().cpu()
    falls = [read.gather(dim, table.argsort(dim)).diff(dim=dim) < 0 for dim in (0, 1) if table.shape[dim] > 1]
    return not falls or any(1 - fall.float().mean() >= _AGREEING for fall in falls)


def _reads_a_part(loss: Loss, node: Node, output: Tensor) -> bool:
    """Check for a loss on some of the output's elements, such as one sample, one column or those under a mask."""
    is_part = torch.Size(loss.input_node.shape).numel() < output.numel()
    is_classes = loss.kind == "softmax" and loss.input_node.shape[-1:] != output.shape[-1:]  # numbered in another way
    return is_part and not is_classes and all(x.name in _SELECTING for x, _, _ in path_between([node], loss.input_node))


def _stating_loss(losses: Sequence[Loss]) -> Loss | None:
    """Beside a loss on classes, a distance is a mere metric. Two targets, as in mixup, state no labels."""
    losses = [loss for loss in losses if loss.kind != "distance"] or losses
    agree = all(
        x.kind == losses[0].kind and (x.kind == "distance" or torch.equal(x.target, losses[0].target)) for x in losses
    )
    return losses[0] if losses and agree else None
