"""An explainer's own maps in the wrong place. They keep their resolution, smoothness and values, and mean nothing."""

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

_SMOOTH = 5  # standard errors of the correlation of neighbours, which chance does not reach


def displaced(explained: ExplainedBatch) -> ExplainedBatch:
    """Grids and time series are turned by half a circle, and tokens and columns are shuffled.

    A shift would leave a seam, which models that mind edges punish. Padding and special tokens stay where they are.
    """
    if len(explained.roles) == 1 and explained.facts.sites[explained.roles[0].position].masks:
        is_series = _are_ordered(explained) == [True]  # whose padding a coarse map does not show
        explained = at_input_size(explained, signed=True, per_channel=False) if is_series else explained
    assert explained.layouts is not None
    parts = Maps(explained.maps, None, explained.channel_dim).parts
    masks = masks_of(explained.layouts, explained.channel_dim, keep_special=False) or [None] * len(parts)
    keys, moved = position_keys(explained.batch.positions_of(explained.size)), []
    for number, (part, mask, is_ordered) in enumerate(zip(parts, masks, _are_ordered(explained), strict=True)):
        values = part.values.reshape(*part.values.shape[:2], -1)
        real = torch.ones_like(values[:, 0], dtype=torch.bool) if mask is None else mask.reshape(len(values), -1)
        real = real.to(values.device)
        places = (~real).byte().argsort(dim=1, stable=True)  # the real ones first, in their order
        lots = -torch.arange(real.shape[1], device=real.device).expand_as(real)
        if not is_ordered:
            drawn = random_integers(keys.to(real.device), real.shape[1], real, seed_of(explained.seed, "moved", number))
            lots = lots.where(_is_smooth(values, real, places)[:, None], drawn)
        origins = torch.empty_like(places).scatter_(1, places, lots.where(real, 2**31).argsort(dim=1, stable=True))
        values = values.gather(2, origins[:, None].expand_as(values)).view(part.values.shape)
        moved.append(values.movedim(1, part.axis) if part.axis else values.view(explained.maps[number].shape))
    return replace(explained, maps=tuple(moved), maps_key=object())


def _are_ordered(explained: ExplainedBatch) -> list[bool]:
    """For each map, whether it belongs to a grid or a time series."""
    keys = list(explained.model.layers) if explained.is_at_layer else [role.position for role in explained.roles]
    sites = [explained.facts.sites[key] for key in keys]
    if len(sites) != len(explained.maps):
        return [x.ndim > 2 for x in explained.maps]
    are_embeddings = [not explained.is_at_layer and site.ndim == 3 and site.averaged == 2 for site in sites]
    # A flat input that the model unfolds may be a series or an image. Turning is fair for columns too.
    unfolds = explained.facts.unfolds and not explained.is_at_layer and len(sites) == 1
    return [
        (site.ndim > 2 or unfolds) and not site.is_tokens and not is_embedded
        for site, is_embedded in zip(sites, are_embeddings, strict=True)
    ]


def _is_smooth(values: Tensor, real: Tensor, places: Tensor) -> Tensor:
    """For each row, whether neighbours are alike, as along a waveform. A shuffle would not keep that."""
    rows, real = values.to(float_dtype(values)).mean(1).gather(1, places), real.gather(1, places)
    count, rows = row_count(real), rows.where(real, 0)
    centred = (rows - (row_sum(rows) / count)[:, None]).where(real, 0)
    return row_cosine(centred, pad(centred[:, 1:], (0, 1))) * count.sqrt() > _SMOOTH
