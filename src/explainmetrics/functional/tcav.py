"""TCAV: how a target output responds to moving activations along concept activation vectors (CAVs)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.core.checks import check_class_count, device_for_64_bit, float_dtype
from explainmetrics.core.rows import per_row, row_peak, unit_scale
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import ArrayLike, Labels, Target
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.labels import check_labels, membership, one_class_each, read_labels
from explainmetrics.explainers.plain_head import blocks_of, if_plain
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.execution.gradients import Differentiator, Variable, backward
from explainmetrics.model.execution.outputs import Output, OutputName, check_target
from explainmetrics.model.scores import Scores

Head = Callable[[Tensor], object]
_TINY = 1e-25  # a larger dot product owes nothing to the terms that float32 flushes to zero


class NamedVectors(Protocol):
    """The part of :class:`~explainmetrics.CAVs` that scoring needs: the vectors and their names."""

    @property
    def vectors(self) -> Tensor: ...
    @property
    def names(self) -> list[str]: ...


CAVsLike = TypeAliasType("CAVsLike", ArrayLike | NamedVectors)


class ClassGradients(NamedTuple):
    """The result of one backward pass: each sample's class (-1 if it is not counted) and its gradient."""

    classes: Tensor
    gradients: Tensor


class SignCounts(NamedTuple):
    """Per-class sample counts: with a positive sensitivity to each CAV, with finite ones, and with NaN or inf."""

    positives: Tensor
    num_scored: Tensor
    num_nan: Tensor

    @classmethod
    def of(cls, classes: Tensor, sensitivities: Tensor, num_classes: int) -> "SignCounts":
        """Count ``(B, n_cavs)`` sensitivities by their ``(B,)`` classes. Samples of class -1 are skipped."""
        classes, sensitivities = (x.to(device_for_64_bit(sensitivities.device)) for x in (classes, sensitivities))
        finite = sensitivities.isfinite().all(1)

        def per_class(flags: Tensor) -> Tensor:
            counts = flags.new_zeros((num_classes + 1, *flags.shape[1:]), dtype=torch.long)
            # Class -1 goes to an extra row, which is dropped.
            return counts.index_add_(0, classes + 1, flags.long())[1:]

        return cls(per_class((sensitivities > 0) & finite[:, None]), per_class(finite), per_class(~finite))

    def shares(self, *, ignore_nan: bool, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the ``(num_classes, n_cavs)`` TCAV scores: the fractions of positive sensitivities."""
        scores = self.positives.cpu().double() / self.num_scored.cpu()[:, None]
        if not ignore_nan:
            scores = scores.where(self.num_nan.cpu()[:, None] == 0, torch.nan)
        return scores.to(dtype).to(self.positives.device)


def tcav_score(
    embeddings: ArrayLike,
    head: Head,
    cavs: CAVsLike,
    target: Target = 0,
    *,
    labels: Labels | None = None,
    num_classes: int | None = None,
) -> Tensor:
    """Compute the TCAV score: the fraction of samples whose ``target`` output increases along each CAV.

    The score is NaN if a counted sample's gradient is not finite, or if no sample counts.

    Args:
        embeddings: A layer's activations, ``(B, *features)``.
        head: The rest of the model, from embeddings to ``(B, n_outputs)`` or ``(B,)``. A module, or a method
            of one, is run in eval mode; for any other function, set eval mode yourself.
        cavs: ``(n_concepts, *features)``, flattened or not, or a :class:`~explainmetrics.CAVs`.
        target: An output's index. Or its name, or a ``(concept, state)`` pair, where the head returns
            a mapping or a pytorch-concepts ``AnnotatedTensor``.
        labels: Class indices or a 0/1 matrix. Only samples of the target class count: for a single
            output or a binary concept, those with label 1.
        num_classes: Score each sample for its own label, giving ``(num_classes, n_concepts)``.

    Returns:
        A tensor of shape ``(n_concepts,)``, or ``(num_classes, n_concepts)`` if ``num_classes`` is given.

    Example:
        >>> embeddings = torch.tensor([[1.0, 5.0], [2.0, 5.0], [3.0, 5.0], [-1.0, 5.0]])
        >>> tcav_score(embeddings, lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        tensor([0.7500, 0.0000])
    """
    vectors, name = cav_tensor(cavs), check_target(target)
    bound = bind_model(head, output=0 if num_classes else name)
    counts, dtype = head_sign_counts(bound, _not_empty(embeddings), vectors, labels, num_classes)
    scores = counts.shares(ignore_nan=False, dtype=dtype)
    return scores if num_classes else scores[0]


def concept_sensitivity(embeddings: ArrayLike, head: Head, cavs: CAVsLike, target: Target = 0) -> Tensor:
    """Compute the derivative of the ``target`` output along each CAV. The CAVs are not normalised.

    Args:
        embeddings: A layer's activations, ``(B, *features)``.
        head: The rest of the model, from embeddings to ``(B, n_outputs)`` or ``(B,)``.
        cavs: ``(n_concepts, *features)``, flattened or not, or a :class:`~explainmetrics.CAVs`.
        target: An output's index or name, or a ``(concept, state)`` pair.

    Returns:
        A tensor of shape ``(B, n_concepts)``.

    Example:
        >>> concept_sensitivity(torch.tensor([[3.0, 5.0]]), lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        tensor([[ 6., -1.]])
    """
    vectors, bound = read_cavs(cavs), bind_model(head, output=check_target(target))
    (only,) = head_gradients(bound, _not_empty(embeddings), vectors, None, None)
    return project(only.gradients, vectors)


def _not_empty(embeddings: ArrayLike) -> Tensor:
    """Convert ``embeddings`` to a tensor, and raise if the batch is empty."""
    tensor = as_tensor(embeddings, "embeddings")
    if tensor.ndim and not len(tensor):
        raise ValueError("`embeddings` is an empty batch, which has no score. Pass at least one sample.")
    return tensor


def cav_tensor(cavs: CAVsLike) -> Tensor:
    """Return the CAVs as a ``(n_concepts, *features)`` tensor, without copying them or checking their values."""
    vectors = as_tensor(getattr(cavs, "vectors", cavs), "cavs")
    if vectors.ndim < 2 or not vectors.numel():
        raise ValueError(
            f"`cavs` must have shape (n_concepts, *features), got {tuple(vectors.shape)}. "
            "Give a single vector a concept axis with `[None]`."
        )
    return vectors


def read_cavs(cavs: CAVsLike) -> Tensor:
    """Return the CAVs detached, in float32 or float64. Raise if any of them is zero or not finite."""
    vectors = cav_tensor(cavs).detach()
    vectors = vectors.to(float_dtype(vectors))
    peak = row_peak(vectors)
    if wrong := [number for number, size in enumerate(peak.tolist()) if not 0 < size < math.inf]:
        raise ValueError(f"`cavs` {wrong} are zero or not finite, so they have no direction. Fit them first.")
    return vectors


def cav_names(cavs: CAVsLike) -> list[str]:
    """Return the concept names of a ``CAVs``, or the row numbers of a plain tensor."""
    return list(cast(NamedVectors, cavs).names if hasattr(cavs, "vectors") else map(str, range(len(cav_tensor(cavs)))))


def check_features(values: Tensor, cavs: Tensor, name: str) -> None:
    """Raise unless ``values`` and ``cavs`` have the same feature shape.

    Either may be flattened. Different shapes of equal size, such as (C, H, W) and (H, W, C), do not match.
    """
    value_shape, cav_shape = values.shape[1:], cavs.shape[1:]
    squeezed = [[size for size in shape if size != 1] for shape in (value_shape, cav_shape)]
    if (
        not value_shape
        or value_shape.numel() != cav_shape.numel()
        or (min(map(len, squeezed)) > 1 and squeezed[0] != squeezed[1])
    ):
        raise ValueError(
            f"{name} of shape {tuple(values.shape)} and `cavs` of shape {tuple(cavs.shape)} differ in their "
            "features. Both need a first axis (samples, concepts), then the same layer's features, pooled alike."
        )


@uncompiled
def head_gradients(
    head: BoundModel, embeddings: Tensor, cavs: Tensor, labels: Labels | None, num_classes: int | None
) -> list[ClassGradients]:
    """Return the head's gradients at the embeddings for the counted samples, with one entry per backward pass."""
    check_features(embeddings, cavs, "`embeddings`")
    label_tensor = _read_labels(labels, len(embeddings), num_classes)
    if not len(embeddings):
        return []
    batch = head.prepare(Batch.of(embeddings if embeddings.is_floating_point() else embeddings.float()))
    with head.differentiate(batch, [0]) as (forward_pass, differentiator):
        return _counted_gradients(differentiator, forward_pass.scores, label_tensor, num_classes)


def _counted_gradients(
    differentiator: Differentiator, scores: Scores, labels: Tensor | None, num_classes: int | None
) -> list[ClassGradients]:
    if num_classes is None:
        selection = scores.of_target(labels)
    elif (num_head_classes := scores.per_class().shape[1]) == num_classes:
        selection = scores.of_classes(range(num_classes), labels)
    else:
        raise ValueError(f"`num_classes` is {num_classes}, but the head scores {num_head_classes} classes.")
    return [ClassGradients(classes, gradients) for classes, (gradients,) in differentiator.of_selection(selection)]


@uncompiled
def head_sign_counts(
    head: BoundModel, embeddings: Tensor, cavs: Tensor, labels: Labels | None, num_classes: int | None
) -> tuple[SignCounts, torch.dtype]:
    """Return the counts for a batch that is not empty, and the gradients' dtype. A plain head runs in blocks."""
    check_features(embeddings, cavs, "`embeddings`")
    label_tensor, counts = _read_labels(labels, len(embeddings), num_classes), []
    for rows in (blocks := blocks_of(head, embeddings)):
        block_labels = None if label_tensor is None else label_tensor[rows]
        if (found := _plain_counts(head, embeddings[rows], cavs, block_labels, num_classes)) is None:
            break
        counts.append(found)
    if counts and len(counts) == len(blocks):
        return SignCounts(*(sum(parts[1:], parts[0]) for parts in zip(*counts, strict=True))), embeddings.dtype
    passes = head_gradients(head, embeddings, vectors := read_cavs(cavs), label_tensor, num_classes)
    return count_signs(passes, vectors, num_classes or 1), passes[0].gradients.dtype


def _plain_counts(
    head: BoundModel, block: Tensor, cavs: Tensor, labels: Tensor | None, num_classes: int | None
) -> SignCounts | None:
    """Return the counts for a block of rows, or None if the head is not plain."""

    def of_every_row(leaf: Tensor, output: Output) -> tuple[Tensor, Tensor | None]:
        chosen = output.table[:, output.column]
        return chosen.detach(), backward(chosen, [leaf], torch.ones_like(chosen), False)[0]

    def of_labelled_rows(leaf: Tensor, output: Output) -> list[ClassGradients]:
        differentiator = Differentiator(output.table, [Variable("`embeddings`", leaf, 0)], [], False, leaf.dtype)
        return _counted_gradients(differentiator, Scores(output, "logit"), labels, num_classes)

    if labels is not None:
        passes = if_plain(head, block, of_labelled_rows)
        return None if passes is None else count_signs(passes, cavs, num_classes or 1, check_cavs=True)
    chosen, gradients = if_plain(head, block, of_every_row) or (None, None)
    if chosen is None or gradients is None:
        return None
    sensitivities = project(gradients, cavs.detach())
    if _are_ordinary(sensitivities, chosen.sum()):
        num_scored = torch.full((1,), len(block), device=block.device)
        return SignCounts((sensitivities > 0).sum(0, keepdim=True), num_scored, torch.zeros_like(num_scored))
    gradients = gradients.where(per_row(chosen.isfinite(), gradients), torch.nan)
    return count_signs(
        [ClassGradients(torch.zeros_like(chosen, dtype=torch.long), gradients)], cavs, 1, check_cavs=True
    )


def given_gradients(
    gradients: Tensor, cavs: Tensor, target: OutputName, labels: Labels | None, num_classes: int | None
) -> ClassGradients:
    """Return precomputed gradients together with the class that each sample counts for."""
    check_features(gradients, cavs, "`gradients`")
    label_tensor = _read_labels(labels, len(gradients), num_classes)
    if label_tensor is None:
        classes = torch.zeros(len(gradients), dtype=torch.long)
    elif num_classes:
        classes = one_class_each(label_tensor, "Give a row of `gradients` for each of them.").clamp(min=-1)
    elif isinstance(target, int) and (target >= 0 or label_tensor.ndim == 2):
        if label_tensor.ndim == 1 and len(label_tensor):
            check_labels(label_tensor, max(target, int(label_tensor.max())) + 1)
        classes = membership(label_tensor, [target])[:, 0].long() - 1
    else:
        raise ValueError(f"With `gradients` and `labels`, `target` must be the class's index, not {target!r}.")
    return ClassGradients(classes.to(gradients.device), gradients.detach().to(float_dtype(gradients)))


def _read_labels(labels: Labels | None, size: int, num_classes: int | None) -> Tensor | None:
    label_tensor = None if labels is None else read_labels(labels, size)
    if num_classes is not None:
        if label_tensor is None:
            raise ValueError("With `num_classes`, each sample is scored for its own class: pass `labels`.")
        check_labels(label_tensor, check_class_count("num_classes", num_classes))
    return label_tensor


def rescale(vectors: Tensor) -> Tensor:
    """Multiply each row by a power of two, so that dot products neither overflow nor underflow."""
    return vectors * per_row(unit_scale(row_peak(vectors)), vectors)


def project(gradients: Tensor, vectors: Tensor) -> Tensor:
    """Return the ``(B, n_vectors)`` dot products, in the gradients' dtype even under autocast."""
    with torch.autocast(gradients.device.type, enabled=False):
        return gradients.flatten(1) @ vectors.flatten(1).to(gradients.dtype).to(gradients.device).T


def count_signs(
    passes: Sequence[ClassGradients], cavs: Tensor, num_classes: int, *, check_cavs: bool = False
) -> SignCounts:
    """Project the gradients onto the CAVs, and return the per-class counts of positive results.

    ``check_cavs`` is for CAVs that have not been through :func:`read_cavs`.
    """
    classes = torch.cat([one.classes for one in passes])
    classes = classes.where(classes < num_classes, -1)  # the labels' range check may have been deferred
    if classes.is_cpu:  # elsewhere, the check would cost a synchronisation
        sensitivities = torch.cat([project(one.gradients, cavs.detach()) for one in passes])
        if _are_ordinary(sensitivities):
            return SignCounts.of(classes, sensitivities, num_classes)
    cavs = rescale(read_cavs(cavs) if check_cavs else cavs)
    return SignCounts.of(classes, torch.cat([project(rescale(one.gradients), cavs) for one in passes]), num_classes)


def _are_ordinary(sensitivities: Tensor, *others: Tensor) -> bool:
    """Check that no product is tiny or huge, and that the ``others`` are finite scalars.

    Then nothing has underflowed or overflowed, and no CAV is zero or holds NaN.
    """
    if not sensitivities.numel():
        return False
    smallest, *rest = torch.stack([*sensitivities.abs().aminmax(), *others]).tolist()
    return smallest > _TINY and all(map(math.isfinite, rest))
