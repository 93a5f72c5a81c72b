"""The explainers' protocol: what an explainer is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from torch import Tensor, nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.runtime import Precision
from explainmetrics.core.types import ChannelDim, FeatureNames, Memo
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.input_roles import InputRole, pick_features
from explainmetrics.model.facts.model_facts import SiteKey
from explainmetrics.model.layout import Layout, channel_axes, masks_of
from explainmetrics.model.passes import Pass
from explainmetrics.model.task import Task

_NO_FLOATS = (
    "The inputs hold no float tensor with a row per sample to differentiate. Explain token ids or integer "
    "pixels at a layer's output, as in `layer='embeddings'`."
)


class Explanation(NamedTuple):
    """What an explainer gives for one batch.

    Attributes:
        attributions: A tensor for the layer, or for each explained input, with a layout each.
        classes: The class explained for each sample; negative for a sample without a label.
    """

    attributions: tuple[Tensor, ...]
    layouts: list[Layout]
    classes: Tensor


@dataclass(frozen=True)
class Request:
    """One batch to explain, at the model's layer or else at the inputs that ``features`` picks.

    Attributes:
        seed: What any random draws must follow.
    """

    model: BoundModel
    batch: Batch
    features: FeatureNames | None = None
    seed: int = 0

    @cached_property
    def roles(self) -> list[InputRole]:
        """The explained inputs."""
        return pick_features(self.model.facts(self.batch).roles, self.features)

    @property
    def sites(self) -> list[SiteKey]:
        return list(self.model.layers) or [role.position for role in self.roles]

    @property
    def task(self) -> Task:
        return self.model.task(self.model.facts(self.batch), self.batch)

    @cached_property
    def outline(self) -> Pass:
        """A pass without gradients, or none at all if neither the classes nor the layouts need one."""
        predicts = self.batch.target == "prediction" and self.batch.classes is None
        return self.model.outline(self.batch, self.sites, scores=predicts)

    @cached_property
    def layouts(self) -> list[Layout]:
        return self.outline.layouts(self.sites) if self.sites else []

    @cached_property
    def classes(self) -> Tensor:
        """The class to explain for each sample, which is negative for a sample without one."""
        return self.model.classes(self.outline)

    def answer(self, *attributions: Tensor) -> Explanation:
        """The explanation with these attributions, which may be for only some of the inputs."""
        layouts = self.layouts
        if len(attributions) == len(layouts):
            layouts = [layout.of_attributions(tuple(x.shape)) for layout, x in zip(layouts, attributions, strict=True)]
        elif any(layout.padding for layout in layouts):
            raise ValueError(
                f"The explainer returned {len(attributions)} tensors for {', '.join(x.what for x in layouts)}, so "
                "their padding cannot be placed. Name the inputs that it explains in `features`, or the `layer`."
            )
        else:
            layouts = [Layout("the attributions", tuple(x.shape)) for x in attributions]
        return Explanation(attributions, layouts, self.classes)


class Explainer(ABC):
    """The base of all explainers. An instance of your own subclass can be passed as ``explainer``.

    Attributes:
        scales_gradients: Whether its gradients are safe from float16's underflow.
        own_layer: The layer that it explains without being told to.
        other_side_changes: What differs in its maps when a single output is turned round.
    """

    scales_gradients = False
    own_layer: nn.Module | None = None
    other_side_changes: Literal["nothing", "signs", "magnitudes"] = "signs"

    @abstractmethod
    def explain(self, request: Request) -> Explanation:
        """Usually ``request.answer(attributions)``."""

    def require_side(self, request: Request, *, reads_sign: bool) -> None:
        """Ask for the task, if these maps could be either class's of a single output and the reader could tell."""
        if self.other_side_changes == "magnitudes" or (self.other_side_changes == "signs" and reads_sign):
            request.task.require_side(request.batch)


@dataclass(frozen=True)
class ExplainedBatch:
    """Everything that a metric may need to know about one batch.

    Attributes:
        counted: True for the samples to score, which leaves out a sampler's repeats and samples without a label.
        channel_dim: The user's choice, for metrics that make none of their own.
        keep_special: Whether special tokens count as features.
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
