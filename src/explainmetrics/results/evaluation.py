"""``Evaluation``: the table of explainers by metrics that ``evaluate`` returns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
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
from explainmetrics.results.slice_values import Order, entry
from explainmetrics.results.slices import Slices
from explainmetrics.results.statistics import Difference, paired_difference

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MOST_CLASSES = 1000  # above this, as for a language model, a page has per-class slices only on request


class Evaluation:
    """The result of :func:`evaluate`. It prints as a table.

    Attributes:
        scores: By explainer and then by metric, a ``(N,)`` tensor in the data's order. A sample without a score is NaN.
        rows: An :class:`EvaluationRow` per explainer and metric.
        chance: Like ``scores``, for the displaced maps (attributions moved to the wrong positions), where scored.
        groups: Each sample's source, or None if the samples count as independent.
        notes: The cause of each NaN, and anything else that limits the result.
        facts: What was inferred about the model, as :func:`describe` returns it.
        positions: ``(N,)``, each sample's index in the data.
        labels: ``(N,)`` classes or regression targets, ``(N, n_classes)`` booleans for a multilabel task, or None.
        targets: ``(N,)``, the class that was explained.
        entries: By key, the batches' other entries that have one number or short text per sample, such as an id.
            :meth:`save` stores only those that you name.
        settings: The settings that the scores depend on, as JSON values.
    """

    def __init__(
        self,
        scores: Mapping[str, Mapping[str, Tensor]],
        labelled: Tensor,
        metrics: Mapping[str, MetricFacts],
        alpha: float,
        facts: Iterable[DescriptionRow] | None = None,
        **fields: Any,
    ) -> None:
        self.scores = {explainer: dict(by_metric) for explainer, by_metric in scores.items()}
        self.facts, self.alpha, self._metrics = Description(facts or ()), alpha, dict(metrics)
        self.sample_records = records = SampleRecords(
            self.scores, labelled, self._metrics, alpha, self.facts.rows, **fields
        )
        self.chance, self.groups, self.entries, self.settings = (
            records.chance,
            records.groups,
            records.entries,
            records.settings,
        )
        self.positions, self.labels, self.targets = records.positions, records.labels, records.targets
        self._summary = Summary(records)
        self.rows, self.notes = self._summary.rows, self._summary.notes

    def by(self, key: str | int | Keys, *, order: Order | None = None) -> "Slices[Evaluation]":
        """Split the result by class, label or attribute value, with simultaneous confidence intervals.

        Return :class:`Slices`, a mapping from each value to the :class:`Evaluation` of its samples.

        Args:
            key: ``"label"``, ``"target"`` for the explained class, ``"group"``, a DataFrame's column, the key or
                index of an entry of the batches, or a value for each sample of the data. A Series is matched to a
                DataFrame by its index. A multilabel sample counts for each of its labels.
            order: Whether the values follow the ``"data"`` or this ``"result"``. It is needed only where a sampler
                makes both possible.
        """
        check_choice("order", order, [None, "data", "result"])
        name = getattr(key, "name", None)  # a Series has one
        return Slices(self.sample_records, key, name if isinstance(name, str) else None, Evaluation, order)

    def against(
        self,
        other: "Evaluation",
        *,
        names: tuple[str, str] = ("the first model", "the second model"),
        check_inputs: bool = True,
    ) -> ModelComparison:
        """Return a :class:`ModelComparison` of this model's scores minus another's, paired by sample and by group.

        Both results must have the same data and settings. The explainers that both have are compared.

        Args:
            other: The other model's result.
            names: What pages and tables call this model and the other.
            check_inputs: With False, the inputs may differ, as they do where each model has its own tokenizer or
                preprocessing.
        """
        return ModelComparison(self.sample_records, other.sample_records, names, check_inputs=check_inputs)

    def save(self, path: FilePath, *, entries: str | Iterable[str | int] | None = None) -> None:
        """Write the result to a path or a URL as JSON. If that fails, an existing file is left intact.

        Args:
            path: Where to write it.
            entries: The batch entries or DataFrame columns to store, so that the loaded result can be sliced by them.
                By default none is stored, except for ``groups`` and those that a loaded result came with.
        """
        records = self.sample_records
        if entries is not None:
            named = {str(key): entry(records, str(key)) for key in ([entries] if isinstance(entries, str) else entries)}
            records = replace(records, entries=named, saved_entries=list(named))
        # A sample with few possible values could be recovered from its checksum or its fingerprints.
        replace(records.with_data_checksum(), checksums=None, fingerprints={}).save(path)

    @classmethod
    def load(cls, path: FilePath) -> "Evaluation":
        """Return the result that :meth:`save` wrote, or that the ``resume`` file of a finished run holds."""
        records = SampleRecords.load(path)
        if not records.is_finished:
            raise ValueError(
                f"{path} holds only {len(records):,} samples of a run. Finish it with `resume={str(path)!r}`."
            )
        return cls(**vars(records.with_data_checksum()))

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """Return a LaTeX ``table`` with each metric's direction, the intervals, and unbeaten explainers in bold.

        It needs no LaTeX package. ``caption`` is plain text, and goes before the sentences that explain the table.
        """
        return latex_table(main_table(self._summary), caption, label)

    def to_html(
        self,
        path: FilePath | None = None,
        *,
        by: str | int | Keys | Slices[Any] | None = None,
        title: str = "Explanations evaluated",
    ) -> str:
        """Return a self-contained HTML report for non-programmers, and write it to ``path`` if that is given.

        It includes the slices by class or label, and also those for ``by``.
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
            overview(self._summary),
            questions(self.sample_records),
            *(x.section() for x in slices if len(x) > 1),
            *example_sections(self.sample_records),
            *self.facts.sections(self.notes),
        ]

    def compare(self, first: str, second: str, metric: str) -> Difference:
        """Return the ``difference`` of two explainers' means, with ``low``, ``high`` and a two-sided ``p_value``.

        It is a paired t-test over the samples or groups, and is not corrected for any other comparisons that you make.
        """
        check_choice("first", first, list(self.scores))
        check_choice("second", second, list(self.scores))
        check_choice("metric", metric, list(self._metrics))
        (first_scores, second_scores), sources = self._summary.counted(
            metric, self.scores[first][metric], self.scores[second][metric]
        )
        return paired_difference(first_scores, second_scores, self.alpha, sources)

    def to_dicts(self) -> list[dict[str, str | int | float | None]]:
        """Return the rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def means(self) -> dict[str, float]:
        """Return each mean under the key ``"{explainer}/{metric}"``, for a logger."""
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
        return "\n".join([*self.facts.headline, *format_table(table, text_columns=2), *format_notes(self.notes)])

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None) -> tuple["Figure", list["Axes"]]:
        """Plot a panel per metric, with each explainer's interval and chance level, and ``"random"`` as a band.

        Return the figure and a list of its axes. To draw into your own figure, pass an ``ax`` for each metric.
        """
        panels = []
        for metric in self._metrics:
            rows = self._rows_of(metric)
            values = np.array([[row.mean, row.low, row.high, row.chance] for row in rows])
            panels.append(Panel(metric, self._metrics[metric].direction, values, [row.beats_random for row in rows]))
        names = list(self.scores)
        return plot_intervals(panels, names, names.index(RANDOM) if RANDOM in names else None, 1 - self.alpha, ax)

    def _rows_of(self, metric: str) -> list[EvaluationRow]:
        return [row for row in self.rows if row.metric == metric]
