"""Bringing a table's maps to one size, since the concentration of a map depends on its number of features."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import interpolate

from explainmetrics.core.maps import InputMaps, Maps
from explainmetrics.core.regions import enlarged
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.model.layout import Layout

Shapes = tuple[tuple[int, ...], ...]


def feature_shapes(explained: ExplainedBatch) -> Shapes:
    """Each map's shape after channel averaging, without axes of length 1."""
    parts = Maps(explained.maps, None, explained.channel_dim).parts
    return tuple(tuple(length for length in part.shape if length > 1) for part in parts)


def at_input_size(explained: ExplainedBatch, *, signed: bool, per_channel: bool = True) -> ExplainedBatch:
    """With a value for each of the input's features. Maps that have no place on the input stay as they are.

    Unless ``per_channel``, a map with one value for all of a time series' channels keeps that.
    """
    laid = explained.on_inputs(signed=signed)
    if len(laid.maps) != 1 or len(laid.roles) != 1:
        return laid
    site, layout = laid.facts.sites[laid.roles[0].position], laid.input_layout()
    axis = layout.channel_axis("auto") if site.ndim > 2 else None
    size = [length for number, length in enumerate(layout.shape) if number not in (0, axis)]
    (part,) = Maps(laid.maps, None, laid.channel_dim).parts
    values = part.values
    if len(part.shape) == 1 < len(size) and layout.channels is not None:  # a value per step of a time series
        values = values.unsqueeze(1 + layout.channels)
    if not per_channel and axis is None and layout.channels and values.ndim == 2 + len(size):
        size[layout.channels - 1] = values.shape[1 + layout.channels]
    fits = values.ndim == 2 + len(size) and all(map(int.__le__, values.shape[2:], size)) and len(size) <= 3
    if not fits or list(part.shape) == size or (site.ndim == 2 and laid is explained):  # columns cannot be resized
        return laid
    resized = enlarged(InputMaps(values, 1), size, signed=signed)
    return _with_map(laid, resized[:, 0] if axis is None else resized.movedim(1, axis), layout)


def thinned(control: ExplainedBatch, shape: tuple[int, ...], *, signed: bool) -> ExplainedBatch:
    """A control's values at evenly spaced features. Averaging would make noise flat."""
    (part,) = Maps(control.maps, None, control.channel_dim).parts
    values = (part.values if signed else part.values.abs()).mean(1, keepdim=True)
    if len(shape) != len(part.shape):
        values = interpolate(values.flatten(2), math.prod(shape), mode="nearest-exact")
    else:
        values = interpolate(values, shape, mode="nearest-exact")
    values = values.reshape(len(values), *shape)
    return _with_map(control, values, Layout("the attributions", tuple(values.shape), averaged=None))


def _with_map(explained: ExplainedBatch, values: Tensor, on: Layout) -> ExplainedBatch:
    layouts = [on.of_attributions(tuple(values.shape))]
    return replace(explained, maps=(values,), layouts=layouts, axes="auto", maps_key=object())
