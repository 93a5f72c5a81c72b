"""Summarising per-sample scores into the rows of the result table."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from torch import Tensor

from explainmetrics.core.types import Floats
from explainmetrics.data.keys import numbered
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.statistics import Sources, holm, mean_interval, paired_difference

RANDOM = "random"
NO_EXPLAINER = "model"  # the row of a run whose metrics read no attributions
_ROUNDING = 1e-6  # the relative error from summing float32 values in another order


@dataclass(frozen=True)
class EvaluationRow:
    """The summary of one explainer under one metric.

    Attributes:
        mean: The mean score. ``low`` and ``high`` bound it with confidence ``1 - alpha``.
        num_samples: The number of samples in the mean.
        beats_random: Whether the explainer scores better than its displaced maps (its attributions, moved to the wrong
            positions), by a one-sided paired test with Holm's correction over the explainer's metrics. ``None`` if
            that was not tested.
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
    """The means, confidence intervals and tests against chance for a run's records.

    Attributes:
        notes: The records' notes, and the cause of each NaN.
    """

    def __init__(self, sample_records: SampleRecords) -> None:
        self.records, self._labelled, self.notes = (
            sample_records,
            sample_records.labelled.numpy(),
            list(sample_records.notes),
        )
        self._sources = None if sample_records.groups is None else numbered(sample_records.groups)
        if self._sources is not None and len(np.unique(self._sources[self._labelled])) == 1:
            self.notes.append("All samples have one source, so there is no interval and no test.")
        for explainer, flags in sample_records.blank.items():
            if count := int((flags & sample_records.labelled).sum()):
                self.notes.append(
                    f"Explainer {explainer!r} gave a blank map, all zeros, for {count:,} of "
                    f"{int(self._labelled.sum()):,} samples. Their scores count in the means."
                )
        self.rows = [row for explainer in sample_records.scores for row in self._rows_for_explainer(explainer)]

    def counted(self, metric: str, *scores: Tensor) -> tuple[Floats, Sources | None]:
        """Stack ``scores`` to ``(len(scores), n)``, keeping the ``n`` samples that count in all of them.

        Return that array, and those samples' group ids if there are groups.
        """
        rows = np.stack([x.double().numpy() for x in scores])
        counts = (
            self._labelled & np.isfinite(rows).all(0) if self.records.metrics[metric].ignores_nan else self._labelled
        )
        return rows[:, counts], None if self._sources is None else self._sources[counts]

    def unbeaten(self, metric: str) -> list[str]:
        """Return the explainers that no other one is shown to beat, by paired tests with Holm's correction."""
        scores, higher_is_better = self.records.scores, self.records.metrics[metric].higher_is_better
        scored = [row.explainer for row in self.rows if row.metric == metric and not math.isnan(row.mean)]
        pairs, tests = list(combinations(scored, 2)), []
        for first, second in pairs:
            (ours, theirs), sources = self.counted(metric, scores[first][metric], scores[second][metric])
            theirs = np.where(np.isclose(ours, theirs, rtol=_ROUNDING, atol=0), ours, theirs)
            tests.append(paired_difference(ours, theirs, self.records.alpha, sources))
        beaten = {
            second if (test.difference > 0) == higher_is_better else first
            for (first, second), test, p in zip(pairs, tests, holm(np.array([x.p_value for x in tests])), strict=True)
            if p <= self.records.alpha
        }
        return [] if higher_is_better is None else [name for name in scored if name not in beaten]

    def _rows_for_explainer(self, explainer: str) -> list[EvaluationRow]:
        """Return an explainer's rows. Holm's correction covers only these, so other explainers do not affect them."""
        chances, p_values = np.array([self._against_chance(explainer, metric) for metric in self.records.metrics]).T
        rows = [self._row(explainer, metric) for metric in self.records.metrics]
        return [
            row if math.isnan(p) else replace(row, beats_random=p <= self.records.alpha, p_adjusted=p, chance=chance)
            for row, chance, p in zip(rows, chances.tolist(), holm(p_values).tolist(), strict=True)
        ]

    def _against_chance(self, explainer: str, metric: str) -> tuple[float, float]:
        """Return the displaced maps' mean score and the one-sided p-value, or two NaNs if there is no test."""
        if metric not in self.records.chance.get(explainer, ()):
            return math.nan, math.nan
        facts = self.records.metrics[metric]
        (scores, chance_scores), sources = self.counted(
            metric, self.records.scores[explainer][metric], self.records.chance[explainer][metric]
        )
        is_unchanged = np.isclose(scores, chance_scores, rtol=_ROUNDING, atol=0)
        if not len(scores) or (is_unchanged.all() and not facts.tested_against_chance):
            return math.nan, math.nan
        test = paired_difference(scores, np.where(is_unchanged, scores, chance_scores), self.records.alpha, sources)
        is_better = test.difference > 0 if facts.higher_is_better else test.difference < 0
        return float(chance_scores.mean()), test.p_value / 2 if is_better else 1 - test.p_value / 2

    def _row(self, explainer: str, metric: str) -> EvaluationRow:
        if (explainer, metric) in self.records.unscored:
            return EvaluationRow(explainer, metric, math.nan, math.nan, math.nan, 0)
        ((scores,), sources), facts = (
            self.counted(metric, self.records.scores[explainer][metric]),
            self.records.metrics[metric],
        )
        if missing := int((~np.isfinite(scores)).sum()):
            self.notes.append(
                f"Metric {metric!r} has no score for {missing} of {len(scores)} samples of explainer {explainer!r} "
                f"({facts.nan_causes}). Build it with `nan_strategy='ignore'` to leave them out."
            )
        ends = [x for x in (facts.lowest, facts.highest) if x is not None]
        if (is_blank := self.records.blank.get(explainer)) is not None:  # no map says less than a blank one
            ends += self.records.scores[explainer][metric][is_blank].unique().tolist()
        low, high = np.clip(mean_interval(scores, self.records.alpha, sources, ends), *facts.range).tolist()
        return EvaluationRow(
            explainer, metric, float(scores.mean()) if len(scores) else math.nan, low, high, len(scores)
        )
