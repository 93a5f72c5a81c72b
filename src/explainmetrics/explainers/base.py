"""The explainer interface: an ``Explainer`` takes a ``Request`` and returns an ``Explanation``."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.draws import content_keys, seed_of
from explainmetrics.core.types import FeatureNames, Layer
from explainmetrics.data.batch import DEFAULT_BATCH_SIZE, Batch
from explainmetrics.data.nested import fresh
from explainmetrics.data.texts import is_texts
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.description import DescriptionRow
from explainmetrics.model.layout import Layout
from explainmetrics.model.lookups import Lookup, find_lookups
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole, pick_features
from explainmetrics.model.probing.model_facts import SiteKey
from explainmetrics.model.sizing import rows_that_fit, split_by_batch_size
from explainmetrics.model.task import Task


class Explanation(NamedTuple):
    """An explainer's result for one batch.

    Attributes:
        attributions: One ``(B, ...)`` tensor for the layer, or one for each explained input.
        layouts: Where each of those tensors has its channels and padding.
        classes: The class explained for each sample; negative for a sample without a label.
    """

    attributions: tuple[Tensor, ...]
    layouts: list[Layout]
    classes: Tensor


@dataclass(frozen=True)
class Request:
    """One batch to explain, at the model's bound layer if it has one, or else at the inputs that ``features`` picks.

    Attributes:
        seed: The seed for all random draws.
        change: A cache key for how the batch or the model was perturbed, or None if neither was.
    """

    model: BoundModel
    batch: Batch
    features: FeatureNames | None = None
    seed: int = 0
    cache: PassCache = field(default_factory=PassCache)
    change: Hashable = None

    @cached_property
    def roles(self) -> list[InputRole]:
        """The explained inputs."""
        return pick_features(self.model.facts(self.batch).roles, self.features)

    @property
    def sites(self) -> list[SiteKey]:
        """Where the attributions are computed: the layer's name, or else the explained inputs' indices."""
        return list(self.model.layers) or [role.position for role in self.roles]

    @property
    def lookups(self) -> list[Lookup]:
        """The embeddings of the explained inputs' categorical columns."""
        return [] if self.model.layers else find_lookups(self.model, self.batch, self.roles)

    @property
    def task(self) -> Task:
        return self.model.task(self.model.facts(self.batch), self.batch)

    @cached_property
    def outline(self) -> Pass:
        """A forward pass without gradients. The model is not run if neither the classes nor the layouts need it."""
        predicts = self.batch.target == "prediction" and self.batch.classes is None
        return self.model.outline(self.batch, self.sites, scores=predicts)

    @cached_property
    def layouts(self) -> list[Layout]:
        return self.outline.layouts(self.sites) if self.sites else []

    @cached_property
    def classes(self) -> Tensor:
        """The class to explain for each sample, which is negative for a sample without one."""
        return self.model.classes(self.outline)

    @cached_property
    def sample_keys(self) -> Tensor:
        """A ``(B,)`` hash of each sample's features without padding, to seed draws that ignore the data's order."""
        model, positions = self.model, [x.position for x in pick_features(self.model.facts(self.batch).roles, None)]
        is_for_inputs = not model.layers and self.features is None  # or the user's mask may not fit all inputs
        forward_pass = model.outline(self.batch if is_for_inputs else self.batch.masked(None), positions, scores=False)
        if not positions:
            inputs = forward_pass.batch.inputs
            items = inputs if is_texts(inputs) else [(inputs, row) for row in range(forward_pass.size)]
            return torch.tensor(
                [seed_of(item) for item in items], dtype=torch.int32, device=forward_pass.scores.table.device
            )
        return content_keys(
            [forward_pass.values(x) for x in positions], [x.mask(None) for x in forward_pass.layouts(positions)]
        )

    def pieces(self, explainer: "Explainer") -> Iterator["Request"]:
        """Split the request into chunks that fit into one pass: by default 32 rows, or more if that is cheap."""
        model = self.model
        if model.batch_size is None and not model.trains:  # a loss keeps every piece's graph anyway
            is_large = explainer.explains_rows_alone and (self.batch.size or 0) > DEFAULT_BATCH_SIZE
            rows = max(DEFAULT_BATCH_SIZE, rows_that_fit(model, self.batch) if is_large else 0)
            model = model if explainer.explains_rows_alone and not is_large else replace(model, max_rows=rows)
        for piece in split_by_batch_size(model, self.batch):
            yield Request(model, model.hold(piece), self.features, self.seed)

    def parts(self) -> list["Request"]:
        """Return a request for each of the original batches that were concatenated into this one."""
        parts = self.batch.split_as_joined()
        return [self] if len(parts) == 1 else [replace(self, batch=part) for part in parts]

    def answer(self, *attributions: Tensor) -> Explanation:
        """Wrap the attributions in an :class:`Explanation`. They may cover only some of the inputs."""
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
        # Copies, since an explainer may write its next maps into the same buffer.
        return Explanation(attributions if self.model.trains else fresh(attributions), layouts, self.classes)


class Explainer(ABC):
    """The base class of all explainers. An instance of your own subclass can be passed as ``explainer``.

    Attributes:
        scales_gradients: Whether its gradients are safe from float16's underflow.
        maps_in_input_space: Whether its maps are in input space even if it is given a layer.
        explains_rows_alone: Whether a sample's map depends only on that sample and the seed, and not on the rest of
            the batch. It may then be given larger batches.
        is_random: Whether the seed matters.
        can_explain_again: Whether it can explain perturbed inputs or weights, which precomputed maps cannot.
        is_differentiable: Whether its maps keep their graph if the request's model ``trains``.
        own_layer: The layer that it was built with, which it explains without a ``layer`` argument.
        class_flip_changes: What changes in its maps when a one-logit model is explained for class 0 and not class 1.
    """

    scales_gradients = False
    maps_in_input_space = is_differentiable = False
    explains_rows_alone, is_random, can_explain_again = False, True, True
    own_layer: nn.Module | None = None
    class_flip_changes: Literal["nothing", "signs", "magnitudes"] = "signs"

    @abstractmethod
    def explain(self, request: Request) -> Explanation:
        """Return the batch's attributions, usually as ``request.answer(attributions)``."""

    @property
    def baselines(self) -> tuple[object, ...]:
        """The baseline that its attributions are relative to, with None for the default. Empty if it uses none."""
        return ()

    def take_layer(self, layer: Layer | None) -> bool:
        """Return True if the explainer hooks the user's ``layer`` itself, so that the model is not bound to it."""
        return False

    def gradient_need(self, model: BoundModel, features: FeatureNames | None) -> GradientNeed | None:
        """Return the gradients that it can take from a shared backward pass, or None if it uses none."""
        return None

    def conclusions(self, request: Request) -> list[DescriptionRow]:
        """Return what it inferred about the model, as rows of the description. Call it after :meth:`explain`."""
        return []

    def require_task_if_single_output(self, request: Request, *, reads_sign: bool) -> None:
        """Raise if a one-logit model could be a classifier or a regressor, and that would change the result.

        ``reads_sign`` says whether the code that reads the maps depends on their signs.
        """
        if self.class_flip_changes == "magnitudes" or (self.class_flip_changes == "signs" and reads_sign):
            request.task.require_task_if_single_output(request.batch)
