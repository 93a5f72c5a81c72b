"""The per-batch cache of forward and backward passes, shared by all explainers, metrics and TCAV studies."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor, nn

from explainmetrics.core.types import FeatureNames
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.parts import Parts, has_any
from explainmetrics.model.lookups import find_lookups, lookup_error
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole, pick_features
from explainmetrics.model.probing.model_facts import SiteKey
from explainmetrics.model.scores import Scores
from explainmetrics.model.training import check_trains

T = TypeVar("T")

_GRADIENT_BYTES = 2**29
_NO_FLOATS = (
    "The inputs hold no float tensor with a row per sample to differentiate. Explain token ids or integer "
    "pixels at a layer's output, as in `layer='embeddings'`. For a Hugging Face model, that is "
    "`layer=model.get_input_embeddings()`."
)


class GradientNeed(NamedTuple):
    """The gradients that an explainer or a study needs of each batch: at ``layers``, or else at the ``features``."""

    layers: tuple[str, ...]
    features: FeatureNames | None = None
    needs_values: bool = False
    is_study: bool = False

    def sites(self, model: BoundModel, batch: Batch) -> list[SiteKey]:
        """Return the layers or inputs to differentiate: none for embedded columns, which need their own pass."""
        if self.layers:
            return list(self.layers)
        check_has_gradients(model, batch)
        tensors = tensors_in(batch.inputs)
        if not any(x.is_floating_point() for x in tensors):  # raise before the model fails on integer pixels or texts
            has_embeddings = has_any(Parts.of(model.module).modules, nn.Embedding)
            if not (tensors and has_embeddings and all(x.ndim <= 2 for x in tensors)):
                raise ValueError(_NO_FLOATS)
        inputs = pick_features(model.facts(batch).roles, self.features)
        if find_lookups(model, batch, inputs):
            return []
        check_differentiable(inputs, lookup_error(model, batch, inputs))
        return [role.position for role in inputs]


class BatchGradients(NamedTuple):
    """Each sample's gradient for its entry of ``classes``, at several layers or inputs of the pass ``found``."""

    model: BoundModel
    found: Pass
    classes: Tensor
    gradients: dict[SiteKey, Tensor]


class PassCache:
    """Caches the results of the passes over one batch.

    Args:
        needs: The gradients that will be asked for, which then all come from one pass.
        model: The model for that pass, bound to all of their layers.

    Attributes:
        scores: The scores of the unperturbed batch, once an explainer has computed them.
    """

    def __init__(self, needs: Sequence[GradientNeed] = (), model: BoundModel | None = None) -> None:
        self._needs, self._model = needs, model
        self._results: dict[Hashable, Any] = {}
        self._bytes_left = _GRADIENT_BYTES
        self.scores: Scores | None = None

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value cached under ``key``, and call ``make`` to compute it the first time."""
        if key not in self._results:
            self._results[key] = make()
        return cast(T, self._results[key])

    def shared_gradients(self, batch: Batch) -> BatchGradients | None:
        """Return the unperturbed batch's gradients for all ``needs``, or None if no shared pass was set up."""
        if self._model is None:
            return None
        return self.once("gradients", partial(_unperturbed_gradients, self._model, batch, self._needs))

    def gradients(self, model: BoundModel, batch: Batch, need: GradientNeed, change: Hashable) -> BatchGradients:
        """Return the gradients for ``need``. ``change`` names how the batch was perturbed, and is None if it was not.

        A perturbed batch's gradients are cached if another explainer needs them and they fit into the memory budget.
        """
        if change is None:
            intact = (need in self._needs and self.shared_gradients(batch)) or _unperturbed_gradients(
                model, batch, [need]
            )
            self.scores = intact.found.scores
            return intact
        sharers = [other for other in self._needs if other[:2] == need[:2] and not other.is_study]
        key = "gradients", need.layers, repr(need.features), change
        taken: BatchGradients = self._results.get(key) or take_gradients(model, batch, [need, *sharers])
        if len(sharers) > 1 and key not in self._results:
            self._bytes_left -= 2 * sum(
                gradient.nbytes for gradient in taken.gradients.values()
            )  # the pass holds the values too
            if self._bytes_left >= 0:
                self._results[key] = taken
        return taken


def _unperturbed_gradients(model: BoundModel, batch: Batch, needs: Sequence[GradientNeed]) -> BatchGradients:
    """Take the unperturbed batch's gradients, and check its scores against those of the validation step."""
    taken = take_gradients(model, batch, needs)
    taken.found.check_against_step()
    return taken


def take_gradients(model: BoundModel, batch: Batch, needs: Sequence[GradientNeed]) -> BatchGradients:
    """Run one forward and one backward pass, and return the gradients for all ``needs``."""
    sites = list(dict.fromkeys(site for need in needs for site in need.sites(model, batch)))
    keep = any(need.needs_values and need.layers for need in needs)
    check_trains(model, batch, sites, with_values=keep)
    with model.differentiate(batch, sites, keep=keep) as (forward_pass, differentiator):
        classes = model.classes(forward_pass)
        gradients = differentiator.of_columns(forward_pass.scores.per_class(), classes.clamp(min=0))
    return BatchGradients(model, forward_pass, classes, dict(zip(sites, gradients, strict=True)))


def check_has_gradients(model: BoundModel, batch: Batch) -> None:
    """Raise if the model is an estimator, or gets a DataFrame."""
    if model.estimator is not None or batch.source is not None:
        raise ValueError("An estimator has no gradients. Use the explainer 'occlusion', 'lime' or 'kernel_shap'.")


def check_no_lookups(model: BoundModel, batch: Batch, inputs: Sequence[InputRole]) -> None:
    """Raise if the model embeds categorical columns, which a gradient at the inputs themselves would miss."""
    check_has_gradients(model, batch)
    if find_lookups(model, batch, inputs):
        raise ValueError(
            "The model embeds some of its columns, whose codes have no gradient, so this explainer would leave them "
            "out. Use 'saliency', 'input_x_gradient', 'integrated_gradients' or 'occlusion', or name the numeric "
            "inputs in `features`."
        )


def check_differentiable(inputs: Sequence[InputRole], cause: Exception | None = None) -> None:
    """Raise if an input is not floating-point. ``cause`` is why its embeddings could not be found."""
    integers = [role.what for role in inputs if not role.is_float]
    if len(integers) == len(inputs):
        raise ValueError(_NO_FLOATS) from cause
    if integers:
        raise ValueError(
            f"The model uses {integers[0]}, whose integers have no gradient, so the attributions would leave it out. "
            "Use the explainer 'occlusion' or Captum's FeatureAblation, explain a `layer`, or name the inputs to "
            "explain in `features`."
        ) from cause
