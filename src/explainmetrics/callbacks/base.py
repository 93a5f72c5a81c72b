"""The hooks that every callback here shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.keys import check_keys, check_skipping, monitors_of
from explainmetrics.callbacks.step_check import StepCheck
from explainmetrics.callbacks.trainer import check_has_batches, check_strategy, loaders_of, runtime_of
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.randomness import in_training_thread
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import is_compiled, sync_buffers
from explainmetrics.evaluation.logged import Logged, check_distinct
from explainmetrics.evaluation.runner import Evaluator, Readings, Runner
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
    _runner: Runner | None = None
    _logged: frozenset[str] = frozenset()
    _step_check: StepCheck | None = None
    _is_like_the_step = False

    def _release(self, *, finished: bool) -> None:
        self._evaluator = self._runner = None
        self.release(finished=finished)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        self._is_like_the_step = False
        self.name_layers(pl_module)
        check_keys(check_distinct(callbacks_of(trainer), pl_module, "val/"), trainer)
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
            loaders = len(loaders_of(type(self).__name__, trainer, pl_module))
            self._evaluator = self.new_evaluator(loaders, is_trial=trainer.sanity_checking)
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
                with self._runner.putting_off_errors():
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
        if check is not None and self._runner is not None:
            with self._runner.putting_off_errors():
                self._is_like_the_step = check.finish()

    def on_test_batch_end(self, *args: object, **kwargs: object) -> None:
        self.on_validation_batch_end()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        runner, evaluator = self._runner, self._evaluator
        if runner is None or evaluator is None:
            self._withdraw_values(trainer, pl_module)
            return
        with _running(runner, trainer):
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
