"""Choosing the output to explain in the model's result, and the loss that belongs to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.dataflow import descendants, float_descendants, nearest_sources, path_between
from explainmetrics.callbacks.step.labels import labels_in_output_columns
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import input_rows
from explainmetrics.core.types import OutputChoice
from explainmetrics.data.conversion import unannotated
from explainmetrics.data.objects import Path, tensors_by_path
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker
from explainmetrics.model.trace.graph import OUTPUT_ACTIVATIONS, Node, Trace, ancestors
from explainmetrics.model.trace.links import CASTING, COPYING, RESHAPING

_SELECTING = ("getitem", "unbind", "masked_select", "alias", *OUTPUT_ACTIVATIONS, *CASTING, *COPYING, *RESHAPING)
# The share of neighbouring values that must keep their order. A margin or a mask reorders a few, and a minus sign all.
_MIN_ORDER_AGREEMENT = 0.7


class ChosenOutput(NamedTuple):
    """The output to explain.

    Attributes:
        picker: Extracts it from the call's result.
        path: Its path in that result, or None if it is not computed from exactly one tensor.
        loss: The loss that gives its task and its labels, if there is one.
        selects_columns: Whether that loss reads only some columns, while the batch's labels index the full output.
    """

    picker: OutputPicker
    path: Path | None = None
    loss: Loss | None = None
    selects_columns: bool = False


def choose_output(
    record: StepRecord,
    call: Call,
    choice: OutputChoice | None,
    labels: object,
    *,
    keeps_positions: bool,
    target_is_index: bool,
) -> ChosenOutput:
    """Choose the output to explain in a call's result, and find the loss that reads it.

    ``choice`` is the user's ``output`` option, and ``labels`` are the batch's own labels. ``keeps_positions`` means
    that an adapter reads the output, which may then keep its spatial or token dimensions. ``target_is_index`` means
    that the user's ``target`` indexes the output's columns.
    """
    if choice is None:
        paths = [_infer_output_path(record, call, keeps_positions=keeps_positions)]
        picker = OutputPicker(path=paths[0])
    else:
        picker, paths = OutputPicker(choice), _paths_read_by(OutputPicker(choice), call)
    if len(paths) != 1:
        return ChosenOutput(picker if keeps_positions else _flattening_picker(picker, call))
    node, full_output = call.outputs[paths[0]], output_of(picker, call)
    losses = [loss for loss in record.losses if node in nearest_sources(loss.input_node, call.outputs.values())]
    is_user_defined = callable(choice) or (target_is_index and full_output.ndim <= 2)
    indices = [] if is_user_defined else [record.flow.column_indices(node, loss.input_node) for loss in losses]
    shared_indices = indices[0] if indices and indices.count(indices[0]) == len(indices) else ()
    if keeps_positions:
        picker = replace(picker, indices=shared_indices) if _is_crop(full_output, shared_indices) else picker
        return ChosenOutput(picker, paths[0], _defining_loss([x for x in losses if _has_all_classes(x, node)]))
    if shared_indices and full_output.ndim == 2 and (loss := _defining_loss(losses)) and isinstance(labels, Tensor):
        column_labels = labels_in_output_columns(record, loss, node, full_output.shape[1])
        if (
            column_labels is not None
            and column_labels.shape == labels.shape
            and ((column_labels == labels) | (column_labels < 0)).all()
        ):
            return ChosenOutput(picker, paths[0], loss, selects_columns=True)
    picker = _flattening_picker(replace(picker, indices=shared_indices), call)
    output = output_of(picker, call)
    matching = [loss for loss in losses if _reads_same_scores(record, loss, node, output)]
    if losses and not matching and not is_user_defined and not all(_reads_a_part(x, node, output) for x in losses):
        raise refusals.output_is_changed(
            call, losses[0], [x.name for x, _, _ in path_between([node], losses[0].input_node)]
        )
    return ChosenOutput(picker, paths[0], _defining_loss(matching))


def output_of(picker: OutputPicker, call: Call) -> Tensor:
    """Return the chosen output as the step got it, with at least one dimension.

    The user's ``output`` may also select a container, in which the tensor is then looked up.
    """
    output = find_tensor(unannotated(picker(call.result)))
    return output if output.ndim else output[None]


def _flattening_picker(picker: OutputPicker, call: Call) -> OutputPicker:
    """Return a picker whose output has at most two dimensions. Raise if several non-batch dimensions exceed 1."""
    output = output_of(picker, call)
    if output.ndim > 2 and sum(size > 1 for size in output.shape[1:]) > 1:
        raise refusals.has_positions(call, picker, output)
    return replace(picker, flattens=output.ndim > 2)


def _is_crop(output: Tensor, indices: Sequence[object]) -> bool:
    """Check whether ``indices`` only crop an image or a volume, as after padding it for the model."""
    are_slices = all(isinstance(x, slice | type(...)) for index in indices for x in index)  # type: ignore[attr-defined]
    cropped = OutputPicker(indices=tuple(indices))(output) if are_slices and output.ndim > 3 else None
    return isinstance(cropped, Tensor) and cropped.shape[:2] == output.shape[:2]


def _infer_output_path(record: StepRecord, call: Call, *, keeps_positions: bool) -> Path:
    """Return the path of the output that a loss reads, else that is compared with the batch, else that is used."""
    floats = {path: node for path, node in call.outputs.items() if node.dtype.is_floating_point}
    floats = {path: node for path, node in floats.items() if node.shape or input_rows(call) == 1 == len(floats)}
    if keeps_positions:
        floats = {path: node for path, node in floats.items() if len(node.shape) > 2} or floats
    read = {node for loss in record.losses for node in nearest_sources(loss.input_node, call.outputs.values())}
    compared = [path for path, node in floats.items() if compared_paths(record, node)]
    if candidates := [path for path, node in floats.items() if node in read]:
        # A custom loss is recognised by being added to one of torch's losses.
        totals = {x for x in float_descendants(loss.input_node for loss in record.losses) if not x.shape}
        with_custom_loss = (
            [] if call.computes_loss else [x for x in compared if not totals.isdisjoint(float_descendants([floats[x]]))]
        )
        if len(candidates := list(dict.fromkeys([*with_custom_loss, *candidates]))) > 1:
            raise refusals.several_outputs(call, candidates, "computes a loss on each of")
    candidates = candidates or compared or [path for path, node in floats.items() if node.readers] or list(floats)
    if len(candidates) == 1:
        return candidates[0]
    default = default_output_path(call, keeps_positions=keeps_positions)
    if default is None or default not in candidates:
        raise refusals.several_outputs(call, candidates, "has no loss that chooses among")
    return default


def default_output_path(call: Call, *, keeps_positions: bool) -> Path | None:
    """Return the path of the output that would be chosen without watching the step, or None if there is none."""
    try:
        output = find_tensor(call.result) if keeps_positions else find_tensor(call.result, (1, 2))
    except TypeError:
        return None
    return next((path for path, tensor in tensors_by_path(call.result) if tensor is output), None)


def compared_paths(record: StepRecord, output: Node) -> list[Path]:
    """Return the paths of the batch's tensors that the step combines with an output, as a metric or loss does."""
    after, before = descendants([output]), ancestors(output)
    others = {path: node for path, node in record.batch_nodes.items() if node not in before}
    return [path for path, node in others.items() if not after.isdisjoint(descendants([node]))]


def _paths_read_by(picker: OutputPicker, call: Call) -> list[Path]:
    """Return the paths of the result's tensors from which ``picker`` computes its output."""
    trace = Trace(nn.Module())
    nodes = {path: trace.node(tensor) for path, tensor in tensors_by_path(call.result) if path in call.outputs}
    with trace:
        output = output_of(picker, call)
    read = ancestors(trace.node(output))
    return [path for path, node in nodes.items() if node in read]


def _has_all_classes(loss: Loss, output: Node) -> bool:
    """Check whether a loss reads the whole output, or at least its full batch and class dimensions."""
    read = loss.input_node.shape
    return torch.Size(read).numel() == torch.Size(output.shape).numel() or read[:2] == output.shape[:2]


def _reads_same_scores(record: StepRecord, loss: Loss, node: Node, output: Tensor) -> bool:
    """Check whether a loss reads the output's scores, up to a softmax, a temperature, a margin or a row selection."""
    if (picked := record.flow.picked_rows([node], loss.input_node)) and picked[1] == len(output):
        output = output[picked[0].to(output.device)]
    loss_input = loss.input
    if loss_input is not None and loss_input.shape == (output.numel(), 2):  # one logit, as the second of two classes
        loss_input = loss_input[:, 1] - loss_input[:, 0]
    if loss_input is None or loss_input.numel() != output.numel() or not loss_input.numel():
        return torch.Size(loss.input_node.shape).numel() == output.numel()
    table = output.reshape(len(output), -1).float().cpu()
    loss_input = loss_input.reshape(table.shape).float().cpu()
    inversions = [
        loss_input.gather(dim, table.argsort(dim)).diff(dim=dim) < 0 for dim in (0, 1) if table.shape[dim] > 1
    ]
    return not inversions or any(1 - inversion.float().mean() >= _MIN_ORDER_AGREEMENT for inversion in inversions)


def _reads_a_part(loss: Loss, node: Node, output: Tensor) -> bool:
    """Check whether a loss reads a subset of the output, such as one sample, one column or the masked elements."""
    is_part = torch.Size(loss.input_node.shape).numel() < output.numel()
    is_classes = loss.kind == "softmax" and loss.input_node.shape[-1:] != output.shape[-1:]  # which renumbers them
    return is_part and not is_classes and all(x.name in _SELECTING for x, _, _ in path_between([node], loss.input_node))


def _defining_loss(losses: Sequence[Loss]) -> Loss | None:
    """Return the loss that gives the task and the labels, or None if the losses disagree, as in mixup.

    Next to a classification loss, a distance such as the MSE counts as a metric and is ignored.
    """
    losses = [loss for loss in losses if loss.kind != "distance"] or losses
    agree = all(
        x.kind == losses[0].kind and (x.kind == "distance" or torch.equal(x.target, losses[0].target)) for x in losses
    )
    return losses[0] if losses and agree else None
