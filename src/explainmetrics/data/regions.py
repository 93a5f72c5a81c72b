"""Aligning attribution maps with ground-truth regions: upsampling maps, rasterizing boxes and dilating regions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torch.nn.utils.rnn import pad_sequence

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.faults import refuse
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.maps import InputMaps

_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def is_coarser(shape: Sequence[int], size: Sequence[int]) -> bool:
    """Check whether ``shape`` is a lower resolution of an image or volume of this ``size``."""
    if len(shape) != len(size) or len(size) not in (2, 3) or tuple(shape) == tuple(size):
        return False
    return all(0 < coarse <= full for coarse, full in zip(shape, size, strict=True))


def enlarged(part: InputMaps, size: Sequence[int], *, signed: bool) -> Tensor:
    """Average the channels, and upsample to ``(B, 1, *size)``. Absolute values are averaged unless ``signed``."""
    values = part.values.to(float_dtype(part.values))
    mean = (values if signed else values.abs()).mean(1, keepdim=True)
    return interpolated(mean, size)


def interpolated(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resize ``(B, C, *positions)`` values to ``size`` by linear interpolation in one to three dimensions."""
    resized: Tensor = interpolate(values, tuple(size), mode=_MODES[len(size)])
    return resized


def stacked_boxes(regions: object) -> object:
    """Convert bounding boxes to one XYXY tensor, padding each sample's with empty boxes. Leave other regions as is."""
    if isinstance(regions, Tensor):
        return as_corners(regions, box_format(regions))
    if not isinstance(regions, list) or not regions:
        return regions
    if all(isinstance(item, list) for item in regions) and len(set(map(len, regions))) > 1:
        rows = [row for item in regions for row in item]
        if all(isinstance(row, list | tuple) for row in rows) and (widths := set(map(len, rows))) in ({4}, {6}):
            regions = [torch.tensor(item).reshape(-1, *widths) for item in regions]
    if not all(box_format(item) or (getattr(item, "ndim", 0) == 2 and item.shape[1] in (4, 6)) for item in regions):
        return regions
    return pad_sequence([as_corners(as_tensor(x, "regions"), box_format(x)) for x in regions], batch_first=True)


def box_format(boxes: object) -> str | None:
    """Return the ``format`` of torchvision's ``BoundingBoxes`` as a string, or None for anything else."""
    given = getattr(boxes, "format", None) if isinstance(boxes, Tensor) else None
    return None if given is None else str(getattr(given, "name", given)).upper()


def as_corners(boxes: Tensor, given: str | None) -> Tensor:
    """Convert boxes from the ``given`` format to ``(x1, y1, x2, y2)``. Return them unchanged if it is None."""
    if given is None:
        return boxes
    if given not in ("XYXY", "XYWH", "CXCYWH"):
        raise ValueError(f"`regions` are boxes in the format {given}. Convert them to XYXY, or draw them as a mask.")
    point, rest = boxes.as_subclass(Tensor).float().split(2, -1)
    start = point - rest / 2 if given == "CXCYWH" else point
    return torch.cat([start, rest if given == "XYXY" else start + rest], -1)


def are_boxes(regions: Tensor, size: Sequence[int]) -> bool:
    """Check whether ``regions`` are shaped like boxes in an image or volume of this ``size``, and not like a mask."""
    is_mask = regions.dtype == torch.bool or regions.shape[1:].numel() == torch.Size(size).numel()
    return len(size) in (2, 3) and regions.ndim in (2, 3) and regions.shape[-1] == 2 * len(size) and not is_mask


def filled_boxes(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Return a ``(B, *size)`` mask of the pixels or voxels whose centres lie in any of a sample's boxes.

    A box is ``(x1, y1, x2, y2)`` or ``(x1, y1, z1, x2, y2, z2)``, and x runs along the last dimension.
    """
    corners = (boxes[:, None] if boxes.ndim == 2 else boxes).float()
    starts, stops = (x.flip(-1) for x in corners.chunk(2, -1))
    outside = (corners < -1).any(-1)
    for stop, length in zip(stops.unbind(-1), size, strict=True):
        outside = outside | (stop > length + 1)
    # Normalized coordinates may slightly exceed 1. As floats, (0, 0, 1, 1) is taken for the whole image, normalized.
    # Only as integers does it mean the first pixel.
    are_small = (stops > starts)[..., -1] & (corners < 1.5).all(-1)
    form = "(x1, y1, x2, y2) in the pixels" if len(size) == 2 else "(x1, y1, z1, x2, y2, z2) in the voxels"
    refuse(
        outside | (are_small & (boxes.is_floating_point() and max(size) > 1)) | ~(stops >= starts).all(-1),
        f"Boxes must be {form} of the {' x '.join(map(str, size))} maps, with x along the last dimension. Convert "
        "other formats, scale normalized coordinates, clip the boxes to the input, and resize coarse maps to it.",
    )
    inside = []
    for start, stop, length in zip(starts.unbind(-1), stops.unbind(-1), size, strict=True):
        centres = torch.arange(length, device=boxes.device) + 0.5
        inside.append(((start[..., None] <= centres) & (centres < stop[..., None])).float())
    leading = inside[0] if len(size) == 2 else (inside[0][..., None] * inside[1][..., None, :]).flatten(2)
    return (leading.mT @ inside[-1] > 0).reshape(len(boxes), *size)


def widened(regions: Tensor, radius: float) -> Tensor:
    """Dilate a ``(B, *positions)`` mask to everything within a Euclidean distance of ``radius``."""
    squares = torch.where(regions, 0.0, torch.inf)
    for axis in range(1, regions.ndim):  # squared distances are separable, so handle one dimension at a time
        length = regions.shape[axis]
        reach = min(int(radius), length - 1)
        padded = pad(squares.movedim(axis, -1), (reach, reach), value=torch.inf)
        nearest = padded[..., reach : reach + length]
        for shift in range(-reach, reach + 1):
            nearest = torch.minimum(nearest, padded[..., reach + shift : reach + shift + length] + shift**2)
        squares = nearest.movedim(-1, axis)
    return squares <= radius**2
