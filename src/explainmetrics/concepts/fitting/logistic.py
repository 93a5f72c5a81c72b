"""Logistic regression by Newton's method, many fits at once.

The objective is scikit-learn's with C=1: ``|w|^2 / 2 + sum(weight * log(1 + exp(-sign * (w.x + b))))``.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from explainmetrics.concepts.fitting.matrix import ExampleMatrix

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-5  # on the squared relative error of w, before a last step that squares it again
_ROWS_PER_FEATURE, _MANY_FEATURES = 16, 64
# Separable sets need long steps, since a unit step widens the margin by only about 1.
_STEP_SIZES = (1.0, 1.25, 1.6, 2.0, 2.5, 3.2, 4.0, 5.0, 0.5, 0.25, 2**-4, 2**-7, 2**-12)


class _Step(NamedTuple):
    """A Newton direction, with the products that the line search needs."""

    theta: Tensor
    bias: Tensor
    margins: Tensor  # the change in w.x
    cross: Tensor  # w . dw
    square: Tensor  # |dw|^2


def solve_dual(gram: Tensor, weights: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Fit in the dual, for ``(p, n, n)`` Gram matrices and ``(p, k, n)`` weights and signs.

    Returns ``alpha``, with ``w = alpha @ X``, and the bias.
    """

    def direction(alpha: Tensor, slope: Tensor, curvature: Tensor) -> _Step:
        # (I + H K) d_alpha + H d_bias = -(alpha + slope) and sum(alpha) = 0, made symmetric by sqrt(H).
        root = curvature.clamp(min=1e-200).sqrt()
        system = (gram[:, None] * root[..., None]).mul_(root[..., None, :])
        system.diagonal(0, -2, -1).add_(1)
        solved = root[..., None] * _solve(system, torch.stack([-(alpha + slope) / root, root], dim=-1))
        free, per_bias = solved.unbind(-1)
        bias = (free + alpha).sum(-1) / per_bias.sum(-1)
        change = (free - per_bias * bias[..., None]) * (weights > 0)
        margins = change @ gram
        return _Step(change, bias, margins, (alpha * margins).sum(-1), (change * margins).sum(-1))

    return _newton(direction, torch.zeros_like(weights), weights, signs)


def solve_primal(matrix: ExampleMatrix, weights: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Fit in feature space, for ``(k, n)`` weights and signs. Return ``(k, d)`` vectors and ``(k,)`` biases."""
    sample, start = _ROWS_PER_FEATURE * matrix.columns, weights.new_zeros(len(weights), matrix.columns)
    exact = partial(_primal_step, matrix, matrix.moments)
    if matrix.rows < 4 * sample or matrix.columns < _MANY_FEATURES:
        return _newton(exact, start, weights, signs)
    # The Hessian dominates the cost. Estimating it from a sample of rows reaches the same optimum in a few more steps.
    sampled = partial(_primal_step, matrix, partial(matrix.sampled_moments, size=sample))
    w, bias = _newton(sampled, start, weights, signs, iterations=20)
    if (failed := w[:, 0].isnan()).any():  # the sample misses rare features
        w[failed], bias[failed] = _newton(exact, start[failed], weights[failed], signs[failed])
    return w, bias


def _primal_step(
    matrix: ExampleMatrix, moments: Callable[[Tensor], Tensor], w: Tensor, slope: Tensor, curvature: Tensor
) -> _Step:
    system = moments(curvature)
    system.diagonal(0, -2, -1)[:, :-1].add_(1)
    gradient = torch.cat([w + matrix.combine(slope), slope.sum(-1, keepdim=True)], dim=1)
    solved = _solve(system, -gradient[..., None])[..., 0]
    change = solved[:, :-1]
    return _Step(change, solved[:, -1], matrix.apply(change), (w * change).sum(-1), change.square().sum(-1))


def solve_low_rank(gram: Tensor, weights: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Do what :func:`solve_dual` does, for one Gram matrix so nearly singular that Newton's method does not converge.

    The examples' coordinates in its eigenbasis give a small primal problem with the same solution.
    """
    values, vectors = torch.linalg.eigh(gram)
    kept = values > 1e-13 * values[-1]
    features = vectors[:, kept] * values[kept].sqrt()
    w, bias = solve_primal(ExampleMatrix([features], [0], features.new_zeros(features.shape[1])), weights, signs)
    return (w / values[kept]) @ features.T, bias


def _solve(system: Tensor, right: Tensor) -> Tensor:
    """Solve batched positive definite systems by Cholesky factorisation. Modifies ``system`` in place."""
    system.diagonal(0, -2, -1).mul_(1 + 1e-13)  # stays definite where huge activations swamp the penalty
    factor = torch.linalg.cholesky_ex(system.mT, upper=True).L.mT
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solved


def _newton(
    direction: Callable[[Tensor, Tensor, Tensor], _Step],
    theta: Tensor,
    weights: Tensor,
    signs: Tensor,
    iterations: int = _MAX_ITERATIONS,
) -> tuple[Tensor, Tensor]:
    """Run Newton's method with a line search. Return the parameters and the bias.

    Each fit stops on its own, so none depends on the others in the batch. A fit that does not converge gets NaN.
    """
    bias = ((weights * (signs > 0)).sum(-1) / (weights * (signs < 0)).sum(-1)).log()
    scores = bias[..., None].expand_as(weights)
    square, active = torch.zeros_like(bias), torch.ones_like(bias, dtype=torch.bool)
    sizes = bias.new_tensor(_STEP_SIZES)
    for _ in range(iterations):
        wrong = weights * torch.sigmoid(-signs * scores)
        slope = -signs * wrong
        step = direction(theta, slope, wrong * torch.sigmoid(signs * scores))
        change = step.margins + step.bias[..., None]
        decrement = -(slope * change).sum(-1) - step.cross
        trials = -signs[..., None, :] * (scores[..., None, :] + sizes[:, None] * change[..., None, :])
        objective = (weights[..., None, :] * softplus(trials, threshold=40)).sum(-1)
        objective += (square[..., None] + 2 * sizes * step.cross[..., None] + sizes**2 * step.square[..., None]) / 2
        # Near the optimum the full step is right, and the trials differ only by rounding.
        near = decrement <= 1e-9 * objective[..., 0]
        size = sizes[objective.argmin(-1)].where(~near, 1) * active
        theta, bias = theta + size[..., None] * step.theta, bias + size * step.bias
        scores = scores + size[..., None] * change
        square = square + 2 * size * step.cross + size**2 * step.square
        active &= decrement > _TOLERANCE * square + 1e-18 * objective[..., 0]
        if not active.any():
            break
    return theta.where(~active[..., None], torch.nan), bias
