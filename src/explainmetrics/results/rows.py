"""From a sheet's scores to the rows of the table."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from explainmetrics.core.types import Floats
from explainmetrics.data.keys import numbered
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.statistics import Sources, holm, mean_interval, paired_difference

RANDOM = "random"
NO_EXPLAINER = "model"  # the row of a run whose metrics read no attributions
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


class Summary:
    """Means, intervals and verdicts.

    Attributes:
        notes: The sheet's, and the cause of each NaN.
    """

    def __init__(self, sheet: SampleRecords) -> None:
        self._sheet, self._labelled, self.notes = sheet, sheet.labelled.numpy(), list(sheet.notes)
        self._sources = None if sheet.groups is None else numbered(sheet.groups)
        if self._sources is not None and len(np.unique(self._sources[self._labelled])) == 1:
            self.notes.append("All samples have one source, so there is no interval and no test.")
        self.rows = [row for explainer in sheet.scores for row in self._explainers_rows(explainer)]

    def counted(self, metric: str, *scores: Tensor) -> tuple[Floats, Sources | None]:
        """A row for each of ``scores``, and the sources, for the samples that count in all of them."""
        rows = np.stack([x.double().numpy() for x in scores])
        counts = (
            self._labelled & np.isfinite(rows).all(0) if self._sheet.metrics[metric].ignores_nan else self._labelled
        )
        return rows[:, counts], None if self._sources is None else self._sources[counts]

    def _explainers_rows(self, explainer: str) -> list[EvaluationRow]:
        """The correction stays within one explainer, so that its verdicts do not depend on the others."""
        chances, p_values = np.array([self._against_chance(explainer, metric) for metric in self._sheet.metrics]).T
        rows = [self._row(explainer, metric) for metric in self._sheet.metrics]
        return [
            row if math.isnan(p) else replace(row, beats_random=p <= self._sheet.alpha, p_adjusted=p, chance=chance)
            for row, chance, p in zip(rows, chances.tolist(), holm(p_values).tolist(), strict=True)
        ]

    def _against_chance(self, explainer: str, metric: str) -> tuple[float, float]:
        """The mean of the displaced maps' scores, and the one-sided p-value."""
        if metric not in self._sheet.chance.get(explainer, ()):
            return math.nan, math.nan
        facts = self._sheet.metrics[metric]
        (ours, theirs), sources = self.counted(
            metric, self._sheet.scores[explainer][metric], self._sheet.chance[explainer][metric]
        )
        is_unchanged = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0)
        if not len(ours) or (is_unchanged.all() and not facts.tested_against_chance):
            return math.nan, math.nan
        found = paired_difference(ours, np.where(is_unchanged, ours, theirs), self._sheet.alpha, sources)
        is_better = found.difference > 0 if facts.higher_is_better else found.difference < 0
        return float(theirs.mean()), found.p_value / 2 if is_better else 1 - found.p_value / 2

    def _row(self, explainer: str, metric: str) -> EvaluationRow:
        if (explainer, metric) in self._sheet.unscored:
            return EvaluationRow(explainer, metric, math.nan, math.nan, math.nan, 0)
        ((scores,), sources), facts = (
            self.counted(metric, self._sheet.scores[explainer][metric]),
            self._sheet.metrics[metric],
        )
        if missing := int((~np.isfinite(scores)).sum()):
            self.notes.append(
                f"Metric {metric!r} has no score for {missing} of {len(scores)} samples of explainer {explainer!r} "
                f"({facts.nan_causes}). Build it with `nan_strategy='ignore'` to leave them out."
            )
        lowest, highest = -np.inf if facts.lowest is None else facts.lowest, facts.highest
        low, high = np.clip(mean_interval(scores, self._sheet.alpha, sources), lowest, highest).tolist()
        return EvaluationRow(
            explainer, metric, float(scores.mean()) if len(scores) else math.nan, low, high, len(scores)
        )
