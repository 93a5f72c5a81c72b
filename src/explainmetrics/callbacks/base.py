"""The hooks that every callback here shares."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.keys import check_keys, check_skipping, monitors_of
from explainmetrics.callbacks.step_check import StepCheck
from explainmetrics.callbacks.trainer import check_has_batches, check_strategy, loaders_of, runtime_of
from explainmetrics.core.checks import check_count
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.randomness import in_training_thread
from explainmetrics.core.torch_private import is_compiled, sync_buffers
from explainmetrics.core.types import Layer
from explainmetrics.evaluation.runner import Evaluator, Readings, Runner
from explainmetrics.evaluation.source import Source
from explainmetrics.model.layers import find_layers, layer_names
from explainmetrics.plots.canvas import pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    class StandaloneCallback:
        """Its hooks take that package's twins of Trainer and LightningModule, which only repeat the types."""
else:
    from pytorch_lightning import Callback as StandaloneCallback


E = TypeVar("E", bound=Evaluator)


class EvaluationCallback(Callback, StandaloneCallback, ABC, Generic[E]):
    """Hosts the runner in each validation or test run, for Trainers of either Lightning package."""

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        every_n_epochs: int = 1,
        max_batches: int | None = None,
        log_figures: bool = False,
        prog_bar: bool = False,
    ) -> None:
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        self.log_figures, self.prog_bar = log_figures, prog_bar
        self._layers = layers
        self._evaluator: E | None = None
        self._runner: Runner | None = None
        self._logged: set[str] = set()
        self._step_check: StepCheck | None = None
        self._is_like_the_step = False
        if log_figures:
            pyplot()  # a missing extra should not show only after the first epoch

    @abstractmethod
    def log_keys(self, pl_module: LightningModule) -> list[str]:
        """What is logged, without the stage and the loader."""

    @abstractmethod
    def _new_evaluator(self, trainer: Trainer, loaders: int) -> E: ...

    @abstractmethod
    def _results(self, trainer: Trainer, evaluator: E, loader: int) -> Iterator[tuple[str, Tensor | float]]: ...

    @abstractmethod
    def _figures(self, trainer: Trainer, evaluator: E, loader: int) -> Iterator[tuple[str, "Figure"]]:
        """Called on every rank; only rank 0 may yield."""

    def _release(self, *, finished: bool) -> None:
        """Let go of the run, which holds the model, its loaders and perhaps gigabytes of activations."""
        self._evaluator = self._runner = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        self._is_like_the_step = False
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
        if self._step_check is not None:
            self._step_check.stop()
            self._step_check = None
        if self._evaluator is not None:
            self._release(finished=False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._evaluator = self._runner = None
        if not in_training or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._evaluator = self._new_evaluator(trainer, len(loaders_of(type(self).__name__, trainer, pl_module)))
            self._evaluator.max_batches = self.max_batches
        if self is callbacks_of(trainer)[-1]:
            _share_a_runner(trainer, pl_module)

    # Before the step, which may change the batch or fill the model's caches with inference tensors.
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._runner is not None and self is _measuring(trainer)[0]:  # the first of our callbacks drives for all
            with _running(self._runner, trainer):
                readings = self._runner.step(batch, dataloader_idx)
                for callback in _measuring(trainer) if batch_idx == 0 else ():
                    callback._watch_step(readings, batch)

    def _watch_step(self, readings: Readings, item: object) -> None:
        """Unless the user has said what to run. Hooks do not reach into compiled or sharded code."""
        evaluator = self._evaluator
        if self._is_like_the_step or evaluator is None or evaluator not in readings:
            return
        model, batch = evaluator.model, readings[evaluator]
        given = {id(tensor) for tensor in tensors_in(item)}
        is_stated = model.forward is not None or (
            evaluator.options.unpack is not None and any(id(x) not in given for x in tensors_in(batch.inputs))
        )
        if not is_stated and batch.size != 0 and not model.is_sharded and not is_compiled(model.module):
            self._step_check = StepCheck(model, model.prepare(batch))

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        check, self._step_check = self._step_check, None
        if check is not None:
            self._is_like_the_step = check.finish()

    def on_test_batch_end(self, *args: object, **kwargs: object) -> None:
        self.on_validation_batch_end()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runner, evaluator = self._runner, self._evaluator
        if runner is None or evaluator is None:
            self._withdraw_values(trainer, pl_module)
            return
        with _running(runner, trainer), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may rightly have no sample
            runner.finish()
            for loader in range(len(runner.sources)):
                suffix = f"/dataloader_idx_{loader}" if len(runner.sources) > 1 else ""
                self._log(trainer, pl_module, evaluator, loader, suffix)
        self._release(finished=True)

    def _withdraw_values(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After a skipped run, a monitor must find its key, and must not take the last value for these weights'."""
        monitored = {key for _, key in monitors_of(trainer, self.log_keys(pl_module))}
        nan = torch.full((), torch.nan, device=pl_module.device)
        trainer.callback_metrics.update(dict.fromkeys(monitored | self._logged, nan))

    def _log(self, trainer: Trainer, pl_module: LightningModule, evaluator: E, loader: int, suffix: str) -> None:
        stage = "test" if trainer.testing else "val"
        for key, value in self._results(trainer, evaluator, loader):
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
            for key, figure in self._figures(trainer, evaluator, loader):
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


def _measuring(trainer: Trainer) -> list[EvaluationCallback[Evaluator]]:
    """Those that do not skip this run."""
    return [callback for callback in callbacks_of(trainer) if callback._evaluator is not None]


def _share_a_runner(trainer: Trainer, pl_module: LightningModule) -> None:
    if callbacks := _measuring(trainer):
        runtime = runtime_of(trainer, pl_module)
        sources = [Source(loader, runtime) for loader in loaders_of(type(callbacks[0]).__name__, trainer, pl_module)]
        runner = Runner(pl_module, [x._evaluator for x in callbacks if x._evaluator is not None], sources, runtime)
        for callback in callbacks:
            callback._runner = runner


@contextmanager
def _running(runner: Runner, trainer: Trainer) -> Iterator[None]:
    """The runner starts at the first batch and no sooner: other epoch-start hooks may swap in averaged weights."""
    with in_training_thread(), torch.inference_mode(False), torch.no_grad():
        # Each rank has its own BatchNorm statistics until DDP's next forward, which comes after ours.
        if not runner.has_started and isinstance(trainer.model, DistributedDataParallel):
            sync_buffers(trainer.model)
        yield
