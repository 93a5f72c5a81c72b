"""Which features are removed together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import as_index, as_tensor, check_count
from explainmetrics.core.maps import Maps
from explainmetrics.core.nested import fresh, tensors_in
from explainmetrics.core.types import ArrayLike

# A patch size, an id per feature, the name of an input that holds such ids, or a function from the inputs to them.
OneSegments = int | ArrayLike | str | Callable[[Any], ArrayLike] | None
Segments = OneSegments | tuple[OneSegments, ...]


def segment_ids(segments: Sequence[OneSegments], maps: Maps, batch: Batch) -> Tensor | None:
    """Each feature's unit, numbered from 0 in each sample, or -1 if it is never removed; None without segments."""
    if all(given is None for given in segments):
        return None
    masks = [None] * len(segments) if maps.mask is None else maps.mask.split(maps.widths, dim=1)
    numbered, offset = [], torch.zeros(maps.size, 1, dtype=torch.long, device=maps.device)
    for given, part, real in zip(segments, maps.parts, masks, strict=True):
        if given is None or as_index(given) is not None:
            ids = _patches(1 if given is None else check_count("segments", given), part.shape, real, maps.device)
        elif isinstance(given, str) or callable(given):
            ids = _fitted(_from_inputs(given, batch), maps.size, part.shape)
        else:
            ids = as_tensor(given, "segments")
            ids = _fitted(batch.own_rows(ids, "segments") if ids.ndim > len(part.shape) else ids, maps.size, part.shape)
        ids = ids.to(maps.device).expand(maps.size, -1)
        dense = _renumbered(ids if real is None else ids.where(real, -1))
        numbered.append((dense + offset).where(dense >= 0, -1))
        offset = offset + dense.amax(1, keepdim=True) + 1
    return torch.cat(numbered, dim=1)


def _from_inputs(given: str | Callable[[Any], ArrayLike], batch: Batch) -> Tensor:
    if callable(given):
        return as_tensor(given(fresh(batch.users_inputs)), "segments")
    if given not in batch.names:
        raise ValueError(f"`segments` is {given!r}, which is not the key of one of the inputs: {list(batch.names)}.")
    return tensors_in(batch.inputs)[batch.names.index(given)]


def _patches(side: int, shape: tuple[int, ...], real: Tensor | None, device: torch.device) -> Tensor:
    if len(shape) == 1 and real is not None:  # counted along the real tokens, wherever the padding is
        return (real.cumsum(1) - 1) // side
    ids = torch.zeros((), dtype=torch.long, device=device)
    for length in shape:
        ids = ids[..., None] * length + torch.arange(length, device=device) // side
    return ids.reshape(1, -1)


def _fitted(ids: Tensor, size: int, shape: tuple[int, ...]) -> Tensor:
    """Ids with no more axes than a map are the same for every sample."""
    if ids.is_floating_point():
        raise ValueError(f"`segments` must be integers, got {ids.dtype}. Use -1 for features that are never removed.")
    try:
        flat = ids.squeeze(1) if ids.ndim == len(shape) + 2 else ids
        return flat.long().expand(size, *shape).reshape(size, -1)
    except RuntimeError as error:
        raise ValueError(
            f"`segments` has shape {tuple(ids.shape)}, but the maps have shape {(size, *shape)} after channel "
            "averaging. Give a patch size, an id per feature, or a function from the inputs to their ids."
        ) from error


def _renumbered(ids: Tensor) -> Tensor:
    ordered, order = ids.sort(1)
    is_new = torch.cat([ordered[:, :1] >= 0, (ordered[:, 1:] != ordered[:, :-1]) & (ordered[:, 1:] >= 0)], dim=1)
    return torch.empty_like(ordered).scatter_(1, order, is_new.cumsum(1) - 1)
