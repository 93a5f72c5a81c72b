"""What the functions that run a model on changed inputs have in common."""

from collections.abc import Callable, Mapping
from typing import TypedDict

from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import (
    Attributions,
    ChannelDim,
    FeatureNames,
    Flags,
    Forward,
    Inputs,
    Labels,
    Model,
    Reduction,
)
from explainmetrics.explainers.base import ExplainedBatch
from explainmetrics.explainers.choose import Method, explained_layer, make_explainer
from explainmetrics.functional._scoring import reduce
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.task import Activation, Clues, TaskOption
from explainmetrics.perturbation.baselines import Baseline
from explainmetrics.perturbation.experiment import Experiment, Settings, Subject, run_experiments
from explainmetrics.perturbation.reexplaining import ExplainerKeywords, explain_and_score
from explainmetrics.perturbation.segments import Segments


class RemovalKeywords(TypedDict, total=False):
    """:func:`~explainmetrics.functional.perturbation_curves` describes these."""

    baseline: Baseline
    segments: Segments
    activation: Activation
    task: TaskOption
    mask: Flags | None
    channel_dim: ChannelDim
    batch_size: int | None
    forward: Forward | None
    features: FeatureNames | None
    seed: int
    reduction: Reduction


@uncompiled
def score(
    measure: Callable[[Experiment], Tensor],
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None,
    options: RemovalKeywords,
    *shape: int,
    follows_logits: bool = False,
) -> Tensor:
    """``follows_logits`` makes raw outputs the default."""
    _check_keywords(options, RemovalKeywords.__optional_keys__)
    given = {"activation": None if follows_logits else "auto", **options}
    for name in ("mask", "forward", "reduction", "task"):
        given.pop(name, None)
    settings = Settings(**given)  # type: ignore[arg-type]
    clues = Clues(options.get("task", "auto"), is_classifier=settings.activation not in ("auto", None))
    bound, batch = BoundModel(model, forward=options.get("forward"), clues=clues), Batch.following(inputs, labels)
    bound.note_labels(batch)
    subject = Subject(bound, bound.hold(bound.prepare(batch)), attributions, options.get("mask"))
    return reduce(run_experiments(subject, settings, measure, *shape), options.get("reduction", "mean"))


@uncompiled
def score_explainer(
    measure: Callable[[ExplainedBatch], Tensor],
    model: Model,
    method: Method,
    inputs: Inputs,
    labels: Labels | None,
    options: ExplainerKeywords,
) -> Tensor:
    _check_keywords(options, ExplainerKeywords.__optional_keys__)
    explainer = make_explainer(method, options.get("attribute_kwargs") or {})
    bound = BoundModel(
        model,
        explained_layer(explainer, model, options.get("layer")),
        forward=options.get("forward"),
        clues=Clues(options.get("task", "auto")),
    )
    return reduce(
        explain_and_score(measure, bound, explainer, inputs, labels, options), options.get("reduction", "mean")
    )


def _check_keywords(options: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"Got the unknown keyword {min(unknown)!r}. The others are: {', '.join(sorted(known))}.")
