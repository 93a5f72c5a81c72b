"""How the rows of a call's inputs and output relate to the samples of its batch."""

from typing import Literal

import torch
from torch import Tensor

from explainmetrics.callbacks.step.dataflow import descendants
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.core.subclasses import as_plain
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.model.trace.graph import Node, ancestors, sources

_FACTORIES = ("zeros", "ones", "full", "empty", "rand", "arange", "eye", "new_")

RowKind = Literal["samples", "graphs", "nodes", "members"]


def input_rows(call: Call) -> int | None:
    """Return the size of the first dimension if all of a call's input tensors share it, or else None."""
    lengths = {len(x) for x in _inputs(call)}
    return lengths.pop() if len(lengths) == 1 else None


def _inputs(call: Call) -> list[Tensor]:
    return [as_plain(x) for _, x in tensors_by_path(call.arguments) if x.ndim and len(x)]


def kind_of_rows(call: Call, output: Tensor) -> RowKind:
    """Return what the output's rows stand for: samples, graphs, a graph's nodes or an ensemble's members."""
    inputs, rows, size = _inputs(call), len(output), input_rows(call)
    if size == rows or (size == 1 and output.ndim < 2) or not inputs:  # many models squeeze a batch of one
        return "samples"
    indices = [x for x in inputs if x.dtype in (torch.int32, torch.int64) and x.numel()]
    if any(x.ndim == 1 and len(x) > rows and _is_group_index(x, rows) for x in indices):
        return "graphs"
    # A graph's `edge_index` has shape (2, n_edges), and its values number the nodes.
    edges = [x for x in indices if x.ndim == 2 and len(x) == 2 and rows not in x.shape]
    if any(x.max() < rows for x in edges):
        return "nodes"
    if any(rows in x.shape[:2] for x in inputs) and not edges:  # the batch dimension is second if time comes first
        return "samples"
    return "members" if size and rows % size == 0 else "graphs"  # any other pooling of rows counts as a graph's


def _is_group_index(index: Tensor, groups: int) -> bool:
    """Check whether ``index`` ascends from 0 to ``groups - 1``, like the vector that assigns nodes to graphs."""
    return bool(index[0] == 0 and index[-1] == groups - 1 and (index.diff() >= 0).all())


def picked_rows(record: StepRecord, call: Call) -> tuple[Tensor, int] | None:
    """Return the indices of the rows that the step picks or sorts for a call, and the batch size; None if unchanged."""
    selections = (record.flow.picked_rows(record.batch_nodes.values(), node) for node in call.inputs)
    return next(filter(None, selections), None)


def changes_row_count(record: StepRecord, call: Call) -> bool:
    """Check whether the step changes the number of rows before the call, as with windows, crops or chunks."""
    sizes = _batch_sizes(record, call)
    return bool(sizes) and all(sizes.isdisjoint(x.shape[:2]) for x in call.inputs) and not picked_rows(record, call)


def is_reduced_per_sample(record: StepRecord, call: Call) -> bool:
    """Check whether the call's outputs for windows, crops or chunks are later combined into one row per sample."""
    sizes = _batch_sizes(record, call)
    return any(len(x.shape) > 1 and x.shape[0] in sizes for x in descendants(call.outputs.values()))


def _batch_sizes(record: StepRecord, call: Call) -> set[int]:
    """Return the first dimension of the largest batch tensor that feeds the call, as a set of at most one size."""
    nodes = [record.batch_nodes[path] for path in record.batch_paths_to(call.inputs)]
    main = max(nodes, key=lambda node: torch.Size(node.shape).numel(), default=None)
    return set() if main is None else set(main.shape[:1])


def fixed_inputs(record: StepRecord, call: Call, loss: Loss | None) -> list[Node]:
    """Return the call's inputs that are not explained: labels, and states or masks that the step creates itself."""

    def is_created_by_step(node: Node) -> bool:
        roots = [x for x in ancestors(node) if not sources(x)]
        return all(x.is_weight or (x.writer is not None and x.writer.name.startswith(_FACTORIES)) for x in roots)

    label_paths = [] if loss is None else record.batch_paths_to([loss.target_node])

    def comes_from_labels(node: Node) -> bool:
        return bool(label_paths) and not node.dtype.is_floating_point and record.batch_paths_to([node]) == label_paths

    fixed = [node for node in call.inputs if is_created_by_step(node) or comes_from_labels(node)]
    return fixed if len(fixed) < len(call.inputs) else []  # something must be left to explain
