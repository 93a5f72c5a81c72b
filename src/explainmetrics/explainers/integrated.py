"""Integrated Gradients (Sundararajan et al., 2017), with defaults that suit any model. No other file imports Captum."""

from types import ModuleType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from explainmetrics.core.checks import check_repeats
from explainmetrics.explainers.base import Explanation, Request
from explainmetrics.explainers.captum import CaptumClass, CaptumExplainer, CaptumMethod
from explainmetrics.explainers.foreign import Options
from explainmetrics.explainers.pass_cache import check_differentiable
from explainmetrics.explainers.paths import along_path
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.replacement import default_fill
from explainmetrics.model.sizing import rows_that_fit

_MOST_GAUSS_STEPS = 2000  # NumPy finds the nodes as eigenvalues, in cubic time and quadratic memory


def _captum() -> ModuleType:
    try:
        import captum.attr
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "This explainer needs Captum, from the `captum` extra: run `pip install captum`."
        ) from error
    module: ModuleType = captum.attr
    return module


class IntegratedGradients(CaptumExplainer):
    """Integrated Gradients. Each forward pass covers one step for the whole batch, or several if they are cheap."""

    is_differentiable = True

    def __init__(self, options: Options) -> None:
        _captum()  # fail now if Captum is missing, and not after the first epoch
        steps = check_repeats("n_steps", options.get("n_steps", 1))
        if steps > _MOST_GAUSS_STEPS and options.get("method", "gausslegendre") == "gausslegendre":
            raise ValueError(
                f"`n_steps` is {steps:,}, and placing more than {_MOST_GAUSS_STEPS:,} steps by Gauss's rule takes long "
                "and much memory. Take fewer, or add `'method': 'riemann_middle'`."
            )
        super().__init__(None, options)
        self.explains_rows_alone, self.is_random = options.keys() <= {"n_steps", "method"}, False

    @property
    def baselines(self) -> tuple[object, ...]:
        return (self._options.get("baselines"),)

    def explain(self, request: Request) -> Explanation:
        if not (lookups := request.lookups) and not request.model.trains:
            return super().explain(request)
        # Captum can neither start a path at the embeddings of several columns, nor keep its steps' graphs.
        if others := sorted(self._options.keys() - {"n_steps"}) + ["layer"] * len(request.model.layers):
            raise ValueError(f"With embedded columns or `create_graph`, the inputs start from 0. Leave out {others}.")
        if not lookups:
            check_differentiable(request.roles)
        nodes, weights = np.polynomial.legendre.leggauss(cast(int, self._options.get("n_steps", 50)))  # as in Captum
        path = list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
        return along_path(request, lookups, times_input=True, path=path)

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        at_layer, forward_pass = bool(request.model.layers), request.outline
        defaults: dict[str, object] = {
            "internal_batch_size": max(forward_pass.size, rows_that_fit(request.model, forward_pass.batch))
        }
        if "baselines" not in options and at_layer:
            defaults["baselines"] = tuple(_default_baseline(request, role) for role in request.roles)
        kind = _captum().LayerIntegratedGradients if at_layer else _on_inputs
        return CaptumClass(kind, {}).attribute(request, {**defaults, **options})


def _on_inputs(model: nn.Module) -> CaptumMethod:
    """Build Captum's ``IntegratedGradients`` with a faster gradient function."""
    method = _captum().IntegratedGradients(model)
    method.gradient_func = _gradients
    return cast(CaptumMethod, method)


@torch.enable_grad()
def _gradients(
    forward_fn: nn.Module, inputs: tuple[Tensor, ...], target_ind: Tensor, additional_forward_args: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of each row's target score.

    Captum's default creates an autograd node for every row, which takes ten times as long as a small model.
    """
    scores = forward_fn(*inputs, *(additional_forward_args or ()))
    return torch.autograd.grad(scores.gather(1, target_ind.expand(len(scores))[:, None]).sum(), inputs)


def _default_baseline(request: Request, role: InputRole) -> Tensor:
    """Return the default baseline for one input, with every feature removed. Special tokens keep their ids."""
    model, batch = request.model.at_layer(None), request.batch
    forward_pass = model.outline(batch, [role.position], scores=False)
    values, option = forward_pass.values(role.position), "attribute_kwargs={'baselines': tokenizer.unk_token_id}"
    start = torch.full_like(values, default_fill(model, forward_pass, role, request.roles, option))
    if not role.is_ids or (len(request.roles) > 1 and batch.mask is not None):
        return start
    (layout,) = forward_pass.layouts([role.position])
    kept = [x for x in layout.special if x.shape == values.shape]
    kept += [x == 0 for x in batch.mask or () if x is not None and x.shape == values.shape]
    return values.where(torch.stack(kept).any(0), start) if kept else start
