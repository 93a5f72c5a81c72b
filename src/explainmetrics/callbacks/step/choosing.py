"""Choosing the model's call among those of a step, and the output and the loss that belong to it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.dataflow import descendants, nearest_sources
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import input_rows
from explainmetrics.core.checks import unannotated
from explainmetrics.core.objects import Path, part_at, tensors_by_path
from explainmetrics.core.types import OutputChoice
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker
from explainmetrics.model.trace.graph import Node, Trace, ancestors

_PRODUCTS = ("linear", "matmul", "addmm", "einsum", "cdist", "cosine_similarity", "conv1d", "conv2d", "conv3d")
_AGREEING = 0.7  # of the pairs of neighbouring values; a margin or a mask reorders a few, and a minus sign all


class ChosenOutput(NamedTuple):
    """How to get the output from the call's result, its node, and the loss that states its task and its labels."""

    picker: OutputPicker
    node: Node | None = None
    loss: Loss | None = None


def calls_read_by(record: StepRecord, loss: Loss) -> list[Call]:
    """Return the outermost calls that have returned what a loss reads."""
    # A call comes before those inside it, which may have returned the same tensor.
    owners = {node: call for call in reversed(record.calls) for node in call.outputs.values()}
    return list(dict.fromkeys(owners[node] for node in nearest_sources(loss.input_node, owners)))


def main_losses(record: StepRecord) -> list[Loss]:
    """Return the losses but for a model's own auxiliary ones, which read a tensor that it does not return."""

    def is_auxiliary(loss: Loss) -> bool:
        calls = calls_read_by(record, loss)
        if any(call.parent is None for call in calls):
            return False
        after = descendants([loss.input_node])
        returned = (x for call in calls if call.parent for x in call.parent.outputs.values())
        return any(x.shape and x.dtype.is_floating_point and x not in after for x in returned)

    losses = record.losses
    outer = [loss for loss in losses if any(call.parent is None for call in calls_read_by(record, loss))]
    return outer or [loss for loss in losses if not is_auxiliary(loss)]


def find_model(record: StepRecord, named: nn.Module | None, option: str | None) -> Call:
    """Return the call that is the whole model: the one that the user has named, or else that the losses read."""
    if named is not None:
        calls = [call for call in record.calls if call.module is named]
        read = {loss.input_node for loss in record.losses}
        calls = [x for x in calls if not read.isdisjoint(descendants(x.outputs.values()))] or calls
        if len(calls) != 1:
            raise refusals.named_module(record, str(option), len(calls))
        return calls[0]
    losses = main_losses(record)
    calls = list(dict.fromkeys(call for loss in losses for call in calls_read_by(record, loss))) or record.outermost
    if len(calls) != 1 or calls[0].takes_outputs or not _is_fed_by_the_batch(record, calls[0]):
        raise refusals.no_single_model(record, calls)
    return calls[0]


def _is_fed_by_the_batch(record: StepRecord, call: Call) -> bool:
    """Inputs that seem to come from nowhere may be an earlier module's outputs, after a detour through NumPy."""
    is_first = all(x.parent is not None or x.holds_loss for x in record.calls[: record.calls.index(call)])
    return is_first or bool(record.batch_paths_to(call.inputs))


def feeds_a_head(nodes: Sequence[Node]) -> bool:
    """Check whether outputs go on into a product with weights or prototypes, as a backbone's do."""
    return any(step.name in (*_PRODUCTS, "call") for node in descendants(nodes) for step in node.readers)


def choose_output(
    record: StepRecord, call: Call, choice: OutputChoice | None, *, keeps_positions: bool, names_column: bool
) -> ChosenOutput:
    """Choose what to follow in the model's result.

    With ``keeps_positions``, an adapter reads the output. With ``names_column``, the user's ``target`` indexes it.
    """
    floats = {path: node for path, node in call.outputs.items() if node.dtype.is_floating_point}
    floats = {path: node for path, node in floats.items() if node.shape or input_rows(call) == 1 == len(floats)}
    reads = {loss: nearest_sources(loss.input_node, call.outputs.values()) for loss in record.losses}
    if choice is not None:
        picker, paths = OutputPicker(choice), _paths_read_by(OutputPicker(choice), call)
    else:
        paths = [_shown_by_the_step(record, call, floats, list(reads.values()), keeps_positions=keeps_positions)]
        picker = OutputPicker(path=paths[0])
    node = call.outputs[paths[0]] if len(paths) == 1 else None
    losses = [loss for loss, nodes in reads.items() if node in nodes]
    if keeps_positions:
        return ChosenOutput(picker, node, _stating_loss([x for x in losses if _has_all_classes(x, node)]))
    whole = output_of(picker, call)
    is_the_users = choice is not None or (names_column and whole.ndim <= 2)
    if node is not None and not callable(choice) and not (names_column and whole.ndim <= 2):
        indices = [record.flow.column_indices(node, loss.input_node) for loss in losses]
        picker = (
            replace(picker, indices=indices[0]) if indices and indices.count(indices[0]) == len(indices) else picker
        )
        is_the_users |= any(indices) and not picker.indices  # a loss for each column
    output = output_of(picker, call)
    if output.ndim > 2 and sum(size > 1 for size in output.shape[1:]) <= 1:
        picker, output = replace(picker, flattens=True), output.flatten(1)
    if output.ndim > 2:
        raise refusals.has_positions(call, picker, output)
    alike = [loss for loss in losses if _reads_alike(record, loss, node, output)]
    if losses and not alike and not is_the_users:
        raise refusals.output_is_changed(call, picker, output, losses[0])
    return ChosenOutput(picker, node, _stating_loss(alike))


def output_of(picker: OutputPicker, call: Call) -> Tensor:
    """Return the chosen output as the step got it. An ``output`` may also leave a container with one in it."""
    output = find_tensor(unannotated(picker(call.result)))
    return output if output.ndim else output[None]


def _shown_by_the_step(
    record: StepRecord, call: Call, floats: dict[Path, Node], reads: list[list[Node]], *, keeps_positions: bool
) -> Path:
    """The output that a loss reads, or else that the step compares with its batch, or uses at all."""
    candidates = [path for path, node in floats.items() if any(node in nodes for nodes in reads)]
    if len(candidates) > 1:
        raise refusals.several_outputs(call, candidates, "computes a loss on each of")
    candidates = (
        candidates
        or [path for path, node in floats.items() if compared_paths(record, node)]
        or [path for path, node in floats.items() if node.readers]
        or list(floats)
    )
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
    nodes = {path: trace.node(_tensor_at(call, path)) for path in call.outputs}
    with trace:
        output = output_of(picker, call)
    read = ancestors(trace.node(output))
    return [path for path, node in nodes.items() if node in read]


def _tensor_at(call: Call, path: Path) -> Tensor:
    tensor = part_at(call.result, path)
    assert isinstance(tensor, Tensor)
    return tensor


def _has_all_classes(loss: Loss, output: Node | None) -> bool:
    shapes = loss.input_node.shape, () if output is None else output.shape
    return torch.Size(shapes[0]).numel() == torch.Size(shapes[1]).numel() or shapes[0][:2] == shapes[1][:2]


def _reads_alike(record: StepRecord, loss: Loss, node: Node | None, output: Tensor) -> bool:
    """Check that a loss reads the output's classes, up to a softmax, a temperature, a margin or a choice of rows."""
    if node is not None and (picked := record.flow.picked_rows([node], loss.input_node)) and picked[1] == len(output):
        output = output[picked[0].to(output.device)]
    if loss.input is None or loss.input.numel() != output.numel():
        return torch.Size(loss.input_node.shape).numel() == output.numel()
    table = output.reshape(len(output), -1).float().cpu()
    read = loss.input.reshape(table.shape).float().cpu()
    falls = [read.gather(dim, table.argsort(dim)).diff(dim=dim) < 0 for dim in (0, 1) if table.shape[dim] > 1]
    return not falls or any(1 - fall.float().mean() >= _AGREEING for fall in falls)


def _stating_loss(losses: Sequence[Loss]) -> Loss | None:
    """Beside a loss on classes, a distance is a mere metric. Two targets, as in mixup, state no labels."""
    losses = [loss for loss in losses if loss.kind != "distance"] or losses
    agree = all(
        x.kind == losses[0].kind and (x.kind == "distance" or torch.equal(x.target, losses[0].target)) for x in losses
    )
    return losses[0] if losses and agree else None
