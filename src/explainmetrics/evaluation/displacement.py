"""Displaced maps: an explainer's own attributions, moved to the wrong positions.

They keep their resolution, smoothness and values but carry no information, so their score is the chance level.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import position_keys, random_integers, seed_of
from explainmetrics.core.rows import row_cosine, row_count, row_sum
from explainmetrics.data.maps import Maps
from explainmetrics.evaluation.map_sizes import at_input_size
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.model.layout import masks_of

_SMOOTH_Z_SCORE = 5  # standard errors of the correlation between neighbours; noise stays below this


def displaced(explained: ExplainedBatch) -> ExplainedBatch:
    """Return the batch with displaced maps: grids and time series are flipped, and tokens and columns are shuffled.

    A flip reverses every spatial dimension, which rotates an image by 180 degrees. A circular shift would leave a seam,
    which models that are sensitive to edges penalise. Padding and special tokens stay in place.
    """
    if len(explained.roles) == 1 and explained.facts.sites[explained.roles[0].position].masks:
        is_series = _are_ordered(explained) == [True]  # a coarse map must be upsampled to match the padding mask
        explained = at_input_size(explained, signed=True, per_channel=False) if is_series else explained
    assert explained.layouts is not None
    parts = Maps(explained.maps, None, explained.channel_dim).parts
    masks = masks_of(explained.layouts, explained.channel_dim, keep_special=False) or [None] * len(parts)
    keys, moved = position_keys(explained.batch.positions_of(explained.size)), []
    for index, (part, mask, is_ordered) in enumerate(zip(parts, masks, _are_ordered(explained), strict=True)):
        values = part.values.reshape(*part.values.shape[:2], -1)
        real = torch.ones_like(values[:, 0], dtype=torch.bool) if mask is None else mask.reshape(len(values), -1)
        real = real.to(values.device)
        positions = (~real).byte().argsort(dim=1, stable=True)  # unmasked positions first, in their order
        sort_keys = -torch.arange(real.shape[1], device=real.device).expand_as(real)
        if not is_ordered:
            random_keys = random_integers(
                keys.to(real.device), real.shape[1], real, seed_of(explained.seed, "moved", index)
            )
            sort_keys = sort_keys.where(_is_smooth(values, real, positions)[:, None], random_keys)
        origins = torch.empty_like(positions).scatter_(
            1, positions, sort_keys.where(real, 2**31).argsort(dim=1, stable=True)
        )
        values = values.gather(2, origins[:, None].expand_as(values)).view(part.values.shape)
        moved.append(values.movedim(1, part.axis) if part.axis else values.view(explained.maps[index].shape))
    return replace(explained, maps=tuple(moved), maps_key=object())


def _are_ordered(explained: ExplainedBatch) -> list[bool]:
    """Check for each map whether it belongs to a grid or a time series."""
    keys = list(explained.model.layers) if explained.is_at_layer else [role.position for role in explained.roles]
    sites = [explained.facts.sites[key] for key in keys]
    if len(sites) != len(explained.maps):
        return [x.ndim > 2 for x in explained.maps]
    are_embeddings = [not explained.is_at_layer and site.ndim == 3 and site.averaged == 2 for site in sites]
    # A flat input that the model reshapes may be a series or an image. Flipping is also valid if it is tabular.
    unfolds = explained.facts.unfolds and not explained.is_at_layer and len(sites) == 1
    return [
        (site.ndim > 2 or unfolds) and not site.is_tokens and not is_embedded
        for site, is_embedded in zip(sites, are_embeddings, strict=True)
    ]


def _is_smooth(values: Tensor, real: Tensor, positions: Tensor) -> Tensor:
    """Check for each sample whether neighbouring values correlate, as in a waveform. A shuffle would destroy that."""
    rows, real = values.to(float_dtype(values)).mean(1).gather(1, positions), real.gather(1, positions)
    count, rows = row_count(real), rows.where(real, 0)
    centred = (rows - (row_sum(rows) / count)[:, None]).where(real, 0)
    return row_cosine(centred, pad(centred[:, 1:], (0, 1))) * count.sqrt() > _SMOOTH_Z_SCORE
