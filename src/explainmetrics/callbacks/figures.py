"""Sending figures to the Trainer's loggers."""

from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from lightning.pytorch import Trainer

from explainmetrics.callbacks.lightning_private import logged_step
from explainmetrics.plots.canvas import pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def log_figure(trainer: Trainer, key: str, figure: "Figure") -> None:
    """To TensorBoard, or as a PNG file in the folder of a logger that takes no figures."""
    step = logged_step(trainer)
    for logger in [] if trainer.fast_dev_run else trainer.loggers:  # type: ignore[attr-defined]
        experiment = getattr(logger, "experiment", None)
        if experiment is not None and hasattr(experiment, "add_figure"):
            experiment.add_figure(key, figure, step, close=False)
        else:
            folder = Path(logger.log_dir or logger.save_dir or trainer.default_root_dir, "figures")
            folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(folder / f"{quote(key.replace('/', '-'), safe='')}-step={step}.png")
    pyplot().close(figure)
