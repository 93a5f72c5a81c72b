"""Several explainers under several metrics, in one call."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchmetrics import MetricCollection

from explainmetrics.core.checks import check_alpha, check_count, distinct
from explainmetrics.core.runtime import Runtime, raising_on_every_rank
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import ChannelDim, Data, FeatureNames, Forward, Layer, MaskOf, Model, TargetRule, Unpack
from explainmetrics.evaluation.attributions import AttributionOptions
from explainmetrics.evaluation.result import RANDOM, Evaluation, MetricFacts
from explainmetrics.evaluation.runner import run
from explainmetrics.evaluation.table import Entrant, LocalScores, TableEvaluator
from explainmetrics.explainers.base import Explainer
from explainmetrics.explainers.choose import BUILT_IN, Method, make_explainer
from explainmetrics.explainers.controls import RandomExplainer
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.description import Description
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.task import TaskOption

Metrics = Mapping[str, SampleMetric] | Sequence[SampleMetric] | SampleMetric
# An explainer, alone or with keywords of its own, among which may be its ``layer``.
Entry = Method | tuple[Method, Mapping[str, Any]]
Explainers = Mapping[str, Entry] | Sequence[Entry] | Entry


@uncompiled
def evaluate(
    model: Model,
    data: Data,
    metrics: Metrics,
    explainers: Explainers = "saliency",
    *,
    target: TargetRule = "label",
    task: TaskOption = "auto",
    controls: bool = True,
    alpha: float = 0.05,
    seed: int = 0,
    process_group: ProcessGroup | None = None,
    layer: Layer | None = None,
    features: FeatureNames | None = None,
    channel_dim: ChannelDim = "auto",
    ignore_special_tokens: bool = False,
    batch_size: int | None = None,
    max_batches: int | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    mask: MaskOf | None = None,
    attribute_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Score each explainer under each metric, with intervals and a test against a random explainer.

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
        controls: Add the explainer ``"random"``, and ``"edges"`` for images.
        alpha: One less the intervals' level, and the chance of any false ``beats_random`` in the table.
        seed: Fixes the draws of the explainers, and of the metrics that have no seed of their own.
        process_group: Each of its ranks passes its shard of the data, and gets the result for all of it.
        layer: Attribute at this layer's output. Token models need it.
        features: The names or positions of the inputs to explain. The default is all that the model uses.
        channel_dim: For the metrics that leave theirs at ``"auto"``. The default is the model's channel axis.
        ignore_special_tokens: Leave a ViT's class token, and what ``special_tokens_mask`` marks, out of the scores.
        batch_size: The most samples in one pass. By default a loader's batches stay whole, and other data goes in 32s.
        max_batches: Score only this many batches, on each rank.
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
    check_alpha(alpha)
    named, entrants = named_metrics(metrics), named_entrants(explainers, layer, attribute_kwargs or {})
    if controls:  # at the explainers' own layer, if they agree on one
        layers = {entrant.layer for name, entrant in entrants.items() if name != "edges"}
        entrants.setdefault(RANDOM, Entrant(RandomExplainer(), layers.pop() if len(layers) == 1 else layer))
    options = AttributionOptions(
        target=target,
        task=task,
        features=features,
        channel_dim=channel_dim,
        ignore_special_tokens=ignore_special_tokens,
        batch_size=batch_size,
        forward=forward,
        unpack=unpack,
        mask=mask,
        seed=seed,
    )
    table = TableEvaluator(entrants, named, options, edges_for_images=controls and "edges" not in entrants)
    table.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
    runtime = Runtime.of_group(device_of(model), process_group, progress=progress)
    source = run(model, data, table, runtime, seed, "Explaining", regions=True)
    with raising_on_every_rank("The evaluation", runtime):
        local = table.compute()
    everyones = runtime.gather((local, source.has_order))
    facts = Description(next((part.facts for part, _ in everyones if part.facts), []))
    of_metrics = {
        name: MetricFacts(x.higher_is_better, x.plot_lower_bound, x.plot_upper_bound, x.nan_strategy == "ignore")
        for name, x in named.items()
    }
    result = Evaluation(*_joined(everyones), of_metrics, alpha, facts)
    if result.notes:
        warnings.warn(" ".join(result.notes[:10]), stacklevel=2)
    return result


def _joined(everyones: Sequence[tuple[LocalScores, bool]]) -> tuple[dict[str, dict[str, Tensor]], Tensor]:
    """The scores and which samples have a class: by position if all ranks have that order, or else rank by rank."""
    parts = [(part, has_order) for part, has_order in everyones if len(part.labelled)]
    if not parts:
        raise ValueError("`data` holds no sample to evaluate.")
    if not any(part.labelled.any() for part, _ in parts):
        raise ValueError(
            "No sample has a class to explain: each is labelled -100, or has no position of the class that `forward` "
            "follows. Check the labels; a mask of 0 and 255 must become 0 and 1."
        )
    order: slice | Tensor = slice(None)
    if all(has_order for _, has_order in parts):
        order = torch.cat([part.positions for part, _ in parts]).argsort(stable=True)
    scores = {
        explainer: {name: torch.cat([part.scores[explainer][name] for part, _ in parts])[order] for name in by_metric}
        for explainer, by_metric in parts[0][0].scores.items()
    }
    return scores, torch.cat([part.labelled for part, _ in parts])[order]


def named_metrics(metrics: Metrics) -> dict[str, SampleMetric]:
    given = dict(metrics.items()) if isinstance(metrics, Mapping | MetricCollection) else None
    items: list[Any] = list(metrics) if isinstance(metrics, Sequence) else [metrics]
    items = items if given is None else list(given.values())
    for metric in items:
        if not isinstance(metric, SampleMetric):
            raise TypeError(
                "`evaluate` needs a score for each sample, so each metric must be an instance of one of ours, such as "
                f"`Deletion()`, or of your own subclass of `SampleMetric`; got {metric!r}."
            )
    if not items:
        raise ValueError("`metrics` must map names to metrics, as in `{'deletion': Deletion()}`.")
    names = map(_name_of, items) if given is None else given
    return dict(zip(distinct(names), items, strict=True))


def named_entrants(explainers: Explainers, layer: Layer | None, shared: Mapping[str, Any]) -> dict[str, Entrant]:
    """``shared`` keywords go to every explainer that takes any."""
    given: list[Any] = [explainers]
    if isinstance(explainers, Mapping):
        given = list(explainers.values())
    elif isinstance(explainers, list | tuple) and not _has_keywords(explainers):
        given = list(explainers)
    entries: list[tuple[Method, Mapping[str, Any]]] = [
        entry if _has_keywords(entry) else (entry, {}) for entry in given
    ]
    names = distinct(explainers if isinstance(explainers, Mapping) else (_name_of(method) for method, _ in entries))
    if not entries:
        raise ValueError("`explainers` is empty. Pass a name such as 'saliency', or map names to explainers.")
    takes_keywords = [method not in BUILT_IN and not isinstance(method, Explainer) for method, _ in entries]
    entrants = {}
    for name, (method, own), takes in zip(names, entries, takes_keywords, strict=True):
        if name == "random" and method != "random":
            raise ValueError("The name 'random' is kept for the control. Give this explainer another.")
        keywords = {**(shared if takes or not any(takes_keywords) else {}), **own}
        own_layer = keywords.pop("layer", None if method == "edges" else layer)
        entrants[name] = Entrant(make_explainer(method, keywords), own_layer)
    return entrants


def _has_keywords(entry: object) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping)


def _name_of(item: object) -> str:
    """A name as it is, and a function's or class's in snake case."""
    if isinstance(item, str):
        return item
    named = item.func if isinstance(item, partial) else item
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
