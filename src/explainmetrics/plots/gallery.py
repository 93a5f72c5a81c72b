"""Pictures of concepts: the places that show each one most, and its map over a sample."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from explainmetrics.plots.canvas import as_text, pyplot, wrap
from explainmetrics.plots.picture_figures import draw_words
from explainmetrics.plots.pictures import Picture, of_image, of_series, of_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Gallery = tuple["Figure", list[list["Axes"]]]
_CROPS = 5
_LINE, _LINES = 64, 4  # the letters that a text's panel holds


class Sighting(NamedTuple):
    """A concept's map in one sample, which is a ``(C, H, W)`` image, ``(C, T)`` series, or the words of a text."""

    strength: float
    values: NDArray[np.floating]
    sample: NDArray[np.floating] | list[str]

    def picture(self) -> Picture:
        shares = _shares(self.values)
        if isinstance(self.sample, list):
            return of_words([f" {word}" for word in self.sample], shares)
        return of_series(self.sample, shares) if self.sample.ndim == 2 else of_image(self.sample, np.atleast_2d(shares))


def plot_gallery(titles: Sequence[str], sightings: Sequence[Sequence[Sighting]]) -> Gallery:
    first = sightings[0][0].sample
    is_text = isinstance(first, list)
    widths = [1, 3] if is_text else [1] * (_CROPS + 1)
    figure = pyplot().figure(
        figsize=(10 if is_text else 9, 0.4 + (1.1 if is_text else 1.3) * len(titles)), layout="constrained"
    )
    grid = figure.subplots(len(titles), len(widths), squeeze=False, width_ratios=widths).tolist()
    for row, title, found in zip(grid, titles, sightings, strict=True):
        if is_text:
            _draw_words(row[0], found)
            draw_words(row[1], list(map(str, found[0].sample)), _shares(found[0].values), _LINE, _LINES, "medium")
        else:
            for ax, sighting in zip(row[:_CROPS], found, strict=False):
                _draw_sample(ax, sighting, whole=False)
            _draw_sample(row[-1], found[0], whole=True)
        label = "\n".join(wrap(line, 20) for line in title.splitlines())
        as_text([row[0].set_ylabel(label, rotation=0, ha="right", va="center")])
        for ax in row:
            ax.set(xticks=[], yticks=[])
    grid[0][0].set_title("Where it is strongest", loc="left", fontsize="medium")
    grid[0][-1].set_title("Its map", loc="left", fontsize="medium")
    return figure, grid


def _shares(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """From 0 to 1. Where a map has positive values, the others are none of the concept."""
    lowest = max(values.min(), 0) if values.max() > 0 else values.min()
    return np.clip((values - lowest) / ((values.max() - lowest) or 1), 0, 1)


def _draw_sample(ax: "Axes", sighting: Sighting, *, whole: bool) -> None:
    """The whole sample under its map, or the part around the map's peak."""
    sample, values = np.nan_to_num(np.asarray(sighting.sample)), sighting.values
    if sample.ndim == 2:
        ax.plot(sample[:8].T, color="0.2", linewidth=0.8)
        shade, extent = _shares(values)[None], (-0.5, sample.shape[1] - 0.5, *ax.get_ylim())
        ax.imshow(shade, cmap="Oranges", vmin=0, vmax=1.5, extent=extent, aspect="auto", visible=whole)
        ax.set_xlim(extent[:2] if whole else _around(int(values.argmax()), values.size, sample.shape[1]))
        return
    image = np.moveaxis(sample, 0, -1) if len(sample) == 3 else sample.mean(0)
    shown = ax.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray")
    if whole:
        overlay = np.zeros((*values.shape, 4))
        overlay[..., 3] = 0.7 * (1 - _shares(values))  # the rest is dimmed, so the concept keeps its own colours
        ax.imshow(overlay, extent=shown.get_extent(), interpolation="bilinear")
        smooth = ndimage.zoom(_shares(values), 8, order=1, mode="nearest", grid_mode=True)
        if np.ptp(smooth) > 0.5:
            ax.contour(smooth, [0.5], colors="cyan", linewidths=1, extent=shown.get_extent(), origin="upper")
    else:
        row, column = divmod(int(values.argmax()), values.shape[1])
        ax.set(xlim=_around(column, values.shape[1], image.shape[1]), ylim=_around(row, len(values), len(image))[::-1])


def _around(cell: int, cells: int, length: int) -> tuple[float, float]:
    """A span of the input around one cell of a map: three cells, or a quarter of it if that is more."""
    span = min(length, max(3 * length / cells, length / 4))
    start = min(max((cell + 0.5) * length / cells - span / 2, 0), length - span) - 0.5
    return start, start + span


def _draw_words(ax: "Axes", sightings: Sequence[Sighting]) -> None:
    words = list(dict.fromkeys(str(found.sample[int(found.values.argmax())]) for found in sightings))
    as_text([ax.text(0.04, 0.5, wrap(", ".join(words[:8]), 24), va="center", transform=ax.transAxes)])
