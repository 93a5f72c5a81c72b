"""The methods that have a name and take options, with defaults that suit any model. No other file imports Captum."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import check_repeats
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.captum import CaptumClass, CaptumExplainer, CaptumMethod
from explainmetrics.explainers.foreign import Options
from explainmetrics.explainers.grad_cam import GradCAM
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
        for name in options.keys() & {"n_steps", "nt_samples"}:
            check_repeats(name, options[name])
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


NAMED: dict[str, Callable[[Options], Explainer]] = {
    "integrated_gradients": IntegratedGradients,
    "smoothgrad": SmoothGrad,
    "grad_cam": GradCAM,
}
