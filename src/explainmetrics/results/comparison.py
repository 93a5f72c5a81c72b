"""Comparing two models or checkpoints on the same samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from explainmetrics.core.tables import format_notes, format_table
from explainmetrics.core.types import FilePath
from explainmetrics.data.keys import numbered
from explainmetrics.model.description import Description
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment, page
from explainmetrics.plots.tables import Cell, Table, estimate, number_format, percent
from explainmetrics.results.findings import NamedResult, accuracy_section, edit_section, finding
from explainmetrics.results.presenting import explainers_and_controls, has_maps, header, main_table, questions
from explainmetrics.results.rows import Summary
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.settings import MODEL_SPECIFIC_SETTINGS, first_difference
from explainmetrics.results.statistics import holm, paired_difference

_NOT_COMPARABLE = (
    "The metric moves with a model's confidence, so a difference does not show that one is better explained."
)


@dataclass(frozen=True)
class ModelComparisonRow:
    """The difference between two models, for one explainer under one metric.

    Attributes:
        difference: The first model's mean score minus the second's. ``low`` and ``high`` bound it with confidence
            ``1 - alpha``.
        p_value: The p-value of the two-sided paired test, over the samples or their groups.
        p_adjusted: The p-value after Holm's correction over all rows.
        num_samples: The number of samples that have a score for both models.
        compares_across_models: False if the metric's value does not mean the same for two models.
    """

    explainer: str
    metric: str
    difference: float
    low: float
    high: float
    p_value: float
    p_adjusted: float
    num_samples: int
    compares_across_models: bool | None


class ModelComparison:
    """The result of :meth:`Evaluation.against`. It prints as a table.

    Attributes:
        rows: A :class:`ModelComparisonRow` per explainer and metric.
        notes: Caveats that limit the comparison.
    """

    def __init__(self, ours: SampleRecords, theirs: SampleRecords, names: Sequence[str], *, check_inputs: bool) -> None:
        if isinstance(names, str) or len(names) != 2:
            raise ValueError(f"`names` must be a pair, with this model's name and the other's, got {names!r}.")
        explainers = [explainers_and_controls(x)[0] for x in (ours, theirs)]
        if set(explainers[0]).isdisjoint(explainers[1]):
            raise ValueError(
                f"The results have no explainer in common: {explainers[0]} and {explainers[1]}. Name it alike."
            )
        unshared = (f"explainer {name!r}" for name in ours.scores.keys() ^ theirs.scores.keys())
        if difference := first_difference(ours.settings, theirs.settings, (*MODEL_SPECIFIC_SETTINGS, *unshared)):
            raise ValueError(f"The results differ in {difference}. Evaluate both models with the same settings.")
        tasks = {fact.conclusion for fact in (*ours.facts, *theirs.facts) if fact.name == "task"} - {"unknown"}
        if len(tasks) > 1 and tasks != {"binary", "multiclass"}:
            raise ValueError(f"The results differ in their task: {' and '.join(sorted(tasks))}. Pass both one `task`.")
        theirs = _align_samples(ours, theirs, check_inputs=check_inputs)
        self._first, self._second, self.notes = ours, theirs, _notes(ours, theirs)
        self._names = [str(name) for name in names]
        summary = Summary(replace(ours, scores={}, labelled=ours.labelled & theirs.labelled))
        pairs, differences, sizes = [(x, y) for x in ours.scores if x in theirs.scores for y in ours.metrics], [], []
        for explainer, metric in pairs:
            both, sources = summary.counted(metric, ours.scores[explainer][metric], theirs.scores[explainer][metric])
            test, (lowest, highest) = (
                paired_difference(both[0], both[1], ours.alpha, sources),
                ours.metrics[metric].range,
            )
            low, high = np.clip([test.low, test.high], lowest - highest, highest - lowest).tolist()
            differences.append(test._replace(low=low, high=high))
            sizes.append(int(np.isfinite(both).all(0).sum()))
        adjusted = holm(np.array([x.p_value for x in differences])).tolist()
        self.rows = [
            ModelComparisonRow(*pair, *difference, p, size, ours.metrics[pair[1]].compares_across_models)
            for pair, difference, p, size in zip(pairs, differences, adjusted, sizes, strict=True)
        ]

    def to_dicts(self) -> list[dict[str, object]]:
        """Return the rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """Return a LaTeX table like that of :meth:`Evaluation.to_latex`, with significant differences in bold."""
        return latex_table(self._table(), caption, label)

    def to_html(self, path: FilePath | None = None, *, title: str = "Two models compared") -> str:
        """Return a self-contained HTML page, and write it to ``path`` if that is given."""
        return page(title, self._sections(), path)

    def _repr_html_(self) -> str:
        return fragment(self._sections())

    def __repr__(self) -> str:
        table = [["metric", "explainer", "difference", "low", "high", "p_adjusted", "samples", ""]]
        for metric, facts in self._first.metrics.items():
            for number, row in enumerate(row for row in self.rows if row.metric == metric):
                numbers = [
                    "-" if math.isnan(x) else f"{x:#.4g}" for x in (row.difference, row.low, row.high, row.p_adjusted)
                ]
                remark = "does not compare across models" * (row.compares_across_models is False)
                table.append(
                    ["" if number else facts.title(metric), row.explainer, *numbers, str(row.num_samples), remark]
                )
        return "\n".join([*(line.rstrip() for line in format_table(table, text_columns=2)), *format_notes(self.notes)])

    def _sections(self) -> list[Section]:
        # The other model comes first, as `after.against(before)` reads from before to after.
        models = [NamedResult(self._names[1], Summary(self._second)), NamedResult(self._names[0], Summary(self._first))]
        explainers = explainers_and_controls(self._first)[0]
        findings = [
            finding(models, row.explainer, row.metric, differs=row.p_adjusted <= self._first.alpha)
            for row in self.rows
            if row.explainer in explainers and not math.isnan(row.difference)
        ]
        legend = (
            f"Each black line is a {percent(1 - self._first.alpha)} interval: the true mean is likely to lie there."
        )
        tables = [main_table(x.summary) for x in models]
        tables = [table._replace(caption=f"{x.name}: {table.caption}") for x, table in zip(models, tables, strict=True)]
        return [
            Section("Findings", [*(text for text, _ in findings), legend], bar_charts=[chart for _, chart in findings]),
            *accuracy_section(models),
            *edit_section(models),
            Section("The numbers", tables=[self._table(), *tables], is_folded=True),
            questions(self._first)._replace(is_folded=True),
            *Description().sections(self.notes),
        ]

    def _table(self) -> Table:
        rows: dict[str, list[Cell]] = {
            row.explainer: [Cell(row.explainer if has_maps(self._first) else "Difference")] for row in self.rows
        }
        for row in self.rows:
            spec = number_format(x.difference for x in self.rows if x.metric == row.metric)
            cell = estimate(row.difference, row.low, row.high, spec)
            mark = "†" * (row.compares_across_models is False)
            rows[row.explainer].append(cell._replace(is_bold=row.p_adjusted <= self._first.alpha, mark=mark))
        caption = (
            f"The mean score of {self._names[0]} less that of {self._names[1]}, with "
            f"{percent(1 - self._first.alpha)} intervals. Bold differences are significant after Holm's correction."
        )
        if any(row.compares_across_models is False for row in self.rows):
            caption += f" †: {_NOT_COMPARABLE}"
        return Table(header(self._first), list(rows.values()), caption)


def _align_samples(first: SampleRecords, second: SampleRecords, *, check_inputs: bool) -> SampleRecords:
    """Return ``second`` in the sample order of ``first``. Raise if the two are not from the same data."""
    if len(first) != len(second):
        raise ValueError(f"The results are from other data: they have {len(first)} and {len(second)} samples.")
    if first.positions is not None and second.positions is not None:
        second = second.rows(second.positions.argsort(stable=True)[first.positions.argsort(stable=True).argsort()])
    for name in ("positions", "labels"):
        first_values, second_values = getattr(first, name), getattr(second, name)
        if (
            first_values is not None
            and second_values is not None
            and not np.array_equal(first_values, second_values, equal_nan=True)
        ):
            raise ValueError(f"The results are from other data: the samples' {name} differ.")
    if check_inputs and _inputs_differ(first, second):
        raise ValueError(
            "The results are from other data, or from the same in another order. If the samples are the same, and "
            "each model has its own tokenizer or preprocessing, pass `check_inputs=False`."
        )
    if not np.array_equal(numbered(first.groups or ()), numbered(second.groups or ())):
        raise ValueError("The results differ in `groups`. Evaluate both models with the same ones.")
    return second


def _inputs_differ(first: SampleRecords, second: SampleRecords) -> bool:
    """Compare the samples' checksums, or else those of the whole data, which are all that a saved result has."""
    if first.checksums is not None and second.checksums is not None:
        return not np.array_equal(first.checksums, second.checksums)
    return None not in (first.data_checksum, second.data_checksum) and first.data_checksum != second.data_checksum


def _notes(first: SampleRecords, second: SampleRecords) -> list[str]:
    """Return the caveats for comparing these two results."""
    notes = [
        f"Metric {name!r}: {_NOT_COMPARABLE}" for name, x in first.metrics.items() if x.compares_across_models is False
    ]
    first_layers, second_layers = (x.settings.get("the layers", {}) for x in (first, second))
    if any(first_layers[name] != second_layers[name] for name in first_layers.keys() & second_layers.keys()):
        notes.append("The models were explained at different layers, and a map's size changes its scores.")
    if (
        first.targets is not None
        and second.targets is not None
        and (count := int((first.targets != second.targets).sum()))
    ):
        notes.append(f"For {count} of {len(first)} samples, the two models were explained for different classes.")
    return notes
