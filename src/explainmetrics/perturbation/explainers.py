"""Occlusion, LIME and Kernel SHAP, which remove units as the metrics do and so need no gradient."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import check_repeats, float_dtype
from explainmetrics.core.signatures import check_keywords
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.model.layout import Layout
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.task import check_activation
from explainmetrics.perturbation.experiment import Experiment, Removal, run_experiments
from explainmetrics.perturbation.surrogates import kernel_shap, lime
from explainmetrics.perturbation.units import OneSegments

_MAX_PATCHES = 64
_CAPTUMS_NAMES = {"baselines": "baseline", "feature_mask": "segments"}


class RemovalExplainer(Explainer):
    """An explainer that removes units. A unit's attribution is divided evenly among its elements."""

    scales_gradients = maps_in_input_space = explains_rows_alone = True
    _takes: tuple[str, ...] = ("segments", "baseline", "activation")

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {_CAPTUMS_NAMES.get(name, name): value for name, value in options.items()}
        check_keywords(self._options, self._takes, " for this explainer", "For others, pass Captum's class.")
        check_activation(self._options.get("activation"))

    @property
    def baselines(self) -> tuple[object, ...]:
        return (self._options.get("baseline"),)

    @abstractmethod
    def values(self, experiment: Experiment) -> Tensor:
        """Return the ``(B, n_units)`` attributions of the units."""

    def explain(self, request: Request) -> Explanation:
        request = replace(request, model=request.model.at_layer(None))
        if not request.roles:
            raise ValueError("The inputs hold no tensor to remove features from. Pass `forward=Tokenized(tokenizer)`.")
        inputs = [request.outline.values(role.position) for role in request.roles]
        zeros = (torch.zeros_like(x if x.ndim > 1 else x[:, None], dtype=float_dtype(x)) for x in inputs)
        blank = ExplainedBatch(
            tuple(zeros),
            replace(request.batch, classes=request.classes),
            bound=request.model,
            features=request.features,
            seed=request.seed,
            cache=request.cache if request.change is None else PassCache(),
        )
        default_segments = tuple(
            _default_segments(request, *pair) for pair in zip(request.roles, request.layouts, strict=True)
        )
        options = self._options
        removal = Removal(options.get("baseline"), options.get("segments", default_segments), options.get("activation"))
        widths = [x[0].numel() for x in inputs]
        flat = run_experiments(blank, removal, self._per_element, (sum(widths),), request.model.batch_size)
        return request.answer(*(part.reshape(x.shape) for part, x in zip(flat.split(widths, 1), inputs, strict=True)))

    def _per_element(self, experiment: Experiment) -> Tensor:
        """Divide each unit's attribution among its elements. Return all inputs' maps, flattened and concatenated."""
        features = experiment.features()
        values = self.values(experiment).to(features.units.values) / features.sizes.clamp(min=1)
        pairs = zip(features.spread(values), experiment.originals(), strict=True)
        return torch.cat([spread.expand_as(x).reshape(len(x), -1) for spread, x in pairs], dim=1)


class Occlusion(RemovalExplainer):
    """Occlusion: the drop in the output when each unit is removed on its own (Zeiler and Fergus, 2014)."""

    is_random = False

    def values(self, experiment: Experiment) -> Tensor:
        without = experiment.without_each()
        return experiment.before[:, None] - without


class _SurrogateExplainer(RemovalExplainer):
    """An explainer that fits a linear surrogate model to ``n_samples`` random subsets of the units."""

    _takes = (*RemovalExplainer._takes, "n_samples")

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        draws = self._options.get("n_samples")
        self._draws = None if draws is None else check_repeats("n_samples", draws, 2)


class Lime(_SurrogateExplainer):
    """LIME (Ribeiro et al., 2016)."""

    def values(self, experiment: Experiment) -> Tensor:
        return lime(experiment, self._draws)


class KernelShap(_SurrogateExplainer):
    """Kernel SHAP (Lundberg and Lee, 2017)."""

    def values(self, experiment: Experiment) -> Tensor:
        return kernel_shap(experiment, self._draws)


def _default_segments(request: Request, role: InputRole, layout: Layout) -> OneSegments:
    """Return an input's default ``segments``: words, tokens or columns, and otherwise at most 64 patches."""
    if role.is_ids:
        return "word_ids" if "word_ids" in request.batch.names and len(request.roles) == 1 else None
    if len(layout.shape) < 2 or (len(layout.shape) == 2 and not request.outline.facts.unfolds):
        return None
    axis = layout.channel_axis("auto")
    lengths = [length for number, length in enumerate(layout.shape) if number not in (0, axis)]
    if layout.padding:  # a sample's units must not depend on how far its batch is padded
        return None
    return next(side for side in count(1) if math.prod(math.ceil(x / side) for x in lengths) <= _MAX_PATCHES)
