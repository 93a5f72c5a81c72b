"""Calling the LightningModule inside the wrapper of ``FSDPStrategy``, outside of which its weights are only shards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lightning.pytorch import Trainer
from torch.distributed.fsdp import FullyShardedDataParallel

from explainmetrics.adapters.base import innermost_forward, with_innermost_forward
from explainmetrics.callbacks.step.patching import patch
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.execution.calling import call


def run_in_wrapper(trainer: Trainer, function: Callable[[object], object], inputs: object) -> object:
    """Return ``function(inputs)``. Under FSDP, the wrapper runs it in place of ``forward``, as it runs a step."""
    wrapper = trainer.model
    if not isinstance(wrapper, FullyShardedDataParallel):
        return function(inputs)

    def redirected(inputs: object) -> object:
        undo()
        return function(inputs)

    undo = patch(trainer.lightning_module, "forward", redirected)
    try:
        return wrapper(inputs)
    finally:
        undo()


def through_wrapper(trainer: Trainer, forward: Forward | None) -> Forward | None:
    """Return a ``forward`` whose calls of the model go through the wrapper, if there is one."""
    if not isinstance(trainer.model, FullyShardedDataParallel):
        return forward
    return with_innermost_forward(forward, _InWrapper(trainer, innermost_forward(forward)))


@dataclass(frozen=True)
class _InWrapper:
    """A ``forward`` that runs ``inner`` inside the FSDP wrapper."""

    trainer: Trainer
    inner: Forward | None

    def __call__(self, model: Model, inputs: object) -> object:
        return run_in_wrapper(self.trainer, partial(call, model, forward=self.inner), inputs)
