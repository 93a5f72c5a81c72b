"""TCAV at every validation run."""

from collections.abc import Iterator, Sequence
from itertools import product, repeat
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.concepts.cavs import check_version
from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.options import Study, StudyOptions
from explainmetrics.concepts.study.report import MOST_BARS, TCAVReport, TCAVRow
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Examples, Layers
from explainmetrics.model.layers import layer_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_VERSION = 2  # format 1 lacks the rows' last three fields, which have defaults
# Every row, none but the counts of findings, or the rows of some (target, concept) pairs.
LoggedRows = Literal["all", "summary"] | Sequence[tuple[int | str, str]]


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
        batch_size: The most samples in one of our passes. By default a loader's batches stay whole, and other
            examples go in 32s.
        max_samples: Score only a random subset of each loader, which is the same in every run and on any ranks.
        max_batches: Score only the first so many batches of each loader, on each rank.
        log_figures: Send the report's plot to the Trainer's loggers.
        prog_bar: Show the logged values in the progress bar.

    :func:`~explainmetrics.run_tcav` describes the options of the method, such as ``solver``, ``pool`` and ``task``.

    Attributes:
        reports: The last run's report for each loader. Checkpoints keep their rows and notes.
    """

    @takes_options_of(StudyOptions, EvaluationCallback.__init__)
    def __init__(
        self,
        layer: Layers,
        concepts: Concepts | None = None,
        negatives: Examples | Concept | None = None,
        *,
        name: str = "tcav",
        log_rows: LoggedRows = "all",
        **options: Any,
    ) -> None:
        self._study = Study(layer, concepts, negatives, StudyOptions.taken_from(options))
        super().__init__(self._study.layers, **options)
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
        report = evaluator.compute(loader, warns=trainer.is_global_zero and not trainer.sanity_checking)
        if not trainer.sanity_checking:  # its few batches miss most classes
            self.reports = [*self.reports[:loader], report]
        return (
            (entry.key, entry.value(report)) for entry in entries(self.name, self._layers, self._study, self.log_rows)
        )

    def _figures(self, trainer: Trainer, evaluator: TCAVEvaluator, loader: int) -> Iterator[tuple[str, "Figure"]]:
        if trainer.is_global_zero:
            report = self.reports[loader]
            yield f"{self.name}_scores", report.plot("bars" if len(report.rows) <= MOST_BARS else "heatmap")[0]


class Entry(NamedTuple):
    """A key, with the field that it logs: of one row, or summed over several."""

    key: str
    field: str
    rows: range

    def value(self, report: TCAVReport) -> float:
        return float(sum(getattr(report.rows[row], self.field) for row in self.rows))


def check_logged_rows(logged: LoggedRows, study: Study) -> None:
    if logged == "summary" and study.concepts is None:
        raise ValueError("Fixed `cavs` have no test, and so no summary of findings. Choose `log_rows` by name.")
    if logged not in ("all", "summary"):
        targets, concepts = set(map(str, study.targets)), {name for names in study.names for name in names}
        for pair in logged:
            if isinstance(pair, str) or len(pair) != 2 or str(pair[0]) not in targets or str(pair[1]) not in concepts:
                raise ValueError(
                    f"`log_rows` must be 'all', 'summary', or pairs of one of the targets and one of the concepts; "
                    f"got {logged if isinstance(logged, str) else pair!r}."
                )


def entries(name: str, layers: Sequence[object], study: Study, logged: LoggedRows) -> Iterator[Entry]:
    fields = {name: "score"}
    if study.concepts is not None:
        fields |= {f"{name}_p": "p_adjusted", f"{name}_specific": "specific"}
        fields |= {f"{name}_impact": "impact"} if study.options.impact else {}
    accuracy = "cav_accuracy" if name == "tcav" else f"{name}_cav_accuracy"
    chosen = set() if isinstance(logged, str) else {(str(target), str(concept)) for target, concept in logged}
    start = 0
    for layer, concepts in zip(layers, study.names, strict=True):
        rows = range(start, start := start + len(study.targets) * len(concepts))
        if logged == "summary":
            yield from (Entry(f"{name}_summary/{layer}/{field}", field, rows) for field in ("significant", "specific"))
        with_accuracy = set()
        for row, (target, concept) in zip(rows, product(study.targets, concepts), strict=True):
            if logged == "all" or (str(target), concept) in chosen:
                for prefix, field in fields.items():
                    yield Entry(f"{prefix}/{layer}/{target}/{concept}", field, range(row, row + 1))
                if study.concepts is not None and concept not in with_accuracy:
                    with_accuracy.add(concept)
                    yield Entry(f"{accuracy}/{layer}/{concept}", "accuracy", range(row, row + 1))
