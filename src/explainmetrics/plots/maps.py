"""Plots of the Lorenz curves and perturbation curves of attribution maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from explainmetrics.plots.canvas import Plot, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_lorenz(curves: NDArray[np.floating], scores: NDArray[np.floating], ax: "Axes | None" = None) -> Plot:
    """Draw the mean Lorenz curve, with a band from the 10th to the 90th percentile. ``scores`` are Gini indices."""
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
    """Draw the target's output against the fraction of features that are removed or restored."""
    figure, ax = axes(ax)
    (line,) = ax.plot(shares, curve, marker="o", markersize=4, label=label)
    ax.fill_between(shares, curve, color=line.get_color(), alpha=0.15)
    ax.set(xlabel="Share of features removed or restored", ylabel="Target output", xlim=(0, shares[-1]))
    if probability:
        ax.set(ylabel="Target probability", ylim=(0, 1.02))
    ax.legend()
    return figure, ax
