"""Factorising activations into non-negative amounts of a few directions.

NMF and Semi-NMF both alternate between updating the amounts and the directions, one row at a time (HALS).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from explainmetrics.core.checks import device_for_64_bit

_MAX_ROUNDS, _SWEEPS_PER_ROUND = 20, 10
_TOLERANCE = 1e-3  # the share by which a round must lower the cost
_SPARSITY = 0.1  # the L1 penalty, relative to a typical position's distance from the mean
_CONVERGED = 1e-5  # stop when a round changes less than this share of a position's largest amount
_MAX_EXACT_FEATURES, _POWER_ITERATIONS = 512, 8  # a full eigendecomposition is cubic in the number of features
_TINY = 1e-12


class Factors(NamedTuple):
    """A factorisation ``activations ~ centre + amounts @ directions``, with ``(k, d)`` unit-length directions."""

    directions: Tensor
    centre: Tensor

    def amounts(self, activations: Tensor) -> Tensor:
        """Return the ``(n, k)`` non-negative least-squares amounts, iterating until only rounding error is left."""
        directions = self.directions.to(activations)
        gram, rhs = directions @ directions.T, directions @ (activations - self.centre.to(activations)).T
        amounts = torch.zeros_like(rhs)
        for _ in range(_MAX_ROUNDS):
            before = amounts.clone()
            _sweep(amounts, gram, rhs, non_negative=True, times=_SWEEPS_PER_ROUND)
            if ((amounts - before).abs().amax(0) <= _CONVERGED * amounts.amax(0)).all():
                break
        return amounts.T


def factorise(activations: Tensor, count: int, seed: int, *, signed: bool) -> Factors:
    """Factorise ``(n, d)`` activations by NMF or, if they are ``signed``, by Semi-NMF around their mean."""
    centre = activations.mean(0) if signed else activations.new_zeros(activations.shape[1])
    values = activations - centre
    values /= values.norm().clamp(min=torch.finfo(values.dtype).tiny)
    amounts, directions = _from_clusters(values, count, seed) if signed else _from_principal_axes(values, count)
    # Signed directions could cancel each other, with large amounts of each. An L1 penalty prevents that.
    penalty = _SPARSITY / math.sqrt(len(values)) if signed else 0.0
    cost = math.inf
    for _ in range(_MAX_ROUNDS):
        for _ in range(_SWEEPS_PER_ROUND):
            _sweep(amounts, directions @ directions.T, directions @ values.T - penalty, non_negative=True)
            gram, rhs = amounts @ amounts.T, amounts @ values
            _sweep(directions, gram, rhs, non_negative=not signed)
            directions = normalize(directions, eps=_TINY) if signed else directions
        error = 1 + ((gram @ directions - 2 * rhs) * directions).sum()
        before, cost = cost, float(error + 2 * penalty * amounts.sum())
        if before - cost <= _TOLERANCE * cost:
            break
    return Factors(normalize(directions, eps=_TINY), centre)


def _sweep(rows: Tensor, gram: Tensor, rhs: Tensor, *, non_negative: bool, times: int = 1) -> None:
    """Update each row in place to its optimum for ``gram @ rows = rhs``, given the other rows."""
    diagonal = gram.diagonal().clamp(min=_TINY)[:, None]
    others = gram / diagonal - torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    steps, columns = list(zip(rows, rhs / diagonal, others, strict=True)), rows.T
    for row, row_rhs, weights in steps * times:
        torch.clamp(torch.addmv(row_rhs, columns, weights, alpha=-1), min=0 if non_negative else -math.inf, out=row)


def _from_principal_axes(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Initialise with the larger one-signed part of each singular pair (NNDSVD; Boutsidis and Gallopoulos, 2008)."""
    axes = _principal_axes(values, count)
    along = axes @ values.T
    strengths = [(sign * along).clamp(min=0).norm(dim=1) * (sign * axes).clamp(min=0).norm(dim=1) for sign in (1, -1)]
    signs = torch.where(strengths[0] >= strengths[1], 1, -1)[:, None]
    return (signs * along).clamp(min=0).contiguous(), (signs * axes).clamp(min=0).contiguous()


def _principal_axes(values: Tensor, count: int) -> Tensor:
    """Return the top ``(count, d)`` axes. Many features use randomised subspace iteration (Halko et al., 2011)."""
    basis, width = None, values.shape[1]
    if width > max(_MAX_EXACT_FEATURES, 4 * count):
        basis = torch.from_numpy(np.random.default_rng(0).standard_normal((width, 2 * count + 20))).to(values)
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr((values.T @ (values @ basis)).to(device_for_64_bit(values.device))).Q.to(
                values.device
            )
        values = values @ basis
    gram = (values.T @ values).to(device_for_64_bit(values.device)).double()
    axes: Tensor = torch.linalg.eigh(gram).eigenvectors[:, -count:].T.flip(0).to(values.dtype).to(values.device)
    return axes if basis is None else axes @ basis.T


def _from_clusters(values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Initialise with k-means centres.

    Many signed factorisations fit equally well, and this start leads to a parts-based one.
    """
    squares, generator = values.square().sum(1), np.random.default_rng(seed)
    centres, distances = values[:0], squares
    for _ in range(count):  # the best of some draws in proportion to the squared distance (greedy k-means++)
        running = distances.cpu().double().cumsum(0).numpy()
        drawn = values[np.searchsorted(running, generator.random(16) * running[-1]).tolist()]
        nearest = torch.minimum(distances, (squares + drawn.square().sum(1, True) - 2 * drawn @ values.T).clamp(min=0))
        best = int(nearest.sum(1).argmin())
        centres, distances = torch.cat([centres, drawn[best, None]]), nearest[best]
    for _ in range(_SWEEPS_PER_ROUND):
        closest = (centres.square().sum(1, True) - 2 * centres @ values.T).argmin(0)
        members = (closest == torch.arange(count, device=values.device)[:, None]).to(values.dtype)
        sizes = members.sum(1, keepdim=True)
        centres = (members @ values / sizes).where(sizes > 0, centres)
    lengths = centres.norm(dim=1, keepdim=True).clamp(min=_TINY)
    return members * lengths, centres / lengths
