"""Building an ``Explainer`` from the user's ``explainer`` argument."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, cast, get_args

from typing_extensions import TypeAliasType

from explainmetrics.core.signatures import check_keywords
from explainmetrics.core.types import Attributions, FilePath, Layer, Model
from explainmetrics.explainers.base import Explainer
from explainmetrics.explainers.captum import CaptumClass, CaptumMethod, CaptumObject
from explainmetrics.explainers.controls import EdgeExplainer, RandomExplainer
from explainmetrics.explainers.foreign import FunctionExplainer
from explainmetrics.explainers.given import GivenAttributions, are_attributions
from explainmetrics.explainers.grad_cam import GradCAM
from explainmetrics.explainers.gradient import GradientExplainer
from explainmetrics.explainers.integrated import IntegratedGradients
from explainmetrics.explainers.smoothgrad import SmoothGrad
from explainmetrics.model.execution.calling import owner
from explainmetrics.perturbation.explainers import KernelShap, Lime, Occlusion

ExplainerName = Literal[
    "saliency",
    "input_x_gradient",
    "random",
    "edges",
    "integrated_gradients",
    "smoothgrad",
    "grad_cam",
    "occlusion",
    "lime",
    "kernel_shap",
]
# A name, an explainer, a Captum class or a ``partial`` of one, or a function ``(model, inputs, target)``.
Method = TypeAliasType("Method", ExplainerName | Explainer | type[object] | Callable[..., object])
# Precomputed attributions with a row for each sample, or the path of a file that holds them.
Given = Attributions | FilePath

_WITHOUT_OPTIONS: dict[str, Callable[[], Explainer]] = {
    "saliency": partial(GradientExplainer, times_input=False),
    "input_x_gradient": partial(GradientExplainer, times_input=True),
    "random": RandomExplainer,
    "edges": EdgeExplainer,
}
BUILT_IN = tuple(_WITHOUT_OPTIONS)
_WITH_OPTIONS: dict[str, Callable[[Mapping[str, Any]], Explainer]] = {
    "integrated_gradients": IntegratedGradients,
    "smoothgrad": SmoothGrad,
    "grad_cam": GradCAM,
    "occlusion": Occlusion,
    "lime": Lime,
    "kernel_shap": KernelShap,
}


def make_explainer(method: Method | Given, options: Mapping[str, object]) -> Explainer:
    """Return the ``Explainer`` for a name, a Captum class or object, a function, or precomputed attributions.

    ``options`` are the user's ``attribute_kwargs``. An ``Explainer`` is returned as it is.
    """
    if are_attributions(method):
        return GivenAttributions(method, options)
    if {**getattr(method, "keywords", {}), **options}.get("return_convergence_delta"):
        raise ValueError("`return_convergence_delta` would be scored as a feature. Leave it out.")
    if isinstance(method, Explainer):
        check_keywords(options, [], " in an `Explainer`'s `attribute_kwargs`", "Set its options when you build it.")
        return method
    if isinstance(method, str) and method in BUILT_IN:
        check_keywords(options, [], f" in the `attribute_kwargs` of {method!r}", "Pass a Captum class as `explainer`.")
        return _WITHOUT_OPTIONS[method]()
    if isinstance(method, str) and method in _WITH_OPTIONS:
        return _WITH_OPTIONS[method](options)
    inner = method.func if isinstance(method, partial) else method
    if isinstance(inner, type) and hasattr(inner, "attribute"):
        return CaptumClass(cast(Callable[..., CaptumMethod], method), options)
    if isinstance(method, CaptumMethod):
        return CaptumObject(method, options)
    if callable(method):
        return FunctionExplainer(method, options)
    raise ValueError(
        f"`explainer` must be one of {get_args(ExplainerName)}, a Captum attribution class, a function "
        f"(model, inputs, target) -> attributions, or attributions or their .npy or .pt file; got {method!r}."
    )


def explained_layer(explainer: Explainer, model: Model, layer: Layer | None) -> Layer | None:
    """Return the layer to bind the model to: ``layer``, or else the one that the explainer was built on.

    It is None for an explainer that takes the layer over.
    """
    if layer is not None and not isinstance(layer, Layer):
        raise TypeError(f"`layer` must be one layer's name or module, got {layer!r}.")
    if explainer.take_layer(layer):
        return None
    if layer is not None:
        return layer
    built_on = explainer.own_layer
    return built_on if built_on is not None and built_on in owner(model).modules() else None
