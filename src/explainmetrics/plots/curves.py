"""Curves with bands, as a figure or as a chart on a page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from explainmetrics.core.types import Floats
from explainmetrics.plots.canvas import Plot, axes, render_literally, wrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ("#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#6b46c1", "#975a16", "#d53f8c", "#4a5568", "#0987a0", "#8a8a00")
_MOST_MARKED = 40  # a curve with more points is drawn without markers


class Curve(NamedTuple):
    """A named line, whose band from ``low`` to ``high`` may be NaN."""

    name: str
    x: Floats
    y: Floats
    low: Floats
    high: Floats


class Chart(NamedTuple):
    """A line chart with a dashed line at the ``neutral`` value, and at most as many curves as ``COLOURS``."""

    curves: Sequence[Curve]
    x_label: str
    y_label: str
    neutral: float

    def plot(self, ax: "Axes | None" = None) -> Plot:
        figure, ax = axes(ax, 7.5)
        lines = []
        for curve, colour in zip(self.curves, COLOURS, strict=False):
            lines += ax.plot(curve.x, curve.y, color=colour, marker="o" if len(curve.x) <= _MOST_MARKED else "", ms=4)
            ax.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
        ax.axhline(self.neutral, color="0.2", linestyle="--", linewidth=1, zorder=1)
        bottom, top = self.y_range
        ax.set(xlabel=self.x_label, ylabel=self.y_label, ylim=(bottom - (top - bottom) / 20, top + (top - bottom) / 20))
        ax.locator_params(axis="x", integer=True)
        # The space keeps a name that starts with "_" in the legend.
        legend = ax.legend(lines, [f" {wrap(x.name)}" for x in self.curves], loc="upper left", bbox_to_anchor=(1, 1))
        render_literally(legend.get_texts())
        return figure, ax

    @property
    def x_range(self) -> tuple[float, float]:
        return _range([curve.x for curve in self.curves])

    @property
    def y_range(self) -> tuple[float, float]:
        """The limits of the y axis. A very wide band, from few examples, is clipped so as not to flatten the curves."""
        low, high = _range([np.array([self.neutral]), *(curve.y for curve in self.curves)])
        bottom, top = _range([np.array([low, high]), *(band for x in self.curves for band in (x.low, x.high))])
        margin = max(high - low, 1)
        return max(bottom, low - margin), min(top, high + margin)

    def points(self, x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
        """Return the finite points in percent of the chart's width and height, from its top left."""
        (left, right), (bottom, top) = self.x_range, self.y_range
        pairs = ((a, min(top, max(bottom, b))) for a, b in zip(x, y, strict=True) if np.isfinite(b))
        return [
            (round(100 * (a - left) / (right - left), 2), round(100 * (top - b) / (top - bottom), 2)) for a, b in pairs
        ]


def _range(arrays: Sequence[Floats]) -> tuple[float, float]:
    """Return the minimum and maximum of the finite values, widened to 1 apart if they are equal."""
    values = np.concatenate(arrays)
    low, high = float(values[np.isfinite(values)].min()), float(values[np.isfinite(values)].max())
    return low, high if high > low else low + 1
