"""The runner under Lightning, which wraps the user's step to evaluate each batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from explainmetrics.adapters.base import Adapter, innermost_forward, with_innermost_forward
from explainmetrics.callbacks.step.examples import HookSpy, StepExampleReader, hook_owners, step_name
from explainmetrics.callbacks.step.follower import Follower
from explainmetrics.callbacks.step.fsdp import through_wrapper
from explainmetrics.callbacks.step.patching import patch
from explainmetrics.callbacks.step.plan import Route, StepOptions
from explainmetrics.callbacks.step.quiet import run_without_side_effects, without_logging
from explainmetrics.callbacks.step.record import StepRecord
from explainmetrics.callbacks.step.refusals import explaining_model_errors
from explainmetrics.callbacks.step.waiting import Stillness, Waiting, Weights, can_be_copied
from explainmetrics.callbacks.step.watched_steps import WatchedSteps
from explainmetrics.callbacks.trainer import num_batches_of
from explainmetrics.core.randomness import in_training_thread
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.loading.source import Source
from explainmetrics.evaluation.logged import Logged
from explainmetrics.evaluation.loop.evaluator import Evaluator, Readings
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.loop.regrouping import joined
from explainmetrics.evaluation.loop.runner import Runner
from explainmetrics.evaluation.loop.sharing import sharing_groups
from explainmetrics.model.adapter_protocol import tokenizer_of
from explainmetrics.model.execution.replay import OutputPicker, Replay
from explainmetrics.model.execution.snapshot import Snapshot
from explainmetrics.model.layers import find_layers

_FEWEST_STEPS = 8  # in a shorter run, the tests that joining needs cost more than it saves


class FirstStep(NamedTuple):
    """What a rank has learned from its first step. A rank without batches gets it from another rank."""

    routes: list[Route | None]
    changing_hooks: list[int]
    arguments: tuple[object, ...]


class StepRunner(Runner):
    """Runs the evaluators of ``callbacks`` on each batch of one validation or test run."""

    def __init__(
        self,
        trainer: Trainer,
        callbacks: Mapping[Evaluator, Logged[Any]],
        sources: Sequence[Source],
        runtime: Runtime,
        failures: Failures,
    ) -> None:
        root = trainer.lightning_module
        super().__init__(root, list(callbacks), sources, runtime, failures)
        self._trainer, self._callbacks = trainer, callbacks
        self._followers: dict[Evaluator, Follower] = {}
        quietly = partial(run_without_side_effects, trainer, self.runtime.precision)
        for evaluator, callback in callbacks.items():
            if (step_options := _step_options_of(evaluator, callback)) is not None:
                equivalent = (
                    follower for follower in self._followers.values() if follower.step_options == step_options
                )
                self._followers[evaluator] = next(equivalent, None) or Follower(root, step_options, quietly)
        names = [callback.module for callback in callbacks.values() if callback.module is not None]
        named = list(find_layers(root, names, "module").values()) if names else []
        with in_training_thread():
            self._generators = OwnGenerators(code=root)
        self._steps = WatchedSteps(trainer, list(self._followers.values()), named, self._generators)
        self._spy = HookSpy(trainer) if any(evaluator.has_examples for evaluator in callbacks) else None
        self._undo_patch: Callable[[], None] = lambda: None
        self._record: StepRecord | None = None
        self._arguments: tuple[object, ...] | None = None  # of the last step, after its batch
        self._first: FirstStep | None = None
        self._state: Snapshot | None = None  # in which the current step has called the model
        self._waiting: Waiting | None = None
        self._stillness = Stillness()
        self._restored = ExitStack()  # what is undone after each batch

    def patch_next_step(self, loader: int) -> None:
        """Patch the strategy's next step to evaluate its batch, in the form that all callbacks' hooks leave it in."""
        strategy, name = self._trainer.strategy, step_name(self._trainer)
        step = getattr(strategy, name)

        def evaluated_step(*arguments: object) -> object:
            if arguments[0] is None:
                self._undo_patch()
                self._skip(loader)
                return step(*arguments)
            self.close()
            return self._around_step(partial(step, *arguments), arguments, loader)

        self._undo_patch = patch(strategy, name, evaluated_step)

    def close(self) -> None:
        """Undo the patches that are waiting for a step."""
        self._undo_patch()
        if self._spy is not None:
            self._spy.stop()

    def _skip(self, loader: int) -> None:
        """Pass over a batch that a ``collate_fn`` has made None. Only a rank that others wait for starts with one."""
        if self.has_started or self.runtime.world_size > 1:
            self._evaluate(None, None, loader)
        else:
            self.sources[loader].advance()

    def _around_step(self, run_step: Callable[[], object], arguments: tuple[object, ...], loader: int) -> object:
        """Run the user's step and evaluate its batch. Return the step's output."""
        self._arguments = arguments[1:]
        number = self.sources[loader].number + 1
        following = [evaluator for evaluator in self._followers if self._is_due(evaluator, number)]
        guard, record = partial(self._failures.on_this_rank, *following), None
        if following and not self._steps.is_compiled:
            output, record = self._steps.watch(run_step, loader, guard)
            self._evaluate(arguments[0], record, loader)
            return output
        if following:
            with guard(), in_training_thread(), self._generators.kept():
                record = self._steps.rehearse(arguments, loader)
        # Evaluate before the step, which may change the batch or fill the model's caches with inference tensors.
        self._evaluate(arguments[0], record, loader)
        return run_step()

    def _evaluate(self, item: object, record: StepRecord | None, loader: int) -> None:
        self._record = record
        with self._failures.on_this_rank(*self._evaluators), ExitStack() as self._restored, measuring():
            self._restored.enter_context(self._generators.kept())
            self.step(item if record is None else record.batch, loader)
        self._record = None

    def finish(self) -> None:
        with self._generators.kept():
            with self.defer_errors(), self._failures.on_this_rank(*self._evaluators), without_logging(self._trainer):
                self._evaluate_waiting()
            with self._failures.on_this_rank(*self._evaluators):
                super().finish()

    def update(self, readings: Readings, source: int = 0) -> None:
        """Evaluate a step's batch, or let it wait for those of the next steps.

        None waits beyond its DataLoader's last step, after which a hook may swap the weights.
        """
        with self._failures.on_this_rank(*self._evaluators):
            self._evaluate_or_wait(readings, source)

    def _evaluate_or_wait(self, readings: Readings, source: int) -> None:
        groups = sharing_groups({x: readings[x] for x in readings if x not in self._failures.causes})
        state, number, room = self._state, self.sources[source].number + 1, 0
        if len(groups) == 1 and state is not None:
            with logging_errors("Sizing a pass for several steps"):  # the batch's own pass raises it again
                room = self._room(*groups[0], source, state)
        if self._waiting and not (room and state and self._waiting.takes(groups[0][0], source, state)):
            self._evaluate_waiting(may_be_stale=True)
        if not room or state is None:
            super().update(readings, source)
            return
        ((group, batch),), root = groups, self._trainer.lightning_module
        self._waiting = self._waiting or Waiting(group, source, state, Weights(root), room)
        self._waiting.batches.append(batch)
        is_last = number >= num_batches_of(self._trainer, source) or not all(self._is_due(x, number) for x in group)
        if is_last or self._waiting.is_full:
            self._evaluate_waiting()

    def _room(self, group: Sequence[Evaluator], batch: Batch, source: int, state: Snapshot) -> int:
        """Return how many rows may wait for one pass, or 0 if this batch must be evaluated now.

        A batch waits only with the step's output, which shows later that the model is still the same.
        """
        if batch.step_output is None or not batch.size or any(x.options.max_samples for x in group):
            return 0
        if self._is_sharded or not _FEWEST_STEPS <= num_batches_of(self._trainer, source) < math.inf:
            return 0
        room = min(self.rows_that_fit(evaluator, batch.size, batch) for evaluator in group)
        may_wait = room >= 2 * batch.size and (
            self._waiting is not None or can_be_copied(self._trainer.lightning_module)
        )
        return room if may_wait and self._stillness.is_shown(group[0].model, batch, state) else 0

    def _evaluate_waiting(self, *, may_be_stale: bool = False) -> None:
        """Evaluate the waiting batches. ``may_be_stale`` says that the weights may have changed since their steps."""
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            with waiting.state.restored(), waiting.weights.restored() if may_be_stale else nullcontext():
                for batch in joined(waiting.batches, lambda _: waiting.room):
                    super().update(dict.fromkeys(waiting.group, batch), waiting.source)

    def read(self, item: object, source: int = 0) -> Readings:
        """Return the batch as each evaluator reads it, and put the model in the state that the step called it in."""
        record, number = self._record, self.sources[source].number + 1
        if self._meets_for_passes:
            self._failures.agree()
        guard = self._failures.on_all_ranks if self._meets_for_passes else self._failures.on_this_rank
        states = []
        for follower in dict.fromkeys(self._followers.values()):
            evaluators = [x for x, other in self._followers.items() if other is follower and self._is_due(x, number)]
            if evaluators and record is not None:
                with guard(*evaluators), explaining_model_errors("the step's call"):
                    follower.follow(record)
                    states.append(follower.state(record))
        self._state = next(filter(None, states), None)
        if self._state is not None:
            self._restored.enter_context(self._state.restored())
        self._restored.enter_context(without_logging(self._trainer))
        return super().read(item, source)

    def _is_due(self, evaluator: Evaluator, number: int) -> bool:
        """Check whether an evaluator wants this batch, whether or not the step skips it."""
        return super().takes(evaluator, number)

    def takes(self, evaluator: Evaluator, number: int) -> bool:
        follower = self._followers.get(evaluator)
        return self._is_due(evaluator, number) and (follower is None or follower.plan is not None)

    def _reads_alike(self, evaluator: Evaluator, earlier: Evaluator) -> bool:
        are_same = self._followers.get(evaluator) is self._followers.get(earlier)
        return are_same and super()._reads_alike(evaluator, earlier)

    def _read(self, evaluator: Evaluator, item: object, source: Source) -> Batch:
        follower, record = self._followers.get(evaluator), self._record
        if follower is None or record is None or follower.plan is None:
            return super()._read(evaluator, item, source)
        batch = follower.read(record, item, evaluator.options.mask, regions=bool(evaluator.needs_regions))
        evaluator.check_regions(batch)
        batch, picked = source.with_xyxy_boxes(batch, item), follower.picked_rows(record)
        return source.place(batch) if picked is None else source.place_picked(batch, *picked)

    def start(self, read: Callable[[], Readings], whole: Batch | None = None) -> Readings:
        def read_and_agree() -> Readings:
            readings = read()
            self._agree_on_routes()
            return readings

        hooks = [x for x in hook_owners(self._trainer) if not isinstance(x, Logged)]  # which concept examples pass
        hooks.append(getattr(self._trainer, "datamodule", None))
        with OwnGenerators(code=hooks).kept() if self._spy is not None else nullcontext():
            return super().start(read_and_agree, whole)

    def _start(self, evaluator: Evaluator, first: Batch | None, whole: Batch | None) -> None:
        plan = self._followers[evaluator].plan if evaluator in self._followers else None
        if plan is not None and plan.graph_error is not None and evaluator.explains_inputs:
            raise plan.graph_error
        with explaining_model_errors("the model"):
            super()._start(evaluator, first, whole)

    def _agree_on_routes(self) -> None:
        """Give each evaluator a ``forward`` that replays the step's call. Ranks without batches use another's route."""
        routes = [self._followers[x].route if x in self._followers else None for x in self._evaluators]
        local = FirstStep(routes, [] if self._spy is None else self._spy.changing, self._arguments or ())
        is_idle = self._arguments is None
        shared = None if is_idle else local._replace(routes=[route and route.for_other_ranks() for route in routes])
        gathered = next(filter(None, self.runtime.gather(shared)), local)
        self._first = gathered if is_idle else local
        for evaluator, route in zip(self._evaluators, self._first.routes, strict=True):
            forward = evaluator.options.forward
            if evaluator in self._followers:
                replay = Replay() if route is None else route.replay
                picker: OutputPicker = replace(replay.output, choice=self._callbacks[evaluator].output)
                forward = with_innermost_forward(forward, replace(replay, output=picker).as_forward())
            evaluator.options = replace(evaluator.options, forward=through_wrapper(self._trainer, forward))

    def _runtime_for(self, evaluator: Evaluator) -> Runtime:
        first, trainer = self._first, self._trainer
        assert first is not None
        callback_index = next(n for n, owner in enumerate(hook_owners(trainer)) if owner is self._callbacks[evaluator])
        route = first.routes[self._evaluators.index(evaluator)]
        indices = (0, 0) if len(self.sources) > 1 else (0,)  # `batch_idx`, and `dataloader_idx` if there are several
        reader = StepExampleReader(trainer, route, first.changing_hooks, callback_index, first.arguments, indices)
        return replace(super()._runtime_for(evaluator), example_reader=reader)

    def _update_within_memory(self, group: Sequence[Evaluator], batch: Batch, source: int) -> None:
        with explaining_model_errors("the model"):
            super()._update_within_memory(group, batch, source)


@contextmanager
def measuring() -> Iterator[None]:
    """Leave inference mode, turn gradients off and mark this as the Trainer's thread, for our work inside a hook."""
    with in_training_thread(), torch.inference_mode(False), torch.no_grad():
        yield


def _step_options_of(evaluator: Evaluator, callback: Logged[Any]) -> StepOptions | None:
    """Return the options that affect how the step is read, or None if the step is not followed.

    It is not followed if the user's ``forward`` function calls the model, or an adapter that appends an answer does.
    """
    forward = evaluator.options.forward
    if innermost_forward(forward) is not None or (isinstance(forward, Adapter) and forward.lengthens):
        return None
    return StepOptions(
        callback.module,
        callback.output,
        evaluator.options.unpack,
        has_adapter=forward is not None,
        reads_texts=tokenizer_of(forward) is not None,
        target_is_index=not isinstance(evaluator.target, str),
        needs_whole_result=isinstance(forward, Adapter) and not forward.reads_one_tensor and callback.output is None,
    )
