"""A format-independent table, from which the LaTeX and HTML tables are rendered."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """One cell of a table. ``detail`` is shown in small type, and ``mark`` is a symbol that the caption explains."""

    text: str
    detail: str = ""
    is_bold: bool = False
    mark: str = ""


class Table(NamedTuple):
    """A captioned table. The first ``text_columns`` columns label a row; rows from ``references`` on are set apart."""

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    caption: str
    text_columns: int = 1
    references: int | None = None


def number_format(values: Iterable[float]) -> str:
    """Return one format spec for a whole column, which gives its largest value three significant digits."""
    largest = max((abs(x) for x in values if math.isfinite(x)), default=0) or 0.1
    return f".{max(0, 2 - math.floor(math.log10(largest)))}f" if 1e-4 <= largest < 1e6 else ".2e"


def number(value: float, spec: str) -> str:
    """Format a number with a typographic minus sign, a dash for NaN, and no negative zero."""
    if math.isnan(value):
        return "\N{EN DASH}"
    text = format(value, spec)
    return text.removeprefix("-") if float(text) == 0 else text.replace("-", "\N{MINUS SIGN}")


def estimate(mean: float, low: float, high: float, spec: str) -> Cell:
    """Return a cell with a mean, and its interval as the detail unless that is NaN."""
    return Cell(number(mean, spec), "" if math.isnan(low) else f"[{number(low, spec)}, {number(high, spec)}]")


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
