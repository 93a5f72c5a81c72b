"""The facts that probing finds about a model. They hold for every later batch of the same structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.types import Axis
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.rounding import Rounding
from explainmetrics.model.probing.vocabulary import Vocabulary
from explainmetrics.model.trace.endings import Scale
from explainmetrics.model.trace.masks import InputMask, MaskKey, MaskUse, Trust

# A layer's name, or an input tensor's position.
SiteKey = str | int
# How far back a model can be differentiated. It may pass its inputs through NumPy, or allow no gradient at all.
Depth = Literal["inputs", "layers", "nowhere"]


class MaskSource(NamedTuple):
    """Where to find a mask in each pass."""

    key: MaskKey
    trust: Trust
    sample_axis: int


@dataclass(frozen=True)
class Site:
    """A tensor that attributions or CAVs refer to: a layer's output, or an input. Axes are in the model's order.

    Attributes:
        sample_axes: The candidate batch dimensions. Each later batch narrows them down.
        is_sorted: Whether the model has sorted the samples before this tensor.
        runs_along_samples: Whether an attention or recurrent layer treats the batch dimension as a sequence.
        masks: The masks that mark its positions, most trusted first.
        doubt: Why there seems to be padding, though no mask marks it.
        learned: How many positions at the start and at the end are class tokens and the like.
        is_tokens: Whether it is, or comes from, token ids.
        from_inputs: The inputs that it comes from, if it has positions. For each, the trace proposes the input's axis
            that each axis of positions runs along, or None.
        may_be_flipped: Whether the trace has a flip before this tensor.
        has_gradient: False if the probe's backward pass did not reach it.
        has_dead_end: Whether it is a sequence, and the last step of a probed sample had no gradient.
    """

    what: str
    ndim: int
    sample_axes: list[int]
    is_sorted: bool
    runs_along_samples: bool
    averaged: Axis | Literal["unknown"]
    channels: int | None
    has_positions: bool
    masks: list[MaskSource]
    doubt: str | None
    learned: tuple[int, int]
    is_tokens: bool
    from_inputs: dict[int, list[int | None]]
    may_be_flipped: bool
    has_gradient: bool
    has_dead_end: bool

    def axes_of_length(self, shape: Sequence[int], size: int) -> list[int]:
        """Return the candidate batch dimensions that have the length ``size`` in this ``shape``."""
        return [axis for axis in self.sample_axes if len(shape) == self.ndim and shape[axis] == size]

    def sample_axis(self, shape: Sequence[int], size: int) -> int:
        """Return the batch dimension in a pass over ``size`` samples, or raise if it has no row for each."""
        axes = self.axes_of_length(shape, size)
        if not axes or (len(axes) > 1 and size > 1):
            raise ValueError(
                f"There are {size} samples, but {self.what} has shape {tuple(shape)}, without an axis that gives "
                "one row per sample. Its rows may be folded views, windows or nodes. Choose a `layer` at which each "
                "sample has a row of its own, such as the block around this one."
            )
        if self.runs_along_samples:
            raise ValueError(
                f"A recurrent or attention layer runs along the samples of {self.what}, so they interact. Build it "
                "with `batch_first=True`, or give the samples first and transpose them in `forward=`."
            )
        if self.is_sorted:
            raise ValueError(
                f"The model has sorted the samples before {self.what}, so its rows are not in the batch's order. "
                "Choose a `layer` before they are sorted, or after they are put back."
            )
        return axes[0]


class Work(NamedTuple):
    """The number of elements for one probed sample: in its inputs, in all its activations, and in the largest one.

    ``weights`` counts the elements of the model's weights, which every pass reads once.
    """

    inputs: float
    total: float
    largest: float
    weights: int

    def growth(self, inputs: Sequence[Tensor], size: int) -> float:
        """Return the factor by which larger samples may multiply the activations, quadratic as in attention."""
        return max(1.0, sum(x.numel() for x in inputs) / size / self.inputs) ** 2


@dataclass(frozen=True)
class ModelFacts:
    """What probing has shown about a model, for batches of one structure.

    Attributes:
        width: The number of outputs, or None if the model returns no table of scores.
        ends_in_sigmoid: Whether each output is a probability of its own.
        ends_in_linear_layer: False for a single output that is a similarity, a distance or the like.
        scored_input: The position of the input that has one output for each of its steps, if there is one.
        has_scale_by_value: Whether the outputs' values showed the ``scale``, where the trace did not.
        may_be_squashed: Whether the outputs were computed outside torch, and all lay between 0 and 1.
        interacts: Whether a sample's output depends on the other rows of its batch.
        coarsest: The least precise dtype among its activations, which autocast inside the model hides from its outputs.
        noise: The largest difference between two passes over the same input.
        unfolds: Whether any activation has axes beyond samples and units, as when a flat input is read as a series.
        work: The ``footprint`` if rows can be stacked, since a sample scores the same in any batch. Otherwise None.
        footprint: The size of one sample's activations, if it is known.
        repeats_backward: Whether one graph can be differentiated twice.
        gradient_error: What the model raised when the probe tried to differentiate it, if it did.
        tested: The masks that experiments have found.
        settled: The positions of features, and the candidate masks, that need no further padding experiment.
        batching: Whether the model takes any number of a batch's rows, only ``size`` of them, or only whole batches.
    """

    size: int
    width: int | None
    scale: Scale
    roles: list[InputRole]
    sites: dict[SiteKey, Site]
    ends_in_sigmoid: bool = False
    ends_in_linear_layer: bool = True
    scored_input: int | None = None
    has_scale_by_value: bool = False
    may_be_squashed: bool = False
    interacts: bool = False
    coarsest: torch.dtype = torch.float32
    noise: float = 0.0
    unfolds: bool = False
    work: Work | None = None
    footprint: Work | None = None
    repeats_backward: bool = True
    depth: Depth = "nowhere"
    gradient_error: Exception | None = None
    tested: tuple[InputMask, ...] = ()
    settled: frozenset[int | InputMask] = frozenset()
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    batching: Literal["any", "fixed", "whole"] = "any"

    @property
    def rounding(self) -> Rounding:
        """The tolerance for comparing this model's outputs."""
        return Rounding(self.coarsest, self.noise, self.scale == "probability")

    @cached_property
    def has_ambiguous_axes(self) -> bool:
        """Whether some site has several candidates for its batch dimension."""
        return any(len(site.sample_axes) > 1 for site in self.sites.values())

    def token_ids(self, batch: Batch) -> Tensor | None:
        """Return the batch's first feature that indexes an embedding, or None if there is none or it is empty."""
        roles = [role for role in self.roles if role.is_ids and role.role == "feature"]
        ids = tensors_in(batch.inputs)[roles[0].position] if roles else None
        return ids if ids is not None and ids.ndim and ids.numel() else None

    def check_independent(self) -> None:
        """Raise if a sample's output depends on the other samples of its batch."""
        if self.interacts:
            raise ValueError(
                "A sample's output depends on other rows of its batch, so it has no score or gradient of its own. Look "
                "for BatchNorm without `track_running_stats=True`, a statistic or attention over the batch, or a "
                "sequence layer without `batch_first=True`. `batch_size=1` runs each sample alone."
            )

    def text_inputs_of(self, key: SiteKey) -> list[InputRole]:
        """Return the text input that a site's positions come from, as a list of one.

        The list is empty if there is none, or if several inputs could be meant, as in a decoder.
        """
        sources = [key] if isinstance(key, int) else self.sites[key].from_inputs
        features = [x for x in self.roles if x.position in sources and x.role == "feature"]
        return features if len(features) == 1 and self.vocabulary.applies_to(features[0], self.roles) else []

    def mask_sources(self, keys: Sequence[SiteKey]) -> list[MaskSource]:
        return [source for key in keys for source in self.sites[key].masks]

    def has_masks(self, uses: Mapping[MaskKey, MaskUse], shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Check whether a pass has run far enough to record each layer's most trusted mask, at that layer's length."""
        for name, shape in shapes.items():
            for source in self.sites[name].masks[:1]:
                if source.key not in uses or not any(set(m.shape) <= set(shape) for m in uses[source.key].read()):
                    return False
        return True
