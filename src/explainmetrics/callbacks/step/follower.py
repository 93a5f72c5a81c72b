"""Reading each batch of a run as the step has fed it to the model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.choosing import output_of
from explainmetrics.callbacks.step.plan import Plan, Planner, Quietly, Route, Wishes
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import input_rows, labels_of, picked_rows
from explainmetrics.core.batch import Batch, read_batch, split_batch
from explainmetrics.core.nested import take
from explainmetrics.core.types import MaskOf
from explainmetrics.model.execution.snapshot import Snapshot


class Follower:
    """Follows the steps of one run, for the callbacks that have the same wishes.

    Attributes:
        route: The way to the model, as the first batch has shown it. All later ones must end at the same output.
        plan: That of the current step; None if the step has skipped its batch.
    """

    def __init__(self, root: nn.Module, wishes: Wishes, quietly: Quietly) -> None:
        self.wishes, self._root, self._quietly = wishes, root, quietly
        self.route: Route | None = None
        self.plan: Plan | None = None
        self._plans: dict[int, Plan] = {}

    def is_content(self, record: StepRecord, loader: int) -> bool:
        """Check whether the record so far has all that the loader's plan needs."""
        return loader in self._plans and self._plans[loader].fits(record)

    def follow(self, record: StepRecord, loader: int) -> None:
        """Find the plan for a step that has ended."""
        route = self.route
        if not self.is_content(record, loader):
            if not record.calls and route is not None and route.needs_step:
                self.plan = None
                return
            plan = Planner(self._root, record, self.wishes, self._quietly).plan()
            self._plans[loader] = plan if route is None else _on_the_same_route(plan, route)
        self.plan = self._plans[loader]
        self.route = route or self.plan.route

    def state(self, record: StepRecord) -> Snapshot | None:
        """Return the state in which the step has called the model."""
        return None if self.plan is None or self.plan.state is None else _call(record, self.plan.state).state

    def picked_rows(self, record: StepRecord) -> tuple[Tensor, int] | None:
        plan = self.plan
        return None if plan is None or plan.inputs is None else picked_rows(record, _call(record, plan.inputs))

    def read(self, record: StepRecord, item: object, mask: MaskOf | None, *, regions: bool) -> Batch:
        """Return the batch ``item`` with the inputs, the labels and the task of its step."""
        plan, unpack = self.plan, self.wishes.unpack
        assert plan is not None
        if not plan.outline:
            return read_batch(item, unpack, mask, regions=regions)
        inputs, labels, marked = self._parts(item, regions=regions)
        if plan.inputs is None:
            inputs = split_batch(item, unpack, regions=True)[0]
        else:
            inputs = plan.route.inputs_of(_call(record, plan.inputs))
            if inputs is None:
                raise refusals.another_model(str(_call(record, plan.inputs)), str(plan.route))
        if labels is None and unpack is None and plan.labels in record.batch_nodes:
            labels = record.batch_tensor(plan.labels)
        if (picked := self.picked_rows(record)) is not None:
            labels, marked = take((labels, marked), *picked)
        output, loss = self._output(record), None if plan.loss is None else record.events[plan.loss]
        assert loss is None or isinstance(loss, Loss)
        if loss is not None and unpack is None and (stated := self._labels(record, loss, output)) is not None:
            labels = stated
        batch = read_batch(item, lambda _: (inputs, labels, marked), mask, regions=regions)
        batch = replace(batch, loss=None if loss is None else loss.kind, step_output=self._expected(record, output))
        return batch if plan.inputs is None else _with_batch_keys(batch, record, _call(record, plan.inputs))

    def _parts(self, item: object, *, regions: bool) -> tuple[object, object, object]:
        """Return what the batch itself shows of its inputs, labels and regions, which may be nothing."""
        try:
            inputs, labels, marked, *_ = *split_batch(item, self.wishes.unpack, regions), None, None
        except TypeError:
            if self.wishes.unpack is not None:
                raise
            return None, None, None
        return inputs, labels, marked if regions else None

    def _output(self, record: StepRecord) -> Tensor | None:
        assert self.plan is not None
        if self.plan.output is None:
            return None
        call = _call(record, self.plan.output[0])
        output = output_of(self.plan.output[1], call)
        return output.reshape(1, -1) if output.ndim < 2 and input_rows(call) == 1 else output

    def _labels(self, record: StepRecord, loss: Loss, output: Tensor | None) -> Tensor | None:
        assert self.plan is not None
        if output is None or self.plan.output is None:  # the loss reads what `forward` returns
            return labels_of(record, loss, None, torch.Size(loss.input_node.shape or (1,)))
        place, _, path = self.plan.output
        return labels_of(record, loss, None if path is None else _call(record, place).outputs.get(path), output.shape)

    def _expected(self, record: StepRecord, output: Tensor | None) -> Tensor | None:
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


def _with_batch_keys(batch: Batch, record: StepRecord, call: Call) -> Batch:
    """Name a lone input after its entry in the user's batch, and note the entries that the model does not get."""
    feeding = record.batch_paths_to(call.inputs)
    if batch.names == ("",) and len(feeding) == 1:
        batch = replace(batch, names=(next((key for key in feeding[0][-1:] if isinstance(key, str)), ""),))
    return replace(batch, unread=tuple(".".join(map(repr, x)) for x in record.batch_nodes if x not in feeding))


def _on_the_same_route(plan: Plan, first: Route) -> Plan:
    """The model is bound once for a run. A call with another signature carries that along with its inputs."""
    ours, theirs = (replace(route.replay, signature=None) for route in (plan.route, first))
    route = plan.route
    if ours != theirs or (route.replay.signature is None) != (first.replay.signature is None):
        raise refusals.another_model(str(route), str(first))
    return replace(plan, route=replace(route, replay=first.replay))
