"""CAVs from activations."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.fitting.contrasts import (
    Contrast,
    FeatureSums,
    check_size,
    collect_cavs,
    contrast_sets,
    find_flaw,
    fit_contrasts,
)
from explainmetrics.concepts.fitting.solvers import Solver, check_solver
from explainmetrics.core.checks import as_tensor, check_count, distinct, float_dtype
from explainmetrics.core.types import ArrayLike


def fit_cavs(
    concepts: Mapping[str, ArrayLike], negatives: ArrayLike | None = None, *, solver: Solver = "pattern", seed: int = 0
) -> CAVs:
    """A CAV for each concept, fitted on the activations' device.

    Args:
        concepts: Name to activations, ``(n, *features)``.
        negatives: Activations of examples without the concepts. ``None`` sets each concept against the others.
        solver: ``"pattern"``, the difference of the two means; ``"logistic"``, the optimum of scikit-learn's
            ``LogisticRegression(C=1)``; or a scikit-learn linear estimator, which is copied.
        seed: Picks the folds for ``accuracy``. The built-in solvers' vectors do not depend on it.

    Example:
        >>> plain = torch.tensor([[0.0, 5.0], [1.0, 5.0], [2.0, 5.0]])
        >>> cavs = fit_cavs({"wide": plain + torch.tensor([8.0, 0.0])}, plain)
        >>> cavs.vectors, cavs.bias, cavs.accuracy
        (tensor([[1., 0.]]), tensor([-5.]), tensor([1.]))
    """
    names = concept_names(concepts, relative=negatives is None)
    given = {f"Concept {name!r}": value for name, value in zip(names, concepts.values(), strict=True)}
    blocks = _blocks(given if negatives is None else {**given, "`negatives`": negatives})
    return _fit(
        contrast_sets(dict(zip(names, blocks, strict=False)), None if negatives is None else blocks[-1]), solver, seed
    )


def fit_cavs_from_labels(
    activations: ArrayLike,
    labels: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    solver: Solver = "pattern",
    seed: int = 0,
) -> CAVs:
    """A CAV for each column of ``labels``, ``(N, n_concepts)`` of 0/1, against the rows without it.

    Args:
        activations: ``(N, *features)``.
        labels: Which concepts each row shows.
        names: The concepts' names, by default ``"0"``, ``"1"``, and so on.
        solver: ``"pattern"``, ``"logistic"`` or a scikit-learn linear estimator, as for :func:`fit_cavs`.
        seed: Picks the folds for ``accuracy``.
    """
    (block,) = _blocks({"`activations`": activations})
    table = as_tensor(labels, "labels").detach().cpu()
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or len(table) != len(block) or not table.numel():
        raise ValueError(f"Expected `labels` of shape ({len(block)}, n_concepts), got {tuple(table.shape)}.")
    if (table != table.bool()).any():
        raise ValueError("`labels` must be 0 or 1. Threshold soft labels, and one-hot encode class indices.")
    names = [names] if isinstance(names, str) else names
    names = distinct(range(table.shape[1]) if names is None else names)
    if len(names) != table.shape[1]:
        raise ValueError(f"Got {len(names)} `names` for {table.shape[1]} columns of `labels`: give one each.")
    contrasts = []
    for name, positive in zip(names, table.bool().T, strict=True):
        check_size(f"Concept {name!r}", int(positive.sum()))
        check_size(f"The set without concept {name!r}", int((~positive).sum()))
        # In pieces, so that neither side is copied whole.
        sides = (
            [FeatureSums.of(block[rows]) for rows in side.nonzero()[:, 0].split(1024)] for side in (positive, ~positive)
        )
        contrasts.append(Contrast(name, [block], [0], positive.numpy(), find_flaw(*sides)))
    return _fit(contrasts, solver, seed)


def concept_names(concepts: object, *, relative: bool) -> list[str]:
    if not isinstance(concepts, Mapping) or not concepts:
        raise ValueError("`concepts` must map at least one name to its examples, as in `{'striped': examples}`.")
    if relative and len(concepts) < 2:
        raise ValueError("Without `negatives`, concepts are set against each other: give them, or a second concept.")
    return distinct(concepts)


def _blocks(sets: Mapping[str, ArrayLike]) -> list[Tensor]:
    tensors = [as_tensor(value, what.strip("`")).detach() for what, value in sets.items()]
    for what, tensor in zip(sets, tensors, strict=True):
        check_size(what, len(tensor) if tensor.ndim else 1)
        if tensor.ndim < 2 or not tensor.numel():
            raise ValueError(f"{what} must have shape (n_examples, *features), got {tuple(tensor.shape)}.")
        if tensor.shape[1:] != tensors[0].shape[1:]:
            raise ValueError(
                f"{what} has features of shape {tuple(tensor.shape[1:])}, and the first concept "
                f"{tuple(tensors[0].shape[1:])}. Take all activations at one layer, from inputs of one size."
            )
    return [tensor.flatten(1).to(tensors[0].device, float_dtype(*tensors)) for tensor in tensors]


def _fit(contrasts: list[Contrast], solver: Solver, seed: int) -> CAVs:
    check_solver(solver)
    with torch.inference_mode(False):  # CAVs outlive the validation step that they may be fitted in
        fits = fit_contrasts(contrasts, solver, check_count("seed", seed, 0))
        for contrast, fit in zip(contrasts, fits, strict=True):
            if fit.flaw:
                raise ValueError(f"Concept {contrast.name!r} has no CAV: {fit.flaw}. Check its examples.")
        return collect_cavs([contrast.name for contrast in contrasts], fits)
