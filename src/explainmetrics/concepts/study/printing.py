"""Formatting a TCAV report as text that fits a terminal."""

import math
import textwrap
from collections.abc import Sequence

from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.core.tables import format_notes, format_table, shortened

WIDTH = 80
_MOST_NAMED = 3  # findings that the summary names


def format_report(shown: Sequence[TCAVRow], rows: Sequence[TCAVRow], notes: Sequence[str]) -> str:
    """Return a table of the ``shown`` rows for each layer, then the notes, and then the findings of all ``rows``."""
    blocks = []
    for layer in dict.fromkeys(row.layer for row in shown):
        table = _table_lines([row for row in shown if row.layer == layer])
        blocks.append("\n".join([_wrapped(f"Layer {layer}"), *table]))
    truncation_note = [f"These are the strongest {len(shown)} of {len(rows):,} rows. `rows` has them all."] * (
        len(shown) < len(rows)
    )
    ending = [_wrapped(text) for text in (*truncation_note, *format_notes(notes), findings(rows))]
    return "\n\n".join([*blocks, "\n".join(ending)])


def _table_lines(rows: Sequence[TCAVRow]) -> list[str]:
    """Return the lines of a table, with long names truncated in the middle so that it fits ``WIDTH``."""
    numbers = _result_cells(rows)
    for name_width in range(WIDTH, 4, -1):
        names = [
            ["target", "concept"],
            *([shortened(str(x.target), name_width), shortened(x.concept, name_width)] for x in rows),
        ]
        lines = format_table([[*labels, *cells] for labels, cells in zip(names, numbers, strict=True)], text_columns=2)
        if len(lines[1]) <= WIDTH:  # all rows are padded to the same width
            break
    return lines


def _result_cells(rows: Sequence[TCAVRow]) -> list[list[str]]:
    """Return the header and the cells of the result columns, with the most informative column first."""
    has_test, has_impact = (any(not math.isnan(getattr(x, name)) for x in rows) for name in ("accuracy", "impact"))
    if has_impact:
        columns = {"impact": [_estimate(x.impact, x.impact_low, x.impact_high, _impact_format(rows)) for x in rows]}
        columns["effect"] = [_number(x.effect, "+.1f") for x in rows]
    else:
        columns = (
            {"effect": [_estimate(x.effect, x.effect_low, x.effect_high, "+.1f") for x in rows]} if has_test else {}
        )
    columns |= {"verdict": [_verdict(x) for x in rows]} if has_test else {}
    columns["score"] = [_number(x.score, ".2f") for x in rows]
    columns |= {} if has_test else {"magnitude": [_number(x.magnitude, "+.3g") for x in rows]}
    columns |= {} if has_impact else {"samples": [str(x.num_samples) for x in rows]}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _impact_format(rows: Sequence[TCAVRow]) -> str:
    """Return a format spec that suits the impacts. A regression's are in its output's units, and of any size."""
    largest = max((abs(row.impact) for row in rows if not math.isnan(row.impact)), default=0)
    return "+.2f" if 0.05 <= largest < 10 or not largest else "+.3f" if 0.005 <= largest < 10 else "+.1e"


def _wrapped(text: str) -> str:
    """Wrap text to at most ``WIDTH`` terminal columns. An East Asian character takes two."""
    candidates = (textwrap.wrap(text, letters) for letters in range(WIDTH, WIDTH // 2 - 1, -4))
    return "\n".join(
        next(candidate for candidate in candidates if all(shortened(line, WIDTH) == line for line in candidate))
    )


def _number(value: float, spec: str) -> str:
    return "-" if math.isnan(value) else format(value, "+.1e" if abs(value) >= 1e4 else spec)


def _estimate(value: float, low: float, high: float, spec: str) -> str:
    return _number(value, spec) + ("" if math.isnan(low) else f" [{_number(low, spec)}, {_number(high, spec)}]")


def _verdict(row: TCAVRow) -> str:
    if math.isnan(row.p_adjusted):
        return "-"
    return "specific" if row.specific else "significant" if row.significant else "not significant"


def findings(rows: Sequence[TCAVRow]) -> str:
    """Return what a study has found, in a sentence or two."""
    tested, significant = [x for x in rows if not math.isnan(x.p_adjusted)], [x for x in rows if x.significant]
    if not tested:
        has_scores = any(not math.isnan(row.score) for row in rows)
        return "No row has a test, so any of these scores may be chance." if has_scores else "No row has a score."
    if not significant:
        return "No concept moves a target more than chance would. That does not show that none is used."
    name = "effect" if math.isnan(significant[0].impact) else "impact"
    largest = sorted(significant, key=lambda row: -abs(getattr(row, name)))[:_MOST_NAMED]
    has_layers = len({row.layer for row in rows}) > 1
    claims = [
        f"{row.concept!r} speaks {'for' if getattr(row, name) > 0 else 'against'} "
        f"{'class ' * isinstance(row.target, int)}{row.target!r}{f' at {row.layer}' * has_layers} "
        f"({_number(getattr(row, name), '+.1f' if name == 'effect' else _impact_format(rows))})"
        for row in largest
    ]
    count = f"{len(significant):,} of {len(rows):,} rows {'is' if len(significant) == 1 else 'are'} significant"
    specific = sum(row.specific for row in rows)
    listed = claims[0] if len(claims) == 1 else f"{', '.join(claims[:-1])}, and {claims[-1]}"
    return f"{count}, and {specific:,} specific. By {name}, {listed}.{_opposite_signs(significant)}"


def _opposite_signs(significant: Sequence[TCAVRow]) -> str:
    """Return a sentence on the rows whose impact clearly has the other sign than their effect, if there are any."""
    rows = [x for x in significant if x.effect > 0 > x.impact_high or x.effect < 0 < x.impact_low]
    if not rows:
        return ""
    others = f" and in {len(rows) - 1:,} more" * (len(rows) > 1)
    return (
        f" The effect has the other sign in the row of {rows[0].concept!r} for {rows[0].target!r}{others}. It follows "
        "the target's logit alone, while the impact follows its probability, which the other logits move too."
    )
