"""Selecting the samples of a batch that count for each target class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import check_labels, membership, read_labels
from explainmetrics.data.nested import is_numbers
from explainmetrics.data.texts import is_texts
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import Selection
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.scores import Scores


@dataclass(frozen=True)
class TargetClasses:
    """The target classes. A sample counts for its own class, or for every class if the batch has no labels.

    Attributes:
        classes: The class indices, or None for a model with a single output.
        unpacks: Whether the user passed ``unpack``, which says where the labels are.
        option: The argument that names the classes, for errors.
    """

    classes: Sequence[int] | None
    unpacks: bool
    option: str = "targets"

    def with_parsed_labels(self, batch: Batch, model: BoundModel) -> Batch:
        """Return the batch with its labels parsed as class labels, or with none if they do not select samples."""
        if self.classes is None:
            return replace(batch, labels=None)
        facts = model.facts(batch)
        if batch.labels is not None:
            labels, size = (
                model.task(facts, batch).class_labels(batch),
                None if facts.batching == "whole" else batch.size,
            )
            return replace(batch, labels=None if labels is None else read_labels(labels, size))
        if not self.unpacks:
            _check_unlabelled(batch, facts.roles)
        return batch

    def drop_other_classes(self, batch: Batch, model: BoundModel) -> Batch:
        """Drop the rows that belong to no target class, if the model accepts any batch size.

        The rows that count come first. At least two rows are kept, since many models squeeze a batch of one.
        """
        labels, facts = batch.labels, model.facts(batch)
        if not isinstance(labels, Tensor) or not facts.width or facts.batching != "any" or model.is_sharded:
            return batch
        check_labels(labels, max(2, facts.width))  # validate the rows that are dropped too
        wanted = _restrict_to_rows(membership(labels, self.classes or []).any(1), batch.real)
        count = int(wanted.sum())
        if count == len(labels):
            return batch
        rows = wanted.byte().argsort(descending=True, stable=True)[: max(2, count)]
        return batch.rows(rows, len(labels), slice(count))

    def select(self, scores: Scores, batch: Batch) -> Selection:
        """Return the targets' outputs, and which samples count for each. Filler rows count for none."""
        if self.classes is not None:
            selection = scores.of_classes(self.classes, batch.labels if isinstance(batch.labels, Tensor) else None)
        elif scores.is_single:
            selection = scores.of_target(None)
        else:
            width = scores.table.shape[1]
            example = f"range({width})" if self.option == "targets" else "0"
            raise ValueError(
                f"The model has {width} outputs, and `{self.option}=None` is for a single one. "
                f"Name the classes to score, as in `{self.option}={example}`."
            )
        return selection._replace(members=_restrict_to_rows(selection.members, batch.real))


def _check_unlabelled(batch: Batch, roles: Sequence[InputRole]) -> None:
    """Raise if the batch may hold labels under an unknown key, which would count every sample for every target."""
    unread = [role.what for role in roles if role.role == "unread"]
    unread += [f"entry {key}" for key in batch.unread]
    if isinstance(batch.inputs, Mapping) and any(role.role == "feature" for role in roles):
        unread += [f"entry {key!r}" for key, value in batch.inputs.items() if is_texts(value) or is_numbers(value)]
    if unread:
        raise ValueError(
            f"The batch has no 'labels', and its {unread[0]} may be them, since the model is not seen to use it. "
            "Pass `unpack=lambda batch: (inputs, labels)`, with `None` for labels to score every sample for "
            "every target."
        )


def _restrict_to_rows(flags: Tensor, rows: slice) -> Tensor:
    """Return a copy of ``flags`` that is false outside ``rows``."""
    kept = torch.zeros_like(flags)
    kept[rows] = flags[rows]
    return kept
