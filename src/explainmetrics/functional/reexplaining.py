"""Explaining a batch, and then explaining it again after a change of the inputs, the weights or the class."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import check_count
from explainmetrics.core.draws import seed_of
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import ChannelDim, FeatureNames, Flags, Forward, Inputs, Labels, Layer, Model, Reduction
from explainmetrics.data.batch import Batch
from explainmetrics.data.maps import reduce
from explainmetrics.data.nested import tensors_in
from explainmetrics.explainer_registry import Method, explained_layer, make_explainer
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.given import CANNOT_EXPLAIN_AGAIN
from explainmetrics.model.bound import bind_model
from explainmetrics.model.sizing import rows_that_fit
from explainmetrics.model.task import TaskHints, TaskOption

Score = Callable[[ExplainedBatch], Tensor]


@uncompiled
def score_explainer(
    score: Score,
    model: Model,
    method: Method,
    inputs: Inputs,
    labels: Labels | None,
    *,
    layer: Layer | None = None,
    attribute_kwargs: Mapping[str, Any] | None = None,
    task: TaskOption = "auto",
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    forward: Forward | None = None,
    features: FeatureNames | None = None,
    seed: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Explain a batch, apply ``score`` and reduce. The robustness and randomisation functions all call this."""
    explainer = make_explainer(method, attribute_kwargs or {})
    if not explainer.can_explain_again:
        raise ValueError(f"This metric has no score: {CANNOT_EXPLAIN_AGAIN}. Pass the explainer that made them.")
    layer = explained_layer(explainer, model, layer)
    bound = bind_model(model, layer, forward=forward, hints=TaskHints(task), batch_size=batch_size)
    request = Request(bound, bound.prepare_batch(inputs, labels, mask), features, check_count("seed", seed, 0))
    return reduce(explain_and_score(score, explainer, request, channel_dim), reduction)


def explain_and_score(score: Score, explainer: Explainer, whole: Request, channel_dim: ChannelDim) -> Tensor:
    """Explain a batch in chunks and return its ``(B,)`` scores, for use outside ``evaluate`` and the callbacks."""
    if whole.batch.size == 0:
        return torch.empty(0, device=next(iter(tensors_in(whole.batch.inputs)), torch.empty(0)).device)
    scores = []
    for request in whole.pieces(explainer):
        explained = ExplainedBatch.by(explainer, request, reads_sign=False)
        chunk_scores = score(replace(explained, axes=channel_dim))
        scores.append(chunk_scores.where(explained.has_class.to(chunk_scores.device), torch.nan)[request.batch.real])
    return torch.cat(scores)


def explain_again(explained: ExplainedBatch, change: Hashable, batch: Batch) -> Explanation:
    """Return the explanation of a changed batch or model. A random explainer is seeded anew for each ``change``."""
    assert explained.explainer is not None
    seed, key = seed_of(explained.seed, change), (explained.place, explained.seed, change)
    return explained.explainer.explain(Request(explained.model, batch, explained.features, seed, explained.cache, key))


def copies_at_once(explained: ExplainedBatch) -> int:
    """Return how many perturbed copies of the batch can be concatenated into one call of the explainer."""
    explainer, size = explained.explainer, explained.size
    if explainer is None or explainer.is_random or not explainer.explains_rows_alone or explained.batch.size != size:
        return 1
    return max(1, rows_that_fit(explained.model, explained.batch) // size)
