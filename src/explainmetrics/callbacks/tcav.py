"""TCAV at every validation run."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Literal

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.concepts.cavs import check_version
from explainmetrics.concepts.examples.pooling import Pool
from explainmetrics.concepts.study.evaluator import Evaluation, Stream
from explainmetrics.concepts.study.options import Study, Test
from explainmetrics.concepts.study.report import TCAVReport, TCAVRow
from explainmetrics.core.runtime import Host
from explainmetrics.metrics.base import NanStrategy
from explainmetrics.model.inputs import Batch, Forward, MaskOf, Unpack, read_batch
from explainmetrics.model.layers import Layers

STATE_VERSION = 1
_MAX_BARS = 40  # a larger report is drawn as a heat map


class TCAVCallback(EvaluationCallback):
    """Runs the study of :func:`~explainmetrics.run_tcav` on the current weights, at every validation or test run.

    It logs ``val/tcav/{layer}/{target}/{concept}``. With ``concepts`` it refits the CAVs each time, and
    also logs ``val/tcav_p/{layer}/{target}/{concept}`` and ``val/cav_accuracy/{layer}/{concept}``.

    Args:
        name: Replaces ``tcav`` in the keys and goes before ``cav_accuracy``, to tell two callbacks apart.
        max_batches: Score only this many batches of each loader, on each rank.
        log_figures: Send the report's plot to the Trainer's loggers.
        prog_bar: Show the logged values in the progress bar.

    The other arguments are those of :func:`~explainmetrics.run_tcav`.

    Attributes:
        reports: The last run's report for each loader. Checkpoints keep their rows and notes.
    """

    def __init__(
        self,
        layer: Layers,
        concepts: Mapping[str, Any] | None = None,
        negatives: Any = None,
        *,
        cavs: Any = None,
        targets: Sequence[int] | Mapping[str, int] | int | None = None,
        solver: Any = "pattern",
        num_runs: int = 20,
        test: Test = "permutation",
        alpha: float = 0.05,
        pool: Pool = None,
        forward: Forward | None = None,
        unpack: Unpack | None = None,
        seed: int = 0,
        mask: MaskOf | None = None,
        channel_dim: int | Literal["auto"] = "auto",
        batch_size: int = 32,
        nan_strategy: NanStrategy = "propagate",
        name: str = "tcav",
        max_batches: int | None = None,
        log_figures: bool = False,
        prog_bar: bool = False,
    ) -> None:
        self._study = Study(
            layer,
            concepts,
            negatives,
            cavs=cavs,
            targets=targets,
            solver=solver,
            num_runs=num_runs,
            test=test,
            alpha=alpha,
            pool=pool,
            channel_dim=channel_dim,
            mask=mask,
            forward=forward,
            unpack=unpack,
            batch_size=batch_size,
            nan_strategy=nan_strategy,
            seed=seed,
        )
        super().__init__(self._study.layers, max_batches, log_figures, prog_bar)
        self.name = name
        self.reports: list[TCAVReport] = []
        self._evaluation: Evaluation | None = None
        self._streams: list[Stream] = []

    @property
    def report(self) -> TCAVReport | None:
        """The last run's report, for the first loader; ``None`` before one, and in ``ddp_spawn``'s parent."""
        return self.reports[0] if self.reports else None

    @property
    def state_key(self) -> str:
        # A module has no name until `setup`, which comes before any checkpoint is read or written.
        layers = [layer if isinstance(layer, str) else id(layer) for layer in self._layers]
        study = self._study
        solver = study.solver if isinstance(study.solver, str) else type(study.solver).__name__
        options = (solver, study.test, study.pool, study.num_runs, study.seed)
        return f"TCAVCallback{(self.name, layers, study.targets, study.names, *options)!r}"

    def state_dict(self) -> dict[str, Any]:
        reports = [{"rows": report.to_dicts(), "notes": list(report.notes)} for report in self.reports]
        return {"version": STATE_VERSION, "reports": reports}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "a TCAVCallback's state", STATE_VERSION)
        self.reports = [
            TCAVReport([TCAVRow(**row) for row in report["rows"]], report["notes"]) for report in state_dict["reports"]
        ]

    def _entries(self) -> Iterator[tuple[str, int, str]]:
        """Each key, with the report's row and field that it logs."""
        study, row = self._study, 0
        accuracy = "cav_accuracy" if self.name == "tcav" else f"{self.name}_cav_accuracy"
        for layer, concepts in zip(self._layers, study.names, strict=True):
            for number, target in enumerate(study.targets):
                for concept in concepts:
                    yield f"{self.name}/{layer}/{target}/{concept}", row, "score"
                    if study.sets:
                        yield f"{self.name}_p/{layer}/{target}/{concept}", row, "p_adjusted"
                    if study.sets and number == 0:
                        yield f"{accuracy}/{layer}/{concept}", row, "accuracy"
                    row += 1

    def _keys(self) -> list[str]:
        return [key for key, _, _ in self._entries()]

    def _start(self, trainer: Any, pl_module: Any, loaders: int) -> None:
        def prepare(batch: Any) -> Any:
            batch = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
            return trainer.strategy.batch_to_device(batch)

        hooks = product((pl_module, trainer.datamodule), ("on_before_batch_transfer", "on_after_batch_transfer"))
        host = Host(
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            local_size=trainer.num_devices,
            precision=trainer.precision_plugin.forward_context,
            prepare=prepare,
            transforms=any(x is not None and getattr(x, hook).__qualname__ != f"DataHooks.{hook}" for x, hook in hooks),
            idle=not any(self._seen),
        )
        self._evaluation = Evaluation(self._study, pl_module, host)
        self._streams = [self._evaluation.stream() for _ in range(loaders)]

    def _read(self, batch: Any) -> Batch:
        return read_batch(batch, self._study.unpack, self._study.mask)

    def _update(self, trainer: Any, pl_module: Any, loader: int, batch: Batch, real: slice) -> None:
        assert self._evaluation is not None
        self._evaluation.update(self._streams[loader], batch, real)

    def _results(self, trainer: Any, loader: int) -> Iterator[tuple[str, float]]:
        assert self._evaluation is not None
        report = self._evaluation.report(self._streams[loader])
        if not trainer.sanity_checking:  # its few batches miss most classes
            self.reports = [*self.reports[:loader], report]
            if report.notes and trainer.is_global_zero:
                warnings.warn(" ".join(report.notes), stacklevel=2)
        return ((key, getattr(report.rows[row], field)) for key, row, field in self._entries())

    def _figures(self, trainer: Any, loader: int) -> Iterator[tuple[str, Any]]:
        if trainer.is_global_zero:
            report = self.reports[loader]
            yield (f"{self.name}_scores", report.plot("bars" if len(report.rows) <= _MAX_BARS else "heatmap")[0])

    def _release(self) -> None:
        self._evaluation, self._streams = None, []
