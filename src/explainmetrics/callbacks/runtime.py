"""A Trainer's ranks, precision and batch hooks, as an evaluator needs them."""

from contextlib import nullcontext
from itertools import product

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.lightning_private import before_transfer
from explainmetrics.core.runtime import Runtime

_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def runtime_of(trainer: Trainer, pl_module: LightningModule) -> Runtime:
    def prepare(batch: object) -> object:
        batch = before_transfer(pl_module, trainer.precision_plugin.convert_input(batch))
        return trainer.strategy.batch_to_device(batch)

    # By name, since each Lightning package has a DataHooks class of its own.
    owners = [owner for owner in (pl_module, getattr(trainer, "datamodule", None)) if owner is not None]
    overridden = [getattr(x, hook).__qualname__ != f"DataHooks.{hook}" for x, hook in product(owners, _BATCH_HOOKS)]
    return Runtime(
        device=pl_module.device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_size=trainer.num_devices,
        precision=trainer.precision_plugin.forward_context,
        unscaled_precision=nullcontext if trainer.precision == "16-mixed" else None,  # the weights are float32
        prepare=prepare,
        has_batch_hooks=any(overridden),
    )
