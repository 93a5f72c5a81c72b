"""Several explainers under several metrics, in one call."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from explainmetrics.core.checks import check_alpha, check_count
from explainmetrics.core.keys import Keys
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import ChannelDim, Data, FeatureNames, Forward, Layer, MaskOf, Model, TargetRule, Unpack
from explainmetrics.evaluation.attributions import AttributionOptions
from explainmetrics.evaluation.groups import Groups
from explainmetrics.evaluation.naming import Explainers, Metrics, named_entrants, named_metrics
from explainmetrics.evaluation.own_loop import run
from explainmetrics.evaluation.result import Evaluation, MetricFacts
from explainmetrics.evaluation.table import LocalScores, ScoreTable, TableEvaluator
from explainmetrics.model.description import Description
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.task import TaskOption


@uncompiled
def evaluate(
    model: Model,
    data: Data,
    metrics: Metrics,
    explainers: Explainers = "saliency",
    *,
    target: TargetRule = "label",
    task: TaskOption = "auto",
    groups: str | int | Keys | None = None,
    controls: bool = True,
    alpha: float = 0.05,
    seed: int = 0,
    process_group: ProcessGroup | None = None,
    layer: Layer | None = None,
    features: FeatureNames | None = None,
    channel_dim: ChannelDim = "auto",
    ignore_special_tokens: bool = False,
    batch_size: int | None = None,
    max_samples: int | None = None,
    max_batches: int | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    mask: MaskOf | None = None,
    attribute_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Score each explainer under each metric, with intervals and a test against its own maps, displaced.

    Each batch is explained once per explainer, and no pass that two metrics or explainers need is made twice. The
    model, the given metrics and the global random state are left as they were.

    Args:
        model: A module or function that returns logits or probabilities.
        data: A ``DataLoader``, a ``Dataset``, bare inputs, or a tuple of inputs, labels and perhaps regions.
        metrics: Names with their metrics, or a list of metrics, which are named after their classes.
        explainers: Anything that :func:`explain` takes, a list of those, or names with them. A pair such as
            ``("grad_cam", {"layer": "stage3"})`` gives one explainer a layer or keywords of its own.
        target: The output to explain: ``"label"``, ``"prediction"`` or an index.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            takes it from the labels, and asks where they do not show it.
        groups: Each sample's source, such as its patient: a value per sample, or the key or index of a batch's entry.
            Intervals and tests then count sources, and not samples.
        controls: Score each explainer's maps displaced too, which gives ``chance`` and ``beats_random``. It also adds
            the explainer ``"random"``, and ``"edges"`` for images.
        alpha: One less the intervals' level, and the chance of any false ``beats_random`` for an explainer.
        seed: Fixes the draws of the explainers, and of the metrics that have no seed of their own.
        process_group: Each of its ranks passes its shard of the data, and gets the result for all of it.
        layer: Attribute at this layer's output. Token models need it.
        features: The names or positions of the inputs to explain. The default is all that the model uses.
        channel_dim: For the metrics that leave theirs at ``"auto"``. The default is the model's channel axis.
        ignore_special_tokens: Leave a ViT's class token, and what ``special_tokens_mask`` marks, out of the scores.
        batch_size: The most samples in one pass. By default a loader's batches stay whole, other data goes in 32s,
            and those are joined while a pass is cheap.
        max_samples: Score only a random subset of this size, which follows ``seed`` and is the same on any ranks.
        max_batches: Score only the first so many batches, on each rank.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)`` or ``(inputs, labels, regions)``.
        mask: ``mask(inputs)`` marks the real positions. The default is the mask that the model uses.
        attribute_kwargs: Keywords for every explainer that is Captum's or yours.
        progress: Show a progress bar.

    Example:
        >>> from explainmetrics import RelevanceGain
        >>> model, inputs = torch.nn.Linear(20, 3), torch.randn(50, 20)
        >>> result = evaluate(model, inputs, RelevanceGain(), "input_x_gradient", target="prediction", progress=False)
        >>> [(row.explainer, row.beats_random) for row in result.rows]
        [('input_x_gradient', True), ('random', None)]
    """
    runtime = Runtime.of_group(device_of(model), process_group, progress=progress)
    with runtime.failing_together():
        check_alpha(alpha)
        named, entrants = named_metrics(metrics), named_entrants(explainers, layer, attribute_kwargs or {})
        options = AttributionOptions(
            target=target,
            task=task,
            features=features,
            channel_dim=channel_dim,
            ignore_special_tokens=ignore_special_tokens,
            batch_size=batch_size,
            max_samples=max_samples,
            forward=forward,
            unpack=unpack,
            mask=mask,
            seed=seed,
        )
        sources = None if groups is None else Groups(groups, options, model)
        data = data if sources is None else sources.taken_from(data)
        table = TableEvaluator(entrants, named, options, sources, controls=controls)
        table.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        source = run(model, data, [table], runtime, "Explaining", regions=True)
        local = table.compute()
        if sources is not None and source.size is None and max_batches is None and not source.repeats_an_earlier_rank:
            sources.check_length(len(local.positions))
    everyones = runtime.gather((local, source.has_order))
    whole, of_metrics = _joined(everyones), {name: MetricFacts.of(metric) for name, metric in named.items()}
    result = Evaluation(
        whole.scores,
        whole.labelled,
        of_metrics,
        alpha,
        Description(whole.facts),
        chance=whole.chance,
        groups=whole.groups,
        notes=whole.notes,
    )
    if result.notes:
        warnings.warn(" ".join(result.notes[:10]), stacklevel=2)
    return result


def _joined(everyones: Sequence[tuple[LocalScores, bool]]) -> LocalScores:
    """All ranks' samples: by position if all ranks have that order, or else rank by rank."""
    parts = [part for part, _ in everyones if len(part.labelled)]
    if not parts:
        raise ValueError("`data` holds no sample to evaluate.")
    if not any(part.labelled.any() for part in parts):
        raise ValueError(
            "No sample has a class to explain: each is labelled -100, or has no position of the class that `forward` "
            "follows. Check the labels; a mask of 0 and 255 must become 0 and 1."
        )
    positions = torch.cat([part.positions for part in parts])
    is_ordered = all(has_order for part, has_order in everyones if len(part.labelled))
    order = positions.argsort(stable=True) if is_ordered else torch.arange(len(positions))

    def joined(tables: Sequence[ScoreTable]) -> ScoreTable:
        return {
            explainer: {metric: torch.cat([table[explainer][metric] for table in tables])[order] for metric in found}
            for explainer, found in tables[0].items()
        }

    groups = [group for part in parts for group in part.groups or ()]
    if not groups and is_ordered and len(positions.unique()) < len(positions):  # a sampler that draws with replacement
        groups = positions.tolist()
    return LocalScores(
        joined([part.scores for part in parts]),
        joined([part.chance for part in parts]),
        positions[order],
        [groups[row] for row in order.tolist()] if groups else None,
        torch.cat([part.labelled for part in parts])[order],
        parts[0].facts,
        list(dict.fromkeys(note for part in parts for note in part.notes)),
    )
