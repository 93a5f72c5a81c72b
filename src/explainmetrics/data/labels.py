"""Reading labels: what kind they are, and which samples belong to which class."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.faults import defer_check, refuse
from explainmetrics.data.conversion import as_tensor

IGNORED = -100  # torch's `ignore_index`: a sample without a class


_NOT_CLASSES = (
    "`labels` must be class indices or a 0/1 matrix, but hold other values. Turn soft labels into classes with a "
    'threshold; for a regression, pass `task="regression"` or give no labels.'
)


class LabelSummary(NamedTuple):
    """As much of some labels as shows their kind, in a form that ranks can exchange.

    Attributes:
        columns: The number of values per sample.
        values: The lowest and the highest that are known, and one between them if there is any.
        num_known: The number of values other than NaN and -100.
    """

    columns: int
    values: tuple[float, ...]
    num_known: int
    are_whole: bool
    are_flags: bool
    sum_to_one: bool

    @classmethod
    def of(cls, labels: object) -> "LabelSummary | None":
        table = label_table(labels)
        if table is None:
            return None
        table = table.cpu()
        known = table[is_known(table)].double()
        ends = [float(end) for end in known.aminmax()] if len(known) else []
        between = known[(known > ends[0]) & (known < ends[1])][:1].tolist() if ends else []
        kinds = (bool(flags.all()) for flags in (known == known.round(), are_flags(table), sum_to_one(table)))
        return cls(table.shape[1], _few([*ends, *between]), len(known), *kinds)

    @classmethod
    def joined(cls, summaries: Iterable["LabelSummary | None"]) -> "LabelSummary | None":
        parts = [part for part in summaries if part is not None]
        if len({part.columns for part in parts}) != 1:
            return None
        columns, values, counts, *kinds = zip(*parts, strict=True)
        return cls(columns[0], _few(chain(*values)), sum(counts), *map(all, kinds))

    def are_one_of(self, classes: int) -> bool:
        """Whether each sample has one of that many classes: as an index, or as a row that sums to 1."""
        if self.columns > 1:
            return self.columns == classes and self.sum_to_one
        return self.are_whole and all(0 <= value < classes for value in self.values)

    @property
    def may_be_codes(self) -> bool:
        """Whether they could be two classes: -1/+1, 1/2, smoothed labels, or 0/1 with -1 for unknown."""
        if len(self.values) > 2:
            return self.are_flags
        return self.num_known > 2 or self.are_whole or all(abs(value) <= 1 for value in self.values)

    def __str__(self) -> str:
        return " and ".join(f"{value:g}" for value in self.values)


def _few(values: Iterable[float]) -> tuple[float, ...]:
    ordered = sorted(set(values))
    return (*ordered[:2], *ordered[2:][-1:])


def label_table(labels: object) -> Tensor | None:
    """``(B, columns)`` numbers; None for anything else, such as a mask or what only the user's loss understands."""
    try:
        tensor = None if labels is None else as_tensor(labels, "labels").detach()
    except (TypeError, ValueError):
        return None
    if tensor is None or not tensor.ndim or not tensor.numel() or sum(size > 1 for size in tensor.shape[1:]) > 1:
        return None
    return tensor.reshape(len(tensor), -1) if tensor.is_floating_point() else tensor.reshape(len(tensor), -1).long()


def is_known(labels: Tensor) -> Tensor:
    return ~labels.isnan() & (labels != IGNORED)


def are_flags(labels: Tensor) -> Tensor:
    """For each row of a matrix, whether it holds only 0, 1 and the marks for unknown."""
    return ((labels == 0) | (labels.abs() == 1) | ~is_known(labels)).all(1)


def sum_to_one(labels: Tensor) -> Tensor:
    """For each row of a matrix, whether it shares one sample out among the classes, or is wholly unknown."""
    are_shares = (labels >= 0).all(1) & ((labels.float().sum(1) - 1).abs() < 0.01)  # half precision rounds that much
    return are_shares | ~is_known(labels).any(1)


def read_labels(labels: object, size: int | None = None) -> Tensor:
    """Class indices as ``(B,)`` integers, or a matrix as ``(B, n_classes)`` booleans.

    A matrix is 0/1, where -1 and NaN are unknown, or has rows that sum to 1, of which the largest share is the class.
    """
    tensor = as_tensor(labels, "labels").detach()
    if tensor.ndim == 2 and tensor.shape[1] == 1:
        tensor = tensor[:, 0]
    if tensor.ndim not in (1, 2) or size not in (None, len(tensor)):
        rows = "B" if size is None else size
        hint = "" if tensor.ndim else " Put single samples in a DataLoader, to batch them."
        raise ValueError(
            f"Expected `labels` of shape ({rows},) or ({rows}, n_classes), got {tuple(tensor.shape)}.{hint}"
        )
    if tensor.ndim == 1:
        if tensor.is_floating_point():
            refuse(tensor.long() != tensor, _NOT_CLASSES)
        return tensor.long()
    if tensor.dtype == torch.bool:
        return tensor
    refuse(~(are_flags(tensor) | sum_to_one(tensor)), _NOT_CLASSES)
    return (tensor > 0) & (tensor == tensor.nan_to_num().amax(1, keepdim=True))


def check_labels(labels: Tensor, classes: int) -> None:
    if labels.ndim == 2:
        if labels.shape[1] != classes:
            raise ValueError(f"`labels` has {labels.shape[1]} columns for {classes} classes: give one each.")
        return
    wrong = ((labels < 0) | (labels >= classes)) & (labels != IGNORED)
    advice = (
        f"there are {classes} classes. Number them 0 to {classes - 1}, with {IGNORED} for a sample without a class."
    )
    if not defer_check(wrong, f"`labels` holds other values, but {advice}") and wrong.any():
        raise ValueError(f"`labels` holds {int(labels[wrong][0])}, but {advice}")


def membership(labels: Tensor, classes: Sequence[int]) -> Tensor:
    """``(B, len(classes))`` booleans."""
    if labels.ndim == 1:
        return labels[:, None] == indices_on(labels.device, tuple(classes))
    if not all(-labels.shape[1] <= index < labels.shape[1] for index in classes):
        raise ValueError(f"`labels` has {labels.shape[1]} columns, too few for the targets {list(classes)}.")
    return labels[:, indices_on(labels.device, tuple(classes))]


@lru_cache(maxsize=64)
def indices_on(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    """Cached, since each copy to a device waits for it."""
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)


def one_class_each(labels: Tensor, remedy: str) -> Tensor:
    """Class indices from indices or one-hot rows."""
    if labels.ndim == 1:
        return labels
    refuse(labels.sum(1) > 1, f"A sample has several `labels`, and one class per sample is needed. {remedy}")
    return torch.where(labels.any(1), labels.byte().argmax(1), IGNORED)
