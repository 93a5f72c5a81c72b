"""The base class of the Lightning callbacks, with the hooks that they share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.keys import Pause, check_keys, check_skipping, monitors_of, pause_monitors
from explainmetrics.callbacks.step.runner import StepRunner, measuring
from explainmetrics.callbacks.trainer import (
    check_has_batches,
    check_loaders,
    check_step,
    check_strategy,
    loaders_of,
    runtime_of,
)
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import sync_buffers
from explainmetrics.data.loading.source import Source
from explainmetrics.evaluation.logged import Logged, Moment, check_distinct
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.model.layers import find_layers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    class StandaloneCallback:
        """A stub for type checkers: the real class repeats every hook with ``pytorch_lightning``'s own types."""
else:
    from pytorch_lightning import Callback as StandaloneCallback


E = TypeVar("E", bound=Evaluator)


class _Run(NamedTuple):
    """The state that our callbacks share in one validation or test run. ``runner`` is None if setup failed."""

    runtime: Runtime
    failures: Failures
    runner: StepRunner | None


class EvaluationCallback(Logged[E], Callback, StandaloneCallback):
    """Drives a ``StepRunner`` in each validation or test run, under ``lightning`` or ``pytorch_lightning``."""

    _evaluator: E | None = None
    _run: _Run | None = None
    _logged_keys: frozenset[str] = frozenset()
    _pauses: Sequence[Pause] = ()

    def _close(self) -> None:
        if self._run is not None and self._run.runner is not None:
            self._run.runner.close()
        self._evaluator = self._run = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        check_strategy(type(self).__name__, trainer)
        check_step(type(self).__name__, pl_module, stage)
        self.name_layers(pl_module)
        self.reset_setup_checks()
        check_keys(check_distinct(callbacks_of(trainer), pl_module, "val/"), trainer)
        if stage == "fit" and self.every_n_epochs > 1:
            check_skipping(trainer, self.log_keys(pl_module))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._layers:  # fail early: without a sanity check, a wrong name would only raise after an epoch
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
        self._end_pauses()
        if self._evaluator is not None:
            self._close()
            self.release(finished=False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()
        self._end_pauses()
        if not _is_in_training(trainer) or (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._evaluator = self.new_evaluator(len(loaders_of(trainer)), is_trial=trainer.sanity_checking)
            self._evaluator.max_batches = self.max_batches
        if self is callbacks_of(trainer)[-1]:
            _start_shared_run(trainer, pl_module)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        runner = self._run and self._run.runner
        if (
            runner and self is _active_callbacks(trainer)[0]
        ):  # the first of our callbacks runs the batch for all of them
            _sync_buffers(runner, trainer)
            runner.patch_next_step(dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, evaluator = self._run, self._evaluator
        if run is None or evaluator is None:
            self._reset_callback_metrics(trainer, pl_module)
            return
        stage, loaders = "test" if trainer.testing else "val", len(loaders_of(trainer))

        def full_key(loader: int, key: str) -> str:
            return f"{stage}/{key}/dataloader_idx_{loader}" if loaders > 1 else f"{stage}/{key}"

        def show(loader: int, key: str, figure: "Figure") -> None:
            log_figure(trainer, full_key(loader, key), figure)

        with measuring():
            if run.runner is not None:
                _sync_buffers(run.runner, trainer)
                run.runner.finish()
            results = self.conclude(evaluator, loaders, run.failures, run.runtime, show, _moment_of(trainer))
            if results is None:
                keys = self._logged_keys or {
                    full_key(n, key) for n in range(loaders) for key in self.log_keys(pl_module)
                }
                self._log(pl_module, dict.fromkeys(sorted(keys), torch.nan))
                self._reset_callback_metrics(trainer, pl_module)
                self._pauses = pause_monitors(trainer, self.log_keys(pl_module))
            else:
                values = {
                    full_key(n, key): value
                    for n, loader_results in enumerate(results)
                    for key, value in loader_results.items()
                }
                self._logged_keys |= set() if trainer.testing else set(values)
                self._log(pl_module, values)
        self._close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_pauses()

    def _end_pauses(self) -> None:
        for pause in self._pauses:
            pause.end()
        self._pauses = ()

    def _reset_callback_metrics(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Set our entries of ``callback_metrics`` to NaN after a skipped or failed run.

        A monitor must still find its key, and must not attribute the previous value to the current weights.
        """
        monitored = {key for _, key in monitors_of(trainer, self.log_keys(pl_module))}
        nan = torch.full((), torch.nan, device=pl_module.device)
        trainer.callback_metrics.update(dict.fromkeys(monitored | self._logged_keys, nan))

    def _announce(self, line: str) -> None:
        rank_zero_info(line)

    def _log(self, pl_module: LightningModule, values: Mapping[str, Tensor | float]) -> None:
        for key, value in values.items():
            pl_module.log(
                key,
                torch.as_tensor(value, dtype=torch.float32, device=pl_module.device),
                self.prog_bar,
                sync_dist=True,
                reduce_fx="max",  # all ranks have the same value, and a mean would add rounding error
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
    """Return the Trainer's explainmetrics callbacks, in the Trainer's order."""
    return [c for c in trainer.callbacks if isinstance(c, EvaluationCallback)]  # type: ignore[attr-defined]


def _active_callbacks(trainer: Trainer) -> list[EvaluationCallback[Evaluator]]:
    """Return our callbacks that do not skip this run."""
    return [callback for callback in callbacks_of(trainer) if callback._evaluator is not None]


def _is_in_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


def _moment_of(trainer: Trainer) -> Moment | None:
    """Return the stage, epoch and step of this run, or None in the sanity check."""
    stage = "fit" if trainer.state.fn == "fit" else "test" if trainer.testing else "validate"
    return None if trainer.sanity_checking else Moment(stage, trainer.current_epoch, trainer.global_step)


def _start_shared_run(trainer: Trainer, pl_module: LightningModule) -> None:
    """Create one runner for all active callbacks, so that they can share forward and backward passes."""
    if callbacks := {x._evaluator: x for x in callbacks_of(trainer) if x._evaluator is not None}:
        runtime, runner = runtime_of(trainer, pl_module), None
        failures = Failures(runtime, [x for x in callbacks if _is_in_training(trainer) and not callbacks[x].strict])
        with failures.on_all_ranks(*callbacks):
            check_loaders(type(_active_callbacks(trainer)[0]).__name__, trainer)
            sources = [Source(loader, runtime) for loader in loaders_of(trainer)]
            for source in sources:
                source.find_padding()
            runner = StepRunner(trainer, callbacks, sources, runtime, failures)
        if failures.causes and runner is not None:  # setup failed on another rank
            runner.close()
        for callback in callbacks.values():
            callback._run = _Run(runtime, failures, None if failures.causes else runner)


def _sync_buffers(runner: StepRunner, trainer: Trainer) -> None:
    """Sync DDP's buffers across ranks before the runner starts.

    Each rank has its own BatchNorm statistics until DDP's next forward pass, which a rank without batches never runs.
    """
    if not runner.has_started and isinstance(trainer.model, DistributedDataParallel):
        with measuring():
            sync_buffers(trainer.model)
