"""Passing concept examples through the same hooks and step code as validation batches, up to the model's call."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from itertools import product

from lightning.pytorch import Trainer

from explainmetrics.callbacks.lightning_private import before_transfer
from explainmetrics.callbacks.step import refusals
from explainmetrics.callbacks.step.forward_trial import are_equal
from explainmetrics.callbacks.step.patching import patch
from explainmetrics.callbacks.step.plan import Route
from explainmetrics.callbacks.step.quiet import without_side_effects
from explainmetrics.callbacks.step.record import Call, StepRecord
from explainmetrics.callbacks.step.rows import picked_rows
from explainmetrics.callbacks.step.watcher import Focus, StepWatcher, StopStep, copied
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.types import MaskFn, UnpackFn
from explainmetrics.data.batch import Batch, read_batch, split_batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.data.objects import map_object_tensors, tensors_by_path

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def hook_name(trainer: Trainer) -> str:
    return "on_test_batch_start" if trainer.testing else "on_validation_batch_start"


def step_name(trainer: Trainer) -> str:
    return "test_step" if trainer.testing else "validation_step"


def hook_owners(trainer: Trainer) -> list[object]:
    """Return the callbacks and the module, in the order in which Lightning calls their batch start hooks."""
    return [*trainer.callbacks, trainer.lightning_module]  # type: ignore[attr-defined]


class HookSpy:
    """Finds the hooks that modify the first batch. Only those get concept examples, since others may log them.

    Attributes:
        changing: The indices of their owners in :func:`hook_owners`.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.changing: list[int] = []
        self._patches = ExitStack()
        name = hook_name(trainer)
        for owner_index, owner in enumerate(hook_owners(trainer)):
            hook = getattr(owner, name)
            # By name, since each Lightning package has base classes of its own.
            if getattr(hook, "__qualname__", "") not in (f"Callback.{name}", f"ModelHooks.{name}"):
                position = 0 if owner is trainer.lightning_module else 2
                self._patches.callback(patch(owner, name, self._wrap_hook(hook, owner_index, position)))

    def _wrap_hook(self, hook: Callable[..., object], owner_index: int, position: int) -> Callable[..., None]:
        """Wrap a hook to note whether it modifies the batch, which is its argument at ``position``."""

        def spy(*args: object) -> None:
            before = [(path, as_plain(x).clone()) for path, x in tensors_by_path(args[position])]
            hook(*args)
            after = {path: as_plain(x) for path, x in tensors_by_path(args[position])}
            if len(after) != len(before) or not all(path in after and are_equal(x, after[path]) for path, x in before):
                self.changing.append(owner_index)

        return spy

    def stop(self) -> None:
        self._patches.close()


@dataclass(frozen=True)
class StepExampleReader:
    """Reads one callback's concept examples.

    Attributes:
        route: How a batch reaches the model, or None if the user's ``forward`` and ``unpack`` define that.
        changing: The indices of the :func:`hook_owners` that modify a batch.
        own_place: This callback's index in :func:`hook_owners`.
        step_arguments: The step's arguments after the batch.
        hook_arguments: The batch start hook's arguments after the batch.
    """

    trainer: Trainer
    route: Route | None
    changing: list[int]
    own_place: int
    step_arguments: tuple[object, ...]
    hook_arguments: tuple[int, ...]

    def read_whole(self, item: object, what: str, unpack: UnpackFn | None, mask: MaskFn | None) -> Batch:
        """Return the model's inputs for examples in the form of a validation batch. ``what`` names them in errors."""
        trainer, module, route = self.trainer, self.trainer.lightning_module, self.route
        item = map_object_tensors(item, copied)  # a hook may change it in place, and the next run reads it again
        item = trainer.strategy.batch_to_device(before_transfer(module, trainer.precision_plugin.convert_input(item)))
        owners = [hook_owners(trainer)[place] for place in self.changing]
        with without_side_effects(trainer, module, others=owners) if owners else nullcontext():
            for owner in owners:
                first = () if owner is module else (trainer, module)
                getattr(owner, hook_name(trainer))(*first, item, *self.hook_arguments)
        if route is None:
            return read_batch(item, unpack, mask)
        if not route.needs_step:
            return read_batch(item, lambda _: (split_batch(item, unpack, regions=True)[0], None), mask)
        with without_side_effects(trainer, module, trainer.precision_plugin.forward_context):
            record, call = self._run_up_to_the_call(item, what, route)
        batch, picked = read_batch(item, lambda _: (route.inputs_of(call), None), mask), picked_rows(record, call)
        return batch if picked is None else replace(batch, positions=picked[0])

    def _run_up_to_the_call(self, item: object, what: str, route: Route) -> tuple[StepRecord, Call]:
        """Run the step on ``item`` and stop just before it calls the model. Return the record and that call."""
        assert route.call is not None
        (name, earlier), module, calls = route.call, self.trainer.lightning_module, list[Call]()

        def stop_at_the_model(call: Call, record: StepRecord) -> None:
            calls.extend([call] if call.name == name else [])
            if len(calls) > earlier:
                raise StopStep

        focus = Focus([module.get_submodule(name)], before_call=stop_at_the_model, is_rehearsal=True, keeps_state=False)
        watcher = StepWatcher(module, item, focus)
        with watcher.watching():
            getattr(module, step_name(self.trainer))(item, *self.step_arguments)
        if len(calls) <= earlier:
            raise refusals.examples_miss_the_model(what, str(route))
        return watcher.record, calls[earlier]

    def read_bare(self, batch: Batch, what: str, *, is_loaded: bool) -> Batch:
        """Return a batch of bare inputs for the model. Raise if it is unclear whether they need preprocessing.

        ``is_loaded`` means that they come from a dataset or a DataLoader, and so need not be finished model inputs.
        """
        if is_loaded and _has_transfer_hooks(self.trainer):
            raise ValueError(
                f"{what} yields bare inputs, which may or may not need your batch transfer hooks. Have it "
                "yield whole batches, with any label, to apply them; or pass a tensor of finished model inputs."
            )
        route = self.route
        if route is None:
            return batch
        if route.changes_inputs or any(is_loaded or place > self.own_place for place in self.changing):
            raise refusals.bare_examples(what, str(route))
        tensors, signature = tensors_in(batch.inputs), route.replay.signature
        takes_one = signature is not None and signature.takes_one_tensor
        if takes_one and isinstance(batch.inputs, Mapping | tuple | list) and len(tensors) == 1:
            return replace(batch, inputs=tensors[0])
        return batch


def _has_transfer_hooks(trainer: Trainer) -> bool:
    owners = [owner for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None)) if owner is not None]
    return any(getattr(x, hook).__qualname__ != f"DataHooks.{hook}" for x, hook in product(owners, _TRANSFER_HOOKS))
