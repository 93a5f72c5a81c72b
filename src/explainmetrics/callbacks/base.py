"""The hooks that every callback here shares."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.checks import check_keys, check_strategy, loaders_of
from explainmetrics.callbacks.sampler import Padding
from explainmetrics.core.checks import check_count
from explainmetrics.model.inputs import Batch, batch_size
from explainmetrics.model.layers import Layer, find_layers
from explainmetrics.model.modes import is_sharded
from explainmetrics.plots.canvas import pyplot

# Every rank has the same value, which a mean over them would round.
_LOG_AS_IS = {"sync_dist": True, "reduce_fx": "max", "add_dataloader_idx": False}


class EvaluationCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Runs a measurement over each validation or test run, for Trainers of either Lightning package."""

    def __init__(self, layers: list[Layer], max_batches: int | None, log_figures: bool, prog_bar: bool) -> None:
        self.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        self.log_figures, self.prog_bar = log_figures, prog_bar
        self._layers = layers
        self._padding: list[Padding] = []
        self._seen: list[int] = []  # batches, per loader
        self._started = False
        if log_figures:
            pyplot()  # a missing extra should not show only after the first epoch

    def _keys(self) -> list[str]:
        """What is logged, without the stage and the loader."""
        raise NotImplementedError

    def _start(self, trainer: Any, pl_module: Any, loaders: int) -> None:
        raise NotImplementedError

    def _read(self, batch: Any) -> Batch:
        raise NotImplementedError

    def _update(self, trainer: Any, pl_module: Any, loader: int, batch: Batch, real: slice) -> None:
        """``real`` selects the rows that are not the sampler's padding."""
        raise NotImplementedError

    def _results(self, trainer: Any, loader: int) -> Iterator[tuple[str, Tensor | float]]:
        raise NotImplementedError

    def _figures(self, trainer: Any, loader: int) -> Iterator[tuple[str, Any]]:
        """Called on every rank; only rank 0 may yield."""
        raise NotImplementedError

    def _release(self) -> None:
        """Drop what a run needed, before training goes on."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        for callback in _ours(trainer):  # keys need names; a named layer may not exist before the module's `setup`
            layers = callback._layers
            layers[:] = [x if isinstance(x, str) else next(iter(find_layers(pl_module, x))) for x in layers]
        check_keys([key for callback in _ours(trainer) for key in callback._keys()])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._layers:  # now, and not after a first epoch without a sanity check
            find_layers(pl_module, self._layers)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._padding = [Padding(loader) for loader in loaders_of(type(self).__name__, trainer, pl_module)]
        self._seen, self._started = [0] * len(self._padding), False

    def _ensure_started(self, trainer: Any, pl_module: Any) -> None:
        """At the first batch and no sooner: other epoch-start hooks may swap in averaged weights."""
        if not self._started:
            self._started = True
            # Each rank has its own BatchNorm statistics until DDP's next forward, which comes after ours.
            if isinstance(trainer.model, DistributedDataParallel) and trainer.model.will_sync_module_buffers():
                trainer.model._sync_buffers()
            self._start(trainer, pl_module, len(self._seen))

    # Before the step, which may change the batch or fill the model's caches with inference tensors.
    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Counted here: after a resume within a run, `batch_idx` goes on while the loader starts again.
        number, padding = self._seen[dataloader_idx], self._padding[dataloader_idx]
        self._seen[dataloader_idx] += 1
        if self.max_batches is not None and number >= self.max_batches:
            return
        with torch.inference_mode(False), torch.no_grad():
            self._ensure_started(trainer, pl_module)
            read = self._read(batch)
            rows, real = batch_size(read.inputs), slice(None)
            if padding.is_whole_batch(number):
                real = slice(0)
            elif padding.is_last_row(number, rows):
                real = slice(-1)
            if rows is None or len(range(rows)[real]) or is_sharded(pl_module):
                self._update(trainer, pl_module, dataloader_idx, read, real)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        stage = "test" if trainer.testing else "val"
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may rightly have no sample
            for callback in _ours(trainer):  # a rank without batches joins the others' collectives, in their order
                callback._ensure_started(trainer, pl_module)
            for loader in range(len(self._seen)):
                suffix = f"/dataloader_idx_{loader}" if len(self._seen) > 1 else ""
                for key, value in self._results(trainer, loader):
                    value = torch.as_tensor(value, dtype=torch.float32, device=pl_module.device)
                    pl_module.log(f"{stage}/{key}{suffix}", value, self.prog_bar, **_LOG_AS_IS)
                if self.log_figures and not trainer.sanity_checking:
                    for key, figure in self._figures(trainer, loader):
                        _log_figure(trainer, f"{stage}/{key}{suffix}", figure)
        self._release()

    def on_test_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_epoch_start(trainer, pl_module)

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.on_validation_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_epoch_end(trainer, pl_module)


def _ours(trainer: Any) -> list[EvaluationCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, EvaluationCallback)]


def _log_figure(trainer: Any, key: str, figure: Any) -> None:
    """To TensorBoard, or as a PNG file in the folder of a logger that takes no figures."""
    # The step under which Lightning logs the same run's values.
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    for logger in [] if trainer.fast_dev_run else trainer.loggers:
        if hasattr(logger.experiment, "add_figure"):
            logger.experiment.add_figure(key, figure, step, close=False)
        else:
            folder = Path(logger.log_dir or logger.save_dir or trainer.default_root_dir, "figures")
            folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(folder / f"{quote(key.replace('/', '-'), safe='')}-step={step}.png")
    pyplot().close(figure)
