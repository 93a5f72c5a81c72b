"""What a Trainer's set-up means for a measurement, and the set-ups that could not give right numbers."""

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
    return Runtime(
        device=pl_module.device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_size=trainer.num_devices,
        precision=partial(_around_a_pass, trainer, trainer.precision_plugin.forward_context),
        # The weights are float32.
        unscaled_precision=partial(_around_a_pass, trainer, nullcontext) if trainer.precision == "16-mixed" else None,
        places_batches=True,
    )


@contextmanager
def _around_a_pass(trainer: Trainer, precision: Precision) -> Iterator[None]:
    with keeping_accumulated_gradients(trainer.model), precision():
        yield


_PRECOMPUTED = (
    "Take the attributions or gradients in your own step, and pass them to `Sparseness.update(attributions)` "
    "or `TCAVScore.update(gradients=...)`."
)
# By class name, which is the same in both Lightning packages.
_REFUSED = {
    "XLAStrategy": "its graphs are traced lazily",
    "XLAFSDPStrategy": "its graphs are traced lazily",
    "SingleDeviceXLAStrategy": "its graphs are traced lazily",
}


def check_strategy(callback: str, trainer: Trainer) -> None:
    names = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    reason = next((_REFUSED[name] for name in names if name in _REFUSED), None)
    mesh = getattr(trainer.strategy, "device_mesh", None) if "ModelParallelStrategy" in names else None
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        reason = "tensor parallelism splits each layer's output among ranks (set `tensor_parallel_size=1`)"
    if reason:
        raise RuntimeError(f"{callback} cannot take right gradients under {names[0]}: {reason}. {_PRECOMPUTED}")


def check_step(callback: str, pl_module: LightningModule, stage: str) -> None:
    step = pl_module.test_step if stage == "test" else pl_module.validation_step
    if "dataloader_iter" in inspect.signature(step).parameters:
        raise RuntimeError(f"{callback} never sees the batches of a step that takes `dataloader_iter`. {_PRECOMPUTED}")


def check_loaders(callback: str, trainer: Trainer) -> None:
    if not runs_loaders_in_turn(trainer):
        raise RuntimeError(
            f"{callback} scores each loader on its own, and this CombinedLoader mixes, repeats or cuts them. "
            "Pass the loaders as a list or dict, or use `mode='sequential'`."
        )


def loaders_of(trainer: Trainer) -> list[object]:
    """Return the running loop's loaders, as the Trainer rebuilt them."""
    return list(CombinedLoader(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders).flattened)


def check_has_batches(callback: str, trainer: Trainer, pl_module: LightningModule) -> None:
    """Lightning calls no validation hook on a rank whose loaders are empty, and the other ranks would wait for it."""
    owners = (pl_module, getattr(trainer, "datamodule", None))
    allowed = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    if allowed and trainer.world_size > 1 and trainer.num_val_batches and not any(trainer.num_val_batches):
        raise RuntimeError(
            f"{callback} needs every rank in each validation run, and rank {trainer.global_rank} has only empty "
            "loaders. Give each rank a batch, as DistributedSampler does."
        )
