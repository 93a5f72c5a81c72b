"""The table and the page sections of a TCAV report, for LaTeX and HTML."""

import math
from collections.abc import Mapping, Sequence

from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.plots.curves import Chart
from explainmetrics.plots.pages import Section
from explainmetrics.plots.pictures import Picture
from explainmetrics.plots.tables import Cell, Table, estimate, number

_ABOUT = (
    "Each concept is given by examples. Its effect says how strongly they push the model's output for a class up or "
    "down, in standard deviations of the examples. Its score is the share of the class's samples that they push up. A "
    "score can be near 0 or 1 for a concept that hardly matters, and only a significant row is more than chance."
)


def study_table(rows: Sequence[TCAVRow], total: int) -> Table:
    """Return a captioned table of ``rows``. ``total`` is the number of rows in the whole report."""
    layers = list(dict.fromkeys(row.layer for row in rows))
    has_test, has_impact = (any(not math.isnan(getattr(row, x)) for row in rows) for x in ("p_adjusted", "impact"))
    header = [*["Layer"] * (len(layers) > 1), "Class", "Concept"]
    lines = []
    for row in rows:
        cells = [*[Cell(row.layer)] * (len(layers) > 1), Cell(str(row.target)), Cell(row.concept)]
        cells += [estimate(row.effect, row.effect_low, row.effect_high, "+.1f")] * has_test
        cells.append(Cell(number(row.score, ".2f"), is_bold=row.specific, mark="*" * row.significant))
        cells += [Cell(number(row.p_adjusted, ".2g")), Cell(number(row.accuracy, ".2f"))] * has_test
        cells += [estimate(row.impact, row.impact_low, row.impact_high, ".3f")] * has_impact
        lines.append([*cells, Cell(f"{row.num_samples:,}")])
    caption = ["TCAV scores" + (f" at layer {layers[0]}." if len(layers) == 1 else ".")]
    if has_test:
        caption.append(
            "* marks a significant score, by the p-value after Holm's "
            "correction. A bold one is also specific: the concept counts for more than the examples' other differences "
            "do. Accuracy says how well the layer tells the concept's examples from the others."
        )
    caption += ["Impact is the fall in the class's output without the concept, with its interval."] * has_impact
    caption += [f"These are the strongest {len(rows)} of {total:,} rows."] * (len(rows) < total)
    figures = [
        *["Effect"] * has_test,
        "Score",
        *["p-value", "Accuracy"] * has_test,
        *["Impact"] * has_impact,
        "Samples",
    ]
    return Table([Cell(name) for name in (*header, *figures)], lines, " ".join(caption), len(header))


def study_sections(
    findings: str, table: Table, chart: Chart | None, examples: Mapping[str, Sequence[Picture]]
) -> list[Section]:
    """Return the sections of the HTML page: the scores, then the training curves and the examples, if any."""
    galleries = [(name, {"": [("", x) for x in pictures]}) for name, pictures in examples.items() if pictures]
    sections = [Section("Scores", [findings, _ABOUT], [table])]
    sections += [] if chart is None else [Section("During training", charts=[chart])]
    return [*sections, *[Section("Examples", galleries=galleries)] * bool(galleries)]
