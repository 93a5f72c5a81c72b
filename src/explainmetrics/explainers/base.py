"""The explainers' protocol: what an explainer is asked, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.draws import content_keys, seed_of
from explainmetrics.core.types import FeatureNames
from explainmetrics.data.batch import USUAL_ROWS, Batch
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
        change: Names what was done to the batch or the model, if anything, for the ``cache``.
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

    @cached_property
    def sample_keys(self) -> Tensor:
        """What a sample's draws follow if they must be the same in any data: all its features, without padding."""
        model, positions = self.model, [x.position for x in pick_features(self.model.facts(self.batch).roles, None)]
        is_for_inputs = not model.layers and self.features is None  # the user's mask may be for something else
        found = model.outline(self.batch if is_for_inputs else self.batch.masked(None), positions, scores=False)
        if not positions:
            inputs = found.batch.inputs
            items = inputs if is_texts(inputs) else [(inputs, row) for row in range(found.size)]
            return torch.tensor([seed_of(item) for item in items], dtype=torch.int32, device=found.scores.table.device)
        return content_keys([found.values(x) for x in positions], [x.mask(None) for x in found.layouts(positions)])

    def pieces(self, explainer: "Explainer") -> Iterator["Request"]:
        """A request for each piece of the batch that fits into one pass, which by default has 32 rows or is cheap."""
        model = self.model
        if model.batch_size is None and not model.trains:  # a loss keeps every piece's graph anyway
            is_large = explainer.explains_rows_alone and (self.batch.size or 0) > USUAL_ROWS
            rows = max(USUAL_ROWS, rows_that_fit(model, self.batch) if is_large else 0)
            model = model if explainer.explains_rows_alone and not is_large else replace(model, max_rows=rows)
        for piece in split_by_batch_size(model, self.batch):
            yield Request(model, model.hold(piece), self.features, self.seed)

    def parts(self) -> list["Request"]:
        """A request for each of the batches that this one was joined from."""
        parts = self.batch.split_as_joined()
        return [self] if len(parts) == 1 else [replace(self, batch=part) for part in parts]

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
        # Copies, since an explainer may write its next maps into the same buffer.
        return Explanation(attributions if self.model.trains else fresh(attributions), layouts, self.classes)


class Explainer(ABC):
    """The base of all explainers. An instance of your own subclass can be passed as ``explainer``.

    Attributes:
        scales_gradients: Whether its gradients are safe from float16's underflow.
        lays_on_inputs: Whether its maps are the inputs', also at a layer.
        explains_rows_alone: Whether a sample's map follows from that sample and the seed, whatever else is in its
            batch. It may then be given larger batches.
        is_random: Whether the seed matters.
        can_explain_again: False if it knows only the intact samples under the intact model.
        is_differentiable: Whether its maps keep their graph if the request's model ``trains``.
        own_layer: The layer that it explains without being told to.
        other_side_changes: What differs in its maps when a single output is turned round.
    """

    scales_gradients = False
    lays_on_inputs = is_differentiable = False
    explains_rows_alone, is_random, can_explain_again = False, True, True
    own_layer: nn.Module | None = None
    other_side_changes: Literal["nothing", "signs", "magnitudes"] = "signs"

    @abstractmethod
    def explain(self, request: Request) -> Explanation:
        """Usually ``request.answer(attributions)``."""

    def gradient_need(self, model: BoundModel, features: FeatureNames | None) -> GradientNeed | None:
        """The gradients that it can take from a pass that others share."""
        return None

    def conclusions(self, request: Request) -> list[DescriptionRow]:
        """What it has concluded about the model, once it has explained such a batch."""
        return []

    def require_side(self, request: Request, *, reads_sign: bool) -> None:
        """Ask for the task, if these maps could be either class's of a single output and the reader could tell."""
        if self.other_side_changes == "magnitudes" or (self.other_side_changes == "signs" and reads_sign):
            request.task.require_side(request.batch)
