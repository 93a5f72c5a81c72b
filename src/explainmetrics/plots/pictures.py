"""A sample under its map, in the one form that pages, figures and saved results share."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from explainmetrics.core.documents import Document, from_array, to_array

Kind = Literal["image", "series", "words", "columns"]
PictureValues = NDArray[np.floating]

POSITIVE, NEGATIVE = (255, 120, 0), (0, 110, 255)  # told apart with any colour vision
_SIDE, _STEPS, _CHANNELS, _WORDS, _COLUMNS, _FULL = 128, 400, 8, 300, 10, 127


class Picture(NamedTuple):
    """Small enough to keep, however large the sample was.

    Attributes:
        sample: An ``(H, W, 3)`` image, ``(C, T)`` lines, words with the space before them, or columns with their
            values. None for a map that has no place on its input.
        levels: The map from -127 to 127, with a level per pixel, step, word or column. None if there is no map.
    """

    kind: Kind
    sample: NDArray[np.uint8] | list[str] | None
    levels: NDArray[np.int8] | None

    @property
    def shares(self) -> PictureValues:
        """The map from -1 to 1."""
        if self.levels is not None:
            return self.levels / _FULL
        shape = np.shape(self.sample or []) if isinstance(self.sample, list | None) else self.sample.shape
        return np.zeros(shape[:2] if self.kind == "image" else shape[-1:])

    def to_document(self) -> Document:
        return {name: from_array(x) if isinstance(x, np.ndarray) else x for name, x in self._asdict().items()}

    @classmethod
    def from_document(cls, stored: Document) -> "Picture":
        parts: list[Any] = [to_array(x) if isinstance(x, dict) else x for x in (stored[name] for name in cls._fields)]
        return cls(*parts)


def of_image(image: PictureValues | None, values: PictureValues | None) -> Picture:
    """From a ``(C, H, W)`` image and a map of any size."""
    shape = np.shape(values) if image is None else image.shape[1:]  # type: ignore[arg-type]
    size = [max(1, round(length * min(1, _SIDE / max(shape)))) for length in shape]
    sample = None
    if image is not None:
        pixels = _bytes(np.moveaxis(image, 0, -1) if len(image) == 3 else _finite(image).mean(0))
        sample = np.array(Image.fromarray(pixels).convert("RGB").resize((size[1], size[0]), Image.Resampling.BOX))
    return Picture("image", sample, None if values is None else _levels(_resized(values, size), 0.99))


def of_series(lines: PictureValues | None, values: PictureValues | None) -> Picture:
    """From ``(C, T)`` lines and a map of any length."""
    length = min(_STEPS, np.size(values) if lines is None else lines.shape[1])  # type: ignore[arg-type]
    shown = None if lines is None else np.stack([_bytes(_resized(line, [length])) for line in lines[:_CHANNELS]])
    return Picture("series", shown, None if values is None else _levels(_resized(values.ravel(), [length]), 0.99))


def of_words(words: list[str], values: PictureValues | None) -> Picture:
    """Of a long text, the part around its strongest word."""
    peak = 0 if values is None or not len(values) else int(np.abs(_finite(values)).argmax())
    start = max(0, min(peak - _WORDS // 2, len(words) - _WORDS))
    before, after = ["…"] * (start > 0), [" …"] * (start + _WORDS < len(words))
    shown = None if values is None else np.pad(values[start : start + _WORDS], (len(before), len(after)))
    return Picture(
        "words", [*before, *words[start : start + _WORDS], *after], None if shown is None else _levels(shown)
    )


def of_columns(names: list[str], row: PictureValues, values: PictureValues | None) -> Picture:
    """The strongest columns, strongest first."""
    order = (np.arange(len(row)) if values is None else np.argsort(-np.abs(_finite(values)), kind="stable"))[:_COLUMNS]
    cells = [f"{names[column]} = {row[column]:.4g}" for column in order]
    return Picture("columns", cells, None if values is None else _levels(values[order]))


def tints(shares: PictureValues) -> PictureValues:
    """Red, green, blue and opacity from 0 to 1, on a new last axis."""
    colours = np.where(shares[..., None] < 0, NEGATIVE, POSITIVE) / 255
    return np.concatenate([colours, 0.85 * np.abs(shares)[..., None]], axis=-1)


def overlaid(picture: Picture) -> NDArray[np.uint8]:
    """An image under its map. It is grey there, so that any colour is the map's."""
    tint = tints(picture.shares)
    grey = 1.0 if picture.sample is None else 0.1 + 0.75 * np.asarray(picture.sample).mean(-1, keepdims=True) / 255
    return np.asarray(255 * (grey * (1 - tint[..., 3:]) + tint[..., :3] * tint[..., 3:])).round().astype(np.uint8)


def _finite(values: PictureValues) -> PictureValues:
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _bytes(values: PictureValues) -> NDArray[np.uint8]:
    values = _finite(values)
    return np.asarray(255 * (values - values.min()) / (np.ptp(values) or 1)).round().astype(np.uint8)


def _levels(values: PictureValues, quantile: float = 1) -> NDArray[np.int8]:
    """Below a ``quantile`` of 1, a few outliers do not leave the rest blank."""
    values = _finite(values)
    sizes = np.abs(values[values != 0])
    peak = np.sort(sizes)[round(quantile * (len(sizes) - 1))] if len(sizes) else 1
    return np.asarray(_FULL * np.clip(values / peak, -1, 1)).round().astype(np.int8)


def _resized(values: PictureValues, size: list[int]) -> PictureValues:
    """Each new cell takes the strongest value that it covers, since a mean would cancel signs."""
    values = _finite(values)
    for axis, length in enumerate(size):
        if values.shape[axis] != length:
            starts = np.arange(length) * values.shape[axis] // length
            high, low = np.maximum.reduceat(values, starts, axis), np.minimum.reduceat(values, starts, axis)
            values = np.where(high >= -low, high, low)
    return values
