"""Our own explainers, which take one backward pass that others can share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.types import FeatureNames, Forward, Layer, MaskOf, TargetRule, Unpack
from explainmetrics.explainers.base import (
    Explainer,
    Explanation,
    Request,
    check_differentiable,
    check_has_floats,
    explained_inputs,
)
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.model_facts import SiteKey
from explainmetrics.model.passes import Pass

_CACHE_BYTES = 2**29


@dataclass(frozen=True)
class GradientRequest:
    """The gradients that an evaluator needs of each batch: at ``layers``, or without any at the ``features``."""

    layers: Sequence[Layer]
    features: FeatureNames | None = None
    needs_values: bool = False
    target: TargetRule | None = None  # a study has none: it needs the labels' classes, for some of the samples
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


def take_gradients(model: BoundModel, batch: Batch, requests: Sequence[GradientRequest]) -> TakenGradients:
    sites = list(dict.fromkeys(site for request in requests for site in request.sites(model, batch)))
    keep = any(request.needs_values and request.layers for request in requests)
    with model.differentiate(batch, sites, keep=keep) as (found, differentiator):
        classes = model.classes(found)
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


class GradientExplainer(Explainer):
    """The gradient's magnitude, or the gradient times the input."""

    scales_gradients = True

    def __init__(self, *, times_input: bool) -> None:
        self.times_input, self.other_side_changes = times_input, "signs" if times_input else "nothing"

    def explain(self, request: Request) -> Explanation:
        need = GradientRequest(list(request.model.layers), request.features, self.times_input)
        return self.from_gradients(take_gradients(request.model, request.batch, [need]), need)

    def from_gradients(self, taken: TakenGradients, request: GradientRequest) -> Explanation:
        found = taken.found
        sites = request.sites(taken.model, found.batch)
        if self.times_input:
            attributions = tuple(taken.gradients[site] * found.values(site).detach() for site in sites)
        else:
            attributions = tuple(taken.gradients[site].abs() for site in sites)
        return Explanation(attributions, found.layouts(sites), taken.classes)
