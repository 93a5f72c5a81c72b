"""A table in plain values, from which the LaTeX and the page are made."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """``detail`` is shown small, and ``mark`` refers to the caption."""

    text: str
    detail: str = ""
    is_bold: bool = False
    mark: str = ""


class Table(NamedTuple):
    """The first ``text_columns`` name a row. The rows from ``references`` on are set apart."""

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    caption: str
    text_columns: int = 1
    references: int | None = None


def number_format(values: Iterable[float]) -> str:
    """One for a whole column, which gives its largest value three digits."""
    largest = max((abs(x) for x in values if math.isfinite(x)), default=0) or 0.1
    return f".{max(0, 2 - math.floor(math.log10(largest)))}f" if 1e-4 <= largest < 1e6 else ".2e"


def number(value: float, spec: str) -> str:
    if math.isnan(value):
        return "\N{EN DASH}"
    text = format(value, spec)
    return text.removeprefix("-") if float(text) == 0 else text.replace("-", "\N{MINUS SIGN}")


def estimate(mean: float, low: float, high: float, spec: str) -> Cell:
    return Cell(number(mean, spec), "" if math.isnan(low) else f"[{number(low, spec)}, {number(high, spec)}]")


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
