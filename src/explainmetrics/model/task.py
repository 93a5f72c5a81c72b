"""What a model's outputs mean: which class is explained for a sample, and how an output becomes a probability.

Every rule for a single output, for multi-label logits and for a regression is here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import as_index, check_choice
from explainmetrics.core.faults import refuse
from explainmetrics.core.types import LossKind, TargetRule
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import IGNORED, LabelSummary, are_flags, is_known, label_table, sum_to_one
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.scores import Conversion, Scores
from explainmetrics.model.trace.endings import Scale

Activation = Literal["auto", "softmax", "sigmoid", "probability"] | None
TaskName = Literal["binary", "multiclass", "multilabel", "regression"]
TaskOption = Literal["auto", "binary", "multiclass", "multilabel", "regression"]

# Hugging Face's `problem_type`.
_PROBLEMS: dict[object, TaskName] = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}


@dataclass(frozen=True)
class TaskHints:
    """What is known about a run's task from sources other than the model.

    Attributes:
        stated: The user's ``task``.
        is_classifier: Whether another option, such as ``forward=NextToken()``, treats the outputs as class scores.
        labels: A summary of the run's first labels, from all ranks.
        loss: The kind of loss that the validation step applies to the outputs.
    """

    stated: TaskOption = "auto"
    is_classifier: bool = False
    labels: LabelSummary | None = None
    loss: LossKind | None = None

    def __post_init__(self) -> None:
        check_task(self.stated)

    @classmethod
    def of_options(cls, task: TaskOption, activation: Activation) -> "TaskHints":
        """Return a metric's hints. An explicit ``activation`` says that the outputs are class scores."""
        return cls(task, is_classifier=activation not in ("auto", None))


@dataclass(frozen=True)
class Task:
    """The meaning of a model's outputs in one run. A single output is the score of class 1 against class 0.

    Attributes:
        name: None if unknown. That raises only where a result depends on the task, with ``doubt`` as the reason.
        width: The number of outputs.
        source: What the task was inferred from.
        may_be_squashed: Whether outputs that are treated as logits could be probabilities.
        has_probabilities: False for class scores that no activation turns into probabilities, such as an SVM's.
        codes: The label values of a binary task, class 1's last. If empty, labels are probabilities of class 1.
    """

    name: TaskName | None
    width: int
    source: Literal["user", "loss", "labels", "model"] = "labels"
    codes: tuple[float, ...] = (0, 1)
    doubt: str = ""
    may_be_squashed: bool = False
    has_probabilities: bool = True

    @property
    def is_single(self) -> bool:
        """Whether the model has a single output."""
        return self.width == 1

    @property
    def is_single_output_binary(self) -> bool:
        """Whether the task is binary with a single output, so that class 0's score is that output's opposite."""
        return self.is_single and self.name == "binary"

    def classes(self, scores: Scores, batch: Batch) -> Tensor:
        """Return the ``(B,)`` classes to explain. A sample without a class gets a negative one."""
        target, labels = batch.target, batch.labels
        if batch.classes is not None:
            return batch.classes
        if batch.follows_positions:  # its labels hold the explained class, for the samples that have it
            held = scores.labelled(labels, "")
            return held if isinstance(target, str) else scores.at_index(target).where(held >= 0, IGNORED)
        if not isinstance(target, str):
            return scores.at_index(int(target))
        if self.is_single and not self.is_single_output_binary:
            return scores.at_index(0)
        if self.name == "regression" and target != "given":
            raise ValueError(
                f"The task is a regression with {self.width} outputs, so no sample has a class. Name the output to "
                "follow, as in `target=0`, or set `task` if it is no regression."
            )
        if target == "prediction":
            return scores.predicted()
        if labels is None and self.is_single and self.source == "model":
            return scores.at_index(0)
        if labels is None:
            raise ValueError(
                'The batch shows no labels to explain. Pass `target="prediction"`, or say where they are with '
                "`unpack=lambda batch: (inputs, labels)`."
            )
        if self.is_single:
            labels = self.sides(labels)
        return scores.labelled(labels, 'Name the class to follow: pass an index, or `target="prediction"`.')

    def class_labels(self, batch: Batch) -> object:
        """Return the batch's labels with classes counted from 0, or None for a regression or without labels."""
        if batch.labels is None or self.name == "regression":
            return None
        if self.is_single and not batch.follows_positions:
            self.require(batch)
            return self.sides(batch.labels)
        return batch.labels

    def activation(self, asked: Activation, scale: Scale, batch: Batch) -> Conversion:
        """Return the conversion to apply to the outputs: ``asked``, or for ``"auto"`` the one that fits the task."""
        if asked != "auto":
            return asked
        if not self.has_probabilities:
            return None
        if self.name == "regression" and (scale == "logit" or self.source in ("user", "loss")):
            return None
        if scale != "logit":
            return "probability" if scale == "probability" else "exp"
        self.require(batch)
        if self.may_be_squashed and self.name != "multiclass":
            raise ValueError(
                "The model's outputs come from outside torch, and could be probabilities or logits. Pass the metric "
                '`activation="probability"`, or `activation="sigmoid"` for logits.'
            )
        return "softmax" if self.name == "multiclass" else "sigmoid"

    def require_task_if_single_output(self, batch: Batch) -> None:
        """Raise if a one-output model could be a classifier or a regressor, and the explained class depends on which.

        Call it before computing a number that changes when the output is negated.
        """
        has_choice = batch.target == "prediction" or (isinstance(batch.target, str) and batch.labels is not None)
        if self.is_single and has_choice:
            self.require(batch)

    def require(self, batch: Batch) -> None:
        """Raise unless the task is known and fits this batch's labels. Call it where a result depends on the task."""
        if self.name is None:
            raise ValueError(f"Cannot tell what the model's outputs mean: {self.doubt}")
        labels = None if batch.follows_positions else label_table(batch.labels)
        if labels is None or self.name == "regression":
            return
        if self.source == "labels":
            refuse(
                self._misfits(labels),
                f"The first labels showed a {self.name} task, and later ones do not fit it. Check the labels, or pass "
                '`task`, which is "binary", "multiclass", "multilabel" or "regression".',
            )
        elif self.is_single and batch.target in ("label", "given"):
            refuse(
                self._misfits(labels),
                "The task is binary, and the labels do not show two classes, or the first batch had only one of them. "
                "Make them 0 and 1, with -100 for a sample without a class, or choose another `task`.",
            )

    def _misfits(self, labels: Tensor) -> Tensor:
        """Return a mask that is true where the labels do not fit this task."""
        if labels.shape[1] > 1:
            return ~are_flags(labels) if self.name == "multilabel" else ~sum_to_one(labels)
        if not self.is_single:
            return is_known(labels) & (labels != labels.long())
        fits = [labels == code for code in self.codes] or [(labels >= 0) & (labels <= 1)]
        return is_known(labels) & ~torch.stack(fits).any(0)

    def sides(self, labels: object) -> object:
        """Return a binary task's labels as ``(B,)`` 0s and 1s. Labels with several columns are returned unchanged."""
        table = label_table(labels)
        if table is None or table.shape[1] > 1:
            return labels
        middle = sum(self.codes[-2:]) / 2 if self.codes else 0.5
        return (table > middle).long().where(is_known(table), IGNORED)[:, 0]


class TaskResolver:
    """Resolves the task of one run or metric object, and keeps it the same for all its batches.

    Attributes:
        first_labels: The first labels that a caller has passed. They are used if the hints have no labels.
    """

    def __init__(self) -> None:
        self.first_labels: LabelSummary | None = None
        self._tasks: dict[tuple[object, ...], Task] = {}

    def resolve(self, hints: TaskHints, facts: ModelFacts, module: nn.Module, target: object) -> Task:
        """Return the task, which is worked out once for each kind of output."""
        ending = facts.scale, facts.ends_in_sigmoid, facts.ends_in_linear_layer
        key = hints, self.first_labels, facts.width, ending, target == "prediction"
        if key not in self._tasks:
            task = find_task(replace(hints, labels=hints.labels or self.first_labels), facts, module, target)
            self._tasks[key] = replace(task, may_be_squashed=facts.may_be_squashed)
        return self._tasks[key]

    def inferred(self) -> list[Task]:
        """Return the tasks that have been inferred from labels so far."""
        return [task for task in self._tasks.values() if task.source == "labels"]

    @contextmanager
    def rolling_back_on_error(self) -> Iterator[None]:
        """Undo what the block has resolved if it raises, so that a rejected batch does not decide the task."""
        before = self.first_labels, dict(self._tasks)
        try:
            yield
        except BaseException:
            self.first_labels, self._tasks = before
            raise


def check_task(task: TaskOption) -> None:
    check_choice("task", task, get_args(TaskOption))


def check_activation(activation: Activation) -> None:
    check_choice("activation", activation, ("auto", "softmax", "sigmoid", "probability", None))


def check_target_rule(target: TargetRule) -> None:
    if target not in ("label", "prediction") and as_index(target) is None:
        raise ValueError(f"`target` must be 'label', 'prediction' or an output's index, got {target!r}.")


def find_task(hints: TaskHints, facts: ModelFacts, module: nn.Module, target: object) -> Task:
    """Infer the task from the ``task`` option, the step's loss, a Hugging Face config, the labels or the outputs.

    The first of these that decides it wins.
    """
    width = facts.width or 0
    if hints.stated == "auto" and (by_loss := _by_loss(hints, facts)) is not None:
        return replace(_stated(by_loss, width, hints.labels), source="loss")
    stated = _configured(module, width) if hints.stated == "auto" else hints.stated
    if stated is not None:
        return _stated(stated, width, hints.labels)
    task = (
        _of_one_output(hints.labels, facts, target, hints.is_classifier)
        if width == 1
        else _of_several(hints.labels, facts, width)
    )
    if task is not None:
        return task
    if hints.is_classifier or (width > 1 and target == "prediction"):
        return Task("binary" if width == 1 else "multiclass", width, "model")
    choices = '"binary"' if width == 1 else '"multiclass", "multilabel"'
    return Task(None, width, doubt=f'no labels show it. Pass `task`, which is {choices} or "regression".')


def _by_loss(hints: TaskHints, facts: ModelFacts) -> TaskName | None:
    """Return the task that the step's loss implies, or None.

    A loss that is used outside its usual task implies none, such as a distance from one-hot rows or a Brier score.
    """
    width = facts.width or 0
    matrix = hints.labels if hints.labels is not None and hints.labels.columns == width > 1 else None
    if hints.loss == "softmax":
        return "multiclass" if width > 1 and (matrix is None or matrix.sum_to_one) else None
    if hints.loss == "sigmoid":
        return "binary" if width == 1 else "multilabel"
    are_binary = hints.labels is not None and hints.labels.are_flags
    are_one_hot = matrix is not None and matrix.are_flags and matrix.sum_to_one
    are_classes = hints.is_classifier or are_one_hot or (facts.scale != "logit" and are_binary)
    return "regression" if hints.loss == "distance" and not are_classes else None


def _configured(module: nn.Module, width: int) -> TaskName | None:
    """Return the task that a Hugging Face config's ``problem_type`` names, or None.

    Its ``num_labels`` must equal ``width``, since a backbone's config says nothing about another head.
    """
    for part in module.modules():
        config = vars(part).get("config")
        if getattr(config, "num_labels", None) == width and (
            name := _PROBLEMS.get(getattr(config, "problem_type", None))
        ):
            return None if (name, width) == ("multiclass", 1) else name
    return None


def _stated(name: TaskName, width: int, labels: LabelSummary | None) -> Task:
    """Return the task of this name, or raise if it does not fit the number of outputs."""
    if (name == "binary" and width > 2) or (name == "multiclass" and width == 1):
        raise ValueError(f'`task="{name}"` does not fit a model whose number of outputs is {width}. Choose another.')
    if name == "regression" or width != 1:
        return Task("multiclass" if name == "binary" else name, width, "user")
    return Task("binary", width, "user", _codes(labels))


def _codes(labels: LabelSummary | None) -> tuple[float, ...]:
    """Return the label values of a binary task, class 1's last, or ``()`` for labels between 0 and 1.

    Of two values the larger is class 1. A batch of one class leaves open whether class 0 is labelled 0 or -1.
    """
    values = () if labels is None else labels.values
    if values in ((1,), (-1,)):
        return (-1, 0, 1)
    return values if len(values) == 2 and (values[0] < 0 or values[1] > 1) else ()


def _of_one_output(labels: LabelSummary | None, facts: ModelFacts, target: object, is_classifier: bool) -> Task | None:
    """Infer the task of a model with one output from its labels and final activation, or return None."""
    labels = labels if labels is not None and (labels.columns == 1 or labels.are_multiclass(2)) else None
    if labels is not None and (set(labels.values) <= {0, 1} or labels.columns == 2):
        if facts.ends_in_linear_layer or facts.scale != "logit":
            return Task("binary", 1)
        doubt = (
            "its one output does not come from a linear layer, so it may be a similarity, a distance or an error. Pass "
            '`task="regression"` to follow it as it is, or `task="binary"` if it is a logit.'
        )
        return None if is_classifier else Task(None, 1, doubt=doubt)
    are_quantities = labels is not None and not labels.may_be_binary
    if facts.scale != "logit" and not (are_quantities and target != "prediction"):
        return Task("binary", 1, "model", _codes(labels))
    if labels is None:
        return None
    if are_quantities:
        return Task("regression", 1)
    doubt = (
        f'its one output has the labels {labels}. Pass `task="binary"` if those are classes, or `task="regression"`.'
    )
    return Task(None, 1, doubt=doubt)


def _of_several(labels: LabelSummary | None, facts: ModelFacts, width: int) -> Task | None:
    """Infer the task of a model with several outputs from its labels and final activation, or return None."""
    labels = labels if labels is not None and labels.columns in (1, width) else None
    if labels is not None and labels.are_multiclass(width):
        return Task("multiclass", width)
    if labels is not None and labels.columns > 1 and labels.are_flags:
        return Task("multilabel", width)
    if facts.scale != "logit":
        return Task("multilabel" if facts.ends_in_sigmoid else "multiclass", width, "model")
    if labels is None:
        return None
    if labels.columns == 1 and labels.are_whole:
        doubt = f"the labels are whole numbers, but not its classes. Number them 0 to {width - 1}, or pass `task`."
        return Task(None, width, doubt=doubt)
    if labels.may_be_binary:
        doubt = f'the labels are {labels}. Pass `task="multilabel"` if those are classes, or `task="regression"`.'
        return Task(None, width, doubt=doubt)
    return Task("regression", width)
