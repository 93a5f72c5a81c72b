"""The Lightning callback that runs TCAV in each validation or test run."""

from itertools import repeat
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.callbacks.keys import is_a
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.logged import LoggedStudy
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.core.files import check_version

STATE_VERSION = 2  # format 1 lacks the rows' last three fields, which have defaults


class TCAVCallback(LoggedStudy, EvaluationCallback[TCAVEvaluator]):
    """Runs the study of :func:`~explainmetrics.run_tcav` on the current weights, at every validation or test run.

    It logs ``val/tcav/{layer}/{target}/{concept}``. With ``concepts`` it refits the CAVs each time, and
    also logs the same under ``val/tcav_effect``, which is the curve to watch, ``val/tcav_p`` and
    ``val/tcav_specific``, and ``val/cav_accuracy/{layer}/{concept}``.

    Args:
        layer: A submodule's name, the submodule, or a list of them.
        concepts: A folder with a sub-folder of images per concept, or a mapping of name to examples. Those are a
            tensor of model inputs, a tuple or dict of tensors, texts, a ``Dataset`` or list of samples, a
            ``DataLoader``, a folder or list of images, a ``.pt`` or ``.npy`` file, or a
            :class:`~explainmetrics.Concept`.
        negatives: Examples that differ from a concept's only by the concept.
        cavs: Fixed concept activation vectors (CAVs) or their file, to score instead of ``concepts``.
        targets: Class indices, or a mapping of name to index. ``None`` is for a single output.
        name: Replaces ``tcav`` in the keys and goes before ``cav_accuracy``, to tell two callbacks apart.
        log_rows: ``"all"``; ``"summary"`` for only the numbers of significant and of specific rows; or the
            ``(target, concept)`` pairs to log. The report always has every row.
        module: The name of the submodule that is the model, if the step calls several.
        output: The part of the model's result to explain: a key, an attribute's name, an index, or a function of it.
        forward: An adapter such as ``Segmentation``, which wraps the step's call of the model. Or a function
            ``forward(pl_module, inputs)``, which is then explained instead of that call.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the step's loss or the first labels. In a regression, every sample counts for every target.
        every_n_epochs: In ``fit``, measure only in every n-th epoch. In the others, nothing goes to the loggers,
            and monitors see NaN.
        batch_size: The maximum number of samples in one of the callback's forward passes. By default a DataLoader's
            batches are split only to fit into memory, and other examples run in batches of 32.
        max_samples: Score only a random subset of each loader, which is the same in every run and on any ranks.
        max_batches: Score only this many batches from the start of each DataLoader, on each rank.
        log_figures: Send the plots of the report and of the history to the Trainer's loggers.
        prog_bar: Show the logged values in the progress bar.
        strict: Raise if the callback fails during training, instead of logging NaN with a warning.

    The options of the method, such as ``solver`` and ``pool``, are those of :func:`~explainmetrics.run_tcav`.

    Attributes:
        reports: The last run's report for each loader. Checkpoints keep their rows and notes.
        history: The logged rows of every run. It continues when training resumes from a checkpoint.
    """

    _is_fitting = True

    def state_dict(self) -> dict[str, object]:
        """Return the format's version, the last reports and the history, for a checkpoint."""
        reports = []
        for report in self.reports:  # the stored format fixes a row's fields, so intervals are stored separately
            rows = report.to_dicts()
            intervals = [{name: row.pop(name) for name in ("impact_low", "impact_high")} for row in rows]
            effects = [{name: row.pop(name) for name in ("effect_low", "effect_high")} for row in rows]
            reports.append({"rows": rows, "notes": list(report.notes), "intervals": intervals, "effects": effects})
        return {"version": STATE_VERSION, "reports": reports, "history": self.history.to_document()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the reports and the history. Outside ``fit``, an existing history is kept."""
        check_version(state_dict, "a TCAVCallback's state", STATE_VERSION)
        self.reports = []
        for report in state_dict["reports"]:
            parts = zip(
                report["rows"], *(report.get(name, repeat({})) for name in ("intervals", "effects")), strict=False
            )
            self.reports.append(TCAVReport([TCAVRow(**row, **a, **b) for row, a, b in parts], report["notes"]))
        if self._is_fitting or not self.history:  # testing the best checkpoint must not drop the later epochs
            stored = state_dict.get("history")
            self.history = TCAVHistory() if stored is None else TCAVHistory.from_document(stored)
        for loader, report in enumerate(self.reports):
            report.history = self.history.of_loader(loader)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_fitting = stage == "fit"
        freezes = any(is_a(callback, "BaseFinetuning") for callback in trainer.callbacks)  # type: ignore[attr-defined]
        self.prepare_for_training(pl_module, warns=self._is_fitting and trainer.is_global_zero, is_frozen_later=freezes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._study.check_origins(pl_module, self._layers)
