"""Driving Captum's attribution classes through their interface."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from explainmetrics.model.inputs import Forward, call, check_float, features_of, replace, to_model
from explainmetrics.model.outputs import logits


def is_captum(method: Any) -> bool:
    """A class, a ``partial`` of one, or an explainer that the user built."""
    return hasattr(method.func if isinstance(method, partial) else method, "attribute")


def own_layer(method: Any) -> nn.Module | None:
    layer = method.keywords.get("layer") if isinstance(method, partial) else getattr(method, "layer", None)
    return layer if isinstance(layer, nn.Module) else None


def attribute(
    method: Any,
    model: nn.Module,
    forward: Forward | None,
    layer: nn.Module | None,
    inputs: Any,
    target: Tensor | None,
    options: Mapping[str, Any],
) -> Any:
    features = features_of(inputs)
    # Other tensors go as extra arguments, so that Captum repeats them along with the features.
    others = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and not any(x is f for f in features)]
    options = {"additional_forward_args": tuple(others), **options} if others else options
    if callable(method):
        given: Any = partial(method) if layer is None else partial(method, layer=layer)
        takes = inspect.signature(given.func).parameters
        if "attribution_method" in takes:
            raise ValueError(
                f"{given.func.__name__} wraps another explainer. Pass a function, such as `lambda model, inputs, "
                "target: NoiseTunnel(Saliency(model)).attribute(inputs, target=target)`."
            )
        if ("layer" in takes) != ("layer" in given.keywords):
            raise ValueError("Use `layer` with, and only with, a Captum layer method such as LayerIntegratedGradients.")
        perturbs = any(base.__name__ == "PerturbationAttribution" for base in given.func.__mro__)
        if "layer" not in takes and not perturbs:
            check_float(inputs)
        # A partial's keywords go to the constructor if it takes them, and otherwise to `attribute`.
        own = {name: value for name, value in given.keywords.items() if name in takes}
        options = {**{name: value for name, value in given.keywords.items() if name not in takes}, **options}
        method = given.func(_Positional(model, forward, inputs, [*features, *others]), *given.args, **own)
    return method.attribute(
        features[0] if len(features) == 1 else tuple(features), target=target, **to_model(options, model)
    )


class _Positional(nn.Module):
    """The model as Captum calls it: a module from positional tensors to logits."""

    def __init__(self, model: nn.Module, forward: Forward | None, inputs: Any, tensors: list[Tensor]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._call: Callable[[list[Tensor]], Any] = lambda new: call(model, replace(inputs, tensors, new), forward)

    def forward(self, *tensors: Tensor) -> Tensor:
        return logits(self._call([x.clone() for x in tensors]), len(tensors[0]))
