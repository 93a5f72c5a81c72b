"""Bringing maps and their true regions onto one grid: coarse maps, boxes, and a margin around a region."""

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
    """Whether a map's positions are those of an image or volume of this ``size``, at a lower resolution."""
    if len(shape) != len(size) or len(size) not in (2, 3) or tuple(shape) == tuple(size):
        return False
    return all(0 < ours <= theirs for ours, theirs in zip(shape, size, strict=True))


def enlarged(part: InputMaps, size: Sequence[int], *, signed: bool) -> Tensor:
    """The mean over the channels, of the values or their magnitudes, interpolated to ``(B, 1, *size)``."""
    values = part.values.to(float_dtype(part.values))
    mean = (values if signed else values.abs()).mean(1, keepdim=True)
    return interpolated(mean, size)


def interpolated(values: Tensor, size: Sequence[int]) -> Tensor:
    """``(B, C, *positions)`` values, resized linearly along one to three axes."""
    resized: Tensor = interpolate(values, tuple(size), mode=_MODES[len(size)])
    return resized


def stacked_boxes(regions: object) -> object:
    """Boxes as one tensor of corners, in which empty ones fill up each sample's list. Anything else stays as it is."""
    if isinstance(regions, Tensor):
        return as_corners(regions, box_format(regions))
    if not isinstance(regions, list) or not regions:
        return regions
    if not all(box_format(item) or (getattr(item, "ndim", 0) == 2 and item.shape[1] == 4) for item in regions):
        return regions
    return pad_sequence([as_corners(as_tensor(x, "regions"), box_format(x)) for x in regions], batch_first=True)


def box_format(boxes: object) -> str | None:
    """The ``format`` that torchvision's ``BoundingBoxes`` carry."""
    found = getattr(boxes, "format", None) if isinstance(boxes, Tensor) else None
    return None if found is None else str(getattr(found, "name", found)).upper()


def as_corners(boxes: Tensor, given: str | None) -> Tensor:
    """``(x1, y1, x2, y2)``, from the ``given`` format."""
    if given is None:
        return boxes
    if given not in ("XYXY", "XYWH", "CXCYWH"):
        raise ValueError(f"`regions` are boxes in the format {given}. Convert them to XYXY, or draw them as a mask.")
    point, rest = boxes.as_subclass(Tensor).float().split(2, -1)
    start = point - rest / 2 if given == "CXCYWH" else point
    return torch.cat([start, rest if given == "XYXY" else start + rest], -1)


def are_boxes(regions: Tensor, size: Sequence[int]) -> bool:
    """Whether regions have the form of boxes on an image of this ``size``, and cannot be a mask of it."""
    is_mask = regions.dtype == torch.bool or regions.shape[1:].numel() == torch.Size(size).numel()
    return len(size) == 2 and regions.ndim in (2, 3) and regions.shape[-1] == 4 and not is_mask


def filled_boxes(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """``(B, H, W)`` flags at the pixels whose centres lie in any of a sample's ``(x1, y1, x2, y2)`` boxes."""
    height, width = size
    corners = (boxes[:, None] if boxes.ndim == 2 else boxes).float()
    left, top, right, bottom = corners.unbind(-1)
    outside = (corners < -1).any(-1) | (right > width + 1) | (bottom > height + 1)
    # Shares may overshoot a little, and the whole image is (0, 0, 1, 1). Only integers can mean its first pixel.
    are_shares = (right > left) & (corners < 1.5).all(-1) & (boxes.is_floating_point() and max(size) > 1)
    refuse(
        outside | are_shares | ~(right >= left) | ~(bottom >= top),
        f"Boxes must be (x1, y1, x2, y2) in the pixels of the {height} x {width} maps. Convert other formats, scale "
        "shares to pixels, clip the boxes to the image, and resize coarse maps to it.",
    )
    rows, columns = (torch.arange(length, device=boxes.device) + 0.5 for length in size)
    in_rows = (top[..., None] <= rows) & (rows < bottom[..., None])
    in_columns = (left[..., None] <= columns) & (columns < right[..., None])
    return in_rows.float().mT @ in_columns.float() > 0


def widened(regions: Tensor, radius: float) -> Tensor:
    """``(B, *positions)`` flags at everything within a Euclidean distance of the regions."""
    squares = torch.where(regions, 0.0, torch.inf)
    for axis in range(1, regions.ndim):  # a squared distance is a sum over the axes, so they can take turns
        length = regions.shape[axis]
        reach = min(int(radius), length - 1)
        padded = pad(squares.movedim(axis, -1), (reach, reach), value=torch.inf)
        nearest = padded[..., reach : reach + length]
        for shift in range(-reach, reach + 1):
            nearest = torch.minimum(nearest, padded[..., reach + shift : reach + shift + length] + shift**2)
        squares = nearest.movedim(-1, axis)
    return squares <= radius**2
