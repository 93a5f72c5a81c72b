"""Sanity checks of whether an explanation depends on the model's weights and on the explained class."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.rows import row_cosine
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.data.maps import Maps, centred_ranks
from explainmetrics.explainer_registry import Method
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.kwargs import ExplainerFunctionKwargs
from explainmetrics.functional.reexplaining import explain_again, score_explainer
from explainmetrics.perturbation.random_weights import check_randomisation_changes_outputs, random_weights

_MAX_DRAWS = 4


@takes_options_of(score_explainer)
def parameter_randomisation(
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[ExplainerFunctionKwargs],
) -> Tensor:
    """Compute the rank correlation between each map's magnitudes under trained and random weights. Lower is better.

    Args:
        model: A module. Its weights are never modified.
        explainer: An explainer's name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the trained model's prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> parameter_randomisation(torch.nn.Linear(5, 2), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(similarity_under_random_weights, model, explainer, inputs, labels, **options)


@takes_options_of(score_explainer)
def target_randomisation(
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[ExplainerFunctionKwargs],
) -> Tensor:
    """Compute the rank correlation between the map's magnitudes for its class and for a random other. Lower is better.

    The score is NaN for a model with no other class to explain: a single output, or two probabilities that sum to 1.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: An explainer's name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> target_randomisation(torch.nn.Linear(5, 3), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(similarity_to_another_class, model, explainer, inputs, labels, **options)


def similarity_under_random_weights(explained: ExplainedBatch) -> Tensor:
    """Return the ``(B,)`` rank correlations between the maps under trained and random weights.

    A constant map under random weights would pass the check without proving anything, so such a sample is explained
    again with other random weights.
    """
    check_randomisation_changes_outputs(explained.model, explained.batch, explained.seed)
    trained_ranks = _ranks(explained, explained.maps)
    random_ranks, needs_redraw = trained_ranks, torch.ones_like(trained_ranks[:, 0], dtype=torch.bool)
    for draw in range(_MAX_DRAWS):
        with random_weights(explained.model, seed_of(explained.seed, draw)):
            explanation = explain_again(explained, ("weights", draw), explained.batch)
        random_ranks = _ranks(explained, explanation.attributions).where(needs_redraw[:, None], random_ranks)
        needs_redraw = trained_ranks.any(1) & ~random_ranks.any(1)
        if not needs_redraw.any():
            break
    return _correlation(trained_ranks, random_ranks)


def similarity_to_another_class(explained: ExplainedBatch) -> Tensor:
    """Return the ``(B,)`` rank correlations between each map and the map for a random other class."""
    classes, facts, width = explained.batch.classes, explained.facts, explained.facts.width or 0
    assert classes is not None
    if width == 1 or (width == 2 and facts.scale != "logit" and not facts.ends_in_sigmoid):
        # The other class's score mirrors this one's, so a correct explainer gives the same magnitudes.
        return torch.full_like(classes, torch.nan, dtype=float_dtype(*explained.maps))
    draws = uniform(explained.sample_keys, (len(classes), 1), None, seed_of(explained.seed, "class"))[:, 0]
    other_classes = (classes + 1 + (draws.to(classes.device) * (width - 1)).long().clamp(max=width - 2)) % width
    explanation = explain_again(explained, "class", replace(explained.batch, classes=other_classes))
    return _correlation(_ranks(explained, explained.maps), _ranks(explained, explanation.attributions))


def _ranks(explained: ExplainedBatch, attributions: Sequence[Tensor]) -> Tensor:
    """Return the centred ``(B, n)`` ranks of the magnitudes: NaN for an invalid map, and 0 for a constant one."""
    block = Maps(tuple(attributions), explained.mask, explained.channel_dim).block(slice(None))
    return centred_ranks(block).where(block.valid[:, None], torch.nan)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return the correlation of centred ranks per row: 1 if both maps are constant, and 0 if only one is."""
    return row_cosine(first, second).masked_fill(~(first.any(1) | second.any(1)), 1)
