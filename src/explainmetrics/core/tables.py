"""Formatting plain-text tables."""

import unicodedata
from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Return the lines of a table whose first row is the header.

    The first ``text_columns`` columns are left-aligned, and the others right-aligned.
    """
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - _width(cell))
            cells.append(cell + gap if column < text_columns else gap + cell)
        lines.append("  ".join(cells))
    return [lines[0], "-" * _width(lines[0]), *lines[1:]]


def format_notes(notes: Sequence[str]) -> list[str]:
    """Return a line for each of the first ten notes, and one that counts any others."""
    more = [f"`notes` has {len(notes) - 10:,} more."] if len(notes) > 10 else []
    return [*(f"Note: {note}" for note in notes[:10]), *more]


def shortened(text: str, width: int) -> str:
    """Fit a name on one line of at most ``width`` columns. The middle is dropped, since the ends tend to differ."""
    text = short = " ".join(text.splitlines())
    kept = min(width, len(text))
    while _width(short) > width:
        kept -= 1
        short = f"{text[: (kept + 1) // 2]}…{text[len(text) - kept // 2 :]}"
    return short


def _width(text: str) -> int:
    """Return the text's width in terminal columns: East Asian characters take two, and combining accents none."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
