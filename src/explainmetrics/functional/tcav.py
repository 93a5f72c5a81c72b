"""How a target output responds to moving along concept directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor, check_count, float_dtype
from explainmetrics.core.labels import check_labels, membership, one_class_each, read_labels
from explainmetrics.core.rows import row_peak, unit_scale
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.model.gradients import class_gradients
from explainmetrics.model.inputs import fresh, to_model, unwrap
from explainmetrics.model.modes import is_sharded, probing
from explainmetrics.model.outputs import Target, check_target, class_logits, find_target, logits

Head = Callable[[Tensor], Any]
# Each sample's class (-1 if it does not count) and its gradient, once per backward pass.
Passes = list[tuple[Tensor, Tensor]]


def tcav_score(
    embeddings: Any, head: Head, cavs: Any, target: Target = 0, *, labels: Any = None, num_classes: int | None = None
) -> Tensor:
    """The share of samples whose ``target`` output rises along each CAV, as ``(n_concepts,)``.

    The score is NaN if a counted sample's gradient is not finite, or if no sample counts.

    Args:
        embeddings: A layer's activations, ``(B, *features)``.
        head: The rest of the model, from embeddings to ``(B, n_outputs)`` or ``(B,)``. A module, or a method
            of one, is run in eval mode; inside any other function, that is up to you.
        cavs: ``(n_concepts, *features)``, flat or not, or a :class:`~explainmetrics.CAVs`.
        target: An output's index. Or its name, or a ``(concept, state)`` pair, where the head returns
            a mapping or a pytorch-concepts ``AnnotatedTensor``.
        labels: Class indices or a 0/1 matrix. Only samples of the target class count: for a single
            output, those with label 1.
        num_classes: Score each sample for its own label, giving ``(num_classes, n_concepts)``.

    Example:
        >>> embeddings = torch.tensor([[1.0, 5.0], [2.0, 5.0], [3.0, 5.0], [-1.0, 5.0]])
        >>> tcav_score(embeddings, lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        tensor([0.7500, 0.0000])
    """
    vectors = read_cavs(cavs)
    passes = head_passes(_not_empty(embeddings), head, vectors, target, labels, num_classes)
    counts = count_signs(passes, rescale(vectors), num_classes or 1)
    scores = shares(counts, ignore_nan=False, dtype=passes[0][1].dtype)
    return scores if num_classes else scores[0]


def concept_sensitivity(embeddings: Any, head: Head, cavs: Any, target: Target = 0) -> Tensor:
    """The derivative of the ``target`` output along each CAV as given, as ``(B, n_concepts)``.

    The arguments are those of :func:`tcav_score`.

    Example:
        >>> concept_sensitivity(torch.tensor([[3.0, 5.0]]), lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        tensor([[ 6., -1.]])
    """
    vectors = read_cavs(cavs)
    ((_, gradients),) = head_passes(_not_empty(embeddings), head, vectors, target, None, None)
    return project(gradients, vectors)


def _not_empty(embeddings: Any) -> Tensor:
    tensor = as_tensor(embeddings, "embeddings")
    if tensor.ndim and not len(tensor):
        raise ValueError("`embeddings` is an empty batch, which has no score. Pass at least one sample.")
    return tensor


def read_cavs(cavs: Any) -> Tensor:
    vectors = as_tensor(getattr(cavs, "vectors", cavs), "cavs").detach()
    if vectors.ndim < 2 or not vectors.numel():
        raise ValueError(
            f"`cavs` must have shape (n_concepts, *features), got {tuple(vectors.shape)}. "
            "Give a single vector a concept axis with `[None]`."
        )
    vectors = vectors.to(float_dtype(vectors))
    peak = row_peak(vectors)
    if wrong := (~peak.isfinite() | (peak == 0)).nonzero()[:, 0].tolist():
        raise ValueError(f"`cavs` {wrong} are zero or not finite, so they have no direction. Fit them again.")
    return vectors


def cav_names(cavs: Any) -> list[str]:
    """The names in a ``CAVs``; a bare tensor's concepts are numbered."""
    return list(cavs.names) if hasattr(cavs, "vectors") else [str(index) for index in range(len(cavs))]


def check_features(values: Tensor, cavs: Tensor, name: str) -> None:
    """Either side may be flat; two shapes of equal size, such as (C, H, W) and (H, W, C), do not match."""
    ours, theirs = values.shape[1:], cavs.shape[1:]
    axes = [[size for size in shape if size != 1] for shape in (ours, theirs)]
    if not ours or ours.numel() != theirs.numel() or (min(map(len, axes)) > 1 and axes[0] != axes[1]):
        raise ValueError(
            f"{name} of shape {tuple(values.shape)} and `cavs` of shape {tuple(cavs.shape)} differ in their "
            "features. Both need a first axis (samples, concepts), then the same layer's features, pooled alike."
        )


@uncompiled
def head_passes(
    embeddings: Tensor, head: Head, cavs: Tensor, target: Target, labels: Any, num_classes: int | None
) -> Passes:
    """Differentiate the head for the samples that count."""
    check_features(embeddings, cavs, "`embeddings`")
    check_target(target)
    labels = _read_labels(labels, len(embeddings), num_classes)
    if not len(embeddings):
        return []
    with probing(head, grad=True):
        leaf = fresh(to_model(embeddings if embeddings.is_floating_point() else embeddings.float(), head))
        outputs = unwrap(head)(leaf.requires_grad_().clone())  # a clone, as the head may work in place
        if num_classes:
            table = class_logits(logits(outputs, len(leaf)))
            if table.shape[1] != num_classes:
                raise ValueError(f"`num_classes` is {num_classes}, but the head scores {table.shape[1]} classes.")
            members = membership(labels, range(num_classes))
        else:
            table, column, takes_indices = find_target(outputs, target, len(leaf))
            members = torch.ones(len(table), 1, dtype=torch.bool)
            if labels is not None:
                if labels.ndim == 1 and not takes_indices:
                    raise ValueError(
                        f"With `target` {target!r}, class indices could mean states or output columns. "
                        "Pass `labels` as a 0/1 matrix shaped like the output."
                    )
                check_labels(labels, max(2, table.shape[1]))
                members = membership(labels, [column if table.shape[1] > 1 else 1])
            table = table[:, column, None]
        found = class_gradients(table, members, {"embeddings": leaf}, sharded=is_sharded(head))
        return [(classes, gradients["embeddings"]) for classes, gradients in found]


def given_passes(gradients: Tensor, cavs: Tensor, target: Target, labels: Any, num_classes: int | None) -> Passes:
    """Sort gradients that were taken elsewhere into classes."""
    check_features(gradients, cavs, "`gradients`")
    labels = _read_labels(labels, len(gradients), num_classes)
    if labels is None:
        classes = torch.zeros(len(gradients), dtype=torch.long)
    elif num_classes:
        classes = one_class_each(labels, "Give a row of `gradients` for each of them.").clamp(min=-1)
    elif isinstance(target, int) and (target >= 0 or labels.ndim == 2):
        if labels.ndim == 1 and len(labels):
            check_labels(labels, max(target, int(labels.max())) + 1)
        classes = membership(labels, [target])[:, 0].long() - 1
    else:
        raise ValueError(f"With `gradients` and `labels`, `target` must be the class's index, not {target!r}.")
    return [(classes.to(gradients.device), gradients.detach().to(float_dtype(gradients)))]


def _read_labels(labels: Any, size: int, num_classes: int | None) -> Any:
    if labels is not None:
        labels = read_labels(labels, size)
    if num_classes is not None:
        if labels is None:
            raise ValueError("With `num_classes`, each sample is scored for its own class: pass `labels`.")
        check_labels(labels, check_count("num_classes", num_classes))
    return labels


def rescale(vectors: Tensor) -> Tensor:
    """Each row times the power of two that keeps products from overflowing or vanishing."""
    return vectors * unit_scale(row_peak(vectors)).reshape(-1, *[1] * (vectors.ndim - 1))


def project(gradients: Tensor, vectors: Tensor) -> Tensor:
    """``(B, n_vectors)`` dot products, in the gradients' precision even under autocast."""
    with torch.autocast(gradients.device.type, enabled=False):
        return gradients.flatten(1) @ vectors.flatten(1).to(gradients).T


def tally(classes: Tensor, sensitivities: Tensor, num_classes: int) -> Tensor:
    """Per class: the positive sensitivities in each column, then the finite and the non-finite samples."""
    finite = sensitivities.isfinite().all(1, keepdim=True)
    rows = torch.cat([(sensitivities > 0) & finite, finite, ~finite], dim=1).long()
    # Samples of class -1 go to a spare row.
    return rows.new_zeros(num_classes + 1, rows.shape[1]).index_add_(0, classes + 1, rows)[1:]


def count_signs(passes: Passes, cavs: Tensor, num_classes: int) -> Tensor:
    """The :func:`tally` of all passes, for CAVs that are already rescaled."""
    counts = [tally(classes.to(g.device), project(rescale(g), cavs), num_classes) for classes, g in passes]
    return torch.stack(counts).sum(0)


def shares(counts: Tensor, *, ignore_nan: bool, dtype: torch.dtype = torch.float32) -> Tensor:
    """``(num_classes, n_columns)`` scores from a :func:`tally`."""
    exact = counts.cpu().double()
    scores = exact[:, :-2] / exact[:, -2:-1]
    return (scores if ignore_nan else scores.where(exact[:, -1:] == 0, torch.nan)).to(dtype).to(counts.device)
