"""Grad-CAM (Selvaraju et al., 2017). The layer is found by probing, and the maps are projected onto the input."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from explainmetrics.core.signatures import check_keywords
from explainmetrics.core.types import Layer
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.pass_cache import GradientNeed
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import DescriptionRow, grad_cam_row
from explainmetrics.model.execution.gradients import no_gradient
from explainmetrics.model.feature_maps import find_feature_maps
from explainmetrics.model.layers import find_layers
from explainmetrics.model.placement import find_placement, without_learned_positions
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.shared_layers import at_layer_for


class GradCAM(Explainer):
    """Grad-CAM. Its maps are always in input space: a bound layer only selects the feature map to use."""

    scales_gradients = maps_in_input_space = explains_rows_alone = is_differentiable = True
    is_random = False
    class_flip_changes = "magnitudes"

    def __init__(self, options: Mapping[str, object]) -> None:
        check_keywords(options, ["relu_attributions"], " for 'grad_cam'", "For others, pass Captum's `LayerGradCam`.")
        self._is_positive = options.get("relu_attributions", True)
        self._layer: Layer | None = None

    def take_layer(self, layer: Layer | None) -> bool:
        self._layer = layer
        return True

    def explain(self, request: Request) -> Explanation:
        role, batch = _only_feature(request), request.batch.masked(None)
        model = self._at_layer(request, role)
        (name,) = model.layers
        taken = request.cache.gradients(model, batch, GradientNeed((name,), needs_values=True), ("cam", request.change))
        site, (layout,) = taken.found.facts.sites[name], taken.found.layouts([name])
        if layout.channels is None or len(layout.shape) < 3:
            raise ValueError(
                f"Grad-CAM needs an output with channels and positions, and {site.what} does not seem to have both. "
                "Name another `layer`, or leave it out."
            )
        gradients, mask = taken.gradients[name], layout.mask_if_it_fits()
        real = torch.ones_like(gradients, dtype=torch.bool) if mask is None else mask
        values, gradients, real = (
            without_learned_positions(x.movedim(layout.channels, -1), site)
            for x in (taken.found.values(name).to(gradients.dtype), gradients, real)
        )
        positions = tuple(range(1, gradients.ndim - 1))
        weights = gradients.where(real, 0).sum(positions, keepdim=True) / real.sum(positions, keepdim=True)
        cells = (weights * values).where(real, 0).sum(-1)
        placement = find_placement(model, batch, role, cells.shape[1:])
        if placement is None:
            raise ValueError(
                f"The positions of {site.what}, of shape {tuple(cells.shape[1:])}, have no place in {role.what}: they "
                "do not respond to its parts in order. Name an earlier `layer`, or leave it out."
            )
        input_request = replace(request, batch=replace(request.batch, classes=taken.classes))
        return input_request.answer(
            placement.lay(cells.relu() if self._is_positive else cells, input_request.layouts[0])
        )

    def conclusions(self, request: Request) -> list[DescriptionRow]:
        model = self._at_layer(request, _only_feature(request))
        return [grad_cam_row(model, request.batch, is_given=self._layer is not None)]

    def _at_layer(self, request: Request, role: InputRole) -> BoundModel:
        """Return the model hooked at the user's layer, or else at the last feature map along the input."""
        model, batch = request.model, request.batch
        if self._layer is not None:
            (name,) = find_layers(model.module, self._layer)
        else:
            choose = partial(_last_feature_map, model, batch, role)
            name = str(model.once(batch, ("Grad-CAM's layer", role.position), choose, on_all_ranks=True))
        return at_layer_for(model, batch, role, name)


def _only_feature(request: Request) -> InputRole:
    if len(request.roles) != 1:
        used = ", ".join(role.what for role in request.roles) or "no tensor with a row per sample"
        raise ValueError(f"Grad-CAM's maps lie on one input, and the model uses {used}. Name it in `features`.")
    return request.roles[0]


def _last_feature_map(model: BoundModel, batch: Batch, role: InputRole) -> str:
    if batch.follows_positions:
        raise ValueError("A segmentation's last feature map is its prediction. Name an earlier `layer` for Grad-CAM.")
    site, x = model.facts(batch).sites[role.position], tensors_in(batch.inputs)[role.position]
    longest = max((length for axis, length in enumerate(x.shape) if axis not in (0, site.channels)), default=0)
    by_shape: dict[tuple[int, ...], str] = {}
    for feature_map in find_feature_maps(model, batch, role):  # maps of one shape project onto the input alike
        by_shape.setdefault(feature_map.positions, feature_map.name)
    if not by_shape and not site.has_gradient:
        raise no_gradient(site.what) from model.facts(batch).gradient_error
    unplaced = None
    for positions, name in by_shape.items():
        at_layer = at_layer_for(model, batch, role, name)
        layer = at_layer.facts(batch).sites[next(iter(at_layer.layers))]
        cells = without_learned_positions(torch.empty(0, *positions), layer).shape[1:]
        placement = find_placement(at_layer, batch, role, cells)
        if placement is None:
            unplaced = unplaced or name
        elif unplaced is not None:
            raise ValueError(
                f"The positions of the model's last feature map, {unplaced!r}, have no place in {site.what}: they do "
                f"not respond to its parts in order. Name an earlier `layer`, such as {name!r}."
            )
        elif any(x.shape[axis] == longest for axis in placement.axes):
            return name
    raise ValueError(
        "The model has no layer with positions that its whole signal passes through, so Grad-CAM cannot choose one. "
        "Name a `layer`."
    ) from model.facts(batch).gradient_error
