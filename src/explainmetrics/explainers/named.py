"""Captum's methods that have a name here, with defaults that suit any model. No other file imports Captum."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor, nn

from explainmetrics.core.batch import Batch, Held
from explainmetrics.core.maps import InputMaps
from explainmetrics.core.regions import enlarged
from explainmetrics.explainers.base import Explanation, Request
from explainmetrics.explainers.captum import CaptumClass, CaptumExplainer, CaptumMethod
from explainmetrics.explainers.foreign import ForeignExplainer, Options
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.input_roles import InputRole
from explainmetrics.model.passes import Pass


def _captum() -> ModuleType:
    try:
        import captum.attr
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "This explainer needs Captum, from the `captum` extra: run `pip install captum`."
        ) from error
    module: ModuleType = captum.attr
    return module


class _Named(CaptumExplainer):
    def __init__(self, options: Options) -> None:
        _captum()  # a missing extra should not show only after the first epoch
        super().__init__(None, options)


def _run(kind: Callable[..., CaptumMethod], request: Request, options: Options) -> tuple[Tensor, ...]:
    return CaptumClass(kind, {}).attribute(request, options)


class IntegratedGradients(_Named):
    """It takes one step of the whole batch at a time. Token ids start from their padding id."""

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        at_layer, found = bool(request.model.layers), request.outline
        defaults: dict[str, object] = {"internal_batch_size": found.size}
        if "baselines" not in options and at_layer:
            defaults["baselines"] = tuple(_start(role, found) for role in request.roles)
        kind = _captum().LayerIntegratedGradients if at_layer else _captum().IntegratedGradients
        return _run(kind, request, {**defaults, **options})


def _start(role: InputRole, found: Pass) -> Tensor:
    values, special = found.values(role.position), found.batch.special_tokens_mask
    if not role.is_ids:
        return torch.zeros_like(values)
    if role.padding_idx is None:
        raise ValueError(
            f"The model reads {role.what} as token ids, and no `padding_idx` says where Integrated Gradients starts. "
            "Pass the id to use, as in `attribute_kwargs={'baselines': tokenizer.unk_token_id}`."
        )
    start = torch.full_like(values, role.padding_idx)
    return start if special is None or special.shape != values.shape else values.where(special.to(values) != 0, start)


class SmoothGrad(_Named):
    """The mean saliency over 20 noisy copies. The noise is 15% of a typical sample's range of values."""

    other_side_changes = "nothing"

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        if request.model.layers:
            raise ValueError("The explainer 'smoothgrad' adds noise to float inputs, and takes no `layer`.")
        spreads = tuple(0.15 * _typical_range(request.outline.values(role.position)) for role in request.roles)
        return _run(
            _noisy_saliency, request, {"nt_samples": 20, "nt_samples_batch_size": 1, "stdevs": spreads, **options}
        )


def _noisy_saliency(model: nn.Module) -> CaptumMethod:
    method: CaptumMethod = _captum().NoiseTunnel(_captum().Saliency(model))
    return method


def _typical_range(values: Tensor) -> float:
    rows = values.reshape(len(values), -1).float()
    return float((rows.amax(1) - rows.amin(1)).nanmedian())


class GradCAM(_Named):
    """At the given layer or else the last feature map, resized to the input."""

    other_side_changes = "magnitudes"

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        at_layer = request.model.variant("grad_cam", lambda: last_feature_map(request.model, request.batch))
        ((name, layer),) = at_layer.layers.items()
        site = at_layer.facts(request.batch).sites[name]
        if site.ndim < 3 or site.channels != 1 or 0 not in site.sample_axes:
            raise ValueError(
                f"Grad-CAM needs a feature map with its samples and channels first, and {site.what} is not seen to be "
                "one. Name a convolutional `layer`."
            )
        (coarse,) = _run(partial(_captum().LayerGradCam, layer=layer), request, {"relu_attributions": True, **options})
        layout, *others = request.layouts
        if others or len(layout.shape) != coarse.ndim or layout.channels is None:
            raise ValueError(
                f"Cannot resize Grad-CAM's maps of shape {tuple(coarse.shape)} to the inputs, which must be one tensor "
                "with as many axes. Name it in `features`, or pass Captum's `LayerGradCam` for the coarse maps."
            )
        size = [length for axis, length in enumerate(layout.shape) if axis not in (0, layout.channels)]
        return (enlarged(InputMaps(coarse, 1), size, signed=True).movedim(1, layout.channels),)

    def explain(self, request: Request) -> Explanation:
        """The maps belong to the inputs, so a model that is bound to a layer only lends that layer."""
        model = request.model
        at_inputs = model.variant("inputs", None) if model.layers else model
        for layer in model.layers:
            at_inputs.variant("grad_cam", layer)
        return super().explain(replace(request, model=at_inputs))


NAMED: dict[str, Callable[[Options], ForeignExplainer]] = {
    "integrated_gradients": IntegratedGradients,
    "smoothgrad": SmoothGrad,
    "grad_cam": GradCAM,
}


def last_feature_map(model: BoundModel, batch: Batch) -> nn.Module:
    """The last module whose output has the positions and the channels of the last convolution that has positions."""
    if isinstance(batch.inputs, Held):
        raise ValueError("A segmentation's last feature map is its prediction. Name an earlier `layer` for Grad-CAM.")
    outputs: list[tuple[nn.Module, tuple[int, ...]]] = []

    def note(part: nn.Module, args: object, output: object) -> None:
        outputs.append((part, tuple(output.shape) if isinstance(output, Tensor) else ()))

    model.facts(batch)
    with ExitStack() as stack:
        for part in model.module.modules():
            if part is not model.module:
                stack.enter_context(part.register_forward_hook(note))
        model.run(batch, [])
    calls = Counter(part for part, _ in outputs)
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    shapes = [shape for part, shape in outputs if isinstance(part, kinds) and max(shape[2:]) > 1]
    candidates = [part for part, shape in outputs if shapes and shape == shapes[-1] and calls[part] == 1]
    if not candidates:
        raise ValueError("The model has no convolution whose feature map Grad-CAM could use. Name a `layer`.")
    return candidates[-1]
