"""All uses of Lightning's private API. None has a public equivalent."""

from lightning.pytorch import LightningModule, Trainer


def runs_loaders_in_turn(trainer: Trainer) -> bool:
    """Check whether the running validation or test loop iterates over its DataLoaders sequentially."""
    return bool(trainer._evaluation_loop._is_sequential)


def logged_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs validation values.

    It differs from ``global_step``, which counts the steps of every optimiser.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def before_transfer(pl_module: LightningModule, batch: object) -> object:
    """Return the batch after ``on_before_batch_transfer``, of the module or the data module as Lightning picks."""
    return pl_module._on_before_batch_transfer(batch)
