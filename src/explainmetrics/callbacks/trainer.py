"""Reading a Trainer's configuration, and rejecting the configurations that would give wrong results."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from explainmetrics.callbacks.lightning_private import runs_loaders_in_turn
from explainmetrics.core.runtime import Precision, Runtime
from explainmetrics.core.torch_private import keeping_accumulated_gradients


def runtime_of(trainer: Trainer, pl_module: LightningModule) -> Runtime:
    """Return the Trainer's device, ranks and precision as a ``Runtime``."""
    return Runtime(
        device=pl_module.device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_size=trainer.num_devices,
        precision=partial(_pass_context, trainer, trainer.precision_plugin.forward_context),
        # Under mixed precision the weights are float32, so a pass can also run without autocast.
        unscaled_precision=partial(_pass_context, trainer, nullcontext) if trainer.precision == "16-mixed" else None,
        places_batches=True,
    )


@contextmanager
def _pass_context(trainer: Trainer, precision: Precision) -> Iterator[None]:
    """Run one of our passes in ``precision``, and preserve the gradients that training has accumulated."""
    with keeping_accumulated_gradients(trainer.model), precision():
        yield


_PRECOMPUTED_ADVICE = (
    "Take the attributions or gradients in your own step, and pass them to `Sparseness.update(attributions)` "
    "or `TCAVScore.update(gradients=...)`."
)
# By class name, which is the same in both Lightning packages.
_UNSUPPORTED_STRATEGIES = {
    "XLAStrategy": "its graphs are traced lazily",
    "XLAFSDPStrategy": "its graphs are traced lazily",
    "SingleDeviceXLAStrategy": "its graphs are traced lazily",
}


def check_strategy(callback: str, trainer: Trainer) -> None:
    """Raise for XLA and tensor parallelism, under which the gradients would be wrong."""
    names = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    reason = next((_UNSUPPORTED_STRATEGIES[name] for name in names if name in _UNSUPPORTED_STRATEGIES), None)
    mesh = getattr(trainer.strategy, "device_mesh", None) if "ModelParallelStrategy" in names else None
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        reason = "tensor parallelism splits each layer's output among ranks (set `tensor_parallel_size=1`)"
    if reason:
        raise RuntimeError(f"{callback} cannot take right gradients under {names[0]}: {reason}. {_PRECOMPUTED_ADVICE}")


def check_step(callback: str, pl_module: LightningModule, stage: str) -> None:
    """Raise if the step takes ``dataloader_iter``, which hides its batches from callbacks."""
    step = pl_module.test_step if stage == "test" else pl_module.validation_step
    if "dataloader_iter" in inspect.signature(step).parameters:
        raise RuntimeError(
            f"{callback} never sees the batches of a step that takes `dataloader_iter`. {_PRECOMPUTED_ADVICE}"
        )


def check_loaders(callback: str, trainer: Trainer) -> None:
    """Raise if the DataLoaders are combined in any mode but ``"sequential"``."""
    if not runs_loaders_in_turn(trainer):
        raise RuntimeError(
            f"{callback} scores each loader on its own, and this CombinedLoader mixes, repeats or cuts them. "
            "Pass the loaders as a list or dict, or use `mode='sequential'`."
        )


def loaders_of(trainer: Trainer) -> list[object]:
    """Return the running loop's DataLoaders, as the Trainer has rebuilt them."""
    return list(CombinedLoader(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders).flattened)


def num_batches_of(trainer: Trainer, loader: int) -> float:
    """Return how many batches the running loop takes from a DataLoader, which is infinite if that is not known."""
    if trainer.sanity_checking:
        return trainer.num_sanity_val_batches[loader]
    return (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[loader]


def check_has_batches(callback: str, trainer: Trainer, pl_module: LightningModule) -> None:
    """Raise if this rank has only empty validation DataLoaders.

    Lightning calls no validation hook on such a rank, so the other ranks would wait for it.
    """
    owners = (pl_module, getattr(trainer, "datamodule", None))
    allowed = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if allowed and trainer.world_size > 1 and trainer.num_val_batches and not any(trainer.num_val_batches):
        raise RuntimeError(
            f"{callback} needs every rank in each validation run, and rank {trainer.global_rank} has only empty "
            "loaders. Give each rank a batch, as DistributedSampler does."
        )
