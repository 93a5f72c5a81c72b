"""Formatting a result as tables and page sections."""

from explainmetrics.plots.pages import Section
from explainmetrics.plots.tables import Cell, Table, estimate, number_format, percent
from explainmetrics.results.examples import sides
from explainmetrics.results.rows import NO_EXPLAINER, Summary
from explainmetrics.results.sample_records import SampleRecords

_REFERENCES = {"random": "random is noise", "edges": "edges is an edge detector that never looks at the model"}
_OF_MAPS = (
    "An explainer makes a map of the parts of an input that the model's answer rests on. Each metric puts one question "
    "to those maps."
)
_OF_EDITS = "The model was shown each input with and without an edit. Near 0, the edit does not matter to it."
_COLOUR = "The stronger the orange, the more weight the map gives to that part."
_COLOURS = "Orange marks what the map counts for the explained answer, and blue what it counts against it."


def explainers_and_controls(sample_records: SampleRecords) -> tuple[list[str], list[str]]:
    """Return the names of the user's explainers, and the names of the controls that they are compared with."""
    is_control = {
        x: sample_records.settings.get(f"explainer {x!r}", [x])[0] in list(_REFERENCES) for x in sample_records.scores
    }
    explainers = [name for name in sample_records.scores if not is_control[name]] or list(sample_records.scores)
    return explainers, [name for name in sample_records.scores if name not in explainers]


def metric_titles(sample_records: SampleRecords) -> list[Cell]:
    """Return a header cell for each metric, with an arrow for its better direction."""
    arrows = {True: "↑", False: "↓", None: ""}
    return [Cell(name, x.direction, mark=arrows[x.higher_is_better]) for name, x in sample_records.metrics.items()]


def header(sample_records: SampleRecords) -> list[Cell]:
    """Return the header row of a table of explainers by metrics."""
    return [Cell("Explainer" if has_maps(sample_records) else ""), *metric_titles(sample_records)]


def main_table(summary: Summary) -> Table:
    """Return the table of means and intervals, with the controls last and a caption that explains its marks."""
    sample_records, rows = summary.records, summary.rows
    explainers, references = explainers_and_controls(sample_records)
    cells = {name: [Cell(name if has_maps(sample_records) else "Effect")] for name in (*explainers, *references)}
    for metric in sample_records.metrics:
        column = [row for row in rows if row.metric == metric]
        unbeaten = summary.unbeaten(metric)
        spec = number_format(row.mean for row in column)
        for row in column:
            is_best = row.explainer in explainers and row.explainer in unbeaten
            cell = estimate(row.mean, row.low, row.high, spec)
            cells[row.explainer].append(cell._replace(is_bold=is_best, mark="†" * (row.beats_random is False)))
    sources = "" if sample_records.groups is None else f" from {len(set(sample_records.groups)):,} sources"
    count = int(sample_records.labelled.sum())
    level = percent(1 - sample_records.alpha)
    is_fewer = any(0 < row.num_samples < count for row in rows)
    caption = [f"Mean scores of {'up to ' * is_fewer}{count:,} samples{sources}, with {level} intervals."]
    if any(x.higher_is_better is not None for x in sample_records.metrics.values()):
        caption.append("Arrows point to the better side, and bold marks what no other row is shown to beat.")
    if any(row.beats_random is False for row in rows):
        caption.append("† marks a score that is not shown to be better than that of the same maps in the wrong place.")
    if descriptions := [_REFERENCES[name] for name in references if name in _REFERENCES]:
        caption.append(f"For reference, {', and '.join(descriptions)}.")
    return Table(
        header(sample_records),
        list(cells.values()),
        " ".join(caption),
        references=len(explainers) if references else None,
    )


def overview(summary: Summary) -> Section:
    """Return the page section with the main table."""
    text = _OF_MAPS if has_maps(summary.records) else _OF_EDITS
    brackets = "The brackets show where the mean of all such samples is likely to lie."
    return Section("Scores", [f"{text} {brackets}"], [main_table(summary)])


def has_maps(records: SampleRecords) -> bool:
    """Check whether any explainer ran. None does if no metric reads attributions."""
    return records.settings.get(f"explainer {NO_EXPLAINER!r}", ["some"])[0] is not None


def questions(sample_records: SampleRecords) -> Section:
    """Return the page section that says what each metric measures."""
    rows = [
        [Cell(name), Cell(x.asks), Cell(x.direction.partition(" ")[0])] for name, x in sample_records.metrics.items()
    ]
    return Section(
        "What each metric asks", tables=[Table([Cell("Metric"), Cell("Question"), Cell("Better")], rows, "", 3)]
    )


def example_sections(sample_records: SampleRecords) -> list[Section]:
    """Return a page section for each explainer, with its best and worst samples under each metric."""
    sections: list[Section] = []
    for explainer, by_metric in sample_records.examples.items():
        galleries = []
        for metric, ranked in by_metric.items():
            rows = sides(ranked, len(ranked), sample_records.metrics[metric].higher_is_better)
            shown = {
                side: [(f"sample {x.position}, score {x.score:.3g}\n{x.caption}", x.picture) for x in row]
                for side, row in rows.items()
            }
            galleries += [(metric, shown)] * bool(ranked)
        if galleries:
            has_regions = any(x.picture.region is not None for ranked in by_metric.values() for x in ranked)
            is_signed = any((x.picture.shares < 0).any() for ranked in by_metric.values() for x in ranked)
            sections.append(
                Section(
                    f"Examples of {explainer}" if has_maps(sample_records) else "Examples",
                    [(_COLOURS if is_signed else _COLOUR) + " The green line is the true region." * has_regions]
                    if has_maps(sample_records)
                    else ["Each is shown without the edit and with it."],
                    galleries=galleries,
                    is_folded=bool(sections),
                )
            )
    return sections
