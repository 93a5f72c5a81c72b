"""Laying the attributions at a layer on the input, the right way round."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from explainmetrics.core.checks import float_dtype
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.feature_maps import find_feature_maps
from explainmetrics.model.layout import Layout
from explainmetrics.model.placement import cells_of, find_placement
from explainmetrics.model.probing.input_roles import InputRole


def laid_on_input(model: BoundModel, batch: Batch, role: InputRole, maps: Tensor, *, signed: bool) -> Tensor | None:
    """The channels' mean, of values or magnitudes, in the input's shape; None for maps that need at most resizing.

    Maps that the user brings are taken for those of the last feature map that has their shape.
    """
    x, site = tensors_in(batch.inputs)[role.position], model.facts(batch).sites[role.position]
    on = Layout(site.what, tuple(x.shape), channels=site.channels)
    if not role.is_float or (name := _layer_of(model, batch, role, maps, on)) is None:
        return None
    at_layer, values = model.at_layer(name), maps.to(float_dtype(maps))
    layer = at_layer.facts(batch).sites[name]
    if layer.channels is None or not layer.has_positions:
        return None
    values = values if signed else values.abs()
    if values.ndim == layer.ndim:
        channels = layer.channels + (layer.channels < layer.sample_axes[0])
        values = values.mean(channels)
    cells = cells_of(values, layer)
    placement = find_placement(at_layer, batch, role, cells.shape[1:]) if cells.ndim == layer.ndim - 1 else None
    if placement is None:
        return None
    is_image = site.channels is not None and x.ndim == layer.ndim > 3
    is_in_place = cells.shape[1:] == _positions(on) and not any(layer.learned)
    return None if placement.is_plain and (is_image or is_in_place) else placement.lay(cells, on)


def _layer_of(model: BoundModel, batch: Batch, role: InputRole, maps: Tensor, on: Layout) -> str | None:
    if len(model.layers) == 1:
        return next(iter(model.layers))
    lengths = _long(maps.shape[1:])
    if lengths in (_long(on.shape[1:]), _long(_positions(on))) or batch.follows_positions or model.layers:
        return None
    key = "feature maps", role.position, on.shape[1:]
    found = model.once(batch, key, partial(find_feature_maps, model, batch, role), on_all_ranks=True) or []
    return next((x.name for x in found if lengths in (_long(x.positions), _long(x.shape))), None)


def _positions(layout: Layout) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(layout.shape) if axis not in (0, layout.channels))


def _long(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length > 1)
