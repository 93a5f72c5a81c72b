"""Plots of mean scores with their confidence intervals."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from explainmetrics.plots.canvas import BLUE, GREY, pyplot, render_literally, wrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3


class Panel(NamedTuple):
    """One metric's subplot.

    ``figures`` has a row per explainer: its mean, the two ends of its interval, and its chance level (the score of its
    displaced maps). ``is_better`` says whether each explainer beats chance.
    """

    title: str
    direction: str
    figures: NDArray[np.floating]
    is_better: list[bool | None]


def plot_intervals(
    panels: Sequence[Panel], names: Sequence[str], control: int | None, level: float, ax: "Axes | Sequence[Axes] | None"
) -> tuple["Figure", list["Axes"]]:
    """Draw a subplot per panel, and return the figure and a list of axes.

    ``control`` is the index of the random explainer in ``names``, and ``level`` is the confidence level.
    """
    if ax is None:
        columns = min(_COLUMNS, len(panels))
        rows = math.ceil(len(panels) / columns)
        size = max(7, 4 * columns), 0.4 + rows * (1.1 + 0.3 * len(names))
        figure = pyplot().figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(panels))]
        legend = "" if control is None else " The band is the random explainer's."
        if any(verdict is not None for panel in panels for verdict in panel.is_better):
            legend += "\nA cross marks the same maps displaced, and a hollow dot does not beat it."
        figure.supxlabel(f"Means with {100 * level:g}% intervals.{legend}", fontsize="small")
    else:
        axes = np.ravel(np.array(ax, dtype=object)).tolist()
    if len(axes) != len(panels):
        raise ValueError(f"Got {len(axes)} axes in `ax` for {len(panels)} metrics: give one each.")
    for panel, panel_axes in zip(panels, axes, strict=True):
        _draw(panel_axes, panel, names, control)
    return cast("Figure", axes[0].figure), axes


def _draw(ax: "Axes", panel: Panel, names: Sequence[str], control: int | None) -> None:
    if control is not None and np.isfinite(panel.figures[control, :3]).all():
        ax.axvspan(*panel.figures[control, 1:3], color=GREY, alpha=0.4, linewidth=0)
        ax.axvline(panel.figures[control, 0], color="0.4", linestyle="--", linewidth=1)
    for row, ((mean, low, high, _), is_better) in enumerate(zip(panel.figures, panel.is_better, strict=True)):
        colour = "0.4" if row == control else BLUE
        ax.plot([low, high], [row, row], color=colour)
        ax.plot(mean, row, "o", color=colour, markerfacecolor="white" if is_better is False else colour)
        if np.isnan(mean):
            ax.text(0.02, row, "no score", va="center", color="0.4", transform=ax.get_yaxis_transform())
    ax.scatter(panel.figures[:, 3], range(len(names)), marker="x", color="0.3", linewidths=1)
    ax.set_yticks(range(len(names)), [wrap(name, 22) for name in names])
    ax.set_xlabel(panel.direction, fontsize="small")
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=5)
    render_literally([ax.set_title(wrap(panel.title, 32), fontsize="medium"), *ax.get_yticklabels()])
