"""Driving Captum's attribution classes through their interface."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from explainmetrics.core.types import Model
from explainmetrics.data.nested import fresh, tensors_in, with_tensors
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.foreign import ForeignExplainer, Options, on_users_model, read_result, require_gradients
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
    """Captum's conventions for options, which go by the ``kind`` of method."""

    def __init__(self, kind: object, options: Options) -> None:
        super().__init__(options)
        self._kinds = [base.__name__ for base in getattr(kind, "__mro__", ())]

    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        draws = self._is_a("GradientShap", "DeepLiftShap") or self._options.get("draw_baseline_from_distrib")
        return not fits_one_sample and not (name == "baselines" and draws)

    def _in_steps(self, options: Options, request: Request) -> Options:
        """Integrated Gradients would put all its steps into one pass."""
        is_bounded = self._is_a("IntegratedGradients") and request.model.batch_size is not None
        return {"internal_batch_size": request.outline.size, **options} if is_bounded else options

    def _is_a(self, *names: str) -> bool:
        return any(kind.endswith(names) for kind in self._kinds)


class CaptumClass(CaptumExplainer):
    """An attribution class, which is built on the live model for each batch."""

    def __init__(self, method: Callable[..., CaptumMethod], options: Options) -> None:
        given = partial(method)
        self._class, self._args = given.func, given.args
        takes = inspect.signature(self._class).parameters
        if "attribution_method" in takes:
            raise ValueError(
                f"{self._class.__name__} wraps another explainer. Pass a function, such as `lambda model, inputs, "
                "target: NoiseTunnel(Saliency(model)).attribute(inputs, target=target)`."
            )
        # A partial's keywords go to the constructor if it takes them, and otherwise to `attribute`.
        self._settings = {name: value for name, value in given.keywords.items() if name in takes}
        super().__init__(
            self._class, {name: value for name, value in given.keywords.items() if name not in takes} | dict(options)
        )
        self._takes_layer, self.own_layer = "layer" in takes, _as_layer(self._settings.get("layer"))

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        model, found, inputs, settings = request.model, request.outline, request.roles, dict(self._settings)
        for layer in model.layers.values():
            settings["layer"] = layer
        if self._takes_layer != ("layer" in settings):
            raise ValueError("Use `layer` with, and only with, a Captum layer method such as LayerIntegratedGradients.")
        if not self._takes_layer and not self._is_a("PerturbationAttribution"):
            check_no_lookups(model, request.batch, inputs)
            check_differentiable(inputs)
            for site in (found.facts.sites[role.position] for role in inputs):
                if not site.has_gradient:
                    raise no_gradient(site.what) from found.facts.gradient_error
        _check_samples_first(request)
        copies = fresh(found.batch.inputs)
        require_gradients(copies, inputs)
        features, others = _split_arguments(copies, inputs)
        method = self._class(_Positional(model, found, [*features, *others]), *self._args, **settings)
        return read_result(
            _call(method, features, others, request.classes.clamp(min=0), self._in_steps(options, request)), found.size
        )


class CaptumObject(CaptumExplainer):
    """An explainer that the user has built on their model."""

    def __init__(self, method: CaptumMethod, options: Options) -> None:
        super().__init__(type(method), options)
        self._method, self.own_layer = method, _as_layer(getattr(method, "layer", None))

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        def attribute(callee: Model, copies: object, target: Tensor | None) -> object:
            return _call(
                self._method, *_split_arguments(copies, request.roles), target, self._in_steps(options, request)
            )

        _check_samples_first(request)
        return on_users_model(attribute, request)


class _Positional(nn.Module):
    """The model as Captum calls it: a module from positional tensors to a score per class."""

    def __init__(self, model: BoundModel, found: Pass, positions: Sequence[int]) -> None:
        super().__init__()
        self.model, self.training = model.module, False  # DeepLift hooks into the submodules
        self._bound, self._found, self._positions = model, found, positions

    def forward(self, *tensors: Tensor) -> Tensor:
        originals, copies = tensors_in(self._found.batch.inputs), {}
        for position, x in zip(self._positions, tensors, strict=True):  # Captum's noise is float32
            copies[position] = (
                x.to(originals[position].dtype, copy=True) if originals[position].is_floating_point() else x.clone()
            )
        inputs = with_tensors(self._found.batch.inputs, copies)
        return self._bound.scores(inputs, self._found.scores.scale).per_class()


def _split_arguments(copies: object, inputs: Sequence[InputRole]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """The features and the other tensors, by position."""
    others = dict(enumerate(tensors_in(copies)))
    return {role.position: others.pop(role.position) for role in inputs}, others


def _call(
    method: CaptumMethod,
    features: Mapping[int, Tensor],
    others: Mapping[int, Tensor],
    target: Tensor | None,
    options: Options,
) -> object:
    if others:  # as extra arguments, so that Captum repeats them along with the features
        options = {"additional_forward_args": tuple(others.values()), **options}
    tensors = tuple(features.values())
    takes = inspect.signature(method.attribute).parameters
    if "target" in takes or any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
        options = {"target": target, **options}  # LayerActivation and the neuron methods follow no output
    return method.attribute(tensors[0] if len(tensors) == 1 else tensors, **options)


def _as_layer(given: object) -> nn.Module | None:
    return given if isinstance(given, nn.Module) else None


def _check_samples_first(request: Request) -> None:
    model, found, inputs = request.model, request.outline, request.roles
    if not inputs:
        raise ValueError("Captum needs the batch's inputs as tensors. Tokenize in the loader, or in `unpack`.")
    sites: list[SiteKey] = [*model.layers, *(role.position for role in inputs)]
    for site in sites:
        if found.sample_axis(site) != 0:
            raise ValueError(
                f"Captum takes the first axis for the samples, and {found.facts.sites[site].what} has them on "
                "another. Use the explainer 'saliency' or 'input_x_gradient', or another `layer`."
            )
