"""Saliency and input times gradient, whose one backward pass can be shared with other explainers."""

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
        self.times_input, self.class_flip_changes = times_input, "signs" if times_input else "nothing"

    def gradient_need(self, model: BoundModel, features: FeatureNames | None) -> GradientNeed:
        return GradientNeed(tuple(model.layers), features, needs_values=self.times_input)

    def explain(self, request: Request) -> Explanation:
        need = self.gradient_need(request.model, request.features)
        if not need.sites(request.model, request.batch):
            return along_path(request, request.lookups, times_input=self.times_input)
        model, forward_pass, classes, gradients = request.cache.gradients(
            request.model, request.batch, need, request.change
        )
        sites = need.sites(model, forward_pass.batch)
        if self.times_input:
            values = (
                forward_pass.values(site) if model.trains else forward_pass.values(site).detach() for site in sites
            )
            attributions = tuple(gradients[site] * x for site, x in zip(sites, values, strict=True))
        else:
            attributions = tuple(gradients[site].abs() for site in sites)
        return Explanation(attributions, forward_pass.layouts(sites), classes)
