"""Every private name of Lightning that the package uses. None has a public twin."""

from lightning.pytorch import LightningModule, Trainer


def runs_loaders_in_turn(trainer: Trainer) -> bool:
    """Whether the running validation or test loop takes its loaders one after another."""
    return bool(trainer._evaluation_loop._is_sequential)


def logged_step(trainer: Trainer) -> int:
    """The step under which Lightning logs a validation run's values. ``global_step`` counts each optimiser's steps."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def before_transfer(pl_module: LightningModule, batch: object) -> object:
    """Apply ``on_before_batch_transfer``, of whichever of the module and its data module Lightning picks."""
    return pl_module._on_before_batch_transfer(batch)
