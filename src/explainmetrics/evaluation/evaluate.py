"""``evaluate``: scoring several explainers under several metrics in one call."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import ProcessGroup

from explainmetrics.core.checks import check_alpha, check_count
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import (
    ChannelDim,
    Data,
    FeatureNames,
    FilePath,
    Forward,
    Layer,
    MaskFn,
    Model,
    TargetRule,
    UnpackFn,
)
from explainmetrics.data.checksums import index_checksum
from explainmetrics.data.frames import aligned
from explainmetrics.data.keys import Keys
from explainmetrics.evaluation.attributions import AttributionOptions, need_attributions
from explainmetrics.evaluation.groups import Groups
from explainmetrics.evaluation.loop.own_loop import run
from explainmetrics.evaluation.naming import (
    Explainers,
    Metrics,
    NamedExplainer,
    frame_of,
    named_explainers,
    named_metrics,
)
from explainmetrics.evaluation.resuming import Progress
from explainmetrics.evaluation.settings import settings_of, weights_checksum
from explainmetrics.evaluation.table import TableEvaluator
from explainmetrics.explainers.given import GivenAttributions
from explainmetrics.explainers.no_maps import NoMaps
from explainmetrics.model.execution.calling import device_of, owner, unwrap
from explainmetrics.model.execution.estimators import output_index
from explainmetrics.model.execution.modes import is_sharded
from explainmetrics.model.task import TaskOption
from explainmetrics.results.evaluation import Evaluation
from explainmetrics.results.rows import NO_EXPLAINER
from explainmetrics.results.sample_records import MetricFacts, SampleRecords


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
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    attribute_kwargs: Mapping[str, Any] | None = None,
    resume: FilePath | None = None,
    examples: int = 3,
    tokenizer: Any = None,
    column_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    progress: bool = True,
) -> Evaluation:
    """Score each explainer under each metric, with confidence intervals and a test against chance.

    Return an :class:`Evaluation`, with a row per explainer and metric and the ``(N,)`` per-sample scores. Chance is the
    score of the explainer's displaced maps: its own attributions, moved to the wrong positions.

    Each batch is explained once per explainer, and metrics and explainers share the forward and backward passes that
    they have in common. The model, the given metrics and the global random state are left unchanged.

    Args:
        model: A module or function that returns logits or probabilities.
        data: A ``DataLoader``, a ``Dataset``, bare inputs, or a tuple of inputs, labels and optionally regions.
        metrics: A dict from names to metrics, or a list of metrics, which are named after their classes.
        explainers: Anything that :func:`explain` takes, a list of them, or a dict by name. A pair such as
            ``("grad_cam", {"layer": "stage3"})`` gives one explainer a layer or keywords of its own. Attributions
            computed elsewhere work too: a tensor, an array, a ``.npy`` or ``.pt`` file or a SHAP
            ``Explanation``, with a row per sample. If no metric reads attributions, none runs, and the result's one
            explainer is ``"model"``.
        target: The output to explain: ``"label"``, ``"prediction"`` or an index.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the labels, and raises if they are ambiguous.
        groups: Each sample's source, such as its patient: a value per sample, or the key or index of a batch's entry.
            Intervals and tests then count sources, and not samples.
        controls: Also score each explainer's displaced maps, which gives ``chance`` and ``beats_random``. It also adds
            the explainer ``"random"``, and ``"edges"`` for images.
        alpha: The significance level. Intervals have confidence ``1 - alpha``, and ``alpha`` bounds the probability of
            any false ``beats_random`` for an explainer.
        seed: Seeds the explainers, and the metrics that have no seed of their own.
        process_group: Each of its ranks passes its shard of the data, and gets the result for all of it.
        layer: Attribute at this layer's output. Token models need it.
        features: The names or positions of the inputs to explain. The default is all that the model uses.
        channel_dim: The channel dimension, for metrics whose own ``channel_dim`` is ``"auto"``. The default is
            inferred from the model.
        ignore_special_tokens: Leave special tokens, and a ViT's class token, out of the scores.
        batch_size: The maximum number of samples per forward pass. By default a DataLoader's batches are not split,
            other data is split into batches of 32, and batches are concatenated while a pass stays cheap.
        max_samples: Score only a random subset of this size, which depends on ``seed`` and not on the ranks.
        max_batches: Stop after this many batches on each rank.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)`` or ``(inputs, labels, regions)``.
        mask: ``mask(inputs)`` marks the positions that are not padding. The default is the mask that the model uses.
        attribute_kwargs: Keyword arguments for every Captum or custom explainer.
        resume: A file or URL to save progress to. Repeating the call resumes from it. In the end it holds the result.
        examples: How many of the best and of the worst samples to keep as small pictures, per explainer and metric.
        tokenizer: Identifies the special tokens and the token that replaces a removed one, and decodes token ids. The
            default is the tokenizer of ``forward``.
        column_names: The names of a table's columns. The default is a DataFrame's.
        class_names: The classes' names, in their order. The default is a Hugging Face config's.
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
        metrics_by_name, explainers_by_name = (
            named_metrics(metrics),
            named_explainers(explainers, layer, attribute_kwargs or {}),
        )
        if not need_attributions(metrics_by_name):
            explainers_by_name, controls = {NO_EXPLAINER: NamedExplainer(NoMaps(), None)}, False
        given = [x.explainer for x in explainers_by_name.values() if isinstance(x.explainer, GivenAttributions)]
        if (frame := frame_of(data)) is not None:
            for attributions in given:
                attributions.follow(frame)
            groups = aligned(groups, frame, "groups")
        if column_names is None:
            column_names = (
                next((x.column_names for x in given if x.column_names), None) if frame is None else frame.columns
            )
        options = AttributionOptions(
            target=output_index(model, forward, target),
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
            tokenizer=tokenizer,
            column_names=column_names,
            class_names=class_names,
        )
        examples = check_count("examples", examples, 0)
        settings = settings_of(
            explainers_by_name, metrics_by_name, options, controls=controls, max_batches=max_batches, examples=examples
        )
        if resume is not None and not is_sharded(owner(model)):
            settings["the model"] = weights_checksum(owner(unwrap(model)))
            settings["the given attributions"] = runtime.gather([x.checksum() for x in given]) if given else None
        metric_facts = {name: MetricFacts.of(metric) for name, metric in metrics_by_name.items()}
        blank = SampleRecords({}, torch.zeros(0, dtype=torch.bool), metric_facts, float(alpha), settings=settings)
        sample_groups = None if groups is None else Groups(groups, options, model)
        data = data if sample_groups is None else sample_groups.taken_from(data)
        evaluator = TableEvaluator(
            explainers_by_name,
            metrics_by_name,
            options,
            sample_groups,
            controls=controls,
            examples=examples,
            blank=blank,
            keeps_fingerprints=resume is not None,
        )
        evaluator.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        saver = None if resume is None else Progress(resume, evaluator, blank, runtime, examples)
        source = run(model, data, [evaluator], runtime, "Explaining", regions=True, progress=saver)
        local = evaluator.compute()
        if saver is not None and not source.repeats_an_earlier_rank:
            local = saver.with_restored(local)
        if source.size is None and max_batches is None and not source.repeats_an_earlier_rank:
            for attributions in given:
                attributions.check_length(len(local))
            if sample_groups is not None:
                sample_groups.check_length(len(local))
    merged = _merge_ranks(runtime.gather((local, source.has_order)), examples)
    merged = replace(merged, alpha=blank.alpha, data_size=sum(dict(runtime.gather(source.share)).values()) or None)
    if frame is not None and len(frame) == merged.data_size:
        merged = replace(merged, frame=frame.copy(deep=False), index_checksum=index_checksum(frame.index))
    if saver is not None:
        saver.finish(merged)
    result = Evaluation(**vars(merged.with_data_checksum()))
    if result.notes:
        warnings.warn(" ".join(result.notes[:10]), stacklevel=2)
    return result


def _merge_ranks(per_rank: Sequence[tuple[SampleRecords, bool]], examples: int) -> SampleRecords:
    """Concatenate all ranks' records. Sort them by position if every rank knows the data's order."""
    merged = SampleRecords.joined([part for part, _ in per_rank], examples)
    if merged.positions is None or not len(merged):
        raise ValueError("`data` holds no sample to evaluate.")
    if not merged.labelled.any():
        raise ValueError(
            "No sample has a class to explain: each is labelled -100, or has no position of the class that `forward` "
            "follows. Check the labels; a mask of 0 and 255 must become 0 and 1."
        )
    positions = merged.positions
    if not all(has_order for part, has_order in per_rank if len(part)) or (positions.diff() > 0).all():
        return merged
    if merged.groups is None and len(positions.unique()) < len(positions):  # a sampler that draws with replacement
        merged = replace(merged, groups=positions.tolist())
    return replace(merged.rows(positions.argsort(stable=True)), is_reordered=len(per_rank) == 1)
