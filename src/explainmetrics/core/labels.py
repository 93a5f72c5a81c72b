"""Which samples belong to which class."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor
from explainmetrics.core.faults import put_off, refuse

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
    if tensor.is_floating_point() or (tensor.ndim == 2 and tensor.dtype != torch.bool):
        refuse(
            clean != tensor,
            "`labels` must be class indices or a 0/1 matrix, but hold other values. Turn soft labels into "
            "classes with `argmax` or a threshold; for regression, give no labels (`None` from `unpack`).",
        )
    return clean


def check_labels(labels: Tensor, classes: int) -> None:
    if labels.ndim == 2:
        if labels.shape[1] != classes:
            raise ValueError(f"`labels` has {labels.shape[1]} columns for {classes} classes: give one each.")
        return
    wrong = ((labels < 0) | (labels >= classes)) & (labels != IGNORED)
    advice = (
        f"there are {classes} classes. Number them 0 to {classes - 1}, with {IGNORED} for a sample without a class."
    )
    if not put_off(wrong, f"`labels` holds other values, but {advice}") and wrong.any():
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
