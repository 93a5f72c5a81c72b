"""Public functions that fit CAVs to activations."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.concept import read_table
from explainmetrics.concepts.fitting.contrasts import Contrast, check_size, collect_cavs, fit_contrasts, make_contrasts
from explainmetrics.concepts.fitting.sampling import Sampling
from explainmetrics.concepts.fitting.solvers import Solver, check_solver
from explainmetrics.core.checks import check_count, distinct, float_dtype
from explainmetrics.core.types import ArrayLike
from explainmetrics.data.conversion import as_tensor


def fit_cavs(
    concepts: Mapping[str, ArrayLike], negatives: ArrayLike | None = None, *, solver: Solver = "pattern", seed: int = 0
) -> CAVs:
    """Fit a CAV for each concept. Return :class:`CAVs` with ``(n_concepts, d)`` vectors, on the activations' device.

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
    names = concept_names(concepts)
    given = {f"Concept {name!r}": value for name, value in zip(names, concepts.values(), strict=True)}
    blocks = _blocks(given if negatives is None else {**given, "`negatives`": negatives})
    block_ids = [[index, len(names)] for index in range(len(names))]
    if negatives is None:
        check_has_other_concepts(len(names) - 1)
        order = sorted(range(len(names)), key=names.__getitem__)  # so that the order of the concepts changes nothing
        block_ids = [[index, *(other for other in order if other != index)] for index in range(len(names))]
    samplings = []
    for used in block_ids:
        samplings.append(Sampling.independent(np.arange(sum(len(blocks[n]) for n in used)) < len(blocks[used[0]])))
    return _fit(make_contrasts(names, block_ids, samplings, blocks), solver, seed)


def fit_cavs_from_labels(
    activations: ArrayLike,
    labels: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    solver: Solver = "pattern",
    seed: int = 0,
) -> CAVs:
    """Fit a CAV for each column of ``labels``, ``(N, n_concepts)``, with the rows that lack it as its negatives.

    Returns :class:`CAVs` with ``(n_concepts, d)`` vectors.

    Args:
        activations: ``(N, *features)``.
        labels: Which concepts each row shows, as 0/1, -1/+1, True/False or yes/no, with NaN for unknown.
        names: The concepts' names, by default a DataFrame's column names, or else ``"0"``, ``"1"``, and so on.
        solver: ``"pattern"``, ``"logistic"`` or a scikit-learn linear estimator, as for :func:`fit_cavs`.
        seed: Picks the folds for ``accuracy``.
    """
    (block,) = _blocks({"`activations`": activations})
    table = read_table(labels, names, "labels")
    if len(table.sides) != len(block):
        raise ValueError(f"Expected `labels` of shape ({len(block)}, n_concepts), got {table.sides.shape}.")
    samplings = []
    for name, sides in zip(table.names, table.sides.T, strict=True):
        check_size(f"Concept {name!r}", int((sides > 0).sum()))
        check_size(f"The set without concept {name!r}", int((sides < 0).sum()))
        samplings.append(Sampling.independent(sides > 0)._replace(sides=sides))
    return _fit(make_contrasts(table.names, [[0]] * len(samplings), samplings, [block]), solver, seed)


def concept_names(concepts: object) -> list[str]:
    """Return the names in ``concepts``. Raise unless it is a non-empty mapping."""
    if not isinstance(concepts, Mapping) or not concepts:
        raise ValueError("`concepts` must map at least one name to its examples, as in `{'striped': examples}`.")
    return distinct(concepts)


def check_has_other_concepts(count: int) -> None:
    """Raise if there are no other concepts to serve as negatives."""
    if not count:
        raise ValueError("Without `negatives`, concepts are set against each other: give them, or a second concept.")


def _blocks(sets: Mapping[str, ArrayLike]) -> list[Tensor]:
    """Validate each set of activations, and flatten it to ``(n, d)`` on a common device and float dtype."""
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
