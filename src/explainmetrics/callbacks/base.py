"""The hooks that every callback here shares."""

from typing import TYPE_CHECKING, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.keys import check_keys, check_skipping, monitors_of
from explainmetrics.callbacks.step.runner import StepRunner
from explainmetrics.callbacks.trainer import check_has_batches, check_strategy, loaders_of, runtime_of
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import sync_buffers
from explainmetrics.evaluation.evaluator import Evaluator
from explainmetrics.evaluation.logged import Logged, check_distinct
from explainmetrics.evaluation.source import Source
from explainmetrics.model.layers import find_layers

if TYPE_CHECKING:

    class StandaloneCallback:
        """Its hooks take that package's twins of Trainer and LightningModule, which only repeat the types."""
else:
    from pytorch_lightning import Callback as StandaloneCallback


E = TypeVar("E", bound=Evaluator)


class EvaluationCallback(Logged[E], Callback, StandaloneCallback):
    """Hosts the runner in each validation or test run, for Trainers of either Lightning package."""

    _evaluator: E | None = None
    _runner: StepRunner | None = None
    _logged: frozenset[str] = frozenset()

    def _release(self, *, finished: bool) -> None:
        if self._runner is not None:
            self._runner.close()
        self._evaluator = self._runner = None
        self.release(finished=finished)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        self.name_layers(pl_module)
        check_keys(check_distinct(callbacks_of(trainer), pl_module, "val/"), trainer)
        if stage == "fit" and self.every_n_epochs > 1:
            check_skipping(trainer, self.log_keys(pl_module))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._layers:  # now, and not after a first epoch without a sanity check
            find_layers(pl_module, self._layers)
        if self.module is not None:
            find_layers(pl_module, self.module, "module")

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_has_batches(type(self).__name__, trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._evaluator is not None:
            self._release(finished=False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        in_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        self._evaluator = self._runner = None
        if not in_training or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            loaders = len(loaders_of(type(self).__name__, trainer, pl_module))
            self._evaluator = self.new_evaluator(loaders, is_trial=trainer.sanity_checking)
            self._evaluator.max_batches = self.max_batches
        if self is callbacks_of(trainer)[-1]:
            _share_a_runner(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._runner is not None and self is _measuring(trainer)[0]:  # the first of our callbacks drives for all
            _sync_buffers(self._runner, trainer)
            self._runner.take_next_batch(dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runner, evaluator = self._runner, self._evaluator
        if runner is None or evaluator is None:
            self._withdraw_values(trainer, pl_module)
            return
        _sync_buffers(runner, trainer)
        with runner.measuring():
            runner.finish()
            for loader in range(len(runner.sources)):
                suffix = f"/dataloader_idx_{loader}" if len(runner.sources) > 1 else ""
                self._log(trainer, runner.runtime, evaluator, loader, suffix)
        self._release(finished=True)

    def _withdraw_values(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After a skipped run, a monitor must find its key, and must not take the last value for these weights'."""
        monitored = {key for _, key in monitors_of(trainer, self.log_keys(pl_module))}
        nan = torch.full((), torch.nan, device=pl_module.device)
        trainer.callback_metrics.update(dict.fromkeys(monitored | self._logged, nan))

    def _log(self, trainer: Trainer, runtime: Runtime, evaluator: E, loader: int, suffix: str) -> None:
        stage, pl_module = "test" if trainer.testing else "val", trainer.lightning_module
        with runtime.failing_together():
            results = dict(self.results(evaluator, loader, runtime, is_trial=trainer.sanity_checking))
            if self.log_figures and not trainer.sanity_checking:
                for key, figure in self.figures(evaluator, loader, runtime):
                    log_figure(trainer, f"{stage}/{key}{suffix}", figure)
        if not trainer.testing:
            self._logged |= {f"{stage}/{key}{suffix}" for key in results}
        for key, value in results.items():
            pl_module.log(
                f"{stage}/{key}{suffix}",
                torch.as_tensor(value, dtype=torch.float32, device=pl_module.device),
                self.prog_bar,
                sync_dist=True,
                reduce_fx="max",  # every rank has the same value, which a mean over them would round
                add_dataloader_idx=False,
            )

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
        runner = StepRunner(trainer, {x._evaluator: x for x in callbacks if x._evaluator is not None}, sources, runtime)
        for callback in callbacks:
            callback._runner = runner


def _sync_buffers(runner: StepRunner, trainer: Trainer) -> None:
    """Each rank has its own BatchNorm statistics until DDP's next forward, which a rank without batches never makes."""
    if not runner.has_started and isinstance(trainer.model, DistributedDataParallel):
        with runner.measuring():
            sync_buffers(trainer.model)
