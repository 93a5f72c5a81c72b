"""Sanity checks of whether an explanation depends on the model's weights and on the explained class."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.rows import per_row, row_cosine, row_count
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.data.maps import Block, Maps, centred_ranks
from explainmetrics.data.nested import tensors_in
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
    is_varied = _ranks(_block(explained, explained.maps)).any(1)
    random_maps, needs_redraw = explained.maps, torch.ones_like(is_varied)
    for draw in range(_MAX_DRAWS):
        with random_weights(explained.model, seed_of(explained.seed, draw)):
            explanation = explain_again(explained, ("weights", draw), explained.batch)
        pairs = zip(explanation.attributions, random_maps, strict=True)
        random_maps = tuple(new.where(per_row(needs_redraw, new), old) for new, old in pairs)
        needs_redraw = is_varied & ~_ranks(_block(explained, random_maps)).any(1)
        if not needs_redraw.any():
            break
    return _correlation(explained, random_maps)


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
    return _correlation(explained, explanation.attributions)


def _block(explained: ExplainedBatch, attributions: Sequence[Tensor]) -> Block:
    return Maps(tuple(attributions), explained.mask, explained.channel_dim).block(slice(None))


def _ranks(block: Block) -> Tensor:
    """Return the centred ``(B, n)`` ranks of the magnitudes: NaN for an invalid map, and 0 for a constant one."""
    return centred_ranks(block).where(block.valid[:, None], torch.nan)


def _correlation(explained: ExplainedBatch, other_maps: Sequence[Tensor]) -> Tensor:
    """Return each sample's rank correlation with its other map: 1 if both are constant, and 0 if only one is.

    Features that are zero in the input and in both maps are left out. Any map that is multiplied by the input shares
    them, and on sparse data they would decide the correlation. If that leaves fewer than two, the score is NaN.
    """
    blocks = [_block(explained, maps) for maps in (explained.maps, other_maps)]
    real = torch.ones_like(blocks[0].values, dtype=torch.bool) if blocks[0].mask is None else blocks[0].mask
    is_shared_zero = real & (blocks[0].values == 0) & (blocks[1].values == 0)
    if explained.model.is_sharded or is_shared_zero.any():  # the ranks of a sharded model must run the same passes
        kept = real & ~(is_shared_zero & _zero_inputs(explained))
        count = row_count(kept)
        blocks = [x._replace(mask=kept, count=count, valid=x.valid & (count >= x.count.clamp(max=2))) for x in blocks]
    first, second = map(_ranks, blocks)
    return row_cosine(first, second).masked_fill(~(first.any(1) | second.any(1)), 1)


def _zero_inputs(explained: ExplainedBatch) -> Tensor:
    """Return a ``(B, n)`` mask of the features at which the explained input or layer is zero in every channel."""
    if explained.is_at_layer:
        forward_pass = explained.model.activations(explained.batch, masks=False, stop_early=True)
        inputs = [forward_pass.values(name) for name in explained.model.layers]
    else:
        inputs = [tensors_in(explained.batch.inputs)[role.position] for role in explained.roles]
    flags = []
    for maps, part, x in zip(
        explained.maps, Maps(explained.maps, None, explained.channel_dim).parts, inputs, strict=True
    ):
        is_zero = torch.zeros_like(maps, dtype=torch.bool)
        if x.is_floating_point() and x.ndim == maps.ndim:
            is_zero_input = x == 0
            for axis in (axis for axis in range(1, x.ndim) if maps.shape[axis] == 1):
                is_zero_input = is_zero_input.all(axis, keepdim=True)
            is_zero = is_zero_input.to(maps.device) if is_zero_input.shape == maps.shape else is_zero
        flags.append((is_zero if part.axis is None else is_zero.all(part.axis)).reshape(len(maps), -1))
    return torch.cat(flags, dim=1)
