"""Which samples belong to which class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor

IGNORED = -100  # torch's `ignore_index`: a sample without a class


def read_labels(labels: object, size: int | None = None) -> Tensor:
    """Class indices as ``(B,)`` integers, or a 0/1 matrix as ``(B, n_classes)`` booleans."""
    tensor = as_tensor(labels, "labels").detach()
    if tensor.ndim == 2 and tensor.shape[1] == 1:
        tensor = tensor[:, 0]
    if tensor.ndim not in (1, 2) or size not in (None, len(tensor)):
        rows = "B" if size is None else size
        hint = "" if tensor.ndim else " Put single samples in a DataLoader, to batch them."
        raise ValueError(
            f"Expected `labels` of shape ({rows},) or ({rows}, n_classes), got {tuple(tensor.shape)}.{hint}"
        )
    clean = tensor.long() if tensor.ndim == 1 else tensor.bool()
    if (clean != tensor).any():
        raise ValueError(
            "`labels` must be class indices or a 0/1 matrix, but hold other values. Turn soft labels into "
            "classes with `argmax` or a threshold; for regression, give no labels (`None` from `unpack`)."
        )
    return clean


def check_labels(labels: Tensor, classes: int) -> None:
    if labels.ndim == 2:
        if labels.shape[1] != classes:
            raise ValueError(f"`labels` has {labels.shape[1]} columns for {classes} classes: give one each.")
    elif len(wrong := labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED)]):
        raise ValueError(
            f"`labels` holds {int(wrong[0])}, but there are {classes} classes. Number them 0 to "
            f"{classes - 1}, with {IGNORED} for a sample without a class."
        )


def membership(labels: Tensor, classes: Sequence[int]) -> Tensor:
    """``(B, len(classes))`` booleans."""
    if labels.ndim == 1:
        return labels[:, None] == torch.tensor(classes, device=labels.device)
    if not all(-labels.shape[1] <= index < labels.shape[1] for index in classes):
        raise ValueError(f"`labels` has {labels.shape[1]} columns, too few for the targets {list(classes)}.")
    return labels[:, list(classes)]


def one_class_each(labels: Tensor, remedy: str) -> Tensor:
    """Class indices from indices or one-hot rows."""
    if labels.ndim == 1:
        return labels
    if (labels.sum(1) > 1).any():
        raise ValueError(f"A sample has several `labels`, and one class per sample is needed. {remedy}")
    return torch.where(labels.any(1), labels.byte().argmax(1), IGNORED)
