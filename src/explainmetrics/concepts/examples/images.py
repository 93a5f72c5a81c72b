"""Reading concept examples that are images: folders, paths or PIL images."""

import io
import mimetypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.types import FilePath
from explainmetrics.data.nested import plain, tensors_in

# From a PIL image to one example: a tensor without a batch dimension, or a dict of them.
Transform = Callable[[Any], object]

_CACHE_BYTES = 2**27  # the size of each set's file cache


def concept_folders(folder: FilePath) -> dict[str, Path]:
    """Return the sub-folders of ``folder`` by name, one per concept."""
    folders = {
        path.name: path
        for path in sorted(Path(folder).expanduser().iterdir())
        if path.is_dir() and _is_visible(path.name)
    }
    if not folders:
        raise ValueError(
            f"`concepts` is the folder {str(folder)!r}, which has no sub-folder for a concept. "
            "If it holds one concept's images, pass `{name: folder}`."
        )
    return folders


def images_in(source: object) -> Sequence[FilePath | Image.Image] | None:
    """Return the images in a folder, list or tuple, as paths or PIL images. Return None for any other ``source``."""
    if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
        return sorted(filter(_holds_image, _files_in(Path(source).expanduser())))
    if isinstance(source, list | tuple) and source and all(isinstance(x, os.PathLike) or _is_image(x) for x in source):
        return source
    return None


class Images(PicklesLambdas, Dataset[object]):
    """A dataset of transformed images.

    It caches the files' bytes up to a limit, so that a long run survives the folder's removal, and every epoch has the
    same examples.
    """

    def __init__(self, images: Sequence[FilePath | Image.Image], transform: Transform) -> None:
        self._images, self._transform = images, transform
        self._files: dict[int, bytes] = {}
        self._room = _CACHE_BYTES

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_files": {}, "_room": _CACHE_BYTES}

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> object:
        image = self._opened(index)
        if _has_16_bits(image) and not self._uses_16_bits:
            raise ValueError(
                f"{self._images[index]} is a 16-bit image, but no image of its set reaches a quarter of that range, as "
                "with 12-bit scans. In 8 bits they would be nearly black. Scale them yourself, and pass a tensor or a "
                "Dataset."
            )
        return self._transform(_to_rgb(image, self._images[index]))

    @cached_property
    def _uses_16_bits(self) -> bool:
        images = map(self._opened, range(len(self)))
        return any(_has_16_bits(image) and np.asarray(image).max() >= 2**14 for image in images)

    def _opened(self, index: int) -> Image.Image:
        image = self._images[index]
        if not isinstance(image, str | os.PathLike):
            return image
        try:
            content = self._files.get(index) or Path(image).read_bytes()
            # From a path, Pillow maps an uncompressed TIFF into memory, and then rotates it wrongly.
            opened = Image.open(io.BytesIO(content))
            opened.load()
        except (OSError, SyntaxError) as error:
            raise ValueError(
                f"Cannot read the image {str(image)!r} ({error}). Convert, replace or remove it."
            ) from error
        if index not in self._files and len(content) <= self._room:
            self._files[index], self._room = content, self._room - len(content)
        return opened

    def __getitems__(self, indices: Sequence[int]) -> list[object]:
        items = [self[index] for index in indices]
        shapes = [[tuple(tensor.shape) for tensor in tensors_in(plain(item))] for item in items]
        for index, shape in zip(indices, shapes, strict=True):
            if not shape or shape != shapes[0]:
                raise ValueError(
                    f"`transform` must give tensors of one shape, but gave {shape or 'no tensor'} for "
                    f"{self._images[index]} and {shapes[0]} for the first of its batch. Resize and convert in it."
                )
        return items


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def _files_in(top: Path) -> Iterator[Path]:
    """Yield the visible files under ``top``. Symbolic links are followed, and no folder is read twice."""
    visited: set[Path] = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = Path(folder).resolve()
        if real in visited or (visited and real in top.resolve().parents):
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield from (Path(folder, name) for name in names if _is_visible(name))


def _is_image(item: object) -> bool:
    """Check whether ``item`` is a PIL image, or a string with an image file's suffix."""
    if isinstance(item, str):
        return Path(item).suffix.lower() in _suffixes()
    return isinstance(item, Image.Image)


def _suffixes() -> set[str]:
    """Return the suffixes of image files, including formats that Pillow cannot read, so that those raise an error."""
    known = {suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")}
    known |= {".heic", ".heif", ".webp", ".avif", ".jfif", ".dcm"}
    return known | {suffix for suffix, name in Image.registered_extensions().items() if _is_image_format(name)}


def _is_image_format(name: str | None) -> bool:
    """Check whether Pillow opens this format as an image. It also recognises some data and video formats."""
    return name in Image.OPEN and name not in ("BUFR", "GRIB", "HDF5", "MPEG")


def _holds_image(file: Path) -> bool:
    """Check whether a file is an image, by its suffix or else by its content."""
    if _is_image(file.name):
        return True
    with suppress(OSError, SyntaxError, ValueError), Image.open(file) as image:  # downloads often lack a suffix
        return _is_image_format(image.format)
    return False


def _has_16_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))


def _to_rgb(image: Image.Image, source: object) -> Image.Image:
    """Convert an image to 8-bit RGB, with its EXIF orientation applied and any transparency composited on white."""
    upright = ImageOps.exif_transpose(image)
    if _has_16_bits(image):  # `convert` would clip it to white
        return Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8)).convert("RGB")
    if upright.mode in ("I", "F"):
        raise ValueError(
            f"The image {source} holds 32-bit values, whose range of colours is unknown. Read such images yourself, "
            "and pass a tensor or a Dataset."
        )
    if not {"A", "a"} & set(upright.getbands()) and "transparency" not in upright.info:
        return upright.convert("RGB")
    layered = upright.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", layered.size, "white"), layered).convert("RGB")
    if np.asarray(on_white).min() > 240 and np.ptp(np.asarray(layered)[..., 3]):
        raise ValueError(
            f"The image {source} is white on a transparent background, and would vanish when composited on white. "
            "Put such images on the background that the model's inputs have, and pass those."
        )
    return on_white
