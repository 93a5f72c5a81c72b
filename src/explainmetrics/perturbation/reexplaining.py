"""Comparing an explanation with those that follow a change of the inputs, the weights or the class."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import check_count, float_dtype, wide_device
from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.faults import refuse
from explainmetrics.core.maps import Block, Maps, ranked
from explainmetrics.core.nested import tensors_in, with_tensors
from explainmetrics.core.rows import row_cosine, row_ranks, row_sum
from explainmetrics.core.types import ChannelDim, FeatureNames, Flags, Forward, Inputs, Labels, Layer, Reduction
from explainmetrics.explainers.base import ExplainedBatch, Explainer, Explanation, Request, explained_inputs
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.fingerprints import keys_beside
from explainmetrics.model.task import TaskOption
from explainmetrics.perturbation.random_weights import random_weights

_SAMPLES_AT_ONCE = 32


class ExplainerKeywords(TypedDict, total=False):
    """:func:`~explainmetrics.functional.max_sensitivity` describes these."""

    layer: Layer | None
    task: TaskOption
    attribute_kwargs: Mapping[str, object] | None
    mask: Flags | None
    channel_dim: ChannelDim
    batch_size: int | None
    forward: Forward | None
    features: FeatureNames | None
    seed: int
    reduction: Reduction


def explain_and_score(
    measure: Callable[[ExplainedBatch], Tensor],
    model: BoundModel,
    explainer: Explainer,
    inputs: Inputs,
    labels: Labels | None,
    options: ExplainerKeywords,
) -> Tensor:
    """``(B,)`` scores, for callers that have no evaluator to explain their batch."""
    batch = model.prepare(Batch.following(inputs, labels).masked(options.get("mask")))
    model.note_labels(batch)
    if batch.size == 0:
        return torch.empty(0, device=next(iter(tensors_in(batch.inputs)), torch.empty(0)).device)
    features, seed, scores = options.get("features"), check_count("seed", options.get("seed", 0), 0), []
    model.batch_size = options.get("batch_size") or _SAMPLES_AT_ONCE
    for piece in map(model.hold, model.pieces(batch)):
        request = Request(model, piece, features, seed)
        explanation = explainer.explain(request)
        explainer.require_side(request, reads_sign=False)
        labelled, channel_dim = explanation.classes >= 0, options.get("channel_dim", "auto")
        found = measure(
            ExplainedBatch(piece, explanation, labelled, model, explainer, features, channel_dim, seed=seed)
        )
        scores.append(found.where(labelled.to(found.device), torch.nan)[piece.real])
    return torch.cat(scores)


def check_noise(num_draws: int, radius: float) -> None:
    check_count("num_draws", num_draws)
    if not radius > 0:
        raise ValueError(f"`radius` must be positive, got {radius!r}.")


def largest_change(explained: ExplainedBatch, num_draws: int, radius: float) -> Tensor:
    model, batch = explained.model, explained.batch
    positions = [role.position for role in explained_inputs(model, batch, explained.features) if role.is_float]
    if not positions:
        raise ValueError(
            "MaxSensitivity adds noise to float inputs, and the model has none. For text, give it `inputs_embeds`."
        )
    sites = [role.position for role in explained_inputs(model, batch, explained.features)]
    found = model.outline(batch.masked(None) if model.layers else batch, sites, scores=False)
    keys, layouts = _keys(explained), dict(zip(sites, found.layouts(sites), strict=True))
    original, changes = _elements(explained.explanation), []
    for draw in range(num_draws):
        noisy = {}
        for position in positions:
            values, real = found.values(position), layouts[position].mask(None)
            noise = uniform(keys, values.shape, real, seed_of(explained.seed, "sensitivity", draw, position))
            noise = noise.sub_(0.5).mul_(2 * radius) if real is None else (noise - 0.5) * (2 * radius) * real
            noisy[position] = (values + noise.to(values)).movedim(0, found.sample_axis(position))
        if not draw:
            _check_moved([(found.values(x), noisy[x].movedim(found.sample_axis(x), 0)) for x in positions], radius)
        again = _explain_again(
            explained, ("noise", radius, draw), replace(batch, inputs=with_tensors(batch.inputs, noisy))
        )
        changes.append(_length(_elements(again) - original))
    largest = torch.stack(changes).amax(0)
    ratio = (largest / _length(original)).where(largest != 0, 0)
    return ratio.where(ratio.isfinite(), torch.nan).to(float_dtype(*explained.explanation.attributions))


def likeness_under_random_weights(explained: ExplainedBatch) -> Tensor:
    with random_weights(explained.model, explained.seed):
        again = _explain_again(explained, "weights", explained.batch)
    return _rank_correlation(explained, again)


def likeness_to_another_class(explained: ExplainedBatch) -> Tensor:
    classes, width = explained.explanation.classes, max(2, explained.model.facts(explained.batch).width or 0)
    draws = uniform(_keys(explained), (len(classes), 1), None, seed_of(explained.seed, "class"))[:, 0]
    others = (classes + 1 + (draws.to(classes.device) * (width - 1)).long().clamp(max=width - 2)) % width
    return _rank_correlation(explained, _explain_again(explained, "class", explained.batch, others))


def _check_moved(pairs: Sequence[tuple[Tensor, Tensor]], radius: float) -> None:
    refuse(
        torch.stack([(before == after).all() for before, after in pairs]).all(),
        f"Noise of {radius} is lost in the rounding of these {pairs[0][0].dtype} inputs, so any explanation would seem "
        "stable. Raise `radius`, or evaluate in float32.",
    )


def _explain_again(
    explained: ExplainedBatch, change: Hashable, batch: Batch, classes: Tensor | None = None
) -> Explanation:
    """For the same classes, unless others are given. A random explainer draws anew for each ``change``."""
    batch = replace(batch, classes=explained.explanation.classes if classes is None else classes)
    seed = seed_of(explained.seed, change)
    return explained.explainer.explain(Request(explained.model, batch, explained.features, seed, explained.cache, seed))


def _keys(explained: ExplainedBatch) -> Tensor:
    explains_all_inputs = not explained.model.layers and explained.features is None
    return keys_beside(explained.model, explained.batch, mask_is_for_inputs=explains_all_inputs)


def _elements(explanation: Explanation) -> Tensor:
    """Each sample's attributions in a row, in float64 so that their squares neither vanish nor overflow."""
    rows = []
    for values, layout in zip(explanation.attributions, explanation.layouts, strict=True):
        real = layout.mask(None)
        rows.append((values if real is None else values.where(real.to(values.device), 0)).reshape(len(values), -1))
    return torch.cat([row.to(wide_device(row.device)).double() for row in rows], dim=1)


def _length(rows: Tensor) -> Tensor:
    return row_sum(rows.square()).sqrt()


def _rank_correlation(explained: ExplainedBatch, other: Explanation) -> Tensor:
    """Spearman's, of the magnitudes. Two flat maps are as alike as can be, and one flat map is unlike any other."""
    first, second = (_magnitudes(explained, x.attributions) for x in (explained.explanation, other))
    ranks = []
    for block in (first, second):
        width = block.values.shape[1]
        # Padding ranks lowest, so the real features' mean rank is known.
        centred = row_ranks(ranked(block)) - (2 * width - block.count[:, None] + 1) / 2
        ranks.append(centred if block.mask is None else centred.where(block.mask, 0))
    are_flat = ~(ranks[0].any(1) | ranks[1].any(1))
    return row_cosine(*ranks).masked_fill(are_flat, 1).where(first.valid & second.valid, torch.nan)


def _magnitudes(explained: ExplainedBatch, attributions: Sequence[Tensor]) -> Block:
    return Maps(tuple(attributions), explained.masks(), explained.channel_axes()).block(slice(None))
