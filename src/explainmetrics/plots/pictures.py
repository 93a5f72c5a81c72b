"""Thumbnails of samples with their attribution maps, in the one form that pages, figures and saved results share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from explainmetrics.core.documents import Document, from_array, to_array

Kind = Literal["image", "series", "words", "columns"]
PictureValues = NDArray[np.floating]

POSITIVE, NEGATIVE = (255, 120, 0), (0, 110, 255)  # orange and blue, which are colour-blind safe
_MAX_SIDE, _MAX_STEPS, _MAX_CHANNELS, _MAX_WORDS, _MAX_COLUMNS, _MAX_LEVEL = 128, 400, 8, 300, 10, 127


class Picture(NamedTuple):
    """A thumbnail of a sample and its attribution map, small enough to store however large the sample was.

    Attributes:
        sample: An ``(H, W, 3)`` image, ``(C, T)`` lines, words with the space before them, or columns with their
            values. None for a map that cannot be overlaid on its input.
        levels: The map from -127 to 127, with a level per pixel, step, word or column. None if there is no map.
    """

    kind: Kind
    sample: NDArray[np.uint8] | list[str] | None
    levels: NDArray[np.int8] | None

    @property
    def shares(self) -> PictureValues:
        """The map scaled from -1 to 1, or zeros if there is no map."""
        if self.levels is not None:
            return self.levels / _MAX_LEVEL
        shape = np.shape(self.sample or []) if isinstance(self.sample, list | None) else self.sample.shape
        return np.zeros(shape[:2] if self.kind == "image" else shape[-1:])

    def to_document(self) -> Document:
        return {name: from_array(x) if isinstance(x, np.ndarray) else x for name, x in self._asdict().items()}

    @classmethod
    def from_document(cls, stored: Document) -> "Picture":
        parts: list[Any] = [to_array(x) if isinstance(x, dict) else x for x in (stored[name] for name in cls._fields)]
        return cls(*parts)


def of_image(image: PictureValues | None, values: PictureValues | None) -> Picture:
    """Return the picture of a ``(C, H, W)`` image and a map of any size."""
    shape = np.shape(values) if image is None else image.shape[1:]  # type: ignore[arg-type]
    size = [max(1, round(length * min(1, _MAX_SIDE / max(shape)))) for length in shape]
    sample = None
    if image is not None:
        pixels = _to_uint8(np.moveaxis(image, 0, -1) if len(image) == 3 else _finite(image).mean(0))
        sample = np.array(Image.fromarray(pixels).convert("RGB").resize((size[1], size[0]), Image.Resampling.BOX))
    return Picture("image", sample, None if values is None else _quantised(_resized(values, size), 0.99))


def of_series(lines: PictureValues | None, values: PictureValues | None) -> Picture:
    """Return the picture of a ``(C, T)`` series and a map of any length."""
    length = min(_MAX_STEPS, np.size(values) if lines is None else lines.shape[1])  # type: ignore[arg-type]
    shown = None if lines is None else np.stack([_to_uint8(_resized(line, [length])) for line in lines[:_MAX_CHANNELS]])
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
    """Return the ``(H, W, 3)`` image with its map overlaid. The image is made grey, so that all colour is the map's."""
    tint = tints(picture.shares)
    grey = 1.0 if picture.sample is None else 0.1 + 0.75 * np.asarray(picture.sample).mean(-1, keepdims=True) / 255
    return np.asarray(255 * (grey * (1 - tint[..., 3:]) + tint[..., :3] * tint[..., 3:])).round().astype(np.uint8)


def _finite(values: PictureValues) -> PictureValues:
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _to_uint8(values: PictureValues) -> NDArray[np.uint8]:
    """Rescale values so that they span 0 to 255."""
    values = _finite(values)
    return np.asarray(255 * (values - values.min()) / (np.ptp(values) or 1)).round().astype(np.uint8)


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
