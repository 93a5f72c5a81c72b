"""What an edit of the inputs really does to a model's answers. No explainer takes part."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice, check_count, wide_device
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Inputs, Labels, Model, Reduction
from explainmetrics.data.labels import label_table
from explainmetrics.data.maps import reduce
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.no_maps import NoMaps, plain_scores
from explainmetrics.model.bound import bind_model
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.scores import Scores, class_values
from explainmetrics.model.task import Activation, TaskHints, TaskOption, check_activation
from explainmetrics.perturbation.editing import Edit, edited

EditMeasure = Literal["probability", "accuracy", "flips"]


class EditSpec(NamedTuple):
    """Two edits, and what is compared between them."""

    edit: Edit
    control: Edit | None
    measure: EditMeasure
    activation: Activation

    def check(self) -> None:
        if not callable(self.edit) or not (self.control is None or callable(self.control)):
            raise TypeError("`edit` and `control` must be functions from a batch's inputs to the edited inputs.")
        check_choice("measure", self.measure, get_args(EditMeasure))
        check_activation(self.activation)


@uncompiled
def edit_effect(
    model: Model,
    edit: Edit,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    control: Edit | None = None,
    measure: EditMeasure = "probability",
    activation: Activation = "auto",
    task: TaskOption = "auto",
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """The followed class's probability with the edit, less that with the control (CaCE; Goyal et al., 2019).

    Args:
        model: A module, a function or a scikit-learn estimator. A module is run in eval mode.
        edit: Takes a copy of a batch's inputs and returns the edited ones: tensors, raw texts or a DataFrame. It gets
            the ``labels`` too if it has an argument of that name.
        inputs: The intact inputs.
        labels: The class to follow for each sample. The default is the prediction for the intact inputs.
        control: An edit with the same side effects and without the thing in question. The default changes nothing.
        measure: ``"probability"``; ``"accuracy"`` for 1 or -1 where the edit makes the answer right or wrong; or
            ``"flips"`` for 1 where it changes the predicted class.
        activation: ``"auto"`` follows the class's probability, or a regression's output. ``None`` follows raw outputs.
        task: What the outputs mean, where the labels do not show it.
        forward: ``forward(model, inputs)``, or an adapter such as :class:`~explainmetrics.Tokenized`.
        batch_size: The most samples in one pass.
        seed: Fixes what the edits draw from the global generators of torch, NumPy and Python. Both get the same draws.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.

    Example:
        >>> edit_effect(lambda x: x @ torch.tensor([2.0, 0.0]), lambda x: x + 1, torch.zeros(3, 2), task="regression")
        tensor(2.)
    """
    contrast = EditSpec(edit, control, measure, activation)
    contrast.check()
    bound = bind_model(
        model, forward=forward, hints=TaskHints.of_options(task, activation), batch_size=batch_size, gradients=False
    )
    request = Request(bound, bound.prepare_batch(inputs, labels), seed=check_count("seed", seed, 0))
    return reduce(effect_of_batch(partial(effect, contrast), request), reduction)


def effect_of_batch(score: Callable[[ExplainedBatch], Tensor], request: Request) -> Tensor:
    """For callers that have no evaluator. The edits get the whole batch."""
    if request.batch.size == 0:
        return torch.empty(0, device=device_of(request.model.module))
    explained = ExplainedBatch.by(NoMaps(), replace(request, batch=request.model.hold(request.batch)), reads_sign=False)
    return score(explained).where(explained.has_class, torch.nan)


def effect(contrast: EditSpec, explained: ExplainedBatch) -> Tensor:
    """``(B,)`` scores."""
    task, batch, classes = explained.task, explained.batch, explained.batch.classes
    assert classes is not None
    explained.facts.check_independent()
    is_decision = contrast.measure != "probability"
    activation = task.activation("auto" if is_decision else contrast.activation, explained.facts.scale, batch)
    if contrast.activation is not None or batch.labels is not None:
        task.require_side(batch)
    scores = _scores(contrast, explained)
    device = wide_device(scores[0].table.device)
    tables = [class_values(x.table.to(device).double(), explained.facts.scale, activation) for x in scores]
    with_edit, without = followed = [x.gather(1, classes.to(device).clamp(min=0)[:, None])[:, 0] for x in tables]
    found = with_edit - without
    if is_decision:
        if task.name == "regression":
            raise ValueError(f"A regression has no {contrast.measure}. Leave `measure` out, for its output's change.")
        is_apart = task.name == "multilabel" and not task.is_single
        ours, theirs = [(x > 0.5).long() for x in followed] if is_apart else [x.argmax(1) for x in tables]
        found = _of_decisions(contrast.measure, ours, theirs, explained, scores[1]).where(found.isfinite(), torch.nan)
    return found.float().to(classes.device)


def _of_decisions(
    measure: EditMeasure, ours: Tensor, theirs: Tensor, explained: ExplainedBatch, scores: Scores
) -> Tensor:
    """A multi-label model decides each finding apart, and the followed one counts."""
    batch, task = explained.batch, explained.task
    if measure == "flips":
        return (ours != theirs).double()
    if batch.labels is None:
        raise ValueError('`measure="accuracy"` needs labels. Without any, use `measure="flips"`.')
    findings = label_table(batch.labels) if task.name == "multilabel" and not task.is_single else None
    if findings is not None and batch.classes is not None and findings.shape[1] > 1:
        truth = findings.to(ours.device).gather(1, batch.classes.to(ours.device).clamp(min=0)[:, None])[:, 0]
    elif findings is not None:  # the labels name a finding that each sample has
        truth = torch.ones_like(ours)
    else:
        truth = task.classes(scores, replace(batch, target="label", classes=None)).to(ours.device)
    return ((ours == truth).double() - (theirs == truth).double()).where(truth >= 0, torch.nan)


def _scores(contrast: EditSpec, explained: ExplainedBatch) -> list[Scores]:
    """With the edit, and with the control. Metrics and explainers that have the same ones share their passes."""
    model, edits = explained.model, [x for x in (contrast.edit, contrast.control) if x is not None]
    intact = model.hold(explained.batch)

    def run() -> list[Scores]:
        return [plain_scores(model, model.hold_alike(x, intact)) for x in edited(edits, intact, explained.seed)]

    found = explained.once(("edited", *map(id, edits), explained.seed), run, any_map=True)
    if contrast.control is not None:
        return found
    return [*found, explained.once("unedited", partial(plain_scores, model, intact), any_map=True)]
