"""The effect of an edit of the inputs on a model's predictions. No explainer is involved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice, check_count, device_for_64_bit
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Inputs, Labels, Model, Reduction
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import label_table
from explainmetrics.data.maps import reduce
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.no_maps import NoMaps, plain_scores
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.scores import Scores, class_values
from explainmetrics.model.task import Activation, TaskHints, TaskOption, check_activation
from explainmetrics.perturbation.editing import Edit, edited

EditMeasure = Literal["probability", "accuracy", "flips"]


class EditSpec(NamedTuple):
    """An edit, the control edit that it is compared with, and the quantity to compare."""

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
    """Compute the class's probability with the edit minus that with the control (CaCE; Goyal et al., 2019).

    Args:
        model: A module, a function or a scikit-learn estimator. A module is run in eval mode.
        edit: Takes a copy of a batch's inputs and returns the edited ones: tensors, raw texts or a DataFrame. It gets
            the ``labels`` too if it has an argument of that name.
        inputs: The original inputs.
        labels: The class to measure for each sample. The default is the prediction for the original inputs.
        control: An edit that has the same side effects but not the change under study. The default changes nothing.
        measure: ``"probability"``; ``"accuracy"`` for 1 or -1 where the edit makes the prediction right or wrong; or
            ``"flips"`` for 1 where it changes the predicted class.
        activation: ``"auto"`` measures the class's probability, or a regression's output. ``None`` measures raw
            outputs.
        task: What the outputs mean, if that cannot be inferred from the labels.
        forward: ``forward(model, inputs)``, or an adapter such as :class:`~explainmetrics.Tokenized`.
        batch_size: The maximum number of samples per forward pass.
        seed: Seeds the global generators of torch, NumPy and Python while the edits run. ``edit`` and ``control`` get
            the same random numbers.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> edit_effect(lambda x: x @ torch.tensor([2.0, 0.0]), lambda x: x + 1, torch.zeros(3, 2), task="regression")
        tensor(2.)
    """
    spec = EditSpec(edit, control, measure, activation)
    spec.check()
    bound = bind_model(
        model, forward=forward, hints=TaskHints.of_options(task, activation), batch_size=batch_size, gradients=False
    )
    request = Request(bound, bound.prepare_batch(inputs, labels), seed=check_count("seed", seed, 0))
    return reduce(effect_of_batch(partial(effect, spec), request), reduction)


def effect_of_batch(score: Callable[[ExplainedBatch], Tensor], request: Request) -> Tensor:
    """Return a batch's ``(B,)`` scores, for use outside ``evaluate`` and the callbacks. The batch is edited whole."""
    if request.batch.size == 0:
        return torch.empty(0, device=device_of(request.model.module))
    explained = ExplainedBatch.by(NoMaps(), replace(request, batch=request.model.hold(request.batch)), reads_sign=False)
    return score(explained).where(explained.has_class, torch.nan)


def effect(contrast: EditSpec, explained: ExplainedBatch) -> Tensor:
    """Return the ``(B,)`` effects of the edit relative to the control."""
    task, batch, classes = explained.task, explained.batch, explained.batch.classes
    assert classes is not None
    explained.facts.check_independent()
    is_decision = contrast.measure != "probability"
    activation = task.activation("auto" if is_decision else contrast.activation, explained.facts.scale, batch)
    if contrast.activation is not None or batch.labels is not None:
        task.require_task_if_single_output(batch)
    outcomes = _scores(contrast, explained)
    scores = [outcome.scores for outcome in outcomes]
    device = device_for_64_bit(scores[0].table.device)
    logits = [x.without_padding(x.table) if activation == "softmax" else x.table for x in scores]
    tables = [class_values(x.to(device).double(), explained.facts.scale, activation) for x in logits]
    with_edit, with_control = class_scores = [
        x.gather(1, classes.to(device).clamp(min=0)[:, None])[:, 0] for x in tables
    ]
    effects = with_edit - with_control
    if is_decision:
        if task.name == "regression":
            raise ValueError(f"A regression has no {contrast.measure}. Omit `measure` to get the change in its output.")
        is_multilabel = task.name == "multilabel" and not task.is_single
        edit_decisions, control_decisions = (
            [(x > 0.5).long() for x in class_scores] if is_multilabel else list(map(_decisions, outcomes, tables))
        )
        effects = _compare_decisions(contrast.measure, edit_decisions, control_decisions, explained, scores[1]).where(
            effects.isfinite(), torch.nan
        )
    return effects.float().to(classes.device)


def _decisions(outcome: "_Outcome", table: Tensor) -> Tensor:
    return table.argmax(1) if outcome.decisions is None else outcome.decisions


def _compare_decisions(
    measure: EditMeasure, with_edit: Tensor, with_control: Tensor, explained: ExplainedBatch, scores: Scores
) -> Tensor:
    """Return the ``(B,)`` flips, or changes in accuracy, between the decisions with the edit and with the control.

    A multi-label model decides each label independently, and only the sample's target label counts.
    """
    batch, task = explained.batch, explained.task
    if measure == "flips":
        return (with_edit != with_control).double()
    if batch.labels is None:
        raise ValueError('`measure="accuracy"` needs labels. Without any, use `measure="flips"`.')
    label_matrix = label_table(batch.labels) if task.name == "multilabel" and not task.is_single else None
    if label_matrix is not None and batch.classes is not None and label_matrix.shape[1] > 1:
        truth = label_matrix.to(with_edit.device).gather(1, batch.classes.to(with_edit.device).clamp(min=0)[:, None])[
            :, 0
        ]
    elif label_matrix is not None:  # the labels are indices, each of a class that the sample has
        truth = torch.ones_like(with_edit)
    else:
        truth = task.classes(scores, replace(batch, target="label", classes=None)).to(with_edit.device)
    return ((with_edit == truth).double() - (with_control == truth).double()).where(truth >= 0, torch.nan)


class _Outcome(NamedTuple):
    """A batch's scores, and its ``(B,)`` predicted classes if the model has a rule of its own for those."""

    scores: Scores
    decisions: Tensor | None


def _outcome(model: BoundModel, batch: Batch, *, decides: bool) -> _Outcome:
    return _Outcome(plain_scores(model, batch), model.decisions(batch) if decides else None)


class Edited(NamedTuple):
    """A batch after the edit and after the control, if there is one: as they return it, and as the model takes it."""

    returned: list[Batch]
    prepared: list[Batch]


def edited_batches(contrast: EditSpec, explained: ExplainedBatch) -> Edited:
    """Apply the edit and the control. The result is cached, so metrics and explainers with the same edits share it."""
    model, edits = explained.model, [x for x in (contrast.edit, contrast.control) if x is not None]

    def apply() -> Edited:
        original = model.hold(explained.batch)
        returned = edited(edits, original, model, explained.seed)
        return Edited(returned, [model.hold_alike(x, original) for x in returned])

    return explained.once(("edited", *map(id, edits), explained.seed), apply, any_map=True)


def unedited_scores(explained: ExplainedBatch) -> Scores:
    """Return the model's outputs for the batch as it is, from one forward pass for all callers."""
    model = explained.model
    return explained.once("unedited", lambda: plain_scores(model, model.hold(explained.batch)), any_map=True)


def unedited_decisions(explained: ExplainedBatch) -> Tensor | None:
    """Return the ``(B,)`` predicted classes for the batch as it is, if the model has a rule of its own for those."""
    model = explained.model
    return explained.once("decisions", lambda: model.decisions(model.hold(explained.batch)), any_map=True)


def _scores(contrast: EditSpec, explained: ExplainedBatch) -> list[_Outcome]:
    """Return the model's outputs with the edit and with the control."""
    model, batches = explained.model, edited_batches(contrast, explained).prepared
    decides = contrast.measure != "probability" and model.estimator is not None
    outcomes = explained.once(
        ("outcomes", id(batches), decides), lambda: [_outcome(model, x, decides=decides) for x in batches], any_map=True
    )
    if contrast.control is not None:
        return outcomes
    return [*outcomes, _Outcome(unedited_scores(explained), unedited_decisions(explained) if decides else None)]
