"""The explainers' protocol, and the explained batch that metrics read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.runtime import Precision
from explainmetrics.core.types import ChannelDim, FeatureNames, Memo
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.input_roles import InputRole, pick_features
from explainmetrics.model.facts.model_facts import SiteKey
from explainmetrics.model.layout import Layout, channel_axes, masks_of
from explainmetrics.model.scores import ClassChooser

_NO_FLOATS = (
    "The inputs hold no float tensor with a row per sample to differentiate. Explain token ids or integer "
    "pixels at a layer's output, as in `layer='embeddings'`."
)


class Explanation(NamedTuple):
    """What an explainer gives for one batch.

    Attributes:
        attributions: A tensor for the layer, or for each explained input, with a layout each.
        classes: The class explained for each sample; negative for a sample without a label.
        is_single: Whether the model has one output, which is class 1's score.
    """

    attributions: tuple[Tensor, ...]
    layouts: list[Layout]
    classes: Tensor
    is_single: bool


class Explainer(Protocol):
    """Explains batches at the bound model's layer, or else at its inputs."""

    @property
    def scales_gradients(self) -> bool:
        """Whether its gradients are safe from float16's underflow."""

    @property
    def own_layer(self) -> nn.Module | None:
        """The layer that it explains without being told to."""

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None, seed: int
    ) -> Explanation:
        """Any random draws follow ``seed``."""


@dataclass(frozen=True)
class ExplainedBatch:
    """Everything that a metric may need to know about one batch.

    Attributes:
        counted: True for the samples to score, which leaves out a sampler's repeats and samples without a label.
        channel_dim: The user's choice, for metrics that make none of their own.
        keep_special: Whether special tokens count as features.
        is_regression: Whether the labels have shown a single output to be a quantity.
        unscaled_precision: The runtime's, for explainers whose gradients we cannot scale.
        of_batch: Results that metrics share for this batch, and ``of_attributions`` those for these attributions.
    """

    batch: Batch
    explanation: Explanation
    counted: Tensor
    model: BoundModel
    explainer: Explainer
    features: FeatureNames | None
    channel_dim: ChannelDim
    keep_special: bool = True
    is_regression: bool = False
    seed: int = 0
    unscaled_precision: Precision | None = None
    of_batch: Memo = field(default_factory=dict)
    of_attributions: Memo = field(default_factory=dict)

    def channel_axes(self, own: ChannelDim = "auto") -> tuple[int | None, ...]:
        """The axis to average in each tensor of attributions, for a metric whose ``channel_dim`` is ``own``."""
        return channel_axes(self.explanation.layouts, self.channel_dim if own == "auto" else own)

    def masks(self, own: ChannelDim = "auto") -> tuple[Tensor | None, ...] | None:
        """The features that count, shaped like the attributions after that averaging."""
        channel_dim = self.channel_dim if own == "auto" else own
        return masks_of(self.explanation.layouts, channel_dim, keep_special=self.keep_special)


def model_for(explainer: Explainer, model: BoundModel, unscaled_precision: Precision | None) -> BoundModel:
    return model if explainer.scales_gradients or unscaled_precision is None else model.at_precision(unscaled_precision)


def explained_inputs(model: BoundModel, batch: Batch, features: FeatureNames | None) -> list[InputRole]:
    return pick_features(model.facts(batch).roles, features)


def explained_sites(model: BoundModel, inputs: Sequence[InputRole]) -> list[SiteKey]:
    return list(model.layers) or [role.position for role in inputs]


def check_has_floats(batch: Batch) -> None:
    if not any(tensor.is_floating_point() for tensor in tensors_in(batch.inputs)):
        raise ValueError(_NO_FLOATS)


def check_differentiable(inputs: Sequence[InputRole]) -> None:
    integers = [role.what for role in inputs if not role.is_float]
    if len(integers) == len(inputs):
        raise ValueError(_NO_FLOATS)
    if integers:
        raise ValueError(
            f"The model uses {integers[0]}, whose integers have no gradient, so the attributions would leave it out. "
            "Use a perturbation method such as Captum's FeatureAblation, explain a `layer`, or name the inputs to "
            "explain in `features`."
        )
