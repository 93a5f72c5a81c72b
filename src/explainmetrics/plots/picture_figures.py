"""Matplotlib figures of samples with their attribution maps overlaid."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from explainmetrics.plots.canvas import pyplot, render_literally, wrap
from explainmetrics.plots.pictures import Picture, PictureValues, overlaid, tints

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_pictures(title: str, rows: Mapping[str, Sequence[tuple[str, Picture]]]) -> "Figure":
    """Return a figure with a row of captioned pictures for each name."""
    rows = {name: row for name, row in rows.items() if row}
    columns, is_wide = max(map(len, rows.values())), next(iter(rows.values()))[0][1].kind != "image"
    size = 0.5 + (3.6 if is_wide else 2.1) * columns, 0.4 + 2.7 * len(rows)
    figure: Figure = pyplot().figure(figsize=size, layout="constrained")
    for axes, (name, row) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for ax, (caption, picture) in zip(axes, row, strict=False):
            ax.set(xticks=[], yticks=[])
            _draw(ax, picture)
            render_literally(
                [ax.set_title("\n".join(wrap(line, 30) for line in caption.splitlines()), fontsize="small")]
            )
        for ax in axes[len(row) :]:
            ax.set_visible(False)
        axes[0].set_ylabel(name)
    render_literally([figure.suptitle(wrap(title, 60))])
    return figure


def _draw(ax: "Axes", picture: Picture) -> None:
    sample, shares = picture.sample, picture.shares
    if picture.kind == "image":
        ax.imshow(overlaid(picture))
    elif not isinstance(sample, list):
        lines = shares[None] if sample is None else sample / 255 - 1.1 * np.arange(len(sample))[:, None]
        ax.plot(lines.T, color="0.2", linewidth=0.8)
        ax.imshow(tints(shares)[None], extent=(-0.5, len(shares) - 0.5, *ax.get_ylim()), aspect="auto")
    elif picture.kind == "words":
        draw_words(ax, sample, shares, 36, 9, "small")
    else:
        ax.barh(range(len(sample)), shares, color=tints(np.sign(shares)))
        ax.set_yticks(range(len(sample)), [wrap(cell, 26) for cell in sample], fontsize="x-small")
        ax.invert_yaxis()
        render_literally(ax.get_yticklabels())


def draw_words(ax: "Axes", words: Sequence[str], shares: PictureValues, letters: int, lines: int, size: str) -> None:
    """Draw the lines of a text around its strongest word, with each word highlighted by its attribution."""
    words, positions, line, column = [word.strip() for word in words], [], 0, 0
    for word in words:
        if column and column + len(word) > letters:
            line, column = line + 1, 0
        positions.append((line, column))
        column += len(word) + 1
    top = max(0, min(positions[int(np.abs(shares).argmax())][0] - 1, line + 1 - lines)) if words else 0
    ax.set(xlim=(-1, letters + 1), ylim=(top + lines - 0.3, top - 0.7))
    for word, (line, column), tint in zip(words, positions, tints(shares), strict=True):
        if top <= line < top + lines:
            box = {"facecolor": tuple(tint), "edgecolor": "none", "pad": 1.5}
            render_literally([ax.text(column, line, word, va="center", family="monospace", fontsize=size, bbox=box)])
