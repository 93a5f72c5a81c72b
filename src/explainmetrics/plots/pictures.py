"""Thumbnails of samples with their attribution maps, in the one form that pages, figures and saved results share."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from explainmetrics.core.documents import Document, from_array, to_array

Kind = Literal["image", "series", "words", "columns"]
PictureValues = NDArray[np.floating]
Limits = tuple[float, float]

POSITIVE, NEGATIVE = (255, 120, 0), (0, 110, 255)  # orange and blue, which are colour-blind safe
_OUTLINE = (0, 230, 170)
_MAX_OPACITY = 0.7
_MAX_SIDE, _MAX_STEPS, _MAX_CHANNELS, _MAX_WORDS, _MAX_COLUMNS, _MAX_LEVEL = 128, 400, 8, 300, 10, 127


class Picture(NamedTuple):
    """A thumbnail of a sample and its attribution map, small enough to store however large the sample was.

    Attributes:
        sample: An ``(H, W, 3)`` image, ``(C, T)`` lines, words with the space before them, or columns with their
            values. None for a map that cannot be overlaid on its input.
        levels: The map from -127 to 127, with a level per pixel, step, word or column. None if there is no map.
        region: For an image, 1 inside the true region. None if the batch has none.
        edited: The same sample after an edit.
    """

    kind: Kind
    sample: NDArray[np.uint8] | list[str] | None
    levels: NDArray[np.int8] | None
    region: NDArray[np.uint8] | None = None
    edited: NDArray[np.uint8] | list[str] | None = None

    @property
    def shares(self) -> PictureValues:
        """The map scaled from -1 to 1, or zeros if there is no map."""
        if self.levels is not None:
            return self.levels / _MAX_LEVEL
        shape = np.shape(self.sample or []) if isinstance(self.sample, list | None) else self.sample.shape
        return np.zeros(shape[:2] if self.kind == "image" else shape[-1:])

    @property
    def edit_pair(self) -> tuple["Picture", "Picture"]:
        """The sample without and with its edit, as two pictures. Words and columns that differ are marked."""
        before, after = self.sample, self.edited
        if not isinstance(before, list) or not isinstance(after, list):
            return Picture(self.kind, before, None), Picture(self.kind, after, None)
        removed, added = (np.full(len(x), _MAX_LEVEL // 2, np.int8) for x in (before, after))
        for first, second, size in SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks():
            removed[first : first + size] = added[second : second + size] = 0
        return Picture(self.kind, before, -removed), Picture(self.kind, after, added)

    def to_document(self) -> Document:
        return {
            name: from_array(x) if isinstance(x, np.ndarray) else x
            for name, x in self._asdict().items()
            if x is not None or name not in self._field_defaults
        }

    @classmethod
    def from_document(cls, stored: Document) -> "Picture":
        parts: dict[str, Any] = {name: to_array(x) if isinstance(x, dict) else x for name, x in stored.items()}
        return cls(**parts)


def of_image(
    image: PictureValues | None,
    values: PictureValues | None,
    region: PictureValues | None = None,
    limits: Limits | None = None,
) -> Picture:
    """Return the picture of a ``(C, H, W)`` image, with a map and a region of any size.

    ``limits`` are the values of black and white, by default the image's extremes.
    """
    shape = np.shape(values) if image is None else image.shape[1:]  # type: ignore[arg-type]
    size = [max(1, round(length * min(1, _MAX_SIDE / max(shape)))) for length in shape]
    sample = None
    if image is not None:
        pixels = _to_uint8(np.moveaxis(image, 0, -1) if len(image) == 3 else _finite(image).mean(0), limits)
        sample = np.array(Image.fromarray(pixels).convert("RGB").resize((size[1], size[0]), Image.Resampling.BOX))
    levels = None if values is None else _quantised(_resized(values, size), 0.99)
    return Picture("image", sample, levels, None if region is None else _resized(region, size).astype(np.uint8))


def of_series(lines: PictureValues | None, values: PictureValues | None, limits: Limits | None = None) -> Picture:
    """Return the picture of a ``(C, T)`` series and a map of any length. By default each line has its own limits."""
    length = min(_MAX_STEPS, np.size(values) if lines is None else lines.shape[1])  # type: ignore[arg-type]
    shown = (
        None
        if lines is None
        else np.stack([_to_uint8(_resized(line, [length]), limits) for line in lines[:_MAX_CHANNELS]])
    )
    return Picture("series", shown, None if values is None else _quantised(_resized(values.ravel(), [length]), 0.99))


def of_words(words: list[str], values: PictureValues | None) -> Picture:
    """Return the picture of a text. A long text is truncated to the part around its strongest word."""
    peak = 0 if values is None or not len(values) else int(np.abs(_finite(values)).argmax())
    start = max(0, min(peak - _MAX_WORDS // 2, len(words) - _MAX_WORDS))
    before, after = ["…"] * (start > 0), [" …"] * (start + _MAX_WORDS < len(words))
    shown = None if values is None else np.pad(values[start : start + _MAX_WORDS], (len(before), len(after)))
    return Picture(
        "words", [*before, *words[start : start + _MAX_WORDS], *after], None if shown is None else _quantised(shown)
    )


def of_columns(names: list[str], row: PictureValues | Sequence[object], values: PictureValues | None) -> Picture:
    """Return the picture of a table row: the columns with the largest absolute attributions, largest first."""
    order = (np.arange(len(row)) if values is None else np.argsort(-np.abs(_finite(values)), kind="stable"))[
        :_MAX_COLUMNS
    ]
    texts = [f"{row[column]:.4g}" if isinstance(row[column], Real) else f"{row[column]!s:.60}" for column in order]
    cells = [f"{names[column]} = {text}" for column, text in zip(order, texts, strict=True)]
    return Picture("columns", cells, None if values is None else _quantised(values[order]))


def tints(shares: PictureValues) -> PictureValues:
    """Map attributions from -1 to 1 to RGBA colours from 0 to 1, in a new last dimension."""
    colours = np.where(shares[..., None] < 0, NEGATIVE, POSITIVE) / 255
    return np.concatenate([colours, 0.85 * np.abs(shares)[..., None]], axis=-1)


def overlaid(picture: Picture) -> NDArray[np.uint8]:
    """Return the ``(H, W, 3)`` image with its map overlaid, and with its region outlined.

    The image is made grey, so that all colour is the map's. The colour takes on the image's shading, which so stays
    visible under the strongest attribution.
    """
    colours, opacity = tints(picture.shares)[..., :3], _MAX_OPACITY * np.abs(picture.shares)[..., None]
    grey = 1.0 if picture.sample is None else np.asarray(picture.sample).mean(-1, keepdims=True) / 255
    pixels = 255 * (grey * (1 - opacity) + colours * (0.6 + 0.4 * grey) * opacity)
    return outlined(np.asarray(pixels).round().astype(np.uint8), picture.region)


def outlined(pixels: NDArray[np.uint8], region: NDArray[np.uint8] | None) -> NDArray[np.uint8]:
    """Draw a region's outline on an image. A small one is enlarged first, so that the line hides no whole pixel."""
    if region is None:
        return pixels
    factor = max(2, 2 * _MAX_SIDE // max(region.shape))
    pixels, inside = (x.repeat(factor, 0).repeat(factor, 1) for x in (pixels, region))
    pixels[(inside > 0) & ~ndimage.binary_erosion(inside, iterations=2)] = _OUTLINE
    return pixels


def _finite(values: PictureValues) -> PictureValues:
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _to_uint8(values: PictureValues, limits: Limits | None) -> NDArray[np.uint8]:
    """Rescale values so that the ``limits``, or else their own extremes, become 0 and 255."""
    values = _finite(values)
    low, high = limits or (values.min(), values.max())
    return np.asarray(255 * (values - low) / (high - low or 1)).round().clip(0, 255).astype(np.uint8)


def _quantised(values: PictureValues, quantile: float = 1) -> NDArray[np.int8]:
    """Scale a map to integers from -127 to 127, clipping at a ``quantile`` of its non-zero magnitudes.

    A ``quantile`` below 1 keeps a few outliers from making the rest look blank.
    """
    values = _finite(values)
    sizes = np.abs(values[values != 0])
    peak = np.sort(sizes)[round(quantile * (len(sizes) - 1))] if len(sizes) else 1
    return np.asarray(_MAX_LEVEL * np.clip(values / peak, -1, 1)).round().astype(np.int8)


def _resized(values: PictureValues, size: list[int]) -> PictureValues:
    """Resize by keeping the value of largest magnitude in each cell, since a mean would cancel opposite signs."""
    values = _finite(values)
    for axis, length in enumerate(size):
        if values.shape[axis] != length:
            starts = np.arange(length) * values.shape[axis] // length
            high, low = np.maximum.reduceat(values, starts, axis), np.minimum.reduceat(values, starts, axis)
            values = np.where(high >= -low, high, low)
    return values
