"""Reading labels: their format, and which samples belong to which class."""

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
    """A summary of some labels that is enough to infer the task, and small enough to send between ranks.

    Attributes:
        columns: The number of values per sample.
        values: The lowest and the highest known value, and one in between if there is any.
        num_known: The number of values other than NaN and -100.
        are_whole: Whether all known values are integers.
        are_flags: Whether all values are 0, 1 or unknown (-1, NaN or -100).
        sum_to_one: Whether each row is a probability distribution, or entirely unknown.
    """

    columns: int
    values: tuple[float, ...]
    num_known: int
    are_whole: bool
    are_flags: bool
    sum_to_one: bool

    @classmethod
    def of(cls, labels: object) -> "LabelSummary | None":
        """Summarize labels. Return None if they are not a vector or matrix of numbers."""
        table = label_table(labels)
        if table is None:
            return None
        table = table.cpu()
        known = table[is_known(table)].double()
        ends = [float(end) for end in known.aminmax()] if len(known) else []
        between = known[(known > ends[0]) & (known < ends[1])][:1].tolist() if ends else []
        kinds = (bool(flags.all()) for flags in (known == known.round(), are_flags(table), sum_to_one(table)))
        return cls(table.shape[1], _representatives([*ends, *between]), len(known), *kinds)

    @classmethod
    def joined(cls, summaries: Iterable["LabelSummary | None"]) -> "LabelSummary | None":
        """Merge several summaries. Return None if there are none, or if their numbers of columns differ."""
        parts = [part for part in summaries if part is not None]
        if len({part.columns for part in parts}) != 1:
            return None
        columns, values, counts, *kinds = zip(*parts, strict=True)
        return cls(columns[0], _representatives(chain(*values)), sum(counts), *map(all, kinds))

    def are_multiclass(self, classes: int) -> bool:
        """Check whether these are multiclass labels for ``classes`` classes: indices, or rows that sum to 1."""
        if self.columns > 1:
            return self.columns == classes and self.sum_to_one
        return self.are_whole and all(0 <= value < classes for value in self.values)

    @property
    def may_be_binary(self) -> bool:
        """Whether the labels could encode two classes: -1/+1, 1/2, smoothed labels, or 0/1 with -1 for unknown."""
        if len(self.values) > 2:
            return self.are_flags
        return self.num_known > 2 or self.are_whole or all(abs(value) <= 1 for value in self.values)

    def __str__(self) -> str:
        return " and ".join(f"{value:g}" for value in self.values)


def _representatives(values: Iterable[float]) -> tuple[float, ...]:
    """Return at most three distinct values: the two lowest and the highest."""
    ordered = sorted(set(values))
    return (*ordered[:2], *ordered[2:][-1:])


def label_table(labels: object) -> Tensor | None:
    """Return the labels as a ``(B, columns)`` tensor.

    Return None for any other labels, such as a segmentation mask or an object that only the user's loss understands.
    """
    try:
        tensor = None if labels is None else as_tensor(labels, "labels").detach()
    except (TypeError, ValueError):
        return None
    if tensor is None or not tensor.ndim or not tensor.numel() or sum(size > 1 for size in tensor.shape[1:]) > 1:
        return None
    return tensor.reshape(len(tensor), -1) if tensor.is_floating_point() else tensor.reshape(len(tensor), -1).long()


def is_known(labels: Tensor) -> Tensor:
    """Return a mask that is true where a label is neither NaN nor -100."""
    return ~labels.isnan() & (labels != IGNORED)


def are_flags(labels: Tensor) -> Tensor:
    """Return ``(B,)`` booleans: whether each row holds only 0, 1 and the values for unknown (-1, NaN and -100)."""
    return ((labels == 0) | (labels.abs() == 1) | ~is_known(labels)).all(1)


def sum_to_one(labels: Tensor) -> Tensor:
    """Return ``(B,)`` booleans: whether each row is a probability distribution, or entirely unknown."""
    is_normalized = (labels >= 0).all(1) & ((labels.float().sum(1) - 1).abs() < 0.01)  # allows for float16 rounding
    return is_normalized | ~is_known(labels).any(1)


def read_labels(labels: object, size: int | None = None) -> Tensor:
    """Return class indices as ``(B,)`` integers, or a label matrix as ``(B, n_classes)`` booleans.

    A matrix either holds 0 and 1, with -1 and NaN for unknown, or has rows that sum to 1, whose largest entry is the
    class.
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
    """Raise if the labels do not fit this number of classes. On an accelerator, the check may be deferred."""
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
    """Return ``(B, len(classes))`` booleans: whether each sample belongs to each of the ``classes``."""
    if labels.ndim == 1:
        return labels[:, None] == indices_on(labels.device, tuple(classes))
    if not all(-labels.shape[1] <= index < labels.shape[1] for index in classes):
        raise ValueError(f"`labels` has {labels.shape[1]} columns, too few for the targets {list(classes)}.")
    return labels[:, indices_on(labels.device, tuple(classes))]


@lru_cache(maxsize=64)
def indices_on(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    """Return the indices as a tensor on ``device``. It is cached, since each copy to an accelerator synchronizes."""
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)


def one_class_each(labels: Tensor, remedy: str) -> Tensor:
    """Return ``(B,)`` class indices from indices or one-hot rows, with -100 for an empty row. Raise for multi-hot."""
    if labels.ndim == 1:
        return labels
    refuse(labels.sum(1) > 1, f"A sample has several `labels`, and one class per sample is needed. {remedy}")
    return torch.where(labels.any(1), labels.byte().argmax(1), IGNORED)
