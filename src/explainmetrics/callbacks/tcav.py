"""TCAV at every validation run."""

from itertools import repeat
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.logged import LoggedStudy
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.core.files import check_version

STATE_VERSION = 2  # format 1 lacks the rows' last three fields, which have defaults


class TCAVCallback(LoggedStudy, EvaluationCallback[TCAVEvaluator]):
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
        module: The name of the submodule that is the model, if the step calls several.
        output: The part of the model's result to follow: a key, an attribute's name, an index, or a function of it.
        every_n_epochs: In ``fit``, measure only in every n-th epoch. In the others, nothing goes to the loggers,
            and monitors see NaN.
        batch_size: The most samples in one of our passes. By default a loader's batches are cut only to fit into
            memory, and other examples go in 32s.
        max_samples: Score only a random subset of each loader, which is the same in every run and on any ranks.
        max_batches: Score only the first so many batches of each loader, on each rank.
        log_figures: Send the report's plot to the Trainer's loggers.
        prog_bar: Show the logged values in the progress bar.
        strict: Raise if it fails during training, instead of logging NaN with a warning.

    :func:`~explainmetrics.run_tcav` describes the options of the method, such as ``solver``, ``pool`` and ``task``.

    Attributes:
        reports: The last run's report for each loader. Checkpoints keep their rows and notes.
    """

    @property
    def state_key(self) -> str:
        # A module has no name until `setup`, which comes before any checkpoint is read or written.
        layers = [layer if isinstance(layer, str) else id(layer) for layer in self._layers]
        study = self._study
        solver = study.options.solver if isinstance(study.options.solver, str) else type(study.options.solver).__name__
        options = (solver, study.options.test, study.pooling.pool, study.options.num_runs, study.options.seed)
        return f"TCAVCallback{(self.name, layers, study.targets, study.names, *options)!r}"

    def state_dict(self) -> dict[str, object]:
        reports = []
        for report in self.reports:  # the intervals stand beside the rows, whose fields the format fixes
            rows = report.to_dicts()
            intervals = [{name: row.pop(name) for name in ("impact_low", "impact_high")} for row in rows]
            reports.append({"rows": rows, "notes": list(report.notes), "intervals": intervals})
        return {"version": STATE_VERSION, "reports": reports}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "a TCAVCallback's state", STATE_VERSION)
        self.reports = []
        for report in state_dict["reports"]:
            rows = zip(report["rows"], report.get("intervals", repeat({})), strict=False)
            self.reports.append(TCAVReport([TCAVRow(**row, **interval) for row, interval in rows], report["notes"]))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._study.check_origins(pl_module, self._layers)
