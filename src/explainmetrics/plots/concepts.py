"""Plots of TCAV scores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from explainmetrics.plots.canvas import BLUE, GREY, Plot, axes, pyplot, render_literally, wrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_INCHES = 60  # keeps a report of thousands of rows within what a renderer accepts


def plot_bars(
    scores: NDArray[np.floating],
    names: Sequence[str],
    spread: NDArray[np.floating] | None = None,
    chance: NDArray[np.bool_] | None = None,
    general: NDArray[np.bool_] | None = None,
    ax: "Axes | None" = None,
) -> Plot:
    """Draw a bar per name: grey where ``chance`` (not significant), and hatched where ``general`` (not specific)."""
    labels = [wrap(name, 36) for name in names]
    lines = max(label.count("\n") + 1 for label in labels)
    figure, ax = axes(ax, 7, min(_MAX_INCHES, 1.3 + (0.12 + 0.16 * lines) * len(names)))
    grey = np.zeros(len(names), bool) if chance is None else chance
    rows, known = np.arange(len(names)), np.nan_to_num(scores)
    hatched = np.zeros(len(names), bool) if general is None else general
    colours = np.where(grey, GREY, BLUE)
    bars = ax.barh(rows, known, color=colours, height=0.7)
    for row in rows[hatched]:
        bars[row].set(hatch="///", edgecolor="white")
    # A dot as well: a significant score of 0 has no bar to colour.
    ax.scatter(
        scores,
        rows,
        c=np.where(hatched, "white", colours),
        edgecolors=np.where(hatched, BLUE, "white").tolist(),
        zorder=3,
        clip_on=False,
    )
    if spread is not None:
        low, high = np.minimum(spread, known), np.minimum(spread, 1 - known)
        ax.errorbar(scores, rows, xerr=[low, high], fmt="none", ecolor="0.2", elinewidth=1, capsize=2)
    for row in rows[np.isnan(scores)]:
        ax.text(0.01, row, "no score", va="center", color="0.4", style="italic")
    ax.axvline(0.5, color="0.2", linestyle="--", linewidth=1)
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    ax.set_xlabel(_legend(grey, hatched))
    ax.set_yticks(rows, labels)
    render_literally(ax.get_yticklabels())
    return figure, ax


def plot_heatmap(
    scores: NDArray[np.floating],
    rows: Sequence[str],
    columns: Sequence[str],
    chance: NDArray[np.bool_] | None = None,
    general: NDArray[np.bool_] | None = None,
    ax: "Axes | None" = None,
) -> Plot:
    """Draw a class by concept heat map, grey where ``chance`` is true and hatched where ``general`` is."""
    lines = max(wrap(name).count("\n") + 1 for name in rows)
    slant = 0.07 * min(28, max(map(len, columns)))  # the room that slanted labels take
    width, height = 3.5 + 0.7 * len(columns), slant + max(3.2, 1 + (0.15 + 0.17 * lines) * len(rows))
    figure, ax = axes(ax, min(_MAX_INCHES, width), min(_MAX_INCHES, height))
    grey = np.zeros(scores.shape, bool) if chance is None else chance
    hatched = np.zeros(scores.shape, bool) if general is None else general
    colours = pyplot().get_cmap("RdBu").with_extremes(bad=GREY)
    image = ax.imshow(np.where(grey, np.nan, scores), cmap=colours, vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, ax=ax, label=_legend(grey, hatched))
    for row, column in np.argwhere(hatched):
        cell = pyplot().Rectangle((column - 0.5, row - 0.5), 1, 1, hatch="//", fill=False, edgecolor="0.6", linewidth=0)
        ax.add_patch(cell)
    for (row, column), score in np.ndenumerate(scores if scores.size <= 1000 else scores[:0]):
        colour = "white" if abs(score - 0.5) > 0.3 and not grey[row, column] else "black"
        ax.text(column, row, "none" if np.isnan(score) else f"{score:.2f}", ha="center", va="center", c=colour)
    ax.set_xticks(range(len(columns)), [wrap(name) for name in columns], rotation=45, ha="right")
    ax.set_yticks(range(len(rows)), [wrap(name) for name in rows])
    render_literally([*ax.get_xticklabels(), *ax.get_yticklabels()])
    return figure, ax


def _legend(grey: NDArray[np.bool_], hatched: NDArray[np.bool_]) -> str:
    marks = [text for text, used in (("grey: not significant", grey), ("hatched: not specific", hatched)) if used.any()]
    return f"TCAV score ({'; '.join(marks)})" if marks else "TCAV score"


def plot_history(scores: NDArray[np.floating], names: Sequence[str], ax: "Axes | None" = None) -> Plot:
    """Draw a line per name, from ``(steps, len(names))`` scores."""
    figure, ax = axes(ax, 7)
    lines = ax.plot(scores, marker="o")
    ax.axhline(0.5, color="0.2", linestyle="--", linewidth=1)
    ax.set(xlabel="Step", ylabel="TCAV score", ylim=(-0.03, 1.03))
    ax.locator_params(axis="x", integer=True)
    # The space keeps a name that starts with "_" in the legend.
    legend = ax.legend(lines, [f" {wrap(name)}" for name in names], loc="upper left", bbox_to_anchor=(1, 1))
    render_literally(legend.get_texts())
    return figure, ax
