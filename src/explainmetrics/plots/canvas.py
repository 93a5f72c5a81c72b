"""Matplotlib helpers: creating figures, and drawing user-supplied names literally."""

import textwrap
import zlib
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, cast
from urllib.parse import quote

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

Plot = tuple["Figure", "Axes"]

BLUE, GREY = "#2b6cb0", "#b8bec6"

_LONGEST_NAME = 200  # of the 255 bytes that a file's name may have


def pyplot() -> ModuleType:
    """Import and return ``matplotlib.pyplot``, or raise an error that says how to install it."""
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Plots need matplotlib, from the `plot` extra: run `pip install matplotlib`, or "
            '`pip install ".[plot]"` in a clone of explainmetrics.'
        ) from error
    return plt


def axes(ax: "Axes | None", width: float = 5.5, height: float = 4.0) -> Plot:
    """Return ``ax`` with its figure, or a new figure and axes of this size in inches if ``ax`` is None."""
    if ax is not None:
        return cast("Figure", ax.figure), ax
    figure, ax = pyplot().subplots(figsize=(width, height), layout="constrained")
    return figure, ax


def wrap(name: object, width: int = 28) -> str:
    """Wrap a name to about three lines, truncating its middle, since long names tend to differ at their ends."""
    text = str(name)
    if len(text) > 2.5 * width:
        text = f"{text[: width + width // 2]}…{text[1 - width :]}"
    return textwrap.fill(text, width)


def render_literally(texts: Iterable["Text"]) -> None:
    """Keep ``$`` from starting a formula, and find fonts for letters that the default one lacks."""
    for text in texts:
        text.set_parse_math(False)
        text.set_usetex(False)
        extra = {_font_for(letter) for letter in text.get_text() if not letter.isascii()}
        text.set_fontfamily([*text.get_fontfamily(), *sorted(filter(None, extra))])


@cache
def _font_for(letter: str) -> str | None:
    """Return the name of an installed regular font that has this character, or None."""
    from matplotlib import font_manager

    for font in font_manager.fontManager.ttflist:
        regular = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if regular and font_manager.get_font(font.fname).get_char_index(ord(letter)):
            return font.name
    return None


def figure_file(key: str, step: int) -> str:
    """Return a file name for a logged figure. A long key is truncated to fit, and ends in its checksum."""
    name = quote(key, safe="")
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{zlib.crc32(name.encode()):08x}"
    return f"{name}-step={step}.png"
