"""Our own explainers, which take one backward pass that others can share."""

from explainmetrics.core.types import FeatureNames
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.pass_cache import GradientNeed
from explainmetrics.explainers.paths import along_path
from explainmetrics.model.bound import BoundModel


class GradientExplainer(Explainer):
    """The gradient's magnitude, or the gradient times the input."""

    is_differentiable = True
    scales_gradients, explains_rows_alone, is_random = True, True, False

    def __init__(self, *, times_input: bool) -> None:
        self.times_input, self.other_side_changes = times_input, "signs" if times_input else "nothing"

    def gradient_need(self, model: BoundModel, features: FeatureNames | None) -> GradientNeed:
        return GradientNeed(tuple(model.layers), features, needs_values=self.times_input)

    def explain(self, request: Request) -> Explanation:
        need = self.gradient_need(request.model, request.features)
        if not need.sites(request.model, request.batch):
            return along_path(request, request.lookups, times_input=self.times_input)
        model, found, classes, gradients = request.cache.gradients(request.model, request.batch, need, request.change)
        sites = need.sites(model, found.batch)
        if self.times_input:
            values = (found.values(site) if model.trains else found.values(site).detach() for site in sites)
            attributions = tuple(gradients[site] * x for site, x in zip(sites, values, strict=True))
        else:
            attributions = tuple(gradients[site].abs() for site in sites)
        return Explanation(attributions, found.layouts(sites), classes)
