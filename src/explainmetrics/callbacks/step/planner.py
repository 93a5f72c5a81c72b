"""Making a plan from one recorded step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.calls import calls_read_by, feeds_a_head, find_model, main_losses
from explainmetrics.callbacks.step.dataflow import path_between
from explainmetrics.callbacks.step.forward_trial import Trial, are_equal, is_same, try_forward
from explainmetrics.callbacks.step.outputs import (
    ChosenOutput,
    choose_output,
    compared_paths,
    default_output_path,
    output_of,
)
from explainmetrics.callbacks.step.plan import IsolatedRunner, Plan, Route, StepOptions
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.callbacks.step.rows import (
    changes_row_count,
    fixed_inputs,
    input_rows,
    is_reduced_per_sample,
    kind_of_rows,
    picked_rows,
)
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.torch_private import has_forward_hooks
from explainmetrics.data.batch import split_batch
from explainmetrics.data.nested import count_rows, tensors_in
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.data.texts import texts_in
from explainmetrics.model.execution.calling import has_forward
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.execution.replay import OutputPicker, Replay
from explainmetrics.model.layers import path_of
from explainmetrics.model.trace.graph import Node
from explainmetrics.model.trace.links import CASTING, COPYING


class Planner:
    """Makes the plan for one record. It verifies each choice on the model, which takes a forward pass or two."""

    def __init__(
        self, root: nn.Module, record: StepRecord, step_options: StepOptions, run_isolated: IsolatedRunner
    ) -> None:
        self._root, self._record, self._options, self._run_isolated = root, record, step_options, run_isolated
        self._picker = OutputPicker(step_options.output)
        self._output_ndims = range(1, 6) if step_options.has_adapter else range(1, 3)
        try:
            parts = split_batch(record.batch, step_options.unpack, regions=True)
            self._batch_inputs, self._batch_labels = parts[0], parts[1] if len(parts) > 1 else None
        except TypeError:
            if step_options.unpack is not None:
                raise
            self._batch_inputs = self._batch_labels = None

    def plan(self) -> Plan:
        """Return the plan for the recorded step. Raise if the step does not show which model or output to explain."""
        record, step_options = self._record, self._options
        name = "" if step_options.module is None else path_of(self._root, step_options.module)
        if not record.calls or self._has_own_inputs():
            return Plan(Route(Replay(name, output=self._picker)))
        if step_options.module is not None:
            return self._plan_for_call(find_model(record, self._root.get_submodule(name), step_options.module))
        model = None
        try:
            model = find_model(record)
            if changes_row_count(record, model):
                if (plan := self._plan_for_forward()) is not None:
                    return plan
                if is_reduced_per_sample(record, model) and step_options.output is None:
                    raise refusals.in_windows([model])
            return self._plan_for_call(model)
        except refusals.UnclearStep:
            # Without a loss, `forward` would only repeat the very call whose outputs are in doubt.
            if (model is not None and not record.losses) or (plan := self._plan_for_forward()) is None:
                raise
            return plan

    def _has_own_inputs(self) -> bool:
        """Check whether ``unpack`` or a tokenizer creates the inputs, so that they are not taken from the step."""
        if self._options.reads_texts and texts_in(self._batch_inputs) and not _has_sequences(self._batch_inputs):
            return True
        batch_tensors = [x for _, x in tensors_by_path(self._record.batch)]
        unpacked = [] if self._options.unpack is None else tensors_in(self._batch_inputs)
        return any(all(x is not other for other in batch_tensors) for x in unpacked)

    def _plan_for_call(self, call: Call) -> Plan:
        """Return the plan that explains ``call``: through ``forward`` if that reproduces it, or else by a replay."""
        record, step_options = self._record, self._options
        try:
            chosen = choose_output(
                record,
                call,
                step_options.output,
                self._batch_labels,
                keeps_positions=step_options.has_adapter,
                target_is_index=step_options.target_is_index,
            )
        except refusals.UnclearStep:
            if step_options.needs_whole_result and call.outputs:  # any of its tensors shows the rows
                path = next(iter(call.outputs))
                chosen = ChosenOutput(OutputPicker(path=path), path)
            elif record.losses or not call.name or (plan := self._plan_with_head(call)) is None:
                raise
            else:
                return plan
        output = output_of(chosen.picker, call)
        kind = kind_of_rows(call, output)
        if kind == "nodes":
            raise refusals.nodes_of_a_graph(call)
        if kind == "members":
            raise refusals.extra_rows(call, chosen.picker, len(output), input_rows(call) or 1)
        trial = self._try_on_batch_inputs(call, has_rows=kind == "samples")
        is_repeated = trial is not None and trial.repeats(call, output)
        route, node = Route(Replay(output=self._picker)), None if chosen.path is None else call.outputs[chosen.path]
        is_replayed = trial is None or not (is_repeated or trial.leaves_out_labels(call, self._batch_labels))
        if is_replayed:
            if step_options.module is None and step_options.output is None and call.name and not record.losses:
                if (plan := self._plan_with_head(call)) is not None:
                    return plan
                if node is not None and feeds_a_head([node]):
                    raise refusals.feeds_a_head(call)
            route = self._replay_route(call, chosen, output, has_rows=kind == "samples")
        if step_options.needs_whole_result:
            route = replace(route, replay=replace(route.replay, output=OutputPicker()))
        compared = [] if node is None else compared_paths(record, node)
        fixed = fixed_inputs(record, call, chosen.loss) if is_replayed else []
        plan = self._make_plan(route, call, chosen.loss)
        return replace(
            plan,
            output=(record.events.index(call), chosen.picker, chosen.path),
            labels=compared[0] if len(compared) == 1 else None,
            selects_columns=chosen.selects_columns,
            fixed=tuple(place for place, x in enumerate(call.inputs) if x in fixed),
            is_checked=not step_options.has_adapter and (is_replayed or is_repeated),
            graph_error=refusals.batch_of_graphs(call, len(output)) if kind == "graphs" else None,
        )

    def _try_on_batch_inputs(self, call: Call, *, has_rows: bool) -> Trial | None:
        """Try ``forward`` on the batch's own inputs. This is preferred, since the user's functions expect those."""
        inputs = self._batch_inputs
        if self._options.module is not None or (not has_rows and count_rows(inputs) is not None):
            return None
        if isinstance(inputs, Tensor) and not call.name and len(call.inputs) == 1:
            return None  # the call's own argument serves them as well
        return self._try(Replay(output=self._picker), inputs, [call.module])

    def _plan_with_head(self, call: Call) -> Plan | None:
        """Return a plan for ``forward`` if it adds a head to ``call``. A step without a loss may skip the head."""
        for route, trial in self._trials([call], [call.module]):
            has_own_head = route.call is not None and feeds_a_head(list(call.outputs.values()))
            if trial.adds_head_to(call) and not has_own_head:
                return self._make_plan(route, call, None)
        return None

    def _replay_route(self, call: Call, chosen: ChosenOutput, output: Tensor, *, has_rows: bool) -> Route:
        """Return the route that replays ``call``. Raise if the replay does not reproduce the step's ``output``."""
        assert call.arguments is not None
        assert call.state is not None
        picker = chosen.picker
        if picker == OutputPicker(path=default_output_path(call, keeps_positions=self._options.has_adapter) or ()):
            picker = OutputPicker()
        modes = {id(part) for part in call.state.in_train_mode} if call.is_repeatable else set()
        parts = call.module.named_modules(prefix=call.name)
        replay = Replay(
            call.name,
            output=picker,
            skips_hooks=call.is_direct and has_forward_hooks(call.module),
            in_train_mode=tuple(name for name, part in parts if id(part) in modes),
        )
        route = self._route_from_call(call, replay, has_rows=has_rows)
        if self._options.unpack is not None and not self._is_fed_by(call, self._batch_inputs):
            raise refusals.other_inputs(call)
        if call.is_repeatable:
            with call.state.restored():
                result = self._run_isolated(partial(route.replay, self._root), route.inputs_of(call))
                if not is_same(as_plain(find_tensor(result, self._output_ndims)), output, call):
                    raise refusals.not_repeated(call)
        return route

    def _is_fed_by(self, call: Call, inputs: object) -> bool:
        """Check whether any tensor in ``inputs`` feeds the call. Inputs without tensors pass."""
        feeding = [self._record.batch_tensor(path) for path in self._record.batch_paths_to(call.inputs)]
        return not tensors_in(inputs) or any(x is other for x in tensors_in(inputs) for other in feeding)

    def _route_from_call(self, call: Call, replay: Replay, *, has_rows: bool) -> Route:
        """Return the route that passes the arguments of ``call`` to ``replay``."""
        assert call.arguments is not None
        record, plain = self._record, call.arguments.as_plain_inputs()
        is_plain = plain is not None and has_rows and not replay.module and not replay.skips_hooks
        earlier = [x for x in record.calls[: record.calls.index(call)] if x.module is call.module and x.arguments]
        pairs = zip(call.inputs, (as_plain(x) for _, x in tensors_by_path(call.arguments.split())), strict=True)
        changes = any(self._is_changed(node, tensor) for node, tensor in pairs)
        input_nodes = [record.batch_nodes[path] for path, x in tensors_by_path(record.batch) if x is self._batch_inputs]
        return Route(
            replay if is_plain else replace(replay, signature=call.arguments.signature),
            (call.name, len(earlier)),
            has_plain_inputs=is_plain,
            has_rows=has_rows,
            changes_inputs=changes,
            needs_step=changes or not (isinstance(plain, Tensor) and call.inputs == input_nodes),
        )

    def _is_changed(self, node: Node, tensor: Tensor) -> bool:
        """Check whether the step has transformed an input in a way that concept examples would need too.

        A cast, a copy, a selection of rows and the truncation of token ids do not count.
        """
        record = self._record
        if any(are_equal(tensor, as_plain(x)) for _, x in tensors_by_path(record.batch)):
            return False
        path = path_between(record.batch_nodes.values(), node)
        return not path or not all(
            step.name in (*CASTING, *COPYING)
            or (step.name == "getitem" and (before.shape[1:] == after.shape[1:] or not tensor.is_floating_point()))
            for step, before, after in path
        )

    def _plan_for_forward(self) -> Plan | None:
        """Return a plan for ``forward`` if it reproduces the step's result. Used when no single call is the model."""
        record = self._record
        starts = [call for call in record.outermost if call.state is not None]
        # Try the step's first call, and the first later call of the LightningModule itself.
        starts = [*starts[:1], *(call for call in starts[1:] if not call.name)][:2]
        for route, trial in self._trials(starts, [call.module for call in record.outermost]):
            start = next(x for x in starts if route.call is None or x.name == route.call[0])
            loss = trial.matching_loss(record)
            if not (self._is_last_result(trial) if loss is None else self._is_the_main_loss(loss)):
                continue
            kind = "samples" if route.call is None else kind_of_rows(start, trial.output)
            if route.call is not None and changes_row_count(record, start):
                continue
            plan = self._make_plan(replace(route, has_rows=kind != "graphs"), start, loss)
            refusal = refusals.batch_of_graphs(start, len(trial.output)) if kind == "graphs" else None
            return replace(plan, graph_error=refusal)
        return None

    def _is_last_result(self, trial: Trial) -> bool:
        """Check whether ``forward`` matches a step in which no loss reads the output of ``forward``."""
        record, labels = self._record, self._batch_labels
        losses = main_losses(record)
        if any(trial.leaves_out_labels(call, labels) for loss in losses for call in calls_read_by(record, loss)):
            return True
        has_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        # If the labels are classes, a distance to a float target is a reconstruction loss.
        are_auxiliary = all(has_classes and x.kind == "distance" and x.target.is_floating_point() for x in losses)
        has_enough_calls = len(record.outermost) >= (2 if losses else 1)
        return are_auxiliary and has_enough_calls and trial.computes_final_result(record)

    def _is_the_main_loss(self, loss: Loss) -> bool:
        """Check whether a loss is the only one on its call's outputs, or else the one on the batch's own labels."""
        record = self._record
        calls = calls_read_by(record, loss)
        if not any(x is not loss and calls_read_by(record, x) == calls for x in main_losses(record)):
            return True
        labels = self._batch_labels
        return isinstance(labels, Tensor) and are_equal(as_plain(labels).flatten(), loss.target.flatten())

    def _trials(self, starts: list[Call], modules: list[nn.Module]) -> Iterator[tuple[Route, Trial]]:
        """Yield ``(route, trial)`` for ``forward`` on the batch's inputs, and then on the arguments of ``starts``."""
        replay = Replay(output=self._picker)
        if starts and (trial := self._try(replay, self._batch_inputs, modules)) is not None:
            yield Route(replay), trial
        for call in starts:
            assert call.state is not None
            modes = {id(part) for part in call.state.in_train_mode} if call.is_repeatable else set()
            names = tuple(name for name, part in self._root.named_modules() if id(part) in modes)
            route = self._route_from_call(
                call, replace(replay, in_train_mode=names), has_rows=input_rows(call) is not None
            )
            if (trial := self._try(route.replay, route.inputs_of(call), modules)) is not None:
                yield route, trial

    def _try(self, replay: Replay, inputs: object, modules: list[nn.Module]) -> Trial | None:
        """Try ``forward`` in the state that the step started from. Return None if it is missing or fails."""
        state = next((call.state for call in self._record.calls if call.state is not None), None)
        if inputs is None or state is None or not has_forward(self._root):
            return None
        with state.restored():
            return try_forward(self._root, replay, inputs, modules, self._run_isolated, self._output_ndims)

    def _make_plan(self, route: Route, start: Call, loss: Loss | None) -> Plan:
        """Return a plan for ``route`` that points at the ``start`` call and the loss among the record's events."""
        record = self._record
        index_of = record.events.index
        has_own_rows = route.call is None and picked_rows(record, start) is not None
        return Plan(
            route,
            inputs=None if route.call is None else index_of(start),
            state=index_of(start),
            loss=None if loss is None or has_own_rows else index_of(loss),
        )


def _has_sequences(inputs: object) -> bool:
    return any(x.ndim > 1 for x in tensors_in(inputs))
