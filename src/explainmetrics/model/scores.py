"""A model's outputs as a score or a probability for each class."""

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
    """A model's ``(B, n_outputs)`` outputs. A single output is the score of class 1 against class 0."""

    output: Output
    scale: Scale
    real: Tensor | None = None  # if the outputs are a padded sequence's positions, false at its padding

    @property
    def table(self) -> Tensor:
        return self.output.table

    @property
    def is_single(self) -> bool:
        """Whether the model has a single output."""
        return self.table.shape[1] == 1

    def per_class(self) -> Tensor:
        """Return the ``(B, n_classes)`` scores. A single output becomes two columns."""
        return torch.cat([opposite(self.table, self.scale), self.table], dim=1) if self.is_single else self.table

    def check_one_class(self, attributions: Tensor, inputs_shape: tuple[int, ...]) -> None:
        """Raise if the attributions have a last dimension for the classes, as SHAP's do. It would pass for channels."""
        if not self.is_single and attributions.shape == (*inputs_shape, self.table.shape[1]):
            raise ValueError(
                f"The attributions have shape {tuple(attributions.shape)}, with a last axis for the model's classes. "
                "Pick the class, as in `values[..., 1]`, or each sample's own with `values[range(len(y)), ..., y]`."
            )

    def at_index(self, index: int) -> Tensor:
        """Return the class whose score is output ``index``, repeated to shape ``(B,)``."""
        column = check_column(index, self.table.shape[1])
        return torch.full((len(self.table),), 1 if self.is_single else column, device=self.table.device)

    def without_padding(self, tables: Tensor) -> Tensor:
        """Return ``(..., B, n_outputs)`` scores in which the padded positions have no probability."""
        if self.real is None or self.real.shape != tables.shape[-2:] or self.scale != "logit":
            return tables
        return tables.masked_fill(~self.real.to(tables.device), torch.finfo(tables.dtype).min)

    def predicted(self) -> Tensor:
        """Return the ``(B,)`` predicted classes."""
        if self.is_single and self.scale == "log_probability":
            return (self.table[:, 0].exp() > 0.5).long()
        return self.without_padding(self.per_class()).argmax(1)

    def labelled(self, labels: object, remedy: str) -> Tensor:
        """Return the ``(B,)`` classes in ``labels``, negative for a sample without one. Errors end with ``remedy``."""
        try:
            parsed = read_labels(labels, len(self.table))
        except ValueError as error:
            raise ValueError(f"{error} {remedy}") from None
        check_labels(parsed, max(2, self.table.shape[1]))
        classes = one_class_each(parsed, remedy).to(self.table.device)
        return classes.where(classes < max(2, self.table.shape[1]), IGNORED)  # check_labels may defer its error

    def of_classes(self, classes: Sequence[int], labels: Tensor | None) -> Selection:
        """Select each class's score, for the samples of that class, or for all samples if ``labels`` is None."""
        if self.is_single and labels is None:
            raise ValueError(
                "Without labels of two classes, a single output has none. Pass `targets=None`, or set `task`."
            )
        table = self.per_class()
        if max(classes) >= table.shape[1]:
            raise ValueError(f"`targets` holds {max(classes)}, out of range for {table.shape[1]} classes.")
        return self._select(table[:, indices_on(table.device, tuple(classes))], classes, labels, table.shape[1])

    def of_target(self, labels: Tensor | None) -> Selection:
        """Select the output that ``target`` names, for the samples that ``labels`` marks, or for all if it is None.

        In a concept bottleneck model, ``concept`` is the range of columns that hold one concept's states.
        """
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
    """Return class 0's score from a single output. For a log-probability, only its gradient's direction is right."""
    return 1 - scores if scale == "probability" else -scores


def class_values(tables: Tensor, scale: Scale, activation: Conversion) -> Tensor:
    """Return ``(B, n_classes, ...)`` probabilities from ``(B, n_outputs, ...)`` outputs.

    With ``activation=None``, return each class's raw score instead.
    """
    if activation == "exp":
        tables, activation = tables.exp(), "probability"
    if tables.shape[1] == 1:
        if activation is not None:
            scale = "probability" if activation == "probability" else "logit"
        tables = torch.cat([opposite(tables, scale), tables], dim=1)
        activation = "sigmoid" if activation == "softmax" else activation
    # Written out, because the last bits from torch's fused kernels depend on a row's position in the batch.
    if activation == "softmax":
        weights = (tables - tables.amax(1, keepdim=True)).exp()
        return weights / row_sum(weights)[:, None]
    return 1 / (1 + (-tables).exp()) if activation == "sigmoid" else tables
