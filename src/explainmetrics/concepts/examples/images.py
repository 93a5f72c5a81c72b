"""Images in folders, as paths, or already opened."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from explainmetrics.core.nested import plain, tensors_in
from explainmetrics.core.types import FilePath

if TYPE_CHECKING:
    from PIL.Image import Image

# From a PIL image to one example: a tensor without a batch axis, or a dict of them.
Transform = Callable[[Any], object]

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def concept_folders(folder: FilePath) -> dict[str, Path]:
    """A concept for each sub-folder."""
    found = {path.name: path for path in sorted(Path(folder).iterdir()) if path.is_dir() and _is_shown(path.name)}
    if not found:
        raise ValueError(
            f"`concepts` is the folder {str(folder)!r}, which has no sub-folder for a concept. "
            "If it holds one concept's images, pass `{name: folder}`."
        )
    return found


def images_in(source: object) -> "Sequence[FilePath | Image] | None":
    """The images that ``source`` stands for; None if it is something else."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        files = []
        for folder, subfolders, names in os.walk(Path(source), followlinks=True):
            subfolders[:] = filter(_is_shown, subfolders)
            files += [Path(folder, name) for name in names if _is_shown(name) and _is_image(name)]
        return sorted(files)
    if isinstance(source, list | tuple) and source and all(isinstance(x, os.PathLike) or _is_image(x) for x in source):
        return source
    return None


class Images(Dataset[object]):
    def __init__(self, images: "Sequence[FilePath | Image]", transform: Transform) -> None:
        self._images, self._transform = images, transform

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> object:
        return self._transform(_upright_rgb(self._images[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[object]:
        items = [self[index] for index in indices]
        shapes = [[tuple(tensor.shape) for tensor in tensors_in(plain(item))] for item in items]
        for index, found in zip(indices, shapes, strict=True):
            if not found or found != shapes[0]:
                raise ValueError(
                    f"`transform` must give tensors of one shape, but gave {found or 'no tensor'} for "
                    f"{self._images[index]} and {shapes[0]} for the first of its batch. Resize and convert in it."
                )
        return items


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def _is_image(item: object) -> bool:
    if isinstance(item, str):
        return Path(item).suffix.lower() in _SUFFIXES
    return any(kind.__module__ == "PIL.Image" for kind in type(item).__mro__)


def _upright_rgb(image: "FilePath | Image") -> "Image":
    try:
        from PIL import Image, ImageOps
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Image files need Pillow, from the `images` extra: run `pip install pillow`."
        ) from error
    if isinstance(image, str | os.PathLike):
        try:
            with Image.open(image) as opened:
                opened.load()
                return _upright_rgb(opened)
        except (OSError, SyntaxError) as error:
            raise ValueError(f"Cannot read the image {str(image)!r} ({error}). Replace or remove it.") from error
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):  # `convert` would clip it to white
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.mode in ("I", "F"):
        raise ValueError(
            f"The image {getattr(image, 'filename', image)!r} holds 32-bit values, whose range of colours is unknown. "
            "Read such images yourself, and pass a tensor or a Dataset."
        )
    return upright.convert("RGB")
