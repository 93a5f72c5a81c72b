"""Which samples of a batch count for which target."""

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
    """A sample counts for its own class, and without labels for all. No ``classes`` means a single output.

    Attributes:
        unpacks: Whether the user has said where the labels are.
        option: The argument that names the classes, for errors.
    """

    classes: Sequence[int] | None
    unpacks: bool
    option: str = "targets"

    def with_read_labels(self, batch: Batch, model: BoundModel) -> Batch:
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

    def without_others(self, batch: Batch, model: BoundModel) -> Batch:
        """The real rows of any target come first. Others may follow, since many models squeeze a lone row."""
        labels, facts = batch.labels, model.facts(batch)
        if not isinstance(labels, Tensor) or not facts.width or facts.batching != "any" or model.is_sharded:
            return batch
        check_labels(labels, max(2, facts.width))  # also those of the rows that are skipped
        wanted = _only(membership(labels, self.classes or []).any(1), batch.real)
        count = int(wanted.sum())
        if count == len(labels):
            return batch
        rows = wanted.byte().argsort(descending=True, stable=True)[: max(2, count)]
        return batch.rows(rows, len(labels), slice(count))

    def select(self, scores: Scores, batch: Batch) -> Selection:
        """The targets' outputs, and the real samples that count for each."""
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
        return selection._replace(members=_only(selection.members, batch.real))


def _check_unlabelled(batch: Batch, roles: Sequence[InputRole]) -> None:
    """Labels under a key that we do not know would make every sample count for every target."""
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


def _only(flags: Tensor, rows: slice) -> Tensor:
    kept = torch.zeros_like(flags)
    kept[rows] = flags[rows]
    return kept
