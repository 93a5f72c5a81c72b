"""Our own explainers, which take one backward pass that others can share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.types import FeatureNames, Forward, Layer, MaskOf, Unpack
from explainmetrics.explainers.base import Explanation, check_differentiable, check_has_floats, explained_inputs
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.model_facts import SiteKey
from explainmetrics.model.passes import Pass
from explainmetrics.model.scores import ClassChooser

_CACHE_BYTES = 2**29


@dataclass(frozen=True)
class GradientRequest:
    """The gradients that an evaluator needs of each batch: at ``layers``, or without any at the ``features``."""

    layers: Sequence[Layer]
    features: FeatureNames | None = None
    needs_values: bool = False
    chooser: ClassChooser | None = None  # a study has none: it needs the labels' classes, for some of the samples
    forward: Forward | None = None
    unpack: Unpack | None = None
    mask: MaskOf | None = None

    def sites(self, model: BoundModel, batch: Batch) -> list[SiteKey]:
        if self.layers:
            return list(model.names_of(self.layers))
        check_has_floats(batch)  # before the model runs on them
        inputs = explained_inputs(model, batch, self.features)
        check_differentiable(inputs)
        return [role.position for role in inputs]


class TakenGradients(NamedTuple):
    """Each sample's gradient for one of its ``classes``, at several sites of one pass of ``model``."""

    model: BoundModel
    found: Pass
    classes: Tensor
    gradients: dict[SiteKey, Tensor]


def take_gradients(
    model: BoundModel, batch: Batch, requests: Sequence[GradientRequest], chooser: ClassChooser
) -> TakenGradients:
    sites = list(dict.fromkeys(site for request in requests for site in request.sites(model, batch)))
    keep = any(request.needs_values and request.layers for request in requests)
    with model.differentiate(batch, sites, keep=keep) as (found, differentiator):
        classes = chooser.choose(found.scores, batch)
        gradients = differentiator.of_columns(found.scores.per_class(), classes.clamp(min=0))
    return TakenGradients(model, found, classes, dict(zip(sites, gradients, strict=True)))


class GradientCache:
    """Keeps a batch's further gradients for the next explainer that needs them, as far as there is room."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, TakenGradients] = {}
        self._room = _CACHE_BYTES

    def get(self, key: Hashable, take: Callable[[], TakenGradients]) -> TakenGradients:
        if key in self._kept:
            return self._kept[key]
        taken = take()
        self._room -= 2 * sum(gradient.nbytes for gradient in taken.gradients.values())  # it holds the values too
        if self._room >= 0:
            self._kept[key] = taken
        return taken


@dataclass(frozen=True)
class GradientExplainer:
    """The gradient's magnitude, or the gradient times the input."""

    times_input: bool
    scales_gradients = True
    own_layer = None

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None, seed: int
    ) -> Explanation:
        request = GradientRequest(list(model.layers), features, self.times_input)
        return self.from_gradients(take_gradients(model, batch, [request], chooser), request)

    def from_gradients(self, taken: TakenGradients, request: GradientRequest) -> Explanation:
        found = taken.found
        sites = request.sites(taken.model, found.batch)
        if self.times_input:
            attributions = tuple(taken.gradients[site] * found.values(site).detach() for site in sites)
        else:
            attributions = tuple(taken.gradients[site].abs() for site in sites)
        return Explanation(attributions, found.layouts(sites), taken.classes, found.scores.is_single)
