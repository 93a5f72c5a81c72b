"""Whether an explanation depends on the model and on the class at all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.maps import Block, Maps, ranked
from explainmetrics.core.rows import row_cosine, row_ranks
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.explainers.base import Explanation
from explainmetrics.explainers.choose import Method
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.perturbation.random_weights import random_weights
from explainmetrics.perturbation.reexplaining import explain_again, sample_keys, score_explainer


@takes_options_of(score_explainer)
def parameter_randomisation(
    model: Model, explainer: Method, inputs: Inputs, labels: Labels | None = None, **options: Any
) -> Tensor:
    """The rank correlation of each map's magnitudes with those under random weights. Lower is better.

    Args:
        model: A module, whose own weights are never written to.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the trained model's prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Example:
        >>> import torch
        >>> parameter_randomisation(torch.nn.Linear(5, 2), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(likeness_under_random_weights, model, explainer, inputs, labels, **options)


@takes_options_of(score_explainer)
def target_randomisation(
    model: Model, explainer: Method, inputs: Inputs, labels: Labels | None = None, **options: Any
) -> Tensor:
    """The rank correlation of each map's magnitudes with those for a random other class. Lower is better.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Example:
        >>> import torch
        >>> target_randomisation(torch.nn.Linear(5, 3), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(likeness_to_another_class, model, explainer, inputs, labels, **options)


def likeness_under_random_weights(explained: ExplainedBatch) -> Tensor:
    with random_weights(explained.model, explained.seed):
        again = explain_again(explained, "weights", explained.batch)
    return _rank_correlation(explained, again)


def likeness_to_another_class(explained: ExplainedBatch) -> Tensor:
    classes, width = explained.batch.classes, max(2, explained.facts.width or 0)
    assert classes is not None
    draws = uniform(sample_keys(explained), (len(classes), 1), None, seed_of(explained.seed, "class"))[:, 0]
    others = (classes + 1 + (draws.to(classes.device) * (width - 1)).long().clamp(max=width - 2)) % width
    return _rank_correlation(explained, explain_again(explained, "class", replace(explained.batch, classes=others)))


def _rank_correlation(explained: ExplainedBatch, other: Explanation) -> Tensor:
    """Spearman's, of the magnitudes. Two flat maps are as alike as can be, and one flat map is unlike any other."""
    first, second = (_magnitudes(explained, maps) for maps in (explained.maps, other.attributions))
    ranks = []
    for block in (first, second):
        width = block.values.shape[1]
        # Padding ranks lowest, so the real features' mean rank is known.
        centred = row_ranks(ranked(block)) - (2 * width - block.count[:, None] + 1) / 2
        ranks.append(centred if block.mask is None else centred.where(block.mask, 0))
    are_flat = ~(ranks[0].any(1) | ranks[1].any(1))
    return row_cosine(*ranks).masked_fill(are_flat, 1).where(first.valid & second.valid, torch.nan)


def _magnitudes(explained: ExplainedBatch, attributions: Sequence[Tensor]) -> Block:
    return Maps(tuple(attributions), explained.mask, explained.channel_dim).block(slice(None))
