"""Running the user's code without side effects on their logs, metrics and state."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

from explainmetrics.callbacks.step.fsdp import run_in_wrapper
from explainmetrics.callbacks.step.patching import patched
from explainmetrics.callbacks.step.watcher import copied
from explainmetrics.core.runtime import Precision
from explainmetrics.data.objects import map_object_tensors
from explainmetrics.model.bound import bind_model
from explainmetrics.model.execution.modes import override
from explainmetrics.model.execution.state_guard import is_lazy, save_attributes


@contextmanager
def without_logging(trainer: Trainer) -> Iterator[None]:
    """Drop whatever the block passes to ``self.log`` or to the loggers."""
    with ExitStack() as stack:
        for owner in (trainer.lightning_module, *trainer.callbacks):  # type: ignore[attr-defined]
            stack.enter_context(patched(owner, "log", lambda *args, **kwargs: None))
        stack.enter_context(override([trainer], "loggers", [DummyLogger() for _ in trainer.loggers]))
        yield


@contextmanager
def without_side_effects(
    trainer: Trainer, module: nn.Module, precision: Precision = nullcontext, others: Iterable[object] = ()
) -> Iterator[None]:
    """Run ``module`` without gradients or logging, and then restore its attributes and those of ``others``."""
    restore = save_attributes([*(part for part in module.modules() if not is_lazy(part)), *others])
    try:
        with without_logging(trainer), precision(), bind_model(module).measuring(grad=False):
            yield
    finally:
        restore()


def run_without_side_effects(
    trainer: Trainer, precision: Precision, function: Callable[[object], object], inputs: object
) -> object:
    """Return ``function(copy of inputs)`` for a function that calls the LightningModule, without side effects."""
    with without_side_effects(trainer, trainer.lightning_module, precision):
        return run_in_wrapper(trainer, function, map_object_tensors(inputs, copied))
