"""Trying whether the LightningModule's own ``forward`` gives what its step has computed."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step.calls import calls_read_by, feeds_a_head, main_losses
from explainmetrics.callbacks.step.dataflow import descendants
from explainmetrics.callbacks.step.plan import Quietly
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.watcher import Focus, StepWatcher
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import Replay, outputs_differ

_SQUASHINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    torch.sigmoid,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1),
)


class Trial(NamedTuple):
    """The output of one call of ``forward``, and the calls that it made of the modules in question."""

    output: Tensor
    calls: list[Call]

    def repeats(self, call: Call, output: Tensor) -> bool:
        """Check that ``forward`` makes the step's call, and returns the step's ``output``."""
        if self._twin_of(call) is None:
            return False
        return is_same(self.output, output, call) if call.is_repeatable else self.output.numel() == output.numel()

    def leaves_out_labels(self, call: Call, labels: object) -> bool:
        """Check that ``forward`` makes the step's call without its labels, as is usual for a head with a margin."""
        twin = self._twin_of(call)
        has_same_shape = any(x.shape == self.output.shape for x in _floats(call.result))
        if twin is None or not isinstance(labels, Tensor) or not has_same_shape:
            return False
        own = _tensors_of(twin)
        extra = [x for x in _tensors_of(call) if not any(are_equal(x, other) for other in own)]
        is_returned = any(is_same(self.output, x, twin) for x in _floats(twin.result))
        return is_returned and bool(extra) and all(are_equal(x, as_plain(labels)) for x in extra)

    def goes_on_from(self, call: Call) -> bool:
        """Check that ``forward`` makes the step's call, and puts its output through more weights."""
        twin = self._twin_of(call)
        return twin is not None and feeds_a_head(list(twin.outputs.values()))

    def _twin_of(self, call: Call) -> Call | None:
        return next((x for x in self.calls if x.module is call.module and _has_same_inputs(x, call)), None)

    def matching_loss(self, record: StepRecord) -> Loss | None:
        """Return the first loss that reads what ``forward`` gives, or the output of a call that is just that."""
        for loss in main_losses(record):
            calls = calls_read_by(record, loss)
            read = [loss.input, *(x.result for x in calls if len(calls) == 1 and _has_shape_of(x.result, loss))]
            if any(isinstance(x, Tensor) and self._is_squashed(x, calls[0]) for x in read):
                return loss
        return None

    def _is_squashed(self, read: Tensor, call: Call) -> bool:
        if read.numel() != self.output.numel():
            return False
        ours, steps = (x.reshape(len(self.output), -1) for x in (self.output, read))
        # A softmax over a single output is 1 whatever the model does.
        squashings = _SQUASHINGS[: 2 if ours.shape[1] == 1 else None]
        return any(is_same(ours, f(steps), call) or is_same(f(ours), steps, call) for f in squashings)

    def holds_last(self, record: StepRecord) -> bool:
        """For a step without a loss, check that ``forward`` computes one of the results that the step ends with."""
        calls = record.outermost
        for call in calls:
            after = descendants(call.outputs.values())
            if all(after.isdisjoint(other.inputs) for other in calls) and not _combines_views(record, call):
                twins = [x for other in calls if other.module is call.module for x in _floats(other.result)]
                owns = (x for own in self.calls if own.module is call.module for x in list(_floats(own.result))[:1])
                if any(_holds_rows(twins, own, call) for own in owns):
                    return True
        return False


def try_forward(
    root: nn.Module,
    replay: Replay,
    inputs: object,
    modules: Collection[nn.Module],
    quietly: Quietly,
    ranks: Collection[int],
) -> Trial | None:
    """Call ``forward`` on copies of ``inputs``, and watch some ``modules``. Return None if it takes no such inputs."""
    watcher = StepWatcher(root, None, Focus(modules, is_rehearsal=True, keeps_state=False))

    def watched(inputs: object) -> object:
        with watcher.watching():
            return replay(root, inputs)

    with suppress_model_errors("Trying the module's `forward`"):
        return Trial(as_plain(find_tensor(quietly(watched, inputs), ranks)).clone(), watcher.record.calls)
    return None


def is_same(ours: Tensor, steps: Tensor, call: Call) -> bool:
    coarsest = torch.bfloat16 if call.is_autocast else torch.float32
    return ours.numel() == steps.numel() and not (ours.numel() and outputs_differ(ours, steps, coarsest))


def _has_shape_of(result: object, loss: Loss) -> bool:
    return isinstance(result, Tensor) and tuple(result.shape) == loss.input_node.shape and not _is_negated(result, loss)


def _is_negated(result: Tensor, loss: Loss) -> bool:
    pair = None if loss.input is None else torch.stack([result.flatten().float(), loss.input.flatten().float()])
    return pair is not None and not torch.corrcoef(pair.cpu())[0, 1] > 0.9


def _floats(result: object) -> Iterator[Tensor]:
    return (x for _, x in tensors_by_path(result) if x.is_floating_point() and x.ndim)


def _has_same_inputs(ours: Call, steps: Call) -> bool:
    """The step may pass more, such as the labels."""
    return all(any(are_equal(x, other) for other in _tensors_of(steps)) for x in _tensors_of(ours))


def _tensors_of(call: Call) -> list[Tensor]:
    return [as_plain(x) for _, x in tensors_by_path(call.arguments)]


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Check for the same values in the same shape, in whichever dtype."""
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


def _holds_rows(tensors: list[Tensor], own: Tensor, call: Call) -> bool:
    """Check that the first and the last row of ``own`` are among those of some tensors."""
    tables = [x for x in tensors if x.shape[1:] == own.shape[1:] and len(x)]
    if not tables or not call.is_repeatable:
        return bool(tables)
    rows, own = torch.cat(tables).reshape(-1, own[0].numel()), own.reshape(len(own), -1)
    nearest = torch.stack([rows[(rows - row).abs().amax(1).argmin()] for row in (own[0], own[-1])])
    return is_same(own[[0, -1]], nearest, call)
