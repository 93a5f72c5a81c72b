"""Running Captum's attribution classes and objects as explainers, without importing Captum."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from explainmetrics.core.types import Model
from explainmetrics.data.nested import fresh, tensors_in, with_tensors
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.foreign import (
    ForeignExplainer,
    Options,
    attribute_with_users_model,
    read_result,
    require_gradients,
)
from explainmetrics.explainers.pass_cache import check_differentiable, check_no_lookups
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import no_gradient
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.model_facts import SiteKey


@runtime_checkable
class CaptumMethod(Protocol):
    attribute: Callable[..., object]


class CaptumExplainer(ForeignExplainer):
    """The base class that applies Captum's conventions for options, which depend on the method's class, ``kind``."""

    def __init__(self, kind: object, options: Options) -> None:
        super().__init__(options)
        self._kinds = [base.__name__ for base in getattr(kind, "__mro__", ())]

    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        draws = self._is_a("GradientShap", "DeepLiftShap") or self._options.get("draw_baseline_from_distrib")
        return not fits_one_sample and not (name == "baselines" and draws)

    def _with_internal_batch_size(self, options: Options, request: Request) -> Options:
        """Add an ``internal_batch_size`` if ours is limited: Integrated Gradients would run all steps in one pass."""
        is_bounded = self._is_a("IntegratedGradients") and request.model.batch_size is not None
        return {"internal_batch_size": request.outline.size, **options} if is_bounded else options

    def _is_a(self, *names: str) -> bool:
        """Check whether the name of the method's class, or of a base class, ends in one of ``names``."""
        return any(kind.endswith(names) for kind in self._kinds)


class CaptumClass(CaptumExplainer):
    """A Captum attribution class, which is instantiated on the current model for each batch."""

    def __init__(self, method: Callable[..., CaptumMethod], options: Options) -> None:
        given = partial(method)
        self._class, self._args = given.func, given.args
        parameters = inspect.signature(self._class).parameters
        if "attribution_method" in parameters:
            raise ValueError(
                f"{self._class.__name__} wraps another explainer. Pass a function, such as `lambda model, inputs, "
                "target: NoiseTunnel(Saliency(model)).attribute(inputs, target=target)`."
            )
        # A partial's keywords go to the constructor if it takes them, and otherwise to `attribute`.
        self._settings = {name: value for name, value in given.keywords.items() if name in parameters}
        super().__init__(
            self._class,
            {name: value for name, value in given.keywords.items() if name not in parameters} | dict(options),
        )
        self._takes_layer, self.own_layer = "layer" in parameters, _as_layer(self._settings.get("layer"))

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        model, forward_pass, inputs, settings = request.model, request.outline, request.roles, dict(self._settings)
        for layer in model.layers.values():
            settings["layer"] = layer
        if self._takes_layer != ("layer" in settings):
            raise ValueError("Use `layer` with, and only with, a Captum layer method such as LayerIntegratedGradients.")
        if not self._takes_layer and not self._is_a("PerturbationAttribution"):
            check_no_lookups(model, request.batch, inputs)
            check_differentiable(inputs)
            for site in (forward_pass.facts.sites[role.position] for role in inputs):
                if not site.has_gradient:
                    raise no_gradient(site.what) from forward_pass.facts.gradient_error
        _check_samples_first(request)
        copies = fresh(forward_pass.batch.inputs)
        require_gradients(copies, inputs)
        features, others = _split_arguments(copies, inputs)
        method = self._class(_PositionalModel(model, forward_pass, [*features, *others]), *self._args, **settings)
        return read_result(
            _call(
                method, features, others, request.classes.clamp(min=0), self._with_internal_batch_size(options, request)
            ),
            forward_pass.size,
        )


class CaptumObject(CaptumExplainer):
    """A Captum attribution object that the user has already built on their model."""

    def __init__(self, method: CaptumMethod, options: Options) -> None:
        super().__init__(type(method), options)
        self._method, self.own_layer = method, _as_layer(getattr(method, "layer", None))

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        def attribute(callee: Model, copies: object, target: Tensor | None) -> object:
            return _call(
                self._method,
                *_split_arguments(copies, request.roles),
                target,
                self._with_internal_batch_size(options, request),
            )

        _check_samples_first(request)
        return attribute_with_users_model(attribute, request)


class _PositionalModel(nn.Module):
    """Wraps the model as Captum calls it: a module from positional tensors to a score per class."""

    def __init__(self, model: BoundModel, forward_pass: Pass, positions: Sequence[int]) -> None:
        super().__init__()
        self.model, self.training = model.module, False  # DeepLift hooks into the submodules
        self._bound, self._forward_pass, self._positions = model, forward_pass, positions

    def forward(self, *tensors: Tensor) -> Tensor:
        originals, copies = tensors_in(self._forward_pass.batch.inputs), {}
        for position, x in zip(self._positions, tensors, strict=True):  # Captum's noise is float32
            copies[position] = (
                x.to(originals[position].dtype, copy=True) if originals[position].is_floating_point() else x.clone()
            )
        inputs = with_tensors(self._forward_pass.batch.inputs, copies)
        return self._bound.scores(inputs, self._forward_pass.scores.scale).per_class()


def _split_arguments(copies: object, inputs: Sequence[InputRole]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Return the explained tensors and the other tensors, each as a dict by index in the inputs."""
    others = dict(enumerate(tensors_in(copies)))
    return {role.position: others.pop(role.position) for role in inputs}, others


def _call(
    method: CaptumMethod,
    features: Mapping[int, Tensor],
    others: Mapping[int, Tensor],
    target: Tensor | None,
    options: Options,
) -> object:
    """Call ``method.attribute`` on the features, and pass ``target`` only if it takes one."""
    if others:  # as extra arguments, so that Captum repeats them along with the features
        options = {"additional_forward_args": tuple(others.values()), **options}
    tensors = tuple(features.values())
    parameters = inspect.signature(method.attribute).parameters
    if "target" in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {"target": target, **options}  # LayerActivation and the neuron methods take no target
    return method.attribute(tensors[0] if len(tensors) == 1 else tensors, **options)


def _as_layer(given: object) -> nn.Module | None:
    return given if isinstance(given, nn.Module) else None


def _check_samples_first(request: Request) -> None:
    """Raise unless the explained inputs and the layer are tensors with the batch dimension first."""
    model, forward_pass, inputs = request.model, request.outline, request.roles
    if not inputs:
        raise ValueError("Captum needs the batch's inputs as tensors. Tokenize in the loader, or in `unpack`.")
    sites: list[SiteKey] = [*model.layers, *(role.position for role in inputs)]
    for site in sites:
        if forward_pass.sample_axis(site) != 0:
            raise ValueError(
                f"Captum takes the first axis for the samples, and {forward_pass.facts.sites[site].what} has them on "
                "another. Use the explainer 'saliency' or 'input_x_gradient', or another `layer`."
            )
