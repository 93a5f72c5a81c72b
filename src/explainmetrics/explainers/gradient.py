"""Our own explainers, which take one backward pass."""

from dataclasses import dataclass

from explainmetrics.core.batch import Batch
from explainmetrics.core.types import FeatureNames
from explainmetrics.explainers.base import (
    Explanation,
    check_differentiable,
    check_has_floats,
    explained_inputs,
    explained_sites,
)
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.targets import ClassChooser


@dataclass(frozen=True)
class GradientExplainer:
    """The gradient's magnitude, or the gradient times the input."""

    times_input: bool
    scales_gradients = True
    own_layer = None

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None
    ) -> Explanation:
        if not model.layers:
            check_has_floats(batch)  # before the model runs on them
        inputs = explained_inputs(model, batch, features)
        if not model.layers:
            check_differentiable(inputs)
        sites = explained_sites(model, inputs)
        with model.differentiate(batch, sites, keep=self.times_input) as (found, differentiator):
            classes = chooser.choose(found.scores, batch.labels)
            gradients = differentiator.of_columns(found.scores.per_class(), classes.clamp(min=0))
        attributions = []
        for site, gradient in zip(sites, gradients, strict=True):
            attributions.append(gradient.mul_(found.values(site).detach()) if self.times_input else gradient.abs_())
        return Explanation(tuple(attributions), found.layouts(sites), classes, found.scores.is_single)
