"""The table of explainers by metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from explainmetrics.core.checks import check_choice, distinct
from explainmetrics.core.keys import numbered
from explainmetrics.core.tables import format_notes, format_table
from explainmetrics.evaluation.statistics import Difference, Sources, Values, holm, mean_interval, paired_difference
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.description import Description
from explainmetrics.plots.intervals import Panel, plot_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RANDOM = "random"
_ROUNDING = 1e-6  # of a float32 sum in another order


@dataclass(frozen=True)
class EvaluationRow:
    """One explainer under one metric.

    Attributes:
        mean: The mean score. ``low`` and ``high`` bound it at the level ``1 - alpha``.
        num_samples: The number of samples behind it.
        beats_random: Whether it is better than its own maps displaced, by a one-sided paired test with Holm's
            correction over the explainer's metrics. ``None`` if that was not tested.
        p_adjusted: That test's corrected p-value.
        chance: The mean score of those displaced maps.
    """

    explainer: str
    metric: str
    mean: float
    low: float
    high: float
    num_samples: int
    beats_random: bool | None = None
    p_adjusted: float = math.nan
    chance: float = math.nan


class MetricFacts(NamedTuple):
    """What the table needs to know of a metric."""

    higher_is_better: bool | None
    lowest: float | None
    highest: float | None
    ignores_nan: bool
    tested_against_chance: bool | None = None
    nan_causes: str = ""

    @classmethod
    def of(cls, metric: SampleMetric) -> "MetricFacts":
        scale = metric.higher_is_better, metric.plot_lower_bound, metric.plot_upper_bound
        return cls(*scale, metric.nan_strategy == "ignore", metric.tested_against_chance, metric.nan_causes)


class Evaluation:
    """What :func:`evaluate` found. It prints as a table.

    Attributes:
        scores: By explainer and then by metric, a ``(N,)`` tensor in the data's order. A sample without a score is NaN.
        rows: An :class:`EvaluationRow` per explainer and metric.
        chance: The same for the displaced maps, where they were scored.
        groups: Each sample's source, or None if the samples count as independent.
        notes: The cause of each NaN, and anything else that limits the result.
        facts: What was concluded about the model, as :func:`describe` gives it.
    """

    def __init__(
        self,
        scores: Mapping[str, Mapping[str, Tensor]],
        labelled: Tensor,
        metrics: Mapping[str, MetricFacts],
        alpha: float,
        facts: Description | None = None,
        *,
        chance: Mapping[str, Mapping[str, Tensor]] | None = None,
        groups: Sequence[object] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.facts, self.groups, self.notes = facts or Description(), groups, list(notes)
        self.scores = {explainer: dict(by_metric) for explainer, by_metric in scores.items()}
        self.chance = {explainer: dict(by_metric) for explainer, by_metric in (chance or {}).items()}
        self.alpha, self._labelled, self._metrics = alpha, labelled.numpy(), dict(metrics)
        self._sources = None if groups is None else numbered(groups)
        if self._sources is not None and len(set(self._sources[self._labelled])) == 1:
            self.notes.append("All samples have one source, so there is no interval and no test.")
        self.rows = [row for explainer in self.scores for row in self._explainers_rows(explainer)]

    def compare(self, first: str, second: str, metric: str) -> Difference:
        """The ``difference`` of two explainers' mean scores, with ``low``, ``high`` and a two-sided ``p_value``.

        It is a paired t-test over the samples or groups, and is not corrected for any other comparisons that you make.
        """
        check_choice("first", first, list(self.scores))
        check_choice("second", second, list(self.scores))
        check_choice("metric", metric, list(self._metrics))
        (ours, theirs), sources = self._counted(metric, self.scores[first][metric], self.scores[second][metric])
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
                    ["" if number else self._title(metric), row.explainer, *numbers, str(row.num_samples), verdict]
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
            panels.append(Panel(metric, self._direction(metric), figures, [row.beats_random for row in rows]))
        names = list(self.scores)
        return plot_intervals(panels, names, names.index(RANDOM) if RANDOM in names else None, 1 - self.alpha, ax)

    def _rows_of(self, metric: str) -> list[EvaluationRow]:
        return [row for row in self.rows if row.metric == metric]

    def _title(self, metric: str) -> str:
        return f"{metric} ({direction})" if (direction := self._direction(metric)) else metric

    def _direction(self, metric: str) -> str:
        return {True: "higher is better", False: "lower is better", None: ""}[self._metrics[metric].higher_is_better]

    def _counted(self, metric: str, *scores: Tensor) -> tuple[Values, Sources | None]:
        """A row for each of ``scores``, and the sources, for the samples that count in all of them."""
        rows = np.stack([x.double().numpy() for x in scores])
        counts = self._labelled & np.isfinite(rows).all(0) if self._metrics[metric].ignores_nan else self._labelled
        return rows[:, counts], None if self._sources is None else self._sources[counts]

    def _explainers_rows(self, explainer: str) -> list[EvaluationRow]:
        """The correction stays within one explainer, so that its verdicts do not depend on the others."""
        chances, p_values = np.array([self._against_chance(explainer, metric) for metric in self._metrics]).T
        rows = [self._row(explainer, metric) for metric in self._metrics]
        return [
            row if math.isnan(p) else replace(row, beats_random=p <= self.alpha, p_adjusted=p, chance=chance)
            for row, chance, p in zip(rows, chances.tolist(), holm(p_values).tolist(), strict=True)
        ]

    def _against_chance(self, explainer: str, metric: str) -> tuple[float, float]:
        """The mean of the displaced maps' scores, and the one-sided p-value."""
        if metric not in self.chance.get(explainer, ()):
            return math.nan, math.nan
        facts = self._metrics[metric]
        (ours, theirs), sources = self._counted(metric, self.scores[explainer][metric], self.chance[explainer][metric])
        is_unchanged = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0)
        if not len(ours) or (is_unchanged.all() and not facts.tested_against_chance):
            return math.nan, math.nan
        found = paired_difference(ours, np.where(is_unchanged, ours, theirs), self.alpha, sources)
        is_better = found.difference > 0 if facts.higher_is_better else found.difference < 0
        return float(theirs.mean()), found.p_value / 2 if is_better else 1 - found.p_value / 2

    def _row(self, explainer: str, metric: str) -> EvaluationRow:
        ((scores,), sources), facts = self._counted(metric, self.scores[explainer][metric]), self._metrics[metric]
        if missing := int((~np.isfinite(scores)).sum()):
            self.notes.append(
                f"Metric {metric!r} has no score for {missing} of {len(scores)} samples of explainer {explainer!r} "
                f"({facts.nan_causes}). Build it with `nan_strategy='ignore'` to leave them out."
            )
        lowest, highest = -np.inf if facts.lowest is None else facts.lowest, facts.highest
        low, high = np.clip(mean_interval(scores, self.alpha, sources), lowest, highest).tolist()
        return EvaluationRow(
            explainer, metric, float(scores.mean()) if len(scores) else math.nan, low, high, len(scores)
        )
