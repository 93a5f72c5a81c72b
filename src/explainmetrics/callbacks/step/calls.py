"""Finding the call of the model among the calls that a step makes."""

from collections.abc import Sequence

from torch import nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.dataflow import descendants, nearest_sources
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.model.trace.graph import Node

_PRODUCTS = ("linear", "matmul", "addmm", "einsum", "cdist", "cosine_similarity", "conv1d", "conv2d", "conv3d")


def calls_read_by(record: StepRecord, loss: Loss) -> list[Call]:
    """Return the calls whose outputs a loss reads. Of nested calls that return the same tensor, take the outermost."""
    # A call comes before those inside it, which may have returned the same tensor.
    owners = {node: call for call in reversed(record.calls) for node in call.outputs.values()}
    return list(dict.fromkeys(owners[node] for node in nearest_sources(loss.input_node, owners)))


def main_losses(record: StepRecord) -> list[Loss]:
    """Return the step's losses, without a model's auxiliary losses on tensors that it does not return."""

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


def find_model(record: StepRecord, named: nn.Module | None = None, option: str = "") -> Call:
    """Return the call of the whole model: the call of the ``named`` module, or else the one that the losses read."""
    if named is not None:
        calls = [call for call in record.calls if call.module is named]
        read = {loss.input_node for loss in record.losses}
        calls = [x for x in calls if not read.isdisjoint(descendants(x.outputs.values()))] or calls
        if len(calls) != 1:
            raise refusals.named_module(record, option, len(calls))
        return calls[0]
    losses = main_losses(record)
    calls = list(dict.fromkeys(call for loss in losses for call in calls_read_by(record, loss))) or record.outermost
    if len(calls) != 1 or calls[0].takes_outputs or not _is_fed_by_the_batch(record, calls[0]):
        raise refusals.no_single_model(record, calls)
    return calls[0]


def _is_fed_by_the_batch(record: StepRecord, call: Call) -> bool:
    """Check whether a call comes first, or has inputs that trace back to the batch.

    Inputs with no traced source may be an earlier module's outputs, after a detour through NumPy.
    """
    is_first = all(x.parent is not None or x.computes_loss for x in record.calls[: record.calls.index(call)])
    return is_first or bool(record.batch_paths_to(call.inputs))


def feeds_a_head(nodes: Sequence[Node]) -> bool:
    """Check whether outputs are later multiplied with weights or prototypes, as a backbone's are."""
    return any(step.name in (*_PRODUCTS, "call") for node in descendants(nodes) for step in node.readers)
