"""Whether an explanation depends on the model and on the class at all."""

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
from explainmetrics.perturbation.random_weights import check_answers_differently, random_weights

_MOST_DRAWS = 4


@takes_options_of(score_explainer)
def parameter_randomisation(
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[ExplainerFunctionKwargs],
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
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[ExplainerFunctionKwargs],
) -> Tensor:
    """The rank correlation of each map's magnitudes with those for a random other class. Lower is better.

    A single output has no other class to explain, and scores NaN. So do two probabilities that sum to 1.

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
    """A flat map would pass without showing anything, so a sample that gets one is given other weights."""
    check_answers_differently(explained.model, explained.batch, explained.seed)
    ours = _ranks(explained, explained.maps)
    theirs, is_open = ours, torch.ones_like(ours[:, 0], dtype=torch.bool)
    for draw in range(_MOST_DRAWS):
        with random_weights(explained.model, seed_of(explained.seed, draw)):
            again = explain_again(explained, ("weights", draw), explained.batch)
        theirs = _ranks(explained, again.attributions).where(is_open[:, None], theirs)
        is_open = ours.any(1) & ~theirs.any(1)
        if not is_open.any():
            break
    return _correlation(ours, theirs)


def likeness_to_another_class(explained: ExplainedBatch) -> Tensor:
    classes, facts, width = explained.batch.classes, explained.facts, explained.facts.width or 0
    assert classes is not None
    if width == 1 or (width == 2 and facts.scale != "logit" and not facts.ends_in_sigmoid):
        # The other class's score is this one's opposite, so a sound explainer gives the same magnitudes.
        return torch.full_like(classes, torch.nan, dtype=float_dtype(*explained.maps))
    draws = uniform(explained.sample_keys, (len(classes), 1), None, seed_of(explained.seed, "class"))[:, 0]
    others = (classes + 1 + (draws.to(classes.device) * (width - 1)).long().clamp(max=width - 2)) % width
    again = explain_again(explained, "class", replace(explained.batch, classes=others))
    return _correlation(_ranks(explained, explained.maps), _ranks(explained, again.attributions))


def _ranks(explained: ExplainedBatch, attributions: Sequence[Tensor]) -> Tensor:
    """Those of the magnitudes, less their mean. They are NaN for an invalid map, and 0 for a flat one."""
    block = Maps(tuple(attributions), explained.mask, explained.channel_dim).block(slice(None))
    return centred_ranks(block).where(block.valid[:, None], torch.nan)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Two flat maps are as alike as can be, and one flat map is unlike any other."""
    return row_cosine(first, second).masked_fill(~(first.any(1) | second.any(1)), 1)
