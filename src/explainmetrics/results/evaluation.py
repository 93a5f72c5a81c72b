"""The table of explainers by metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from explainmetrics.core.checks import check_choice, distinct
from explainmetrics.core.tables import format_notes, format_table
from explainmetrics.core.types import FilePath
from explainmetrics.data.keys import Keys
from explainmetrics.model.description import Description, DescriptionRow
from explainmetrics.plots.intervals import Panel, plot_intervals
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment, page
from explainmetrics.results.comparison import ModelComparison
from explainmetrics.results.presenting import example_sections, main_table, overview, questions
from explainmetrics.results.rows import RANDOM, EvaluationRow, Summary
from explainmetrics.results.sample_records import MetricFacts, SampleRecords
from explainmetrics.results.slices import Slices
from explainmetrics.results.statistics import Difference, paired_difference

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MOST_CLASSES = 1000  # on a page, unless they are asked for: a language model has many more


class Evaluation:
    """What :func:`evaluate` found. It prints as a table.

    Attributes:
        scores: By explainer and then by metric, a ``(N,)`` tensor in the data's order. A sample without a score is NaN.
        rows: An :class:`EvaluationRow` per explainer and metric.
        chance: The same for the displaced maps, where they were scored.
        groups: Each sample's source, or None if the samples count as independent.
        notes: The cause of each NaN, and anything else that limits the result.
        facts: What was concluded about the model, as :func:`describe` gives it.
        positions: ``(N,)``, each sample's index in the data.
        labels: ``(N,)`` classes or a regression's values, ``(N, n_classes)`` findings, or None.
        targets: ``(N,)``, the class that was explained.
        entries: By key, the batches' other entries that have one number or short text per sample, such as an id.
        settings: What the scores depend on, in plain values.
    """

    def __init__(
        self,
        scores: Mapping[str, Mapping[str, Tensor]],
        labelled: Tensor,
        metrics: Mapping[str, MetricFacts],
        alpha: float,
        facts: Iterable[DescriptionRow] | None = None,
        **records: Any,
    ) -> None:
        self.scores = {explainer: dict(by_metric) for explainer, by_metric in scores.items()}
        self.facts, self.alpha, self._metrics = Description(facts or ()), alpha, dict(metrics)
        self.sheet = sheet = SampleRecords(self.scores, labelled, self._metrics, alpha, self.facts.rows, **records)
        self.chance, self.groups, self.entries, self.settings = (
            sheet.chance,
            sheet.groups,
            sheet.entries,
            sheet.settings,
        )
        self.positions, self.labels, self.targets = sheet.positions, sheet.labels, sheet.targets
        self._summary = Summary(sheet)
        self.rows, self.notes = self._summary.rows, self._summary.notes

    def by(self, key: str | int | Keys) -> "Slices[Evaluation]":
        """The result for each class, finding or value of an attribute, with intervals that hold together.

        Args:
            key: ``"label"``, ``"target"`` for the explained class, ``"group"``, the key or index of an entry of the
                batches, or a value for each sample of the data. A sample with several findings counts for each.
        """
        name = getattr(key, "name", None)  # a Series has one
        return Slices(self.sheet, key, name if isinstance(name, str) else None, Evaluation)

    def against(self, other: "Evaluation", *, check_inputs: bool = True) -> ModelComparison:
        """This model's scores less another's, paired by sample and by group.

        Both results must have the same data and settings. With ``check_inputs=False``, the inputs may differ, as
        they do where each model has its own tokenizer or preprocessing.
        """
        return ModelComparison(self.sheet, other.sheet, check_inputs=check_inputs)

    def save(self, path: FilePath) -> None:
        """Write it all as JSON. If that fails, a file that was at the path stays as it was."""
        self.sheet.save(path)

    @classmethod
    def load(cls, path: FilePath) -> "Evaluation":
        """Read what :meth:`save` wrote, or the ``resume`` file of a run that has finished."""
        sheet = SampleRecords.load(path)
        if not sheet.is_finished:
            raise ValueError(
                f"{path} holds only {len(sheet):,} samples of a run. Finish it with `resume={str(path)!r}`."
            )
        return cls(**vars(sheet))

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """A ``table`` with directions, intervals and the best in bold, which needs no package.

        ``caption`` is plain text, and goes before the sentences that explain the table.
        """
        return latex_table(main_table(self.sheet, self.rows), caption, label)

    def to_html(
        self,
        path: FilePath | None = None,
        *,
        by: str | int | Keys | Slices[Any] | None = None,
        title: str = "Explanations evaluated",
    ) -> str:
        """One page that needs no other file, for a reader who does not code. It is also written to ``path``.

        It has the slices by class or finding, and those of ``by`` too.
        """
        further = [] if by is None else [by]
        return page(title, self._sections([x if isinstance(x, Slices) else self.by(x) for x in further]), path)

    def _repr_html_(self) -> str:
        return fragment(self._sections([]))

    def _sections(self, slices: Sequence[Slices[Any]]) -> list[Section]:
        labels, is_asked = self.labels, any(x.name == "label" for x in slices)
        if labels is not None and not labels.is_floating_point() and not is_asked:
            slices = [self.by("label"), *slices] if len(labels.unique()) <= _MOST_CLASSES else slices
        return [
            overview(self.sheet, self.rows),
            questions(self.sheet),
            *(x.section() for x in slices if len(x) > 1),
            *example_sections(self.sheet),
            *self.facts.sections(self.notes),
        ]

    def compare(self, first: str, second: str, metric: str) -> Difference:
        """The ``difference`` of two explainers' mean scores, with ``low``, ``high`` and a two-sided ``p_value``.

        It is a paired t-test over the samples or groups, and is not corrected for any other comparisons that you make.
        """
        check_choice("first", first, list(self.scores))
        check_choice("second", second, list(self.scores))
        check_choice("metric", metric, list(self._metrics))
        (ours, theirs), sources = self._summary.counted(metric, self.scores[first][metric], self.scores[second][metric])
        return paired_difference(ours, theirs, self.alpha, sources)

    def to_dicts(self) -> list[dict[str, str | int | float | None]]:
        """The rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def means(self) -> dict[str, float]:
        """Each mean under ``"{explainer}/{metric}"``, for a logger."""
        keys = distinct(f"{row.explainer}/{row.metric}" for row in self.rows)
        return {key: row.mean for key, row in zip(keys, self.rows, strict=True)}

    def __repr__(self) -> str:
        table = [["metric", "explainer", "mean", "low", "high", "chance", "samples", "beats_random"]]
        for metric in self._metrics:
            for number, row in enumerate(self._rows_of(metric)):
                numbers = ["-" if math.isnan(x) else f"{x:#.4g}" for x in (row.mean, row.low, row.high, row.chance)]
                verdict = {True: "yes", False: "no", None: "-"}[row.beats_random]
                table.append(
                    [
                        "" if number else self._metrics[metric].title(metric),
                        row.explainer,
                        *numbers,
                        str(row.num_samples),
                        verdict,
                    ]
                )
        return "\n".join([*format_table(table, text_columns=2), *format_notes(self.notes)])

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None) -> tuple["Figure", list["Axes"]]:
        """A panel per metric with each explainer's interval and chance, and the random explainer as a band.

        Returns the figure and its panels. To draw on your own, pass an ``ax`` for each metric.
        """
        panels = []
        for metric in self._metrics:
            rows = self._rows_of(metric)
            figures = np.array([[row.mean, row.low, row.high, row.chance] for row in rows])
            panels.append(Panel(metric, self._metrics[metric].direction, figures, [row.beats_random for row in rows]))
        names = list(self.scores)
        return plot_intervals(panels, names, names.index(RANDOM) if RANDOM in names else None, 1 - self.alpha, ax)

    def _rows_of(self, metric: str) -> list[EvaluationRow]:
        return [row for row in self.rows if row.metric == metric]
