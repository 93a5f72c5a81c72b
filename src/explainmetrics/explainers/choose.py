"""From the user's ``explainer`` argument to an explainer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, cast

from explainmetrics.explainers.base import Explainer
from explainmetrics.explainers.captum import CaptumClass, CaptumMethod, CaptumObject
from explainmetrics.explainers.foreign import FunctionExplainer
from explainmetrics.explainers.gradient import GradientExplainer

# A name, a Captum class or a ``partial`` of one, or a function ``(model, inputs, target)``.
Method = Literal["saliency", "input_x_gradient"] | type[object] | Callable[..., object]

BUILT_IN = ("saliency", "input_x_gradient")


def make_explainer(method: Method, options: Mapping[str, object]) -> Explainer:
    if {**getattr(method, "keywords", {}), **options}.get("return_convergence_delta"):
        raise ValueError("`return_convergence_delta` would be scored as a feature. Leave it out.")
    if isinstance(method, str) and method in BUILT_IN:
        if options:
            raise ValueError(f"{method!r} takes no `attribute_kwargs`. Pass a Captum class as `explainer`.")
        return GradientExplainer(times_input=method == "input_x_gradient")
    inner = method.func if isinstance(method, partial) else method
    if isinstance(inner, type) and hasattr(inner, "attribute"):
        return CaptumClass(cast(Callable[..., CaptumMethod], method), options)
    if isinstance(method, CaptumMethod):
        return CaptumObject(method, options)
    if callable(method):
        return FunctionExplainer(method, options)
    raise ValueError(
        f"`explainer` must be one of {BUILT_IN}, a Captum attribution class, or a function "
        f"(model, inputs, target) -> attributions; got {method!r}."
    )
