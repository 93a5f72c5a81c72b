"""A model's table of outputs, as a score or a probability for each class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from explainmetrics.core.rows import row_sum
from explainmetrics.data.labels import IGNORED, check_labels, indices_on, membership, one_class_each, read_labels
from explainmetrics.model.execution.gradients import Selection
from explainmetrics.model.execution.outputs import Output, check_column
from explainmetrics.model.trace.endings import Scale

# What is applied to the outputs; "probability" takes them as they are, and None keeps them raw.
Conversion = Literal["softmax", "sigmoid", "probability", "exp"] | None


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
            raise ValueError(
                "Without labels of two classes, a single output has none. Pass `targets=None`, or set `task`."
            )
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


def class_values(tables: Tensor, scale: Scale, activation: Conversion) -> Tensor:
    """Each class's probability, or with no ``activation`` its raw score, from ``(B, n_outputs, ...)`` outputs."""
    if activation == "exp":
        tables, activation = tables.exp(), "probability"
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
