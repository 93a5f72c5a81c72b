"""The hooks that every callback here shares."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.keys import check_keys, check_skipping, monitors_of
from explainmetrics.callbacks.run import E, Evaluator, Run, share_passes
from explainmetrics.callbacks.trainer import check_has_batches, check_strategy, loaders_of, runtime_of
from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import check_count
from explainmetrics.core.faults import raise_first
from explainmetrics.core.types import Layer
from explainmetrics.explainers.gradient import TakenGradients
from explainmetrics.model.layers import find_layers, layer_names
from explainmetrics.plots.canvas import pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    class StandaloneCallback:
        """Its hooks take that package's twins of Trainer and LightningModule, which only repeat the types."""
else:
    from pytorch_lightning import Callback as StandaloneCallback


class EvaluationCallback(Callback, StandaloneCallback, ABC, Generic[E]):
    """Drives an evaluator over each validation or test run, for Trainers of either Lightning package."""

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        every_n_epochs: int,
        max_batches: int | None,
        batch_size: int | None,
        log_figures: bool,
        prog_bar: bool,
    ) -> None:
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self.log_figures, self.prog_bar = log_figures, prog_bar
        self._layers = layers
        self._run: Run[E] | None = None
        self._logged: set[str] = set()
        if log_figures:
            pyplot()  # a missing extra should not show only after the first epoch

    @abstractmethod
    def log_keys(self, pl_module: LightningModule) -> list[str]:
        """What is logged, without the stage and the loader."""

    @abstractmethod
    def _new_evaluator(self, loaders: int) -> E: ...

    @abstractmethod
    def _results(self, trainer: Trainer, evaluator: E, loader: int) -> Iterator[tuple[str, Tensor | float]]: ...

    @abstractmethod
    def _figures(self, trainer: Trainer, evaluator: E, loader: int) -> Iterator[tuple[str, "Figure"]]:
        """Called on every rank; only rank 0 may yield."""

    def _update(
        self, trainer: Trainer, evaluator: E, loader: int, batch: Batch, real: slice, taken: TakenGradients | None
    ) -> None:
        """``real`` selects the rows that the sampler did not repeat."""
        evaluator.update(batch, loader, real, taken)

    def _release(self, *, finished: bool) -> None:
        """Let go of the run, which holds the model, its loaders and perhaps gigabytes of activations."""
        if self._run is not None:
            self._run.group = []  # it refers to the run itself
        self._run = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        # Names outlive the wrapping of modules, and serve for another instance of the model.
        self._layers = layer_names(pl_module, self._layers)
        check_keys([key for callback in callbacks_of(trainer) for key in callback.log_keys(pl_module)], trainer)
        if stage == "fit" and self.every_n_epochs > 1:
            check_skipping(trainer, self.log_keys(pl_module))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._layers:  # now, and not after a first epoch without a sanity check
            find_layers(pl_module, self._layers)

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._run is not None:
            self._release(finished=False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._run = None
        if not in_training or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            loaders = loaders_of(type(self).__name__, trainer, pl_module)
            self._run = Run(self._new_evaluator(len(loaders)), loaders, self.max_batches, self.batch_size)
        if self is callbacks_of(trainer)[-1]:
            share_passes(_runs_of(trainer), trainer, pl_module)

    # Before the step, which may change the batch or fill the model's caches with inference tensors.
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        run = self._run
        if run is None:
            return
        # Counted here: after a resume within a run, `batch_idx` goes on while the loader starts again.
        number = run.batches_seen[dataloader_idx]
        run.batches_seen[dataloader_idx] += 1
        if run.takes(number):
            with torch.inference_mode(False), torch.no_grad():
                read = run.read(batch, number)
                run.ensure_started(trainer, pl_module, read)
                for piece, real, taken in run.pieces(read, dataloader_idx, number):
                    self._update(trainer, run.evaluator, dataloader_idx, piece, real, taken)
        run.end_batch(dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if run is None:
            self._withdraw_values(trainer, pl_module)
            return
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may rightly have no sample
            for other in _runs_of(trainer):  # a rank without batches joins the others' collectives, in their order
                other.ensure_started(trainer, pl_module, None)
            if run.shared is not None:
                raise_first(run.shared.faults)
            for loader, repeats in enumerate(run.repeats):
                repeats.check_total(runtime_of(trainer, pl_module))
                self._log(trainer, pl_module, run, loader)
        self._release(finished=True)

    def _withdraw_values(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After a skipped run, a monitor must find its key, and must not take the last value for these weights'."""
        monitored = {key for _, key in monitors_of(trainer, self.log_keys(pl_module))}
        nan = torch.full((), torch.nan, device=pl_module.device)
        trainer.callback_metrics.update(dict.fromkeys(monitored | self._logged, nan))

    def _log(self, trainer: Trainer, pl_module: LightningModule, run: Run[E], loader: int) -> None:
        stage = "test" if trainer.testing else "val"
        suffix = f"/dataloader_idx_{loader}" if len(run.repeats) > 1 else ""
        for key, value in self._results(trainer, run.evaluator, loader):
            if not trainer.testing:
                self._logged.add(f"{stage}/{key}{suffix}")
            pl_module.log(
                f"{stage}/{key}{suffix}",
                torch.as_tensor(value, dtype=torch.float32, device=pl_module.device),
                self.prog_bar,
                sync_dist=True,
                reduce_fx="max",  # every rank has the same value, which a mean over them would round
                add_dataloader_idx=False,
            )
        if self.log_figures and not trainer.sanity_checking:
            for key, figure in self._figures(trainer, run.evaluator, loader):
                log_figure(trainer, f"{stage}/{key}{suffix}", figure)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_epoch_start(trainer, pl_module)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.on_validation_batch_start(trainer, pl_module, batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, pl_module)


def callbacks_of(trainer: Trainer) -> list[EvaluationCallback[Evaluator]]:
    """The Trainer's callbacks that are ours, in its order."""
    return [c for c in trainer.callbacks if isinstance(c, EvaluationCallback)]  # type: ignore[attr-defined]


def _runs_of(trainer: Trainer) -> list[Run[Evaluator]]:
    return [callback._run for callback in callbacks_of(trainer) if callback._run is not None]
