"""Resizing the explainers' maps to one size, since a map's concentration depends on its number of features."""

import math
from dataclasses import replace

from torch.nn.functional import interpolate

from explainmetrics.core.draws import position_keys, seed_of
from explainmetrics.data.maps import InputMaps, Maps
from explainmetrics.data.regions import enlarged
from explainmetrics.explainers.controls import RandomExplainer, noise
from explainmetrics.explainers.explained_batch import ExplainedBatch

MapShapes = tuple[tuple[int, ...], ...]


def feature_shapes(explained: ExplainedBatch) -> MapShapes:
    """Return each map's shape after channel averaging, without dimensions of size 1."""
    parts = Maps(explained.maps, None, explained.channel_dim).parts
    return tuple(tuple(length for length in part.shape if length > 1) for part in parts)


def at_input_size(explained: ExplainedBatch, *, signed: bool, per_channel: bool = True) -> ExplainedBatch:
    """Return the batch with its maps upsampled to the input's size. Maps that do not align with it are not resized.

    With ``per_channel=False``, a map with one value for all channels of a time series is not expanded over them.
    """
    projected = explained.on_inputs(signed=signed)
    has_no_positions = projected is explained and projected.is_at_layer and projected.maps[0].ndim == 2
    if len(projected.maps) != 1 or len(projected.roles) != 1 or has_no_positions:
        return projected
    site, layout = projected.facts.sites[projected.roles[0].position], projected.input_layout()
    axis = layout.channel_axis("auto") if site.ndim > 2 else None
    size = [length for dim, length in enumerate(layout.shape) if dim not in (0, axis)]
    (part,) = Maps(projected.maps, None, projected.channel_dim).parts
    values = part.values
    if (
        len(part.shape) == 1 and site.ndim == 3 and axis is None and layout.channels is not None
    ):  # a value per step of a time series
        values = values.unsqueeze(1 + layout.channels)
    if not per_channel and axis is None and layout.channels and values.ndim == 2 + len(size):
        size[layout.channels - 1] = values.shape[1 + layout.channels]
    fits = values.ndim == 2 + len(size) and all(map(int.__le__, values.shape[2:], size)) and len(size) <= 3
    if not fits or list(part.shape) == size or (site.ndim == 2 and projected is explained):  # columns cannot be resized
        return projected
    resized = enlarged(InputMaps(values, 1), size, signed=signed)
    values = resized[:, 0] if axis is None else resized.movedim(1, axis)
    layouts = [layout.of_attributions(tuple(values.shape))]
    return replace(projected, maps=(values,), layouts=layouts, axes="auto", maps_key=object())


def resize_control(control: ExplainedBatch, lead: ExplainedBatch, *, signed: bool) -> ExplainedBatch:
    """Return the ``control`` explainer's maps in the shape of the ``lead`` explainer's.

    Random maps are drawn again at that shape. Edge maps are sampled at evenly spaced pixels, since averaging would
    flatten them.
    """
    assert lead.layouts is not None
    (part,), (layout,) = Maps(lead.maps, None, lead.channel_dim).parts, lead.layouts
    if isinstance(control.explainer, RandomExplainer):
        keys = position_keys(lead.batch.positions_of(lead.size)).to(part.values.device)
        values = noise(keys, replace(layout, averaged=part.axis), seed_of(lead.seed, "control", 0))
    else:
        (edges,) = Maps(control.maps, None, control.channel_dim).parts
        values = (edges.values if signed else edges.values.abs()).mean(1, keepdim=True)
        if len(edges.shape) != len(part.shape):
            values = values.flatten(2)
        size = part.shape if values.ndim == part.values.ndim else math.prod(part.shape)
        values = interpolate(values, size, mode="nearest-exact").reshape(-1, 1, *part.shape).expand_as(part.values)
        values = values[:, 0] if part.axis is None else values.movedim(1, part.axis)
    return replace(lead, maps=(values,), maps_key=object())
