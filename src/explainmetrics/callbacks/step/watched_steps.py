"""Running the user's step under a watcher, once for each batch of a run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from lightning.pytorch import Trainer
from torch import nn

from explainmetrics.callbacks.step.examples import step_name
from explainmetrics.callbacks.step.follower import Follower
from explainmetrics.callbacks.step.patching import patched
from explainmetrics.callbacks.step.quiet import run_without_side_effects, without_side_effects
from explainmetrics.callbacks.step.record import Call, StepRecord
from explainmetrics.callbacks.step.watcher import Focus, StepWatcher, copied
from explainmetrics.core.randomness import in_training_thread
from explainmetrics.core.swallowed_errors import log_error, logging_errors
from explainmetrics.core.torch_private import is_compiled, runs_compiled
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.objects import map_object_tensors, tensors_by_path
from explainmetrics.model.execution.modes import is_sharded


class WatchedSteps:
    """Records each step: all of a DataLoader's first one, and of later ones only what happens between modules.

    Attributes:
        is_compiled: Whether the step runs compiled code, which watching would change. It is then rehearsed: run once
            more, eagerly, on a copy of the batch.
    """

    def __init__(
        self, trainer: Trainer, followers: Sequence[Follower], named: Sequence[nn.Module], generators: OwnGenerators
    ) -> None:
        self._trainer, self._root, self._followers, self._named = trainer, trainer.lightning_module, followers, named
        members = (x for owner in (self._root, *type(self._root).__mro__) for x in vars(owner).values())
        self.is_compiled = runs_compiled(self._root) or any(is_compiled(x) for x in members if _is_function(x))
        self._is_sharded, self._generators = is_sharded(self._root), generators
        self._focuses: dict[int, Focus] = {}
        self._warmed_up: set[object] = set()

    def watch(
        self, run_step: Callable[[], object], loader: int, guard: Callable[[], AbstractContextManager[None]]
    ) -> tuple[object, StepRecord | None]:
        """Run the real step, and return its output and its record. ``guard`` may catch errors in our own code."""
        name, records = step_name(self._trainer), []
        step = getattr(self._root, name)

        # The watching starts here, inside the wrappers of DDP and FSDP, which may have cast the batch.
        def watched_step(batch: object, *args: object) -> object:
            with ExitStack() as stack:
                with guard():
                    watcher = StepWatcher(self._root, batch, self._focus(loader))
                    stack.enter_context(watcher.watching())
                    records.append(watcher.record)
                return step(batch, *args)

        with patched(self._root, name, watched_step):
            output = run_step()
        return output, self._narrow_focus(records[0], loader) if records else None

    def rehearse(self, arguments: Sequence[object], loader: int) -> StepRecord:
        """Run the step eagerly on a copy of its batch, only as far as needed, and return its record."""
        trainer, root, records = self._trainer, self._root, []

        def rehearsal(batch: object) -> None:
            watcher = StepWatcher(root, batch, self._focus(loader))
            records.append(watcher.record)
            with watcher.watching():
                getattr(root, step_name(trainer))(batch, *arguments[1:])

        run_without_side_effects(trainer, trainer.precision_plugin.forward_context, rehearsal, arguments[0])
        return self._narrow_focus(records[0], loader)

    def _focus(self, loader: int) -> Focus:
        if loader in self._focuses:
            return self._focuses[loader]
        return Focus(self._named, before_call=self._warm_up, is_rehearsal=self.is_compiled)

    def _narrow_focus(self, record: StepRecord, loader: int) -> StepRecord:
        """Note from a DataLoader's first record which modules need no watching inside. Return the record."""
        if loader not in self._focuses and record.calls:
            looked_into = [call.module for call in record.calls if call.computes_loss]
            looked_into += [x.module for x in record.calls if any(_is_inside(part, x.module) for part in self._named)]
            opaque = [call.module for call in record.calls if all(call.module is not x for x in looked_into)]
            inside = {id(part) for module in opaque for part in module.modules() if part is not module}
            focus = self._focuses[loader] = self._focus(loader)
            focus.opaque, focus.also = set(map(id, opaque)), {id(call.module) for call in record.calls} & inside
            focus.is_enough = self._is_enough
        return record

    def _is_enough(self, record: StepRecord) -> bool:
        return all(follower.knows(record.outline) for follower in self._followers)

    def _warm_up(self, call: Call, record: StepRecord) -> None:
        """Run a call once outside inference mode before the step makes it.

        Otherwise its lazy weights and global caches would be created as inference tensors, which autograd cannot use.
        """
        if call.parent is not None or call.arguments is None or not torch.is_inference_mode_enabled():
            return
        shapes = tuple(x.shape for _, x in tensors_by_path(call.arguments))
        key = call.name, () if self._is_sharded else shapes  # a sharded model's ranks must all warm up together
        if key in self._warmed_up:
            return
        self._warmed_up.add(key)
        try:
            with in_training_thread(), self._generators.kept(), without_side_effects(self._trainer, call.module):
                args, kwargs = map_object_tensors(call.arguments.split(), copied)
                (call.module.forward if call.is_direct else call.module)(*args, **kwargs)
        except Exception as error:  # if the model is at fault, the step's own call raises the error again
            log_error(f"The first call of {call} outside inference mode", error)


def _is_function(member: object) -> bool:
    with logging_errors("Reading an attribute of the module"):  # a proxy without a target raises
        return callable(member) and not isinstance(member, type | nn.Module) and hasattr(member, "__name__")
    return False


def _is_inside(part: nn.Module, module: nn.Module) -> bool:
    return part is not module and any(part is other for other in module.modules())
