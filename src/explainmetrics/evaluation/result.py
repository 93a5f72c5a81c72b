"""The table of explainers by metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from explainmetrics.core.checks import check_choice, distinct
from explainmetrics.core.tables import format_notes, format_table
from explainmetrics.evaluation.statistics import Difference, Values, holm, mean_interval, paired_difference
from explainmetrics.model.description import Description
from explainmetrics.plots.intervals import Panel, plot_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

RANDOM = "random"


@dataclass(frozen=True)
class EvaluationRow:
    """One explainer under one metric.

    Attributes:
        mean: The mean score. ``low`` and ``high`` bound it at the level ``1 - alpha``.
        num_samples: The number of samples behind it.
        beats_random: Whether it is better than the random control on the same samples, by a one-sided paired test with
            Holm's correction over the table. ``None`` if that was not tested.
        p_adjusted: That test's corrected p-value.
    """

    explainer: str
    metric: str
    mean: float
    low: float
    high: float
    num_samples: int
    beats_random: bool | None = None
    p_adjusted: float = math.nan


class MetricFacts(NamedTuple):
    """What the table needs to know of a metric."""

    higher_is_better: bool | None
    lowest: float | None
    highest: float | None
    ignores_nan: bool


class Evaluation:
    """What :func:`evaluate` found. It prints as a table.

    Attributes:
        scores: By explainer and then by metric, a ``(N,)`` tensor in the data's order. A sample without a score is NaN.
        rows: An :class:`EvaluationRow` per explainer and metric.
        notes: The cause of each NaN.
        facts: What was concluded about the model, as :func:`describe` gives it.
    """

    def __init__(
        self,
        scores: Mapping[str, Mapping[str, Tensor]],
        labelled: Tensor,
        metrics: Mapping[str, MetricFacts],
        alpha: float,
        facts: Description | None = None,
    ) -> None:
        self.facts = facts or Description()
        self.scores = {explainer: dict(by_metric) for explainer, by_metric in scores.items()}
        self.alpha, self._labelled, self._metrics = alpha, labelled.numpy(), dict(metrics)
        self.notes: list[str] = []
        rows = [self._row(explainer, metric) for explainer in self.scores for metric in metrics]
        adjusted = holm(np.array([self._chance_against_random(row) for row in rows])).tolist()
        self.rows = [
            row if math.isnan(p) else replace(row, beats_random=p <= alpha, p_adjusted=p)
            for row, p in zip(rows, adjusted, strict=True)
        ]

    def compare(self, first: str, second: str, metric: str) -> Difference:
        """The ``difference`` of two explainers' mean scores, with ``low``, ``high`` and a two-sided ``p_value``.

        It is a paired t-test over the samples, and is not corrected for any other comparisons that you make.
        """
        check_choice("first", first, list(self.scores))
        check_choice("second", second, list(self.scores))
        check_choice("metric", metric, list(self._metrics))
        ours, theirs = self._counted(metric, first, second)
        return paired_difference(ours, theirs, self.alpha)

    def to_dicts(self) -> list[dict[str, str | int | float | None]]:
        """The rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def means(self) -> dict[str, float]:
        """Each mean under ``"{explainer}/{metric}"``, for a logger."""
        keys = distinct(f"{row.explainer}/{row.metric}" for row in self.rows)
        return {key: row.mean for key, row in zip(keys, self.rows, strict=True)}

    def __repr__(self) -> str:
        table = [["metric", "explainer", "mean", "low", "high", "samples", "beats_random"]]
        for metric in self._metrics:
            for number, row in enumerate(self._rows_of(metric)):
                numbers = ["-" if math.isnan(x) else f"{x:#.4g}" for x in (row.mean, row.low, row.high)]
                verdict = {True: "yes", False: "no", None: "-"}[row.beats_random]
                table.append(
                    ["" if number else self._title(metric), row.explainer, *numbers, str(row.num_samples), verdict]
                )
        return "\n".join([*format_table(table, text_columns=2), *format_notes(self.notes)])

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None) -> tuple["Figure", list["Axes"]]:
        """A panel per metric with each explainer's interval, and the random control as a band.

        Returns the figure and its panels. To draw on your own, pass an ``ax`` for each metric.
        """
        panels = []
        for metric in self._metrics:
            rows = self._rows_of(metric)
            figures = np.array([[row.mean, row.low, row.high] for row in rows])
            panels.append(Panel(metric, self._direction(metric), figures, [row.beats_random for row in rows]))
        names = list(self.scores)
        return plot_intervals(panels, names, names.index(RANDOM) if RANDOM in names else None, 1 - self.alpha, ax)

    def _rows_of(self, metric: str) -> list[EvaluationRow]:
        return [row for row in self.rows if row.metric == metric]

    def _title(self, metric: str) -> str:
        return f"{metric} ({direction})" if (direction := self._direction(metric)) else metric

    def _direction(self, metric: str) -> str:
        return {True: "higher is better", False: "lower is better", None: ""}[self._metrics[metric].higher_is_better]

    def _counted(self, metric: str, *explainers: str) -> Values:
        """A row of scores for each explainer, for the samples that count for all of them."""
        scores = np.stack([self.scores[name][metric].double().numpy()[self._labelled] for name in explainers])
        return scores[:, np.isfinite(scores).all(0)] if self._metrics[metric].ignores_nan else scores

    def _row(self, explainer: str, metric: str) -> EvaluationRow:
        (scores,), facts = self._counted(metric, explainer), self._metrics[metric]
        if missing := int((~np.isfinite(scores)).sum()):
            self.notes.append(
                f"Metric {metric!r} has no score for {missing} of {len(scores)} samples of explainer {explainer!r}. "
                "Build it with `nan_strategy='ignore'` to leave them out."
            )
        lowest, highest = -np.inf if facts.lowest is None else facts.lowest, facts.highest
        low, high = np.clip(mean_interval(scores, self.alpha), lowest, highest).tolist()
        return EvaluationRow(
            explainer, metric, float(scores.mean()) if len(scores) else math.nan, low, high, len(scores)
        )

    def _chance_against_random(self, row: EvaluationRow) -> float:
        higher_is_better = self._metrics[row.metric].higher_is_better
        if RANDOM not in self.scores or row.explainer == RANDOM or higher_is_better is None:
            return math.nan
        found = self.compare(row.explainer, RANDOM, row.metric)
        is_better = found.difference > 0 if higher_is_better else found.difference < 0
        return found.p_value / 2 if is_better else 1 - found.p_value / 2
