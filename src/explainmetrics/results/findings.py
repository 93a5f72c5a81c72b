"""Saying in plain sentences and bar charts how two models differ."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from explainmetrics.data.keys import numbered
from explainmetrics.plots.bars import Bar, BarChart
from explainmetrics.plots.pages import Section
from explainmetrics.plots.tables import number, number_format
from explainmetrics.results.rows import EvaluationRow, Summary
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.statistics import mean_interval, paired_difference

_SHOWN_EDITS = 3
_MEASURES = {"probability": "the probability of the class", "accuracy": "accuracy"}


class NamedResult(NamedTuple):
    """One of the two models: what the page calls it, and its result."""

    name: str
    summary: Summary

    @property
    def records(self) -> SampleRecords:
        return self.summary.records

    def __str__(self) -> str:
        """Return the name for use in a sentence."""
        return self.name if self.name.startswith("the ") else f"“{self.name}”"

    def row(self, explainer: str, metric: str) -> EvaluationRow:
        return next(row for row in self.summary.rows if (row.explainer, row.metric) == (explainer, metric))


def finding(models: Sequence[NamedResult], explainer: str, metric: str, *, differs: bool) -> tuple[str, BarChart]:
    """Return a paragraph and a chart about one explainer under one metric. ``differs`` is the test's verdict."""
    records, rows = models[0].records, [x.row(explainer, metric) for x in models]
    facts, measure = records.metrics[metric], _edit_measure(records, metric)
    is_share = measure is not None and facts.highest == 1
    scale, unit = (100, "% of the samples" if measure == "flips" else " points") if is_share else (1, "")
    spec = ".1f" if is_share else number_format(row.mean for row in rows)
    amounts = [number(scale * row.mean, spec) + unit for row in rows]
    bars = [Bar(x.name, row.mean, row.low, row.high, text) for x, row, text in zip(models, rows, amounts, strict=True)]
    if measure is None:
        title = f"{facts.title(metric)}, for {explainer}"
        text = f"Under {metric}, {explainer} scores {amounts[0]} on {models[0]} and {amounts[1]} on {models[1]}."
        if differs and facts.higher_is_better is not None and facts.compares_across_models is not False:
            better = models[(rows[1].mean > rows[0].mean) == facts.higher_is_better]
            return f"{text} That is better on {better}, by more than chance.", BarChart(title, bars)
        verdict = "The difference is more than chance." if differs else "The difference could be chance."
        caveat = " This metric does not show which is better explained." * (facts.compares_across_models is False)
        return f"{text} {verdict}{caveat}", BarChart(title, bars)
    changed = _MEASURES.get(measure) if is_share else "the output"
    action = "changes the answer for" if measure == "flips" else f"changes {changed} by"
    sentences = [f"The edit “{metric}” {action} {amounts[0]} in {models[0]}, and {amounts[1]} in {models[1]}."]
    weaker = int(abs(rows[1].mean) < abs(rows[0].mean))
    are_opposite = rows[0].mean * rows[1].mean < 0
    if not differs:
        sentences.append("The difference could be chance.")
    elif are_opposite and 2 * abs(rows[weaker].mean) > abs(rows[1 - weaker].mean):
        sentences.append("So it moves them in opposite directions.")
    else:
        if_not_zero = "has the other sign" if are_opposite else "is not 0 either"
        left = "cannot be told from 0" if _may_be_zero(rows[weaker]) else if_not_zero
        sentences.append(f"So it matters less to {models[weaker]}, where its effect {left}.")
    return " ".join(sentences), BarChart(f"The effect of “{metric}”", bars)


def _may_be_zero(row: EvaluationRow) -> bool:
    return row.mean == 0 or not (row.low > 0 or row.high < 0)


def _edit_measure(records: SampleRecords, metric: str) -> str | None:
    """Return an ``EditEffect``'s ``measure``, or None for any other metric."""
    _, options = records.settings.get(f"metric {metric!r}", (None, {}))
    return options.get("measure") if "edit" in options else None


def accuracy_section(models: Sequence[NamedResult]) -> list[Section]:
    """Return the section that compares the accuracies on the unedited samples. It is empty if they are not known."""
    records, (first, second) = models[0].records, (x.records.predictions for x in models)
    if records.labels is None or first is None or second is None or not (known := (records.labels >= 0).numpy()).any():
        return []
    sources = None if records.groups is None else numbered(records.groups)[known]
    hits = [(x == records.labels).numpy()[known].astype(np.float64) for x in (first, second)]
    bars = [
        Bar(model.name, x.mean(), *mean_interval(x, records.alpha, sources), f"{x.mean():.1%}")
        for model, x in zip(models, hits, strict=True)
    ]
    change, low, high, p_value = paired_difference(hits[1], hits[0], records.alpha, sources)
    text = (
        f"Without any edit, {models[0]} is right on {bars[0].text} of these {known.sum():,} samples, and "
        f"{models[1]} on {bars[1].text}."
    )
    if change and not math.isnan(p_value):
        limits = " and ".join(number(100 * x, "+.1f") for x in np.clip([low, high], -1, 1))
        verdict = "is more than chance" if p_value <= records.alpha else "could be chance"
        text += f" The {'gain' if change > 0 else 'loss'} of {100 * abs(change):.1f} points {verdict}."
        text += f" The true change is likely between {limits}."
    return [Section("Accuracy", [text], bar_charts=[BarChart("Right answers", bars)])]


def edit_section(models: Sequence[NamedResult]) -> list[Section]:
    """Return the section with the samples that each edit has moved most. It is empty if no pictures were kept."""
    galleries = []
    for metric in models[0].records.metrics:
        pictured = [
            (str(model), example)
            for model in models
            for by_metric in list(model.records.examples.values())[:1]
            for example in by_metric.get(metric, ())
            if example.picture.edited is not None
        ]
        by_position = {x.position: (name, x) for name, x in sorted(pictured, key=lambda pair: abs(pair[1].score))}
        strongest = sorted(by_position.values(), key=lambda pair: -abs(pair[1].score))[:_SHOWN_EDITS]
        shown = [(f"sample {x.position}: effect {x.score:+.2g} in {name}", x.picture) for name, x in strongest]
        galleries += [(metric, {"": shown})] * bool(shown)
    return [Section("The edit", ["These are the samples that it moves most."], galleries=galleries)] * bool(galleries)
