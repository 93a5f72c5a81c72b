"""Splitting a result by class, label or attribute value."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from explainmetrics.core.checks import check_choice
from explainmetrics.core.tables import format_table
from explainmetrics.data.keys import Keys
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment
from explainmetrics.plots.tables import Cell, Table, estimate, number_format, percent
from explainmetrics.results.presenting import explainers_and_controls, has_maps, metric_titles
from explainmetrics.results.rows import EvaluationRow
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.slice_values import Order, rows_by_value

_MOST_SHOWN = 20


class _Result(Protocol):
    sample_records: SampleRecords
    rows: list[EvaluationRow]


R = TypeVar("R", bound=_Result)


class Slices(Mapping[Any, R]):
    """A mapping from each value to the :class:`Evaluation` of its samples.

    It prints as a table, with the worst slice marked. For one explainer and metric, the intervals and tests of all
    slices hold simultaneously with confidence ``1 - alpha`` (Bonferroni correction).
    """

    def __init__(
        self,
        sample_records: SampleRecords,
        key: str | int | Keys,
        name: str | None,
        make: Callable[..., R],
        order: Order | None = None,
    ) -> None:
        self._records, self.name = sample_records, name or (key if isinstance(key, str) else "slice")
        members = rows_by_value(sample_records, key, order)
        self._are_classes = isinstance(key, str) and key in ("label", "target")
        part = replace(sample_records, alpha=sample_records.alpha / max(1, len(members)), examples={})
        self._slices = {value: make(**vars(part.rows(rows))) for value, rows in members.items()}

    def __getitem__(self, value: object) -> R:
        return self._slices[value]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._slices)

    def __len__(self) -> int:
        return len(self._slices)

    def worst(self, explainer: str, metric: str) -> Any:
        """Return the value whose slice has the worst mean. Raise if several share it.

        Check its interval: a small slice may be worst by chance.
        """
        check_choice("explainer", explainer, list(self._records.scores))
        check_choice("metric", metric, list(self._records.metrics))
        if self._records.metrics[metric].higher_is_better is None:
            raise ValueError(
                f"Metric {metric!r} does not say whether higher or lower is better. Set its `higher_is_better`."
            )
        if not (ranked := self._ranked(explainer, metric)):
            raise ValueError(f"No slice has a score for explainer {explainer!r} under metric {metric!r}.")
        if len(ranked) > 1 and not self._marked(explainer, metric):
            raise ValueError(f"No slice is the worst: {ranked[0]!r} and {ranked[1]!r} have the same mean.")
        return ranked[0]

    def to_dicts(self) -> list[dict[str, object]]:
        """Return each slice's rows as plain dicts, with its value under ``"slice"``."""
        return [{"slice": value, **vars(row)} for value, result in self.items() for row in result.rows]

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """Return a LaTeX table per explainer, as one string. Only the first has the ``label``.

        The tables are formatted like that of :meth:`Evaluation.to_latex`.
        """
        return "\n".join(latex_table(x, caption, None if n else label) for n, x in enumerate(self.section().tables))

    def section(self) -> Section:
        """Return the page section for these slices, with a table per explainer."""
        return Section(f"By {self.name}", tables=[self._table(x) for x in explainers_and_controls(self._records)[0]])

    def _repr_html_(self) -> str:
        return fragment([self.section()])

    def __repr__(self) -> str:
        table = [["metric", "explainer", self.name, "mean", "low", "high", "samples", ""]]
        for metric, facts in self._records.metrics.items():
            for explainer in explainers_and_controls(self._records)[0]:
                worst = self._marked(explainer, metric)
                for number, value in enumerate(self._shown_values(explainer, [metric])):
                    row = self._row(value, explainer, metric)
                    numbers = ["-" if math.isnan(x) else f"{x:#.4g}" for x in (row.mean, row.low, row.high)]
                    names = ["", ""] if number else [facts.title(metric), explainer]
                    table.append(
                        [*names, self._title(value), *numbers, str(row.num_samples), "worst" * (value in worst)]
                    )
        return "\n".join([*(line.rstrip() for line in format_table(table, text_columns=3)), self._footnote()])

    def _table(self, explainer: str) -> Table:
        metrics, shown = self._records.metrics, self._shown_values(explainer, list(self._records.metrics))
        rows = [[Cell(self._title(x)), Cell(f"{int(self[x].sample_records.labelled.sum()):,}")] for x in shown]
        for metric in metrics:
            column = [self._row(value, explainer, metric) for value in shown]
            spec = number_format(row.mean for row in column)
            worst = self._marked(explainer, metric)
            for cells, value, row in zip(rows, shown, column, strict=True):
                cells.append(estimate(row.mean, row.low, row.high, spec)._replace(mark="*" * (value in worst)))
        subject = f"Mean scores of {explainer}" if has_maps(self._records) else "Mean effects"
        legend = " * marks the worst." * any(cell.mark for cells in rows for cell in cells)
        caption = f"{subject} by {self.name}.{legend} {self._footnote()}"
        return Table([Cell(self.name), Cell("Samples"), *metric_titles(self._records)], rows, caption)

    def _footnote(self) -> str:
        text = (
            f"The intervals of all {len(self):,} slices hold together with "
            f"{percent(1 - self._records.alpha)} confidence."
        )
        return text if len(self) <= _MOST_SHOWN else f"{text} Only the worst are shown."

    def _row(self, value: object, explainer: str, metric: str) -> EvaluationRow:
        return next(row for row in self[value].rows if (row.explainer, row.metric) == (explainer, metric))

    def _ranked(self, explainer: str, metric: str) -> list[object]:
        """Return the values whose slice has a mean, worst first."""
        means = {value: self._row(value, explainer, metric).mean for value in self}
        known = [value for value, mean in means.items() if not math.isnan(mean)]
        return sorted(known, key=means.__getitem__, reverse=self._records.metrics[metric].higher_is_better is False)

    def _marked(self, explainer: str, metric: str) -> list[object]:
        """Return the worst value in a list, which is empty if there is a tie or the metric has no direction."""
        ranked = self._ranked(explainer, metric)[:2]
        if len(ranked) < 2 or self._records.metrics[metric].higher_is_better is None:
            return []
        worst, second = (self._row(value, explainer, metric).mean for value in ranked)
        return [] if math.isclose(worst, second, rel_tol=1e-6, abs_tol=1e-12) else ranked[:1]

    def _shown_values(self, explainer: str, metrics: Sequence[str]) -> list[object]:
        """Return the values to display: all of them, or only the worst under each metric if there are many."""
        if len(self) <= _MOST_SHOWN:
            return list(self)
        worst = {
            x for metric in metrics for x in self._ranked(explainer, metric)[: max(1, _MOST_SHOWN // 2 // len(metrics))]
        }
        return [value for value in self if value in worst]

    def _title(self, value: Any) -> str:
        names = self._records.class_names
        if value is None:
            return "(missing)"
        return names[value] if self._are_classes and names is not None and value < len(names) else str(value)
