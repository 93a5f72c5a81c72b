"""Splitting a result by class, label or attribute value."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice
from explainmetrics.core.tables import format_table
from explainmetrics.data.keys import Keys, plain_key, read_keys
from explainmetrics.data.labels import IGNORED
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment
from explainmetrics.plots.tables import Cell, Table, estimate, number_format, percent
from explainmetrics.results.presenting import explainers_and_controls, metric_titles
from explainmetrics.results.rows import EvaluationRow
from explainmetrics.results.sample_records import SampleRecords

_MOST_SLICES, _MOST_SHOWN = 25_000, 20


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
        self, sample_records: SampleRecords, key: str | int | Keys, name: str | None, make: Callable[..., R]
    ) -> None:
        self._records, self.name = sample_records, name or (key if isinstance(key, str) else "slice")
        members = _rows_by_value(sample_records, key)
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
        """Return the value whose slice has the worst mean. Check its interval: a small slice may be worst by chance."""
        check_choice("explainer", explainer, list(self._records.scores))
        check_choice("metric", metric, list(self._records.metrics))
        if self._records.metrics[metric].higher_is_better is None:
            raise ValueError(
                f"Metric {metric!r} does not say whether higher or lower is better. Set its `higher_is_better`."
            )
        if not (ranked := self._ranked(explainer, metric)):
            raise ValueError(f"No slice has a score for explainer {explainer!r} under metric {metric!r}.")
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
                worst = self._ranked(explainer, metric)[: facts.higher_is_better is not None]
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
        for metric, facts in metrics.items():
            column = [self._row(value, explainer, metric) for value in shown]
            spec = number_format(row.mean for row in column)
            worst = self._ranked(explainer, metric)[: facts.higher_is_better is not None]
            for cells, value, row in zip(rows, shown, column, strict=True):
                cells.append(estimate(row.mean, row.low, row.high, spec)._replace(mark="*" * (value in worst)))
        caption = f"Mean scores of {explainer} by {self.name}. * marks the worst. {self._footnote()}"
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
        return names[value] if self._are_classes and names is not None and value < len(names) else str(value)


def _rows_by_value(records: SampleRecords, key: str | int | Keys) -> dict[object, Tensor]:
    """Return the row indices for each value, sorted by value if possible.

    A sample without a class to explain creates no slice.
    """
    labels = records.labels
    if isinstance(key, str) and key == "label" and labels is not None and labels.dtype == torch.bool:
        has_any = (labels & records.labelled[:, None]).any(0).nonzero()[:, 0].tolist()
        return {label: labels[:, label].nonzero()[:, 0] for label in has_any}
    values = _recorded_values(records, str(key)) if isinstance(key, str | int) else _given_values(records, key)
    rows: dict[Any, list[int]] = {}
    for row, (value, counts) in enumerate(zip(values, records.labelled.tolist(), strict=True)):
        if counts and value is not ...:
            rows.setdefault(value, []).append(row)
    is_continuous = any(isinstance(x, float) and not x.is_integer() for x in rows) and len(rows) > max(
        20, len(records) / 4
    )
    if is_continuous or len(rows) > _MOST_SLICES:
        raise ValueError(
            f"That would make {len(rows):,} slices of {len(records):,} samples. Put the values into bins first."
        )
    order = list(rows)
    with suppress(TypeError):
        order = sorted(rows, key=lambda value: (value is None, 0 if value is None else value))
    return {value: torch.tensor(rows[value]) for value in order}


def _recorded_values(records: SampleRecords, key: str) -> Sequence[object]:
    """Return each sample's recorded value for ``key``. ``...`` stands for a sample that is in no slice."""
    classes = {"label": records.labels, "target": records.targets}.get(key)
    if classes is not None and classes.ndim == 1:
        return [... if x == IGNORED else plain_key(x) for x in classes.tolist()]
    known = {**({} if records.groups is None else {"group": records.groups}), **records.entries}
    if key not in known:
        names = ", ".join(map(repr, [*["label"] * (records.labels is not None), "target", *known]))
        raise ValueError(f"The result has no {key!r} to slice by. It has {names}. Or pass a value for each sample.")
    return known[key]


def _given_values(records: SampleRecords, keys: Keys) -> Sequence[object]:
    """Return the user's value for each scored sample.

    As for ``groups``, the values are in the order of the data, of which only a part may have been scored.
    """
    values = read_keys(keys, "by")
    if not records.is_placed:
        raise ValueError(
            "The loader did not show which samples a batch held, as a `collate_fn` may sort them. Put the values into "
            "the batches and pass their key, or evaluate `list(loader)`."
        )
    if records.positions is not None and len(values) == records.data_size:
        return [values[position] for position in records.positions.tolist()]
    if len(values) != len(records):
        raise ValueError(f"Got {len(values)} values to slice by, for {records.data_size or len(records)} samples.")
    return values
