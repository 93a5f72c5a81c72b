"""The hooks that every callback here shares."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from explainmetrics.callbacks.checks import check_keys, check_strategy, loaders_of
from explainmetrics.callbacks.figures import log_figure
from explainmetrics.callbacks.runtime import runtime_of
from explainmetrics.callbacks.sampler import RepeatedSample
from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import check_count
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import sync_buffers
from explainmetrics.core.types import Layer
from explainmetrics.model.layers import find_layers, layer_names
from explainmetrics.model.modes import is_sharded
from explainmetrics.plots.canvas import pyplot

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    class StandaloneCallback:
        """Its hooks take that package's twins of Trainer and LightningModule, which only repeat the types."""
else:
    from pytorch_lightning import Callback as StandaloneCallback


class Evaluator(Protocol):
    def read(self, batch: object) -> Batch: ...
    def start(self, model: nn.Module, runtime: Runtime, sources: int, first: Batch | None) -> None: ...
    def update(self, batch: Batch, source: int, real: slice) -> object: ...
    def compute(self, source: int) -> object: ...


E = TypeVar("E", bound=Evaluator)


class Run(Generic[E]):
    """One validation or test run: its evaluator, and how far it is through each loader."""

    def __init__(self, evaluator: E, loaders: Sequence[object]) -> None:
        self.evaluator = evaluator
        self.repeats = [RepeatedSample(loader) for loader in loaders]
        self.batches_seen = [0] * len(loaders)
        self._has_started = False

    def ensure_started(self, trainer: Trainer, pl_module: LightningModule, first: Batch | None) -> None:
        """At the first batch and no sooner: other epoch-start hooks may swap in averaged weights."""
        if self._has_started:
            return
        self._has_started = True
        # Each rank has its own BatchNorm statistics until DDP's next forward, which comes after ours.
        if isinstance(trainer.model, DistributedDataParallel):
            sync_buffers(trainer.model)
        self.evaluator.start(pl_module, runtime_of(trainer, pl_module), len(self.repeats), first)


class EvaluationCallback(Callback, StandaloneCallback, ABC, Generic[E]):
    """Drives an evaluator over each validation or test run, for Trainers of either Lightning package."""

    def __init__(self, layers: Sequence[Layer], max_batches: int | None, log_figures: bool, prog_bar: bool) -> None:
        self.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        self.log_figures, self.prog_bar = log_figures, prog_bar
        self._layers = layers
        self._run: Run[E] | None = None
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

    def _update(self, trainer: Trainer, evaluator: E, loader: int, batch: Batch, real: slice) -> None:
        """``real`` selects the rows that the sampler did not repeat."""
        evaluator.update(batch, loader, real)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "predict":
            check_strategy(type(self).__name__, trainer)
            # Names outlive the wrapping of modules, and serve for another instance of the model.
            self._layers = layer_names(pl_module, self._layers)
            check_keys([key for callback in callbacks_of(trainer) for key in callback.log_keys(pl_module)])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._layers:  # now, and not after a first epoch without a sanity check
            find_layers(pl_module, self._layers)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = loaders_of(type(self).__name__, trainer, pl_module)
        self._run = Run(self._new_evaluator(len(loaders)), loaders)

    # Before the step, which may change the batch or fill the model's caches with inference tensors.
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        run = self._run
        assert run is not None
        # Counted here: after a resume within a run, `batch_idx` goes on while the loader starts again.
        number = run.batches_seen[dataloader_idx]
        run.batches_seen[dataloader_idx] += 1
        if self.max_batches is not None and number >= self.max_batches:
            return
        with torch.inference_mode(False), torch.no_grad():
            read = run.evaluator.read(batch)
            run.ensure_started(trainer, pl_module, read)
            real = run.repeats[dataloader_idx].real_rows(number, read.size)
            if read.size is None or len(range(read.size)[real]) or is_sharded(pl_module):
                self._update(trainer, run.evaluator, dataloader_idx, read, real)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        assert run is not None
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may rightly have no sample
            for callback in callbacks_of(trainer):  # a rank without batches joins the others' collectives, in order
                if callback._run is not None:
                    callback._run.ensure_started(trainer, pl_module, None)
            for loader in range(len(run.repeats)):
                self._log(trainer, pl_module, run, loader)
        self._run = None

    def _log(self, trainer: Trainer, pl_module: LightningModule, run: Run[E], loader: int) -> None:
        stage = "test" if trainer.testing else "val"
        suffix = f"/dataloader_idx_{loader}" if len(run.repeats) > 1 else ""
        for key, value in self._results(trainer, run.evaluator, loader):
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
