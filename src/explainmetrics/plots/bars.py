"""A bar chart with intervals, which a page draws without a script or an image."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Bar(NamedTuple):
    """A named value with its interval, which may be NaN, and the ``text`` that stands beside it."""

    name: str
    value: float
    low: float
    high: float
    text: str


class BarChart(NamedTuple):
    """Bars that start at 0 and share one axis."""

    title: str
    bars: Sequence[Bar]

    def extent(self, first: float, second: float) -> str:
        """Return the CSS that places an element between two values on the axis."""
        values = [0.0, *(x for bar in self.bars for x in (bar.value, bar.low, bar.high) if math.isfinite(x))]
        if not math.isfinite(first + second):
            return "display:none"
        left, right = (100 * (x - min(values)) / (max(values) - min(values) or 1) for x in sorted((first, second)))
        return f"left:{left:.2f}%;width:{right - left:.2f}%"
