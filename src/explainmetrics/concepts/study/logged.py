"""What a TCAV callback computes and logs in each run, independent of the Trainer."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import nn
from typing_extensions import TypeAliasType, Unpack

from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts
from explainmetrics.concepts.study.evaluator import TCAVEvaluator
from explainmetrics.concepts.study.fixed_cavs import FIXED_CAVS_WARNING, trainable_layers_by_structure
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.options import Study, StudyKwargs, StudyOptions
from explainmetrics.concepts.study.report import MOST_BARS, TCAVReport
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Examples, Layers
from explainmetrics.evaluation.logged import Logged, LoggingKwargs, Moment
from explainmetrics.model.layers import layer_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Log every row, only the counts of significant and specific rows, or the rows of some (target, concept) pairs.
LoggedRows = TypeAliasType("LoggedRows", Literal["all", "summary"] | Sequence[tuple[int | str, str]])


class TCAVCallbackKwargs(StudyKwargs, LoggingKwargs, total=False):
    """The keyword arguments of ``TCAVCallback``."""


class LoggedStudy(Logged[TCAVEvaluator]):
    """The part of ``TCAVCallback`` that the Lightning and Hugging Face callbacks share."""

    @takes_options_of(StudyOptions, Logged.__init__)
    def __init__(
        self,
        layer: Layers,
        concepts: Concepts | None = None,
        negatives: Examples | Concept | None = None,
        *,
        name: str = "tcav",
        log_rows: LoggedRows = "all",
        **options: Unpack[TCAVCallbackKwargs],
    ) -> None:
        study_options, logging_kwargs = StudyOptions.split_off(options)
        self._study = Study(layer, concepts, negatives, study_options)
        super().__init__(self._study.layers, **logging_kwargs)
        self._check_forward(self._study.options.forward)
        check_logged_rows(log_rows, self._study)
        self.name, self.log_rows = name, log_rows
        self.reports: list[TCAVReport] = []
        self.history = TCAVHistory()
        self._watches_fixed_cavs = False

    @property
    def report(self) -> TCAVReport | None:
        """The last run's report for the first DataLoader.

        It is ``None`` before the first run, and in the parent process of ``ddp_spawn``.
        """
        return self.reports[0] if self.reports else None

    @property
    def state_key(self) -> str:
        """The key of the callback's state in a checkpoint."""
        # A module has no name until `setup`, which comes before any checkpoint is read or written.
        layers = [layer if isinstance(layer, str) else id(layer) for layer in self._layers]
        study = self._study
        solver = study.options.solver if isinstance(study.options.solver, str) else type(study.options.solver).__name__
        options = (solver, study.options.test, study.pooling.pool, study.options.num_runs, study.options.seed)
        return f"TCAVCallback{(self.name, layers, study.targets, study.names, *options)!r}"

    def log_keys(self, model: nn.Module) -> list[str]:
        return [entry.key for entry in entries(self.name, layer_names(model, self._layers), self._study, self.log_rows)]

    def new_evaluator(self, loaders: int, *, is_trial: bool) -> TCAVEvaluator:
        evaluator = TCAVEvaluator(self._study, self._layers)
        evaluator.detects_trainable_layers = self._watches_fixed_cavs
        return evaluator

    def prepare_for_training(self, model: nn.Module, *, warns: bool, is_frozen_later: bool = False) -> None:
        """With ``warns``, warn if fixed CAVs are at a layer that depends on trainable weights.

        It warns now if the model's structure shows that, and otherwise at a run, after a forward pass.
        """
        self._watches_fixed_cavs = bool(self._study.fixed) and warns
        if self._watches_fixed_cavs and not is_frozen_later:
            with suppress(ValueError):  # `configure_model` may create the layer later
                self._warn_of_training(trainable_layers_by_structure(model, layer_names(model, self._layers)))

    def _warn_of_training(self, layers: Sequence[str]) -> None:
        if layers and self._watches_fixed_cavs:
            self._watches_fixed_cavs = False
            warnings.warn(FIXED_CAVS_WARNING.format(layers[0]), stacklevel=2)

    def results(
        self, evaluator: TCAVEvaluator, loader: int, runtime: Runtime, *, is_trial: bool
    ) -> Iterator[tuple[str, float]]:
        report = evaluator.compute(loader, warns=runtime.rank == 0 and not is_trial)
        self._warn_of_training(evaluator.trained_layers)
        if not is_trial:  # a sanity check's few batches miss most classes
            self.reports = [*self.reports[:loader], report]
        for entry in entries(self.name, self._layers, self._study, self.log_rows):
            yield entry.key, entry.value(report)

    def reset_setup_checks(self) -> None:
        self._study.is_checked = False

    def remember(self, moment: Moment) -> None:
        logged = entries(self.name, self._layers, self._study, self.log_rows)
        indices = [entry.rows[0] for entry in logged if entry.field == "score"]
        for loader, report in enumerate(self.reports, moment.loader):
            self.history.add(moment._replace(loader=loader), [report.rows[index] for index in indices])
            if self.history.ends_at_step(moment.step):
                report.history = self.history.of_loader(loader)

    def withdraw(self) -> None:
        self.reports = []

    def figures(self, evaluator: TCAVEvaluator, loader: int, runtime: Runtime) -> Iterator[tuple[str, "Figure"]]:
        if runtime.rank == 0:
            report = self.reports[loader]
            yield f"{self.name}_scores", report.plot("bars" if len(report.rows) <= MOST_BARS else "heatmap")[0]
            if len(report.history) > 1:
                yield f"{self.name}_history", report.history.plot()[0]


class Entry(NamedTuple):
    """A logged key, and the report field that it logs: from one row, or summed over several."""

    key: str
    field: str
    rows: range

    def value(self, report: TCAVReport) -> float:
        return float(sum(getattr(report.rows[row], self.field) for row in self.rows))


def check_logged_rows(logged: LoggedRows, study: Study) -> None:
    """Raise if ``log_rows`` is not valid for this study."""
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
    """Yield an ``Entry`` for each key that the callback logs."""
    fields = {name: "score"}
    if study.concepts is not None:
        fields |= {f"{name}_effect": "effect", f"{name}_p": "p_adjusted", f"{name}_specific": "specific"}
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
