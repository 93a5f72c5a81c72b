"""Reading each batch of a run in the form in which the step has passed it to the model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.labels import is_penalty, labels_in_output_columns, labels_of, stated_kind
from explainmetrics.callbacks.step.outputs import output_of
from explainmetrics.callbacks.step.plan import IsolatedRunner, Plan, Route, StepOptions
from explainmetrics.callbacks.step.planner import Planner
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import input_rows, picked_rows
from explainmetrics.core.types import MaskFn
from explainmetrics.data.batch import Batch, read_batch, split_batch
from explainmetrics.data.nested import take, tensors_in
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.model.execution.snapshot import Snapshot


class Follower:
    """Turns the step records of one run into batches, for all callbacks that have the same options.

    Attributes:
        route: How the first batch reached the model. All later batches must lead to the same output.
        plan: The current step's plan; None if the step has skipped its batch.
    """

    def __init__(self, root: nn.Module, step_options: StepOptions, quietly: IsolatedRunner) -> None:
        self.step_options, self._root, self._quietly = step_options, root, quietly
        self.route: Route | None = None
        self.plan: Plan | None = None
        self._plans: dict[str, Plan | None] = {}
        self._outlines: set[tuple[str, ...]] = set()
        self._had_loss = False

    def knows(self, outline: tuple[str, ...]) -> bool:
        """Check whether an earlier, complete step had this sequence of events."""
        return outline in self._outlines

    def follow(self, record: StepRecord) -> None:
        """Set ``plan`` for a finished step. Plans are cached by the record's fingerprint."""
        self.plan = None
        if record.flow.error is not None:
            raise RuntimeError(f"The callback could not watch the step: {record.flow.error}") from record.flow.error
        key = record.fingerprint
        if key not in self._plans:
            self._plans[key] = self._new_plan(record)
            self._outlines.add(record.outline)
        self.plan = self._plans[key]

    def _new_plan(self, record: StepRecord) -> Plan | None:
        """Make the plan for a new kind of step. Return None if the step skips its batch."""
        planner = Planner(self._root, record, self.step_options, self._quietly)
        if self.route is None:
            plan = planner.plan()
            self.route, self._had_loss = plan.route, plan.loss is not None
            return plan
        if not record.calls and self.route.needs_step:
            return None
        try:
            return _on_the_same_route(planner.plan(), self.route, crops=self.step_options.has_adapter)
        except refusals.UnclearStep:
            if record.losses or not self._had_loss:
                raise
            return None  # only the loss identifies the output, and the step computed no loss on this batch

    def state(self, record: StepRecord) -> Snapshot | None:
        """Return the state in which the step has called the model."""
        return None if self.plan is None or self.plan.state is None else _call(record, self.plan.state).state

    def picked_rows(self, record: StepRecord) -> tuple[Tensor, int] | None:
        """Return the indices of the rows that the step passed to the model, and the batch size; None if unchanged."""
        plan = self.plan
        return None if plan is None or plan.inputs is None else picked_rows(record, _call(record, plan.inputs))

    def read(self, record: StepRecord, item: object, mask: MaskFn | None, *, regions: bool) -> Batch:
        """Return the batch ``item`` with the inputs, the labels and the task of its step."""
        plan, unpack = self.plan, self.step_options.unpack
        assert plan is not None
        if plan.state is None:
            return read_batch(item, unpack, mask, regions=regions)
        inputs, labels, region_masks = self._parts(item, regions=regions)
        if plan.inputs is None:
            inputs = split_batch(item, unpack, regions=True)[0]
        else:
            inputs = plan.route.inputs_of(_call(record, plan.inputs), plan.crop)
            if inputs is None:
                raise refusals.another_model(str(_call(record, plan.inputs)), str(plan.route))
        if labels is None and unpack is None and plan.labels in record.batch_nodes:
            labels = record.batch_tensor(plan.labels)
        if (picked := self.picked_rows(record)) is not None:
            labels, region_masks = take((labels, region_masks), *picked)
        output, loss = self._output(record), None if plan.loss is None else record.events[plan.loss]
        assert loss is None or isinstance(loss, Loss)
        loss = None if loss is None or is_penalty(record, loss) else loss
        if loss is not None and unpack is None and (loss_labels := self._labels(record, loss, output)) is not None:
            labels = loss_labels
        batch = read_batch(item, lambda _: (inputs, labels, region_masks), mask, regions=regions)
        batch = replace(
            batch, loss=None if loss is None else stated_kind(loss), step_output=self._expected_output(record, output)
        )
        return batch if plan.inputs is None else _with_batch_keys(batch, record, _call(record, plan.inputs), plan.fixed)

    def _parts(self, item: object, *, regions: bool) -> tuple[object, object, object]:
        """Return the batch's own inputs, labels and regions. Each is None if it cannot be found."""
        try:
            inputs, labels, region_masks, *_ = *split_batch(item, self.step_options.unpack, regions), None, None
        except TypeError:
            if self.step_options.unpack is not None:
                raise
            return None, None, None
        return inputs, labels, region_masks if regions else None

    def _output(self, record: StepRecord) -> Tensor | None:
        """Return the explained output as the step computed it, or None if the plan does not locate it."""
        assert self.plan is not None
        if self.plan.output is None:
            return None
        call = _call(record, self.plan.output[0])
        output = output_of(self.plan.output[1], call)
        return output.reshape(1, -1) if output.ndim < 2 and input_rows(call) == 1 else output

    def _labels(self, record: StepRecord, loss: Loss, output: Tensor | None) -> Tensor | None:
        """Return the loss's target with a row for each row of the output, or None if the shapes do not match."""
        assert self.plan is not None
        if output is None or self.plan.output is None:  # the loss reads what `forward` returns
            return labels_of(record, loss, None, torch.Size(loss.input_node.shape or (1,)))
        place, _, path = self.plan.output
        node = None if path is None else _call(record, place).outputs.get(path)
        if self.plan.selects_columns and node is not None:
            return labels_in_output_columns(record, loss, node, output.shape[1])
        return labels_of(record, loss, node, output.shape)

    def _expected_output(self, record: StepRecord, output: Tensor | None) -> Tensor | None:
        """Return the output that our forward pass must reproduce, in the precision to compare at; None for no check."""
        plan = self.plan
        if plan is None or plan.output is None or output is None or not plan.is_checked:
            return None
        call = _call(record, plan.output[0])
        if not call.is_repeatable:
            return None
        return output.bfloat16() if call.is_autocast else output


def _call(record: StepRecord, place: int) -> Call:
    call = record.events[place]
    assert isinstance(call, Call)
    return call


def _with_batch_keys(batch: Batch, record: StepRecord, call: Call, fixed: tuple[int, ...]) -> Batch:
    """Name a single input after its key in the user's batch, and note the fixed inputs and the unused entries."""
    feeding = record.batch_paths_to(call.inputs)
    if batch.names == ("",) and len(feeding) == 1:
        batch = replace(batch, names=(next((key for key in feeding[0][-1:] if isinstance(key, str)), ""),))
    if fixed and call.arguments is not None:
        arguments = [x for _, x in tensors_by_path(call.arguments.split())]
        pointers = {
            arguments[place].data_ptr() for place in fixed if place < len(arguments)
        }  # by pointer, since unwrapping a subclass makes a new object
        batch = replace(
            batch, fixed=tuple(n for n, x in enumerate(tensors_in(batch.inputs)) if x.data_ptr() in pointers)
        )
    return replace(batch, unread=tuple(".".join(map(repr, x)) for x in record.batch_nodes if x not in feeding))


def _on_the_same_route(plan: Plan, first: Route, *, crops: bool) -> Plan:
    """Return ``plan`` with the first step's replay. Raise if it leads to another model or output.

    The model is bound once per run, so a call with another signature or crop carries that along with its inputs.
    """
    route, replay, first_replay = plan.route, plan.route.replay, first.replay
    if (
        crops
        and replay.output.indices != first_replay.output.indices
        and first_replay.as_forward()
        and route.call is not None
    ):
        plan = replace(plan, crop=replay.output.indices)
        replay = replace(replay, output=replace(replay.output, indices=first_replay.output.indices))
    if replace(replay, signature=first_replay.signature) != first_replay or (replay.signature is None) != (
        first_replay.signature is None
    ):
        raise refusals.another_model(str(route), str(first))
    return replace(plan, route=replace(route, replay=first_replay))
