"""Reading the labels and the task from a step's loss."""

import torch
from torch import Tensor

from explainmetrics.callbacks.step.dataflow import path_between
from explainmetrics.callbacks.step.record import Loss, StepRecord
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.types import LossKind
from explainmetrics.data.labels import IGNORED, are_flags, is_known
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker
from explainmetrics.model.trace.graph import OUTPUT_ACTIVATIONS, Node
from explainmetrics.model.trace.links import CASTING, RESHAPING

_REPLACING = ("clamp", "clamp_min", "clamp_max", "masked_fill", "where", "nan_to_num", "relu", "setitem")


def is_penalty(record: StepRecord, loss: Loss) -> bool:
    """Check for a distance to one constant, such as zeros. Unlike a distance to data, it shows no labels or task."""
    return loss.kind == "distance" and not record.batch_paths_to([loss.target_node]) and len(loss.target.unique()) == 1


def stated_kind(loss: Loss) -> LossKind | None:
    """Return a loss's kind, or None for a Brier score, which is a distance but does not imply regression."""
    step = loss.input_node.writer
    while step is not None and step.name in (*RESHAPING, *CASTING, "getitem"):
        step = step.inputs[0].writer
    is_of_probabilities = loss.kind == "distance" and step is not None and step.name in OUTPUT_ACTIVATIONS
    return None if is_of_probabilities and are_flags(loss.target.reshape(1, -1)) else loss.kind


def labels_of(record: StepRecord, loss: Loss, node: Node | None, shape: torch.Size) -> Tensor | None:
    """Return a loss's target with a row for each row of an output of this ``shape``, or None if it does not fit.

    The samples that the loss leaves out get the label -100.
    """
    labels, input_shape = _target(record, loss, shape), loss.input_node.shape
    picked = None if node is None else record.flow.picked_rows([node], loss.input_node)
    if picked is not None and picked[1] == shape[0]:
        if labels.shape[:1] != picked[0].shape:
            return None
        labels, rows = labels if labels.is_floating_point() else labels.long(), picked[0].to(labels.device)
        return labels.new_full((shape[0], *labels.shape[1:]), IGNORED).index_copy(0, rows, labels)
    if labels.numel() == shape.numel():
        return labels.reshape(shape)
    if len(shape) > 2 and labels.ndim > 1 and len(labels) == shape[0]:
        return labels
    classes = input_shape[1] if len(input_shape) > 1 else shape[-1]
    if labels.numel() * classes != shape.numel():
        return None
    return labels.reshape(shape[:-1] if shape[-1] == classes else (shape[0], *shape[2:]))


def _target(record: StepRecord, loss: Loss, shape: torch.Size) -> Tensor:
    """Return a loss's target, with -100 for ignored or masked labels, and multilabel targets as 0 or 1."""
    labels = loss.target
    if loss.ignore_index not in (None, IGNORED) and not labels.is_floating_point():
        labels = labels.long().masked_fill(labels == loss.ignore_index, IGNORED)
    if loss.kind == "sigmoid" and shape[1:].numel() > 1:  # undo label smoothing; exactly 0.5 counts as unknown
        labels = (labels > 0.5).to(labels.dtype).where(is_known(labels) & (labels != 0.5), IGNORED)
    if loss.is_masked and (original := _original_labels(record, loss)) is not None:
        is_class = (original >= 0) & (original < (loss.input_node.shape[1] if loss.kind == "softmax" else 2))
        labels = (labels if labels.is_floating_point() else labels.long()).where(is_class, IGNORED)
    return labels


def _original_labels(record: StepRecord, loss: Loss) -> Tensor | None:
    """Return the batch's original labels if the step has replaced some, as it must to mask them out of a loss."""
    path = path_between(record.batch_nodes.values(), loss.target_node)
    names = {step.name for step, _, _ in path}
    if loss.kind == "distance" or names.isdisjoint(_REPLACING) or not names.isdisjoint(("add", "sub", "getitem")):
        return None
    original = next(
        as_plain(record.batch_tensor(key)) for key, node in record.batch_nodes.items() if node is path[0][1]
    )
    fits = original.numel() == loss.target.numel() and len(loss.input_node.shape) > (loss.kind == "softmax")
    return original.reshape(loss.target.shape).to(loss.target.device) if fits else None


def labels_in_output_columns(record: StepRecord, loss: Loss, node: Node, width: int) -> Tensor | None:
    """Map the labels of a cross-entropy on some of an output's ``width`` columns to indices of the full output.

    Return None if the loss does not take class indices, or its shape does not match.
    """
    select_columns = OutputPicker(indices=record.flow.column_indices(node, loss.input_node))
    columns = find_tensor(select_columns(torch.arange(float(width), device="cpu")[None])).long()
    if loss.kind != "softmax" or loss.target.is_floating_point() or columns.ndim != 2:
        return None
    labels = labels_of(record, loss, node, torch.Size((node.shape[0], columns.shape[1])))
    if labels is None:
        return None
    return columns[0].to(labels.device)[labels.long().clamp(min=0)].where(labels >= 0, IGNORED)
