"""TCAV at every validation run."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.callbacks.tcav_keys import LoggedRows, check_logged_rows, entries
from explainmetrics.concepts.cavs import check_version
from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts
from explainmetrics.concepts.examples.images import Transform
from explainmetrics.concepts.fitting.solvers import Solver
from explainmetrics.concepts.pooling import Pool, Pooling
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.options import GivenCAVs, StudyOptions, Test
from explainmetrics.concepts.study.report import MOST_BARS, TCAVReport, TCAVRow
from explainmetrics.core.types import Examples, Forward, Layers, MaskOf, NanStrategy, Unpack
from explainmetrics.model.layers import layer_names
from explainmetrics.model.task import Activation, TaskOption

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_VERSION = 2  # format 1 lacks the rows' last three fields, which have defaults


class TCAVCallback(EvaluationCallback[TCAVEvaluator]):
    """Runs the study of :func:`~explainmetrics.run_tcav` on the current weights, at every validation or test run.

    It logs ``val/tcav/{layer}/{target}/{concept}``. With ``concepts`` it refits the CAVs each time, and
    also logs the same under ``val/tcav_p`` and ``val/tcav_specific``, and ``val/cav_accuracy/{layer}/{concept}``.

    Args:
        layer: A submodule's name, the submodule, or a list of them.
        concepts: A folder with a sub-folder of images per concept, or a mapping of name to examples. Those are a
            tensor of model inputs, a tuple or dict of tensors, a ``Dataset``, a ``DataLoader``, a folder or list of
            images, a ``.pt`` or ``.npy`` file, or a :class:`~explainmetrics.Concept`.
        negatives: Examples that differ from a concept's only by the concept.
        cavs: Fixed vectors or their file, to score in place of ``concepts``.
        targets: Class indices, or a mapping of name to index. ``None`` is for a single output.
        name: Replaces ``tcav`` in the keys and goes before ``cav_accuracy``, to tell two callbacks apart.
        log_rows: ``"all"``; ``"summary"`` for only the numbers of significant and of specific rows; or the
            ``(target, concept)`` pairs to log. The report always has every row.
        every_n_epochs: In ``fit``, measure only in every n-th epoch. In the others, nothing goes to the loggers,
            and monitors see NaN.
        batch_size: The most samples in one of our passes. By default, evaluated batches stay whole, and examples
            that are not in a ``DataLoader`` go in batches of 32.
        max_batches: Score only this many batches of each loader, on each rank.
        log_figures: Send the report's plot to the Trainer's loggers.
        prog_bar: Show the logged values in the progress bar.

    :func:`~explainmetrics.run_tcav` describes the options of the method, from ``solver`` to ``activation``.

    Attributes:
        reports: The last run's report for each loader. Checkpoints keep their rows and notes.
    """

    def __init__(
        self,
        layer: Layers,
        concepts: Concepts | None = None,
        negatives: Examples | Concept | None = None,
        *,
        cavs: GivenCAVs | None = None,
        targets: Sequence[int] | Mapping[str, int] | int | None = None,
        solver: Solver = "pattern",
        num_runs: int = 20,
        test: Test = "permutation",
        alpha: float = 0.05,
        pool: Pool = None,
        forward: Forward | None = None,
        unpack: Unpack | None = None,
        seed: int = 0,
        mask: MaskOf | None = None,
        channel_dim: int | Literal["auto"] = "auto",
        ignore_special_tokens: bool = False,
        batch_size: int | None = None,
        nan_strategy: NanStrategy = "propagate",
        check_cavs: bool = True,
        check_scale: bool = True,
        transform: Transform | None = None,
        impact: bool = False,
        activation: Activation = "auto",
        task: TaskOption = "auto",
        name: str = "tcav",
        log_rows: LoggedRows = "all",
        every_n_epochs: int = 1,
        max_batches: int | None = None,
        log_figures: bool = False,
        prog_bar: bool = False,
    ) -> None:
        self._study = StudyOptions(
            layer,
            concepts,
            negatives,
            cavs=cavs,
            targets=targets,
            solver=solver,
            num_runs=num_runs,
            test=test,
            alpha=alpha,
            pooling=Pooling(pool, channel_dim, ignore_special_tokens),
            mask=mask,
            forward=forward,
            unpack=unpack,
            batch_size=batch_size,
            nan_strategy=nan_strategy,
            seed=seed,
            check_cavs=check_cavs,
            check_scale=check_scale,
            transform=transform,
            impact=impact,
            activation=activation,
            task=task,
        )
        super().__init__(
            self._study.layers,
            every_n_epochs=every_n_epochs,
            max_batches=max_batches,
            log_figures=log_figures,
            prog_bar=prog_bar,
        )
        check_logged_rows(log_rows, self._study)
        self.name, self.log_rows = name, log_rows
        self.reports: list[TCAVReport] = []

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
        options = (solver, study.test, study.pooling.pool, study.num_runs, study.seed)
        return f"TCAVCallback{(self.name, layers, study.targets, study.names, *options)!r}"

    def state_dict(self) -> dict[str, object]:
        reports = [{"rows": report.to_dicts(), "notes": list(report.notes)} for report in self.reports]
        return {"version": STATE_VERSION, "reports": reports}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "a TCAVCallback's state", STATE_VERSION)
        self.reports = [
            TCAVReport([TCAVRow(**row) for row in report["rows"]], report["notes"]) for report in state_dict["reports"]
        ]

    def log_keys(self, pl_module: LightningModule) -> list[str]:
        return [
            entry.key for entry in entries(self.name, layer_names(pl_module, self._layers), self._study, self.log_rows)
        ]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._study.check_origins(pl_module, self._layers)

    def _new_evaluator(self, trainer: Trainer, loaders: int) -> TCAVEvaluator:
        return TCAVEvaluator(self._study, self._layers)

    def _results(self, trainer: Trainer, evaluator: TCAVEvaluator, loader: int) -> Iterator[tuple[str, float]]:
        report = evaluator.compute(loader)
        if not trainer.sanity_checking:  # its few batches miss most classes
            self.reports = [*self.reports[:loader], report]
            if report.notes and trainer.is_global_zero:
                warnings.warn(" ".join(report.notes[:10]), stacklevel=2)
        return (
            (entry.key, entry.value(report)) for entry in entries(self.name, self._layers, self._study, self.log_rows)
        )

    def _figures(self, trainer: Trainer, evaluator: TCAVEvaluator, loader: int) -> Iterator[tuple[str, "Figure"]]:
        if trainer.is_global_zero:
            report = self.reports[loader]
            yield f"{self.name}_scores", report.plot("bars" if len(report.rows) <= MOST_BARS else "heatmap")[0]
