"""Solvers that fit many linear classifiers to the same examples at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.concepts.fitting.logistic import solve_dual, solve_low_rank, solve_primal
from explainmetrics.concepts.fitting.matrix import ExampleMatrix, GramCache
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.core.randomness import keep_random_state

_BATCH_ELEMENTS = 2**19  # total size of the Newton systems that are solved in one batch
_MAX_CANCELLATION = 1e3
_SMALL_GRAM = 512  # above this, a difference of means is cheaper without the Gram matrix


@runtime_checkable
class LinearEstimator(Protocol):
    """A scikit-learn classifier that has ``coef_`` and ``intercept_`` once it is fitted."""

    def fit(self, X: NDArray[np.floating], y: NDArray[np.integer]) -> object: ...


Solver = Literal["pattern", "logistic"] | LinearEstimator


class Problem(NamedTuple):
    """``k`` fits to the same ``n`` examples, with ``(k, n)`` example weights and ``(k, n)`` labels of +1 or -1."""

    matrix: ExampleMatrix
    weights: Tensor
    signs: Tensor


class Solution(NamedTuple):
    """``k`` unit-length CAVs, NaN where a fit found no direction.

    If ``dual``, the CAVs are ``coefficients @ X``. That takes far less memory for many CAVs of a wide layer.
    """

    coefficients: Tensor
    dual: bool
    bias: Tensor  # for examples with the matrix's origin subtracted
    margins: Tensor  # (k, n), positive on the concept's side


def check_solver(solver: object) -> None:
    if solver not in ("pattern", "logistic") and (isinstance(solver, type) or not hasattr(solver, "fit")):
        raise ValueError(
            f"`solver` must be 'pattern', 'logistic' or a scikit-learn linear estimator instance, got {solver!r}."
        )


def solve(problems: Sequence[Problem], solver: Solver, seed: int) -> Iterator[tuple[int, Solution]]:
    """Yield each problem's index and solution, in any order. The matrices must share their origin."""
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, problem in enumerate(problems):
        rows, columns = problem.matrix.rows, problem.matrix.columns
        if solver == "logistic":  # a Gram or Hessian matrix, its cached blocks, the system and its factor
            side = min(rows, columns)
            if side**2 > _BATCH_ELEMENTS:
                check_fits(5 * 8 * side**2, free_bytes(problem.matrix.device), "A logistic fit of this size")
        if isinstance(solver, str) and rows <= min(columns, _SMALL_GRAM if solver == "pattern" else columns):
            groups[tuple(problem.weights.shape)].append(index)
        else:
            yield index, _primal(problem, solver, seed)
    cache: GramCache = {}
    for (fits, rows), indices in groups.items():
        chunk_size = max(1, _BATCH_ELEMENTS // (fits * rows**2))
        for start in range(0, len(indices), chunk_size):
            chosen = indices[start : start + chunk_size]
            yield from zip(chosen, _dual([problems[i] for i in chosen], solver, cache), strict=True)


def _dual(problems: list[Problem], solver: Solver, cache: GramCache) -> Iterator[Solution]:
    """Solve problems of equal shape as one batch, through their Gram matrices."""
    gram = torch.stack([problem.matrix.gram(cache) for problem in problems])
    weights, signs = torch.stack([p.weights for p in problems]), torch.stack([p.signs for p in problems])
    if solver == "pattern":
        alpha = _mean_difference_weights(weights, signs)
        margins = alpha @ gram
        bias = _midpoint_bias(alpha, margins)
    else:
        fits = max(1, _BATCH_ELEMENTS // gram.numel())
        parts = [solve_dual(gram, *pair) for pair in zip(weights.split(fits, 1), signs.split(fits, 1), strict=True)]
        alpha, bias = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
        for i in alpha.isnan().flatten(1).any(1).nonzero()[:, 0].tolist():
            alpha[i], bias[i] = solve_low_rank(gram[i], weights[i], signs[i])
        margins = alpha @ gram
    square, terms = (alpha * margins).sum(-1), (alpha.abs() * gram.diagonal(0, 1, 2).sqrt()[:, None]).sum(-1)
    for i, problem in enumerate(problems):
        if (square[i] > (terms[i] / _MAX_CANCELLATION) ** 2).all():
            yield _unit(alpha[i], True, bias[i], margins[i], square[i].sqrt())
        else:  # the examples nearly cancel, as low-rank activations do, and float32 would lose the rest
            vectors = problem.matrix.combine(alpha[i])
            norm = vectors.norm(dim=1)
            yield _unit(vectors, False, bias[i], margins[i], norm.where(norm > 1e-14 * terms[i], torch.nan))


def _primal(problem: Problem, solver: Solver, seed: int) -> Solution:
    """Solve one problem in feature space."""
    matrix, weights, signs = problem
    if solver == "pattern":
        alpha = _mean_difference_weights(weights, signs)
        vectors = matrix.combine(alpha)
    elif solver == "logistic":
        fits = max(1, _BATCH_ELEMENTS // max(matrix.columns**2, matrix.rows))
        parts = [solve_primal(matrix, *pair) for pair in zip(weights.split(fits), signs.split(fits), strict=True)]
        vectors, bias = (torch.cat(part) for part in zip(*parts, strict=True))
    else:
        vectors, bias = _estimate(problem, solver, seed)
    margins, norm = matrix.apply(vectors), vectors.norm(dim=1)
    if solver == "pattern":
        bias = _midpoint_bias(alpha, margins)
        norm = norm.where(
            norm.square() > 1e-12 * margins.abs().amax(1), torch.nan
        )  # anything smaller is rounding error
    return _unit(vectors, False, bias, margins, norm)


def _mean_difference_weights(weights: Tensor, signs: Tensor) -> Tensor:
    """Return the example coefficients that give the concept's mean minus the negatives' mean."""
    positive, negative = weights * (signs > 0), weights * (signs < 0)
    return positive / positive.sum(-1, keepdim=True) - negative / negative.sum(-1, keepdim=True)


def _midpoint_bias(alpha: Tensor, margins: Tensor) -> Tensor:
    """Return the bias that puts the boundary halfway between the two means."""
    return -(alpha.abs() * margins).sum(-1) / 2


def _unit(coefficients: Tensor, dual: bool, bias: Tensor, margins: Tensor, norm: Tensor) -> Solution:
    """Build a solution scaled to unit-length CAVs. A norm of zero gives NaN."""
    norm = norm.where(norm > 0, torch.nan)
    return Solution(coefficients / norm[:, None], dual, bias / norm, (margins + bias[:, None]) / norm[:, None])


def _estimate(problem: Problem, template: LinearEstimator, seed: int) -> tuple[Tensor, Tensor]:
    """Fit a copy of a scikit-learn estimator for each fit, on the unshifted activations. Return vectors and biases."""
    examples = np.concatenate([block.numpy(force=True) for block in problem.matrix.blocks])
    vectors, biases = [], []
    for weights, signs in zip(problem.weights.cpu(), problem.signs.long().cpu(), strict=True):
        estimator = deepcopy(template)
        if getattr(estimator, "random_state", 0) is None:  # other threads share NumPy's global generator
            vars(estimator)["random_state"] = seed % 2**32
        # Integer weights become repeated rows, which any estimator accepts. Strata need a fractional `sample_weight`.
        is_integer = torch.equal(weights, weights.round())
        rows = torch.repeat_interleave(weights.long() if is_integer else (weights > 0).long()).numpy()
        options = {} if is_integer else {"sample_weight": weights.numpy()[rows]}
        with keep_random_state(None, seed % 2**32):
            estimator.fit(examples[rows], signs.numpy()[rows], **options)
        if not hasattr(estimator, "coef_"):
            raise TypeError(
                f"`solver` {type(template).__name__} has no `coef_` after fitting. Pass a linear estimator, "
                "such as `LinearSVC()`, and not a pipeline."
            )
        vectors.append(np.ravel(estimator.coef_))
        biases.append(np.ravel(getattr(estimator, "intercept_", 0))[0])
    origin = problem.matrix.origin
    coefficients = origin.new_tensor(np.stack(vectors))
    return coefficients, origin.new_tensor(np.array(biases)) + coefficients @ origin
