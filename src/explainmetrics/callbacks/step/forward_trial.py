"""Checking whether the LightningModule's ``forward`` reproduces what its step has computed."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step.calls import calls_read_by, feeds_a_head, main_losses
from explainmetrics.callbacks.step.dataflow import descendants
from explainmetrics.callbacks.step.plan import IsolatedRunner
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.watcher import Focus, StepWatcher
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import Replay, outputs_differ

_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    torch.sigmoid,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1),
)


class Trial(NamedTuple):
    """The output of one trial call of ``forward``, and the calls of the watched modules that it made."""

    output: Tensor
    calls: list[Call]

    def repeats(self, call: Call, output: Tensor) -> bool:
        """Check whether ``forward`` makes the step's call, and returns the step's ``output``."""
        if self._matching_call(call) is None:
            return False
        return is_same(self.output, output, call) if call.is_repeatable else self.output.numel() == output.numel()

    def leaves_out_labels(self, call: Call, labels: object) -> bool:
        """Check whether ``forward`` makes the step's call without the labels, as is usual for a head with a margin."""
        trial_call = self._matching_call(call)
        has_same_shape = any(x.shape == self.output.shape for x in _floats(call.result))
        if trial_call is None or not isinstance(labels, Tensor) or not has_same_shape:
            return False
        trial_inputs = _tensors_of(trial_call)
        extra = [x for x in _tensors_of(call) if not any(are_equal(x, other) for other in trial_inputs)]
        is_returned = any(is_same(self.output, x, trial_call) for x in _floats(trial_call.result))
        return is_returned and bool(extra) and all(are_equal(x, as_plain(labels)) for x in extra)

    def adds_head_to(self, call: Call) -> bool:
        """Check whether ``forward`` makes the step's call, and passes its output through more weights."""
        trial_call = self._matching_call(call)
        return trial_call is not None and feeds_a_head(list(trial_call.outputs.values()))

    def _matching_call(self, call: Call) -> Call | None:
        """Return the trial's call of the same module on the same inputs as the step's ``call``, if there is one."""
        return next((x for x in self.calls if x.module is call.module and _has_same_inputs(x, call)), None)

    def matching_loss(self, record: StepRecord) -> Loss | None:
        """Return the first loss whose input matches the output of ``forward``, or comes from a call that does."""
        for loss in main_losses(record):
            calls = calls_read_by(record, loss)
            read = [loss.input, *(x.result for x in calls if len(calls) == 1 and _resembles_loss_input(x.result, loss))]
            if any(isinstance(x, Tensor) and self._matches_up_to_activation(x, calls[0]) for x in read):
                return loss
        return None

    def _matches_up_to_activation(self, read: Tensor, call: Call) -> bool:
        """Check whether ``read`` equals the output of ``forward``, up to a sigmoid, softmax or log-softmax."""
        if read.numel() != self.output.numel():
            return False
        trial_output, step_output = (x.reshape(len(self.output), -1) for x in (self.output, read))
        # A softmax over a single output is 1 whatever the model does.
        activations = _ACTIVATIONS[: 2 if trial_output.shape[1] == 1 else None]
        return any(
            is_same(trial_output, f(step_output), call) or is_same(f(trial_output), step_output, call)
            for f in activations
        )

    def computes_final_result(self, record: StepRecord) -> bool:
        """Check whether ``forward`` computes one of the step's final results. This is for a step without a loss."""
        calls = record.outermost
        for call in calls:
            after = descendants(call.outputs.values())
            if all(after.isdisjoint(other.inputs) for other in calls) and not _combines_views(record, call):
                step_outputs = [x for other in calls if other.module is call.module for x in _floats(other.result)]
                trial_outputs = (
                    x
                    for candidate in self.calls
                    if candidate.module is call.module
                    for x in list(_floats(candidate.result))[:1]
                )
                if any(_contains_rows(step_outputs, candidate, call) for candidate in trial_outputs):
                    return True
        return False


def try_forward(
    root: nn.Module,
    replay: Replay,
    inputs: object,
    modules: Collection[nn.Module],
    quietly: IsolatedRunner,
    ranks: Collection[int],
) -> Trial | None:
    """Call ``forward`` on a copy of ``inputs``, and record its calls of ``modules``. Return None if it fails.

    ``ranks`` are the numbers of dimensions that the output may have.
    """
    watcher = StepWatcher(root, None, Focus(modules, is_rehearsal=True, keeps_state=False))

    def watched(inputs: object) -> object:
        with watcher.watching():
            return replay(root, inputs)

    with suppress_model_errors("Trying the module's `forward`"):
        return Trial(as_plain(find_tensor(quietly(watched, inputs), ranks)).clone(), watcher.record.calls)
    return None


def is_same(ours: Tensor, steps: Tensor, call: Call) -> bool:
    """Check whether our output equals the step's, within the rounding error of the precision that ``call`` ran in."""
    coarsest = torch.bfloat16 if call.is_autocast else torch.float32
    return ours.numel() == steps.numel() and not (ours.numel() and outputs_differ(ours, steps, coarsest))


def _resembles_loss_input(result: object, loss: Loss) -> bool:
    """Check whether ``result`` has the shape of the loss's input, and correlates with it."""
    return isinstance(result, Tensor) and tuple(result.shape) == loss.input_node.shape and not _is_negated(result, loss)


def _is_negated(result: Tensor, loss: Loss) -> bool:
    """Check whether the loss's input fails to correlate strongly with ``result``, as after a minus sign."""
    pair = None if loss.input is None else torch.stack([result.flatten().float(), loss.input.flatten().float()])
    return pair is not None and not torch.corrcoef(pair.cpu())[0, 1] > 0.9


def _floats(result: object) -> Iterator[Tensor]:
    return (x for _, x in tensors_by_path(result) if x.is_floating_point() and x.ndim)


def _has_same_inputs(trial_call: Call, step_call: Call) -> bool:
    """Check whether the step's call got every tensor that ours got. It may get more, such as the labels."""
    return all(any(are_equal(x, other) for other in _tensors_of(step_call)) for x in _tensors_of(trial_call))


def _tensors_of(call: Call) -> list[Tensor]:
    return [as_plain(x) for _, x in tensors_by_path(call.arguments)]


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Check whether two tensors have the same shape and values, whatever their dtypes. NaNs count as equal."""
    if first.shape != second.shape or first.layout != torch.strided or second.layout != torch.strided:
        return first.shape == second.shape
    second = second.to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _combines_views(record: StepRecord, call: Call) -> bool:
    """Check whether the step mixes this call's outputs with those of the same module for the same samples."""
    sizes = {node.shape[:1] for node in record.batch_nodes.values()}
    others = [x for x in record.outermost if x.module is call.module and x is not call]
    views = [node for other in others for node in other.outputs.values() if node.shape[:1] in sizes]
    shared = descendants(call.outputs.values()) & descendants(views)
    return any(len(node.shape) > 1 and node.dtype.is_floating_point for node in shared)


def _contains_rows(tensors: list[Tensor], output: Tensor, call: Call) -> bool:
    """Check whether the first and the last row of ``output`` are among the rows of ``tensors``."""
    tables = [x for x in tensors if x.shape[1:] == output.shape[1:] and len(x)]
    if not tables or not call.is_repeatable:
        return bool(tables)
    rows, output = torch.cat(tables).reshape(-1, output[0].numel()), output.reshape(len(output), -1)
    nearest = torch.stack([rows[(rows - row).abs().amax(1).argmin()] for row in (output[0], output[-1])])
    return is_same(output[[0, -1]], nearest, call)
