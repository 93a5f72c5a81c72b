"""Deciding, from one watched step, how to read the batches of all steps that go the same way."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.choosing import (
    ChosenOutput,
    calls_read_by,
    choose_output,
    compared_paths,
    feeds_a_head,
    find_model,
    main_losses,
    output_of,
    usual_path,
)
from explainmetrics.callbacks.step.dataflow import path_between
from explainmetrics.callbacks.step.forward_trial import Trial, are_equal, is_same, try_forward
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import has_other_rows, input_rows, is_folded_back, kind_of_rows, picked_rows
from explainmetrics.callbacks.step.watcher import copied
from explainmetrics.core.batch import split_batch
from explainmetrics.core.nested import count_rows, tensors_in
from explainmetrics.core.objects import Path, map_object_tensors, tensors_by_path
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.texts import texts_in
from explainmetrics.core.torch_private import has_forward_hooks
from explainmetrics.core.types import OutputChoice, Unpack
from explainmetrics.model.execution.calling import has_forward
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker, Replay
from explainmetrics.model.layers import path_of
from explainmetrics.model.trace.graph import Node
from explainmetrics.model.trace.links import CASTING, COPYING

Quietly = Callable[[], AbstractContextManager[None]]


class Wishes(NamedTuple):
    """The options of a callback that bear on how a step is read.

    Attributes:
        has_adapter: Whether an adapter reads the output, which may then have positions.
        reads_texts: Whether that adapter tokenizes raw texts.
        names_column: Whether ``target`` is an index, and so names a column of the call's own output.
    """

    module: str | None
    output: OutputChoice | None
    unpack: Unpack | None
    has_adapter: bool
    reads_texts: bool
    names_column: bool


@dataclass(frozen=True)
class Route:
    """The way from a batch to the model's output.

    Attributes:
        call: The module whose arguments are the inputs, and how often the step has called it before. None if the
            batch's own inputs are.
        has_plain_inputs: Whether those arguments are only tensors, for the LightningModule's ordinary call.
        has_rows: False for a batch of graphs.
        changes_inputs: Whether the arguments are other than the batch's own tensors.
        needs_step: Whether only the step shows which of a batch's tensors they are.
    """

    replay: Replay = field(default_factory=Replay)
    call: tuple[str, int] | None = None
    has_plain_inputs: bool = False
    has_rows: bool = True
    changes_inputs: bool = False
    needs_step: bool = False

    def __str__(self) -> str:
        name = self.replay.module if self.call is None else self.call[0]
        return f"`self.{name}`" if name else "`self.forward`"

    def for_other_ranks(self) -> "Route":
        """Return it without the user's functions and objects, which may not pickle."""
        replay, signature = self.replay, self.replay.signature
        signature = signature and signature.with_simple_options()
        return replace(self, replay=replace(replay, signature=signature, output=replace(replay.output, choice=None)))

    def inputs_of(self, call: Call) -> object:
        assert call.arguments is not None
        if self.has_plain_inputs:
            return call.arguments.as_plain_inputs()
        return call.arguments.as_inputs(self.replay.signature, has_rows=self.has_rows)


@dataclass(frozen=True)
class Plan:
    """Where to find each fact in a step's record. The numbers are places among its events.

    Attributes:
        outline: The events that a step must begin with for the plan to fit it.
        inputs: The call whose arguments are the inputs.
        state: The call before which the model had the state that our passes start from.
        output: The call that returns the followed output, with the way to pick it and its path.
        loss: The loss that states the task and the labels.
        labels: Without a loss, the one tensor of the batch that the step compares the output with.
        is_checked: Whether our passes must give that output.
        of_graphs: The refusal to explain the inputs, if they are graphs.
    """

    route: Route
    outline: tuple[str, ...] = ()
    inputs: int | None = None
    state: int | None = None
    output: tuple[int, OutputPicker, Path | None] | None = None
    loss: int | None = None
    labels: Path | None = None
    is_checked: bool = False
    of_graphs: ValueError | None = None
    is_manual: bool = False

    def fits(self, record: StepRecord) -> bool:
        outline = record.outline
        return self.is_manual or (outline[: len(self.outline)] == self.outline and bool(self.outline or not outline))


class Planner:
    """Makes the plan for one record. It tries each choice on the model, which takes a pass or two."""

    def __init__(self, root: nn.Module, record: StepRecord, wishes: Wishes, quietly: Quietly) -> None:
        self._root, self._record, self._wishes, self._quietly = root, record, wishes, quietly
        self._picker = OutputPicker(wishes.output)
        self._ranks = range(1, 6) if wishes.has_adapter else range(1, 3)
        try:
            self._batch_inputs = split_batch(record.batch, wishes.unpack, regions=True)[0]
        except TypeError:
            if wishes.unpack is not None:
                raise
            self._batch_inputs = None

    def plan(self) -> Plan:
        record, wishes = self._record, self._wishes
        name = "" if wishes.module is None else path_of(self._root, wishes.module)
        if not record.calls or self._has_own_inputs():
            return Plan(Route(Replay(name, output=self._picker)), is_manual=self._has_own_inputs())
        if wishes.module is not None:
            return self._of_call(find_model(record, self._root.get_submodule(name), wishes.module))
        model = None
        try:
            model = find_model(record, None, None)
            if has_other_rows(record, model):
                if (plan := self._of_forward()) is not None:
                    return plan
                if is_folded_back(record, model) and wishes.output is None:
                    raise refusals.in_windows([model])
            return self._of_call(model)
        except refusals.UnclearStep:
            # Without a loss, `forward` would only repeat the very call whose outputs are in doubt.
            if (model is not None and not record.losses) or (plan := self._of_forward()) is None:
                raise
            return plan

    def _has_own_inputs(self) -> bool:
        """Check whether ``unpack`` or a tokenizer makes the inputs, so that the user has said how the model is fed."""
        if self._wishes.reads_texts and texts_in(self._batch_inputs) and not _has_sequences(self._batch_inputs):
            return True
        own = [x for _, x in tensors_by_path(self._record.batch)]
        given = [] if self._wishes.unpack is None else tensors_in(self._batch_inputs)
        return any(all(x is not other for other in own) for x in given)

    def _of_call(self, call: Call) -> Plan:
        record, wishes = self._record, self._wishes
        try:
            chosen = choose_output(
                record, call, wishes.output, keeps_positions=wishes.has_adapter, names_column=wishes.names_column
            )
        except refusals.UnclearStep:
            if record.losses or not call.name or (plan := self._through_head(call)) is None:
                raise
            return plan
        output = output_of(chosen.picker, call)
        kind = kind_of_rows(call, output)
        if kind == "nodes":
            raise refusals.nodes_of_a_graph(call)
        if kind == "members":
            raise refusals.extra_rows(call, chosen.picker, len(output), input_rows(call) or 1)
        route = self._as_before(call, chosen, output, has_rows=kind == "samples")
        if route is None:
            if wishes.module is None and wishes.output is None and call.name and not record.losses:
                if (plan := self._through_head(call)) is not None:
                    return plan
                if chosen.node is not None and feeds_a_head([chosen.node]):
                    raise refusals.feeds_a_head(call)
            route = self._replaying(call, chosen, output, has_rows=kind == "samples")
        compared = [] if chosen.node is None else compared_paths(record, chosen.node)
        path = next((path for path, node in call.outputs.items() if node is chosen.node), None)
        plan = self._with_events(route, call, chosen.loss, call)
        return replace(
            plan,
            output=(record.events.index(call), chosen.picker, path),
            labels=compared[0] if len(compared) == 1 else None,
            is_checked=not wishes.has_adapter,
            of_graphs=refusals.batch_of_graphs(call, len(output)) if kind == "graphs" else None,
        )

    def _as_before(self, call: Call, chosen: ChosenOutput, output: Tensor, *, has_rows: bool) -> Route | None:
        """Prefer ``forward`` on the batch's own inputs if that is the same, since the user's functions expect those."""
        inputs = self._batch_inputs
        if self._wishes.module is not None or (not has_rows and count_rows(inputs) is not None):
            return None
        if isinstance(inputs, Tensor) and not call.name:  # the call's own argument serves them as well
            return None
        trial = self._try(Replay(output=self._picker), inputs, [call.module])
        is_same_call = trial is not None and trial.repeats(call, output)
        return Route(Replay(output=self._picker)) if is_same_call else None

    def _through_head(self, call: Call) -> Plan | None:
        """A step without a loss may run only a backbone, to which ``forward`` adds the head."""
        for route, trial in self._trials([call], [call.module]):
            has_own_head = route.call is not None and feeds_a_head(list(call.outputs.values()))
            if trial.goes_on_from(call) and not has_own_head:
                return self._with_events(route, call, None, call)
        return None

    def _replaying(self, call: Call, chosen: ChosenOutput, output: Tensor, *, has_rows: bool) -> Route:
        assert call.arguments is not None
        assert call.state is not None
        picker = chosen.picker
        if picker == OutputPicker(path=usual_path(call, keeps_positions=self._wishes.has_adapter) or ()):
            picker = OutputPicker()
        modes = {id(part) for part in call.state.in_train_mode} if call.is_repeatable else set()
        parts = call.module.named_modules(prefix=call.name)
        replay = Replay(
            call.name,
            output=picker,
            skips_hooks=call.is_direct and has_forward_hooks(call.module),
            in_train_mode=tuple(name for name, part in parts if id(part) in modes),
        )
        route = self._from_call(call, replay, has_rows=has_rows)
        if self._wishes.unpack is not None and not self._is_fed_by(call, self._batch_inputs):
            raise refusals.other_inputs(call)
        if call.is_repeatable:
            with call.state.restored(), self._quietly():
                result = route.replay(self._root, map_object_tensors(route.inputs_of(call), copied))
                if not is_same(as_plain(find_tensor(result, self._ranks)), output, call):
                    raise refusals.not_repeated(call)
        return route

    def _is_fed_by(self, call: Call, inputs: object) -> bool:
        feeding = [self._record.batch_tensor(path) for path in self._record.batch_paths_to(call.inputs)]
        return not tensors_in(inputs) or any(x is other for x in tensors_in(inputs) for other in feeding)

    def _from_call(self, call: Call, replay: Replay, *, has_rows: bool) -> Route:
        assert call.arguments is not None
        record, plain = self._record, call.arguments.as_plain_inputs()
        is_plain = plain is not None and has_rows and not replay.module and not replay.skips_hooks
        earlier = [x for x in record.calls[: record.calls.index(call)] if x.module is call.module and x.arguments]
        pairs = zip(call.inputs, (as_plain(x) for _, x in tensors_by_path(call.arguments.split())), strict=True)
        changes = any(self._is_changed(node, tensor) for node, tensor in pairs)
        own = [record.batch_nodes[path] for path, x in tensors_by_path(record.batch) if x is self._batch_inputs]
        return Route(
            replay if is_plain else replace(replay, signature=call.arguments.signature),
            (call.name, len(earlier)),
            has_plain_inputs=is_plain,
            has_rows=has_rows,
            changes_inputs=changes,
            needs_step=changes or not (isinstance(plain, Tensor) and call.inputs == own),
        )

    def _is_changed(self, node: Node, tensor: Tensor) -> bool:
        """A cast, a copy, a choice of rows and the trimming of token ids change nothing that examples would need."""
        record = self._record
        if any(are_equal(tensor, as_plain(x)) for _, x in tensors_by_path(record.batch)):
            return False
        path = path_between(record.batch_nodes.values(), node)
        return not path or not all(
            step.name in (*CASTING, *COPYING)
            or (step.name == "getitem" and (before.shape[1:] == after.shape[1:] or not tensor.is_floating_point()))
            for step, before, after in path
        )

    def _of_forward(self) -> Plan | None:
        """No single call is the model, and ``forward`` is, if it gives what the step has computed."""
        record = self._record
        starts = [call for call in record.outermost if call.arguments is not None]
        starts = [*starts[:1], *(call for call in starts[1:] if not call.name)][:2]
        modules = [] if record.losses else [call.module for call in record.outermost]
        for route, trial in self._trials(starts, modules):
            start = next(x for x in starts if route.call is None or x.name == route.call[0])
            loss = trial.matching_loss(record) if record.losses else None
            if (loss is None or not self._is_the_main_loss(loss)) and (record.losses or not trial.holds_last(record)):
                continue
            kind = "samples" if route.call is None else kind_of_rows(start, trial.output)
            if route.call is not None and has_other_rows(record, start):
                continue
            plan = self._with_events(replace(route, has_rows=kind != "graphs"), start, loss, *record.outermost)
            refusal = refusals.batch_of_graphs(start, len(trial.output)) if kind == "graphs" else None
            return replace(plan, of_graphs=refusal)
        return None

    def _is_the_main_loss(self, loss: Loss) -> bool:
        """Of the losses on several outputs of one call, only that on the batch's own labels can be meant."""
        record = self._record
        calls = calls_read_by(record, loss)
        if not any(x is not loss and calls_read_by(record, x) == calls for x in main_losses(record)):
            return True
        labels = (
            None if self._batch_inputs is None else [*split_batch(record.batch, self._wishes.unpack, True), None][1]
        )
        return isinstance(labels, Tensor) and are_equal(as_plain(labels).flatten(), loss.target.flatten())

    def _trials(self, starts: list[Call], modules: list[nn.Module]) -> Iterator[tuple[Route, Trial]]:
        """Yield what ``forward`` gives on the batch's own inputs, and then on the arguments of some calls."""
        replay = Replay(output=self._picker)
        if starts and (trial := self._try(replay, self._batch_inputs, modules)) is not None:
            yield Route(replay), trial
        for call in starts:
            assert call.state is not None
            modes = {id(part) for part in call.state.in_train_mode} if call.is_repeatable else set()
            names = tuple(name for name, part in self._root.named_modules() if id(part) in modes)
            route = self._from_call(call, replace(replay, in_train_mode=names), has_rows=input_rows(call) is not None)
            if (trial := self._try(route.replay, route.inputs_of(call), modules)) is not None:
                yield route, trial

    def _try(self, replay: Replay, inputs: object, modules: list[nn.Module]) -> Trial | None:
        state = next((call.state for call in self._record.calls if call.state is not None), None)
        if inputs is None or state is None or not has_forward(self._root):
            return None
        with state.restored():
            return try_forward(self._root, replay, inputs, modules, self._quietly, self._ranks)

    def _with_events(self, route: Route, start: Call, loss: Loss | None, *needed: Call) -> Plan:
        record = self._record
        place = record.events.index
        last = max(*map(place, (start, *needed)), 0 if loss is None else place(loss))
        has_own_rows = route.call is None and picked_rows(record, start) is not None
        return Plan(
            route,
            record.outline[: last + 1],
            inputs=None if route.call is None else place(start),
            state=place(start),
            loss=None if loss is None or has_own_rows else place(loss),
        )


def _has_sequences(inputs: object) -> bool:
    return any(x.ndim > 1 for x in tensors_in(inputs))
