"""Projecting a layer's attributions onto the input, in the right orientation."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from explainmetrics.core.checks import float_dtype
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.feature_maps import find_feature_maps
from explainmetrics.model.layout import Layout
from explainmetrics.model.placement import find_placement, without_learned_positions
from explainmetrics.model.probing.input_roles import InputRole


def project_onto_input(
    model: BoundModel, batch: Batch, role: InputRole, maps: Tensor, *, signed: bool
) -> Tensor | None:
    """Average a layer's maps over the channels, and project them onto the input's shape.

    The average is of magnitudes unless ``signed``. Return None if the maps need at most resizing, or cannot be
    projected. Maps that the user passes without a layer are assumed to belong to the last feature map of their shape.
    """
    x, site = tensors_in(batch.inputs)[role.position], model.facts(batch).sites[role.position]
    layout = Layout(site.what, tuple(x.shape), channels=site.channels)
    if not role.is_float or (name := _layer_of(model, batch, role, maps, layout)) is None:
        return None
    at_layer, values = model.at_layer(name), maps.to(float_dtype(maps))
    layer = at_layer.facts(batch).sites[name]
    if layer.channels is None or not layer.has_positions:
        return None
    values = values if signed else values.abs()
    if values.ndim == layer.ndim:
        # The maps have the batch dimension first, which moves up a channel dimension that came before it.
        channels = layer.channels + (layer.channels < layer.sample_axes[0])
        values = values.mean(channels)
    cells = without_learned_positions(values, layer)
    placement = find_placement(at_layer, batch, role, cells.shape[1:]) if cells.ndim == layer.ndim - 1 else None
    if placement is None:
        return None
    is_image = site.channels is not None and x.ndim == layer.ndim > 3
    is_in_place = cells.shape[1:] == _spatial_shape(layout) and not any(layer.learned)
    return None if placement.is_plain and (is_image or is_in_place) else placement.lay(cells, layout)


def _layer_of(model: BoundModel, batch: Batch, role: InputRole, maps: Tensor, layout: Layout) -> str | None:
    """Return the name of the layer that the maps belong to, or None if they fit the input or match no layer."""
    if len(model.layers) == 1:
        return next(iter(model.layers))
    lengths = _squeezed(maps.shape[1:])
    if (
        lengths in (_squeezed(layout.shape[1:]), _squeezed(_spatial_shape(layout)))
        or batch.follows_positions
        or model.layers
    ):
        return None
    key = "feature maps", role.position, layout.shape[1:]
    feature_maps = model.once(batch, key, partial(find_feature_maps, model, batch, role), on_all_ranks=True) or []
    return next((x.name for x in feature_maps if lengths in (_squeezed(x.positions), _squeezed(x.shape))), None)


def _spatial_shape(layout: Layout) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(layout.shape) if axis not in (0, layout.channels))


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length > 1)
