"""A batch with its attributions, which is all that a metric gets."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from explainmetrics.core.types import Attributions, ChannelDim, FeatureNames, Flags
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.maps import read_attributions
from explainmetrics.data.nested import fresh, take, tensors_in
from explainmetrics.data.regions import are_boxes, filled_boxes
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.coarse_maps import project_onto_input
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import Layout, channel_axes, masks_of
from explainmetrics.model.probing.input_roles import InputRole, pick_features
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.task import Activation, Task

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ExplainedBatch:
    """A batch with its attributions, as :meth:`SampleMetric.score` gets it.

    Its properties return copies, which a metric may modify in place.
    """

    maps: tuple[Tensor, ...]
    batch: Batch
    layouts: Sequence[Layout] | None = None  # None for maps that no explainer of ours has made
    given_mask: Flags | None = None
    axes: ChannelDim = "auto"
    keep_special: bool = True
    counted: Tensor | None = None  # false for a sampler's repeats, and for samples without a class
    bound: BoundModel | None = None
    explainer: Explainer | None = None
    features: FeatureNames | None = None
    seed: int = 0
    cache: PassCache = field(default_factory=PassCache)
    place: tuple[int, ...] = ()  # identifies this slice of the batch in cache keys
    maps_key: Hashable = field(default_factory=object)

    @classmethod
    def of(
        cls,
        attributions: Attributions,
        batch: Batch | None = None,
        *,
        mask: Flags | None = None,
        channel_dim: ChannelDim = "auto",
    ) -> "ExplainedBatch":
        """Wrap attributions that the user has computed."""
        maps, batch = read_attributions(attributions), batch or Batch(None, ())
        if batch.size not in (None, len(maps[0])):
            raise ValueError(f"Got attributions of shape {tuple(maps[0].shape)} for {batch.size} samples of `inputs`.")
        return cls(maps, batch, given_mask=mask, axes=channel_dim)

    @classmethod
    def by(cls, explainer: Explainer, request: Request, *, reads_sign: bool) -> "ExplainedBatch":
        """Explain a batch with ``explainer``. ``reads_sign`` says whether any metric depends on the maps' signs."""
        maps, layouts, classes = explainer.explain(request)
        explainer.require_task_if_single_output(request, reads_sign=reads_sign)
        batch, counted = request.batch, torch.zeros_like(classes, dtype=torch.bool)
        counted[batch.real] = classes[batch.real] >= 0
        return cls(
            maps,
            replace(batch, classes=classes),
            layouts,
            counted=counted,
            bound=request.model,
            explainer=explainer,
            features=request.features,
            seed=request.seed,
            cache=request.cache,
        )

    @property
    def attributions(self) -> Tensor | tuple[Tensor, ...]:
        """The ``(B, ...)`` attributions with their channels and padding, or a tuple with one per explained input."""
        return fresh(self.maps[0] if len(self.maps) == 1 else self.maps)

    @property
    def channel_dim(self) -> ChannelDim:
        """The channel dimension to average over: the user's choice, or else the one inferred from the model."""
        return self.axes if self.layouts is None else channel_axes(self.layouts, self.axes)

    @property
    def mask(self) -> Flags | None:
        """The mask of the features that count, shaped like the channel-averaged attributions. None if all count."""
        if self.layouts is None:
            return self.given_mask
        masks = masks_of(self.layouts, self.axes, keep_special=self.keep_special)
        return fresh(masks[0] if masks is not None and len(masks) == 1 else masks)

    @property
    def inputs(self) -> object:
        """The inputs that the model is called with, or None if ``update`` got only attributions."""
        return fresh(self.batch.model_inputs)

    @property
    def labels(self) -> object:
        """The batch's labels, or None."""
        return fresh(self.batch.labels)

    @property
    def target(self) -> Tensor | None:
        """The ``(B,)`` explained classes, or output indices for a regression. None if the user passed the maps."""
        classes = self.batch.classes
        if classes is None:
            return None
        return (
            torch.zeros_like(classes)
            if self.task.is_single and not self.task.is_single_output_binary
            else classes.clone()
        )

    @property
    def regions(self) -> object:
        """The regions that the maps should point at, or None. Boxes on the model's input are converted to a mask."""
        regions = self.batch.regions
        if self.bound is None or not isinstance(regions, Tensor) or len(self.roles) != 1:
            return fresh(regions) if isinstance(regions, Tensor) else regions
        position = self.roles[0].position
        shape, channels = tensors_in(self.batch.inputs)[position].shape, self.facts.sites[position].channels
        size = [length for axis, length in enumerate(shape) if axis not in (0, channels)]
        is_coarse_mask = regions.shape[1:] == self.maps[0].shape[-2:]
        return filled_boxes(regions, size) if are_boxes(regions, size) and not is_coarse_mask else fresh(regions)

    def with_attributions(self, attributions: Attributions) -> "ExplainedBatch":
        """Return the same batch with other attributions, such as the absolute values of the current ones."""
        maps, layouts = read_attributions(attributions), self.layouts
        if layouts is not None:
            layouts = [layout.of_attributions(tuple(x.shape)) for layout, x in zip(layouts, maps, strict=True)]
        return replace(self, maps=maps, layouts=layouts, maps_key=object())

    def on_inputs(self, *, signed: bool) -> "ExplainedBatch":
        """Return the batch with a layer's maps projected onto the input, if resizing alone would misplace them."""
        if self.bound is None or len(self.maps) != 1 or len(self.roles) != 1:
            return self
        (role,), model = self.roles, self.bound if self.is_at_layer else self.bound.at_layer(None)
        projected = project_onto_input(model, self.batch, role, self.maps[0], signed=signed)
        if projected is None:
            return self
        layouts = [self.input_layout().of_attributions(tuple(projected.shape))]
        return replace(self, maps=(projected,), layouts=layouts, axes="auto")

    def input_layout(self) -> Layout:
        """Return the layout of the first explained input."""
        sites = [self.roles[0].position]
        return self.model.at_layer(None).outline(self.batch, sites, scores=False).layouts(sites)[0]

    @property
    def is_at_layer(self) -> bool:
        """Whether the maps are in a layer's space. Grad-CAM's are in input space, even if it is given a layer."""
        return bool(self.model.layers) and not (self.explainer is not None and self.explainer.maps_in_input_space)

    @property
    def size(self) -> int:
        return len(self.maps[0])

    @property
    def has_class(self) -> Tensor:
        assert self.batch.classes is not None
        return self.batch.classes >= 0

    @property
    def model(self) -> BoundModel:
        if self.bound is None:
            raise ValueError("This metric runs a model, and has none. Pass it to `evaluate` or to a callback.")
        return self.bound

    @property
    def facts(self) -> ModelFacts:
        return self.model.facts(self.batch)

    @property
    def task(self) -> Task:
        return self.model.task(self.facts, self.batch)

    @property
    def roles(self) -> list[InputRole]:
        """The explained inputs."""
        return pick_features(self.facts.roles, self.features)

    @property
    def sample_keys(self) -> Tensor:
        """A ``(B,)`` hash of each sample's features, which seeds its random draws."""
        return Request(self.model, self.batch, self.features).sample_keys

    def follows_probability(self, activation: Activation) -> bool:
        """Check whether a metric with this ``activation`` measures a probability, and not a raw output."""
        return self.task.activation(activation, self.facts.scale, self.batch) is not None

    def pieces(self, limit: int | None) -> Iterator["ExplainedBatch"]:
        """Split the batch, in order, into chunks of at most ``limit`` samples."""
        if limit is None or self.size <= limit:
            yield self
            return
        whole_mask = _as_tensors(self.given_mask)
        for start in range(0, self.size, limit):
            rows = slice(start, start + limit)
            maps, mask, counted = take((self.maps, whole_mask, self.counted), rows, self.size)
            yield replace(
                self,
                maps=maps,
                batch=self.batch.rows(rows, self.size),
                layouts=self.layouts and [layout.rows(rows) for layout in self.layouts],
                given_mask=mask,
                counted=counted,
                place=(*self.place, start, limit),
            )

    def once(self, key: Hashable, make: Callable[[], T], *, any_map: bool = False) -> T:
        """Return ``make()``, cached under ``key`` for all metrics of this batch.

        Set ``any_map`` if the value does not depend on the attributions, to share it between explainers too.
        """
        model = id(self.model.model), id(self.model.forward)
        return self.cache.once((model, self.place, None if any_map else self.maps_key, key), make)


def _as_tensors(mask: Flags | None) -> Flags | None:
    if isinstance(mask, tuple):
        return tuple(None if item is None else as_tensor(item, "mask") for item in mask)
    return None if mask is None else as_tensor(mask, "mask")
