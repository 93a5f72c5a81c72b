"""Sending figures to the Trainer's loggers."""

from typing import TYPE_CHECKING, Any

import fsspec
from lightning.pytorch import Trainer

from explainmetrics.callbacks.keys import is_a
from explainmetrics.callbacks.lightning_private import logged_step
from explainmetrics.plots.canvas import figure_file, pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def log_figure(trainer: Trainer, key: str, figure: "Figure") -> None:
    """Send a figure to each logger and close it. If a logger takes no figures, save a PNG file in its folder."""
    step = logged_step(trainer)
    file = f"figures/{figure_file(key.replace('/', '-'), step)}"
    loggers: list[Any] = [] if trainer.fast_dev_run else trainer.loggers  # type: ignore[attr-defined]
    try:
        for logger in loggers:
            if is_a(logger, "MLFlowLogger"):
                logger.experiment.log_figure(logger.run_id, figure, file.replace("%", "_"))
            elif is_a(logger, "WandbLogger"):
                logger.log_image(key, [figure], step)
            elif is_a(logger, "CometLogger"):
                logger.experiment.log_figure(figure_name=key, figure=figure, step=step)
            elif hasattr(getattr(logger, "experiment", None), "add_figure"):  # TensorBoard
                logger.experiment.add_figure(key, figure, step, close=False)
            else:
                folder = (
                    logger.log_dir or f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{logger.version}"
                )
                with fsspec.open(f"{folder}/{file}", "wb") as stream:
                    figure.savefig(stream, format="png")
    finally:
        pyplot().close(figure)
