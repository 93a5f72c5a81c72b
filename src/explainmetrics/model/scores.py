"""From a target and labels to the outputs that are followed. Every metric and explainer resolves them here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch, Held
from explainmetrics.core.checks import as_index, as_tensor, check_choice
from explainmetrics.core.labels import IGNORED, check_labels, indices_on, membership, one_class_each, read_labels
from explainmetrics.core.rows import row_sum
from explainmetrics.core.types import TargetRule
from explainmetrics.model.execution.outputs import Output, check_column
from explainmetrics.model.trace.endings import Scale

ActivationName = Literal["auto", "softmax", "sigmoid", "probability"]
Activation = ActivationName | None


class Selection(NamedTuple):
    """The ``(B, n_targets)`` outputs to differentiate, and for each of them the samples that count."""

    table: Tensor
    members: Tensor
    passes: int | None = None  # the most targets that any sample counts for, if that is known


@dataclass(frozen=True)
class Scores:
    """A model's ``(B, n_outputs)`` table. A single output is class 1's score against class 0."""

    output: Output
    scale: Scale

    @property
    def table(self) -> Tensor:
        return self.output.table

    @property
    def is_single(self) -> bool:
        return self.table.shape[1] == 1

    def per_class(self) -> Tensor:
        """The table with a column for each class."""
        return torch.cat([opposite(self.table, self.scale), self.table], dim=1) if self.is_single else self.table

    def check_one_class(self, attributions: Tensor, inputs_shape: tuple[int, ...]) -> None:
        """SHAP gives every class's attributions at once, which would pass for channels."""
        if not self.is_single and attributions.shape == (*inputs_shape, self.table.shape[1]):
            raise ValueError(
                f"The attributions have shape {tuple(attributions.shape)}, with a last axis for the model's classes. "
                "Pick the class, as in `values[..., 1]`, or each sample's own with `values[range(len(y)), ..., y]`."
            )

    def at_index(self, index: int) -> Tensor:
        """The class whose score is output ``index``, for each sample."""
        column = check_column(index, self.table.shape[1])
        return torch.full((len(self.table),), 1 if self.is_single else column, device=self.table.device)

    def predicted(self) -> Tensor:
        if self.is_single and self.scale == "log_probability":
            return (self.table[:, 0].exp() > 0.5).long()
        return self.per_class().argmax(1)

    def labelled(self, labels: object, remedy: str) -> Tensor:
        """Each sample's one class, which is negative for a sample without a label."""
        try:
            read = read_labels(labels, len(self.table))
        except ValueError as error:
            raise ValueError(f"{error} {remedy}") from None
        check_labels(read, max(2, self.table.shape[1]))
        classes = one_class_each(read, remedy).to(self.table.device)
        return classes.where(classes < max(2, self.table.shape[1]), IGNORED)  # that check may have been put off

    def of_classes(self, classes: Sequence[int], labels: Tensor | None) -> Selection:
        """Each class's score, for the samples of that class, or without labels for all."""
        if self.is_single and labels is None:
            raise ValueError("Without labels, a single output has no classes. Pass `targets=None`.")
        table = self.per_class()
        if max(classes) >= table.shape[1]:
            raise ValueError(f"`targets` holds {max(classes)}, out of range for {table.shape[1]} classes.")
        return self._select(table[:, indices_on(table.device, tuple(classes))], classes, labels, table.shape[1])

    def of_target(self, labels: Tensor | None) -> Selection:
        """The output that the bound target names, for the samples that the labels mark."""
        column, concept, width = self.output.column, self.output.concept, self.table.shape[1]
        table = self.table[:, column, None]
        are_indices = labels is not None and labels.ndim == 1
        if self.is_single or (are_indices and len(concept) == 1):
            return self._select(table, [1], labels, 2)
        if are_indices and len(concept) < width:
            raise ValueError(
                "With this `target`, class indices could mean its states or the output's columns. "
                "Pass `labels` as a 0/1 matrix shaped like the output."
            )
        return self._select(table, [column], labels, width)

    def _select(self, table: Tensor, classes: Sequence[int], labels: Tensor | None, num_classes: int) -> Selection:
        if labels is None:
            return Selection(table, torch.ones_like(table, dtype=torch.bool), table.shape[1])
        if len(labels) != len(table):
            raise ValueError(f"Got {len(labels)} `labels` for {len(table)} samples: give one each.")
        check_labels(labels, num_classes)
        return Selection(table, membership(labels, classes).to(table.device), 1 if labels.ndim == 1 else None)


def opposite(scores: Tensor, scale: Scale) -> Tensor:
    """Class 0's score from a single output. For a log-probability, only its gradient's direction is class 0's."""
    return 1 - scores if scale == "probability" else -scores


def class_values(tables: Tensor, scale: Scale, activation: Activation) -> Tensor:
    """Each class's probability, or with no ``activation`` its raw score, from ``(B, n_outputs, ...)`` outputs."""
    if activation == "auto":
        tables = tables.exp() if scale == "log_probability" else tables
        activation = "softmax" if scale == "logit" else "probability"
    if tables.shape[1] == 1:
        if activation is not None:
            scale = "probability" if activation == "probability" else "logit"
        tables = torch.cat([opposite(tables, scale), tables], dim=1)
        activation = "sigmoid" if activation == "softmax" else activation
    # Spelled out, because the fused kernels' last bits depend on a row's place in the batch.
    if activation == "softmax":
        weights = (tables - tables.amax(1, keepdim=True)).exp()
        return weights / row_sum(weights)[:, None]
    return 1 / (1 + (-tables).exp()) if activation == "sigmoid" else tables


def check_activation(activation: Activation) -> None:
    check_choice("activation", activation, (*get_args(ActivationName), None))


def check_target_rule(target: TargetRule) -> None:
    if target not in ("label", "prediction") and as_index(target) is None:
        raise ValueError(f"`target` must be 'label', 'prediction' or an output's index, got {target!r}.")


class ClassChooser:
    """Picks the class to explain in each batch of one run.

    A single output is a binary score if its labels are 0 and 1, and is otherwise explained as it is, which is
    class 1. ``signs_matter`` says whether any metric could tell the two classes' attributions apart.
    """

    def __init__(self, target: TargetRule, *, signs_matter: bool, is_regression: bool) -> None:
        self.target, self.signs_matter = target, signs_matter
        self.rule = target, is_regression  # two choosers with the same rule pick the same classes
        self._chose_class_zero, self._is_regression = False, is_regression

    @property
    def needs_scores(self) -> bool:
        """Whether the choice takes the outputs' values, and not only their shape."""
        return self.target == "prediction"

    def choose(self, scores: Scores, batch: Batch) -> Tensor:
        labels = batch.labels
        if isinstance(batch.inputs, Held):  # its labels are the followed class, for the samples that have it
            held = scores.labelled(labels, "")
            return held if isinstance(self.target, str) else scores.at_index(self.target).where(held >= 0, IGNORED)
        if not isinstance(self.target, str):
            return scores.at_index(int(self.target))
        if scores.is_single and not self.signs_matter:  # either class will do, and asking would wait for the device
            return scores.at_index(0).masked_fill(self._unlabelled(scores, labels), IGNORED)
        if scores.is_single and not self._is_binary(scores, labels if batch.all_labels is None else batch.all_labels):
            return scores.at_index(0)
        if self.target == "prediction":
            classes = scores.predicted()
        elif labels is None:
            raise ValueError(
                'The batch has no labels to explain. Pass `target="prediction"`, or `unpack` to find them.'
            )
        else:
            classes = scores.labelled(labels, 'Pass `target="prediction"` or an output\'s index.')
        if scores.is_single and not self._chose_class_zero:
            self._chose_class_zero = bool((classes != 1).any())
        return classes

    def _unlabelled(self, scores: Scores, labels: object) -> Tensor:
        """The samples labelled -100, if all others are labelled 0 or 1."""
        if self.target != "label" or not isinstance(labels, Tensor) or labels.numel() != len(scores.table):
            return scores.table.new_zeros((), dtype=torch.bool)
        labels = labels.flatten().to(scores.table.device)
        return (labels == IGNORED) & _is_class(labels).all()

    def _is_binary(self, scores: Scores, labels: object) -> bool:
        if self._is_regression:
            return False
        if self.target == "prediction" and scores.scale != "logit":
            return True
        if labels is None:
            return False
        if _are_binary(labels):
            return True
        if self._chose_class_zero:
            raise ValueError(
                "The model has one output, and earlier batches had only the labels 0 and 1, so those were explained "
                "as two classes. This batch has other labels. For regression, pass `target=0`."
            )
        self._is_regression = True
        return False


class FixedClasses(ClassChooser):
    """The classes that were chosen for this batch before."""

    def __init__(self, classes: Tensor, *, signs_matter: bool = True) -> None:
        super().__init__("label", signs_matter=signs_matter, is_regression=False)
        self._classes = classes

    def choose(self, scores: Scores, batch: Batch) -> Tensor:
        return self._classes


def shows_regression(scores_scale: Scale, labels: object) -> bool:
    """Whether a single output's labels are quantities."""
    return scores_scale == "logit" and isinstance(labels, Tensor) and not _are_binary(labels)


def _are_binary(labels: object) -> bool:
    try:
        values = as_tensor(labels, "labels")
    except TypeError:  # something that only the user's loss understands
        return False
    return values.shape[1:] in ((), (1,), (2,)) and bool(_is_class(values).all())


def _is_class(labels: Tensor) -> Tensor:
    return (labels == 0) | (labels == 1) | (labels == IGNORED)
