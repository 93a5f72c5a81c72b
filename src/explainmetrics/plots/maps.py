"""Pictures of attribution maps, and of their curves."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from explainmetrics.plots.canvas import BLUE, GREY, Plot, axes, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ShownMap(NamedTuple):
    """A map of one or two axes. Its input is a ``(C, H, W)`` image, a grid, or a row of numbers or ids."""

    score: float
    values: NDArray[np.generic]
    inputs: NDArray[np.generic] | None


def plot_extremes(ranked: Sequence[ShownMap], count: int) -> "Figure":
    """The last and the first ``count`` of some maps in ascending order, each to the right of its input."""
    count = min(count, len(ranked))
    panels = 1 if ranked[0].inputs is None else 2
    size = (1.6 * panels * count + 0.5, 3.9)
    figure: Figure = pyplot().figure(figsize=size, layout="constrained")
    grid = figure.subplots(2, panels * count, squeeze=False)
    for row, title, maps in zip(grid, ("Most sparse", "Least sparse"), (ranked[::-1], ranked), strict=True):
        for cell, shown in zip(row.reshape(count, panels), maps, strict=False):
            if shown.inputs is not None:
                _draw_input(cell[0], shown.inputs)
            _draw_map(cell[-1], shown)
        row[0].set_ylabel(title)
    for ax in grid.flat:
        ax.set(xticks=[], yticks=[])
    return figure


def _draw_map(ax: "Axes", shown: ShownMap) -> None:
    ax.set_title(f"Gini {shown.score:.3f}")
    if shown.values.ndim == 2:
        ax.imshow(shown.values, cmap="magma", vmin=0)
    else:
        ax.stairs(np.nan_to_num(shown.values.ravel()), fill=True, color=BLUE)


def _draw_input(ax: "Axes", inputs: NDArray[np.generic]) -> None:
    ax.set_title("Input", color="0.4")
    if inputs.ndim < 2 and inputs.dtype.kind in "iu":  # ids, whose sizes mean nothing
        ids = textwrap.fill(" ".join(map(str, inputs.ravel())), 20, max_lines=10, placeholder=" …")
        ax.text(0.05, 0.95, ids, va="top", fontsize=7, family="monospace", transform=ax.transAxes)
        return
    values = np.nan_to_num(inputs.astype(np.float64), posinf=0, neginf=0)
    if values.ndim < 2:
        ax.stairs(values.ravel(), fill=True, color=GREY)
        return
    if values.ndim == 3:
        values = np.moveaxis(values, 0, -1) if len(values) == 3 else values.mean(0)
    ax.imshow((values - values.min()) / (np.ptp(values) or 1), cmap="gray")


def plot_lorenz(curves: NDArray[np.floating], scores: NDArray[np.floating], ax: "Axes | None" = None) -> Plot:
    valid = np.isfinite(scores)
    if not valid.any():
        raise ValueError("No map has a Lorenz curve: the batch is empty, or each holds NaN or only padding.")
    figure, ax = axes(ax, 4.8, 4.5)
    shares = np.linspace(0, 1, curves.shape[1])
    label = f"Gini {scores[valid].mean():.3f}, {valid.sum()} of {len(valid)} maps"
    (line,) = ax.plot(shares, curves[valid].mean(0), label=label)
    ax.fill_between(shares, *np.quantile(curves[valid], [0.1, 0.9], axis=0), color=line.get_color(), alpha=0.2)
    ax.plot([0, 1], [0, 1], color="0.2", linestyle="--", linewidth=1)
    ax.set(xlabel="Share of features, weakest first", ylabel="Share of magnitude", xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left")
    return figure, ax


def plot_perturbation(
    shares: Sequence[float], curve: NDArray[np.floating], label: str, probability: bool, ax: "Axes | None" = None
) -> Plot:
    figure, ax = axes(ax)
    (line,) = ax.plot(shares, curve, marker="o", markersize=4, label=label)
    ax.fill_between(shares, curve, color=line.get_color(), alpha=0.15)
    ax.set(xlabel="Share of features removed or restored", ylabel="Target output", xlim=(0, shares[-1]))
    if probability:
        ax.set(ylabel="Target probability", ylim=(0, 1.02))
    ax.legend()
    return figure, ax
