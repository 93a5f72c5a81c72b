"""Writing activations as non-negative amounts of a few directions.

Both factorisations take turns between the amounts and the directions, one row at a time (HALS).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from explainmetrics.core.checks import wide_device

_MAX_ROUNDS, _SWEEPS_PER_ROUND = 20, 10
_TOLERANCE = 1e-3  # the share by which a round must lower the cost
_SPARSITY = 0.1  # of a typical position's distance from the mean
_SETTLED = 1e-5  # what a round may still change of a position's largest amount
_EXACT_UP_TO, _POWERS = 512, 8  # features; a full decomposition takes the cube of their number
_TINY = 1e-12


class Factors(NamedTuple):
    """``activations`` are about ``centre + amounts @ directions``, for ``(k, d)`` directions of unit length."""

    directions: Tensor
    centre: Tensor

    def amounts(self, activations: Tensor) -> Tensor:
        """The ``(n, k)`` non-negative least-squares amounts. The sweeps end when only rounding is left."""
        directions = self.directions.to(activations)
        gram, wanted = directions @ directions.T, directions @ (activations - self.centre.to(activations)).T
        amounts = torch.zeros_like(wanted)
        for _ in range(_MAX_ROUNDS):
            before = amounts.clone()
            _sweep(amounts, gram, wanted, non_negative=True, times=_SWEEPS_PER_ROUND)
            if ((amounts - before).abs().amax(0) <= _SETTLED * amounts.amax(0)).all():
                break
        return amounts.T


def factorise(activations: Tensor, count: int, seed: int, *, signed: bool) -> Factors:
    """NMF of ``(n, d)`` activations. If they are ``signed``, Semi-NMF around their mean, with signed directions."""
    centre = activations.mean(0) if signed else activations.new_zeros(activations.shape[1])
    values = activations - centre
    values /= values.norm().clamp(min=torch.finfo(values.dtype).tiny)
    amounts, directions = _from_clusters(values, count, seed) if signed else _from_principal_axes(values, count)
    # Signed directions could cancel each other, with large amounts of each. A price on the amounts stops that.
    price = _SPARSITY / math.sqrt(len(values)) if signed else 0.0
    cost = math.inf
    for _ in range(_MAX_ROUNDS):
        for _ in range(_SWEEPS_PER_ROUND):
            _sweep(amounts, directions @ directions.T, directions @ values.T - price, non_negative=True)
            gram, wanted = amounts @ amounts.T, amounts @ values
            _sweep(directions, gram, wanted, non_negative=not signed)
            directions = normalize(directions, eps=_TINY) if signed else directions
        error = 1 + ((gram @ directions - 2 * wanted) * directions).sum()
        before, cost = cost, float(error + 2 * price * amounts.sum())
        if before - cost <= _TOLERANCE * cost:
            break
    return Factors(normalize(directions, eps=_TINY), centre)


def _sweep(rows: Tensor, gram: Tensor, wanted: Tensor, *, non_negative: bool, times: int = 1) -> None:
    """Move each row to its optimum for ``gram @ rows = wanted``, given the others."""
    diagonal = gram.diagonal().clamp(min=_TINY)[:, None]
    others = gram / diagonal - torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    steps, columns = list(zip(rows, wanted / diagonal, others, strict=True)), rows.T
    for row, own, weights in steps * times:
        torch.clamp(torch.addmv(own, columns, weights, alpha=-1), min=0 if non_negative else -math.inf, out=row)


def _from_principal_axes(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The larger one-signed part of each singular pair (NNDSVD; Boutsidis and Gallopoulos, 2008)."""
    axes = _principal_axes(values, count)
    along = axes @ values.T
    strengths = [(sign * along).clamp(min=0).norm(dim=1) * (sign * axes).clamp(min=0).norm(dim=1) for sign in (1, -1)]
    signs = torch.where(strengths[0] >= strengths[1], 1, -1)[:, None]
    return (signs * along).clamp(min=0).contiguous(), (signs * axes).clamp(min=0).contiguous()


def _principal_axes(values: Tensor, count: int) -> Tensor:
    """``(count, d)``. For many features, within a subspace that powers of a random one lead to (Halko et al., 2011)."""
    basis, width = None, values.shape[1]
    if width > max(_EXACT_UP_TO, 4 * count):
        basis = torch.from_numpy(np.random.default_rng(0).standard_normal((width, 2 * count + 20))).to(values)
        for _ in range(_POWERS):
            basis = torch.linalg.qr((values.T @ (values @ basis)).to(wide_device(values.device))).Q.to(values.device)
        values = values @ basis
    gram = (values.T @ values).to(wide_device(values.device)).double()
    axes: Tensor = torch.linalg.eigh(gram).eigenvectors[:, -count:].T.flip(0).to(values.dtype).to(values.device)
    return axes if basis is None else axes @ basis.T


def _from_clusters(values: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The centres of k-means. Many signed factorisations fit equally well, and this start leads to one with parts."""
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
