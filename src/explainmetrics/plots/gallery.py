"""Plots of discovered concepts: crops where each one is strongest, and its map over a sample."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from explainmetrics.plots.canvas import pyplot, render_literally, wrap
from explainmetrics.plots.picture_figures import draw_words
from explainmetrics.plots.pictures import Picture, of_image, of_series, of_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Gallery = tuple["Figure", list[list["Axes"]]]
_CROPS = 5
_LINE, _LINES = 64, 4  # characters per line, and lines, in a text's panel


class Sighting(NamedTuple):
    """A concept's map in one sample, which is a ``(C, H, W)`` image, ``(C, T)`` series, or the words of a text."""

    strength: float
    values: NDArray[np.floating]
    sample: NDArray[np.floating] | list[str]

    def picture(self) -> Picture:
        shares = _rescaled(self.values)
        if isinstance(self.sample, list):
            return of_words([f" {word}" for word in self.sample], shares)
        return of_series(self.sample, shares) if self.sample.ndim == 2 else of_image(self.sample, np.atleast_2d(shares))


def plot_gallery(titles: Sequence[str], sightings: Sequence[Sequence[Sighting]]) -> Gallery:
    """Draw a row per concept from its ``sightings``, strongest first. Return the figure and the grid of axes."""
    first = sightings[0][0].sample
    is_text = isinstance(first, list)
    widths = [1, 3] if is_text else [1] * (_CROPS + 1)
    figure = pyplot().figure(
        figsize=(10 if is_text else 9, 0.4 + (1.1 if is_text else 1.3) * len(titles)), layout="constrained"
    )
    grid = figure.subplots(len(titles), len(widths), squeeze=False, width_ratios=widths).tolist()
    for row, title, examples in zip(grid, titles, sightings, strict=True):
        if is_text:
            _draw_top_words(row[0], examples)
            draw_words(
                row[1], list(map(str, examples[0].sample)), _rescaled(examples[0].values), _LINE, _LINES, "medium"
            )
        else:
            for ax, sighting in zip(row[:_CROPS], examples, strict=False):
                _draw_sample(ax, sighting, whole=False)
            _draw_sample(row[-1], examples[0], whole=True)
        label = "\n".join(wrap(line, 20) for line in title.splitlines())
        render_literally([row[0].set_ylabel(label, rotation=0, ha="right", va="center")])
        for ax in row:
            ax.set(xticks=[], yticks=[])
    grid[0][0].set_title("Where it is strongest", loc="left", fontsize="medium")
    grid[0][-1].set_title("Its map", loc="left", fontsize="medium")
    return figure, grid


def _rescaled(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Rescale a map to the range 0 to 1. If it has positive values, negative ones count as no concept and become 0."""
    lowest = max(values.min(), 0) if values.max() > 0 else values.min()
    return np.clip((values - lowest) / ((values.max() - lowest) or 1), 0, 1)


def _draw_sample(ax: "Axes", sighting: Sighting, *, whole: bool) -> None:
    """Draw the whole sample with its map overlaid, or a crop around the map's peak."""
    sample, values = np.nan_to_num(np.asarray(sighting.sample)), sighting.values
    if sample.ndim == 2:
        ax.plot(sample[:8].T, color="0.2", linewidth=0.8)
        shade, extent = _rescaled(values)[None], (-0.5, sample.shape[1] - 0.5, *ax.get_ylim())
        ax.imshow(shade, cmap="Oranges", vmin=0, vmax=1.5, extent=extent, aspect="auto", visible=whole)
        ax.set_xlim(extent[:2] if whole else _crop_limits(int(values.argmax()), values.size, sample.shape[1]))
        return
    image = np.moveaxis(sample, 0, -1) if len(sample) == 3 else sample.mean(0)
    shown = ax.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
    if whole:
        overlay = np.zeros((*values.shape, 4))
        overlay[..., 3] = 0.7 * (1 - _rescaled(values))  # the rest is dimmed, so the concept keeps its own colours
        ax.imshow(overlay, extent=shown.get_extent(), interpolation="bilinear")
        smooth = ndimage.zoom(_rescaled(values), 8, order=1, mode="nearest", grid_mode=True)
        if np.ptp(smooth) > 0.5:
            ax.contour(smooth, [0.5], colors="cyan", linewidths=1, extent=shown.get_extent(), origin="upper")
    else:
        row, column = divmod(int(values.argmax()), values.shape[1])
        ax.set(
            xlim=_crop_limits(column, values.shape[1], image.shape[1]),
            ylim=_crop_limits(row, len(values), len(image))[::-1],
        )


def _crop_limits(cell: int, cells: int, length: int) -> tuple[float, float]:
    """Return the axis limits of a crop around one cell of a map: three cells, or a quarter of the input if larger."""
    span = min(length, max(3 * length / cells, length / 4))
    start = min(max((cell + 0.5) * length / cells - span / 2, 0), length - span) - 0.5
    return start, start + span


def _draw_top_words(ax: "Axes", sightings: Sequence[Sighting]) -> None:
    """List the strongest word of each sighting."""
    words = list(dict.fromkeys(str(sighting.sample[int(sighting.values.argmax())]) for sighting in sightings))
    render_literally([ax.text(0.04, 0.5, wrap(", ".join(words[:8]), 24), va="center", transform=ax.transAxes)])
