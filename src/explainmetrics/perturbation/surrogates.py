"""LIME and Kernel SHAP: linear models of the output over random subsets of units, drawn and fitted per sample."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import comb
from torch import Tensor

from explainmetrics.core.draws import seed_of
from explainmetrics.core.types import Floats
from explainmetrics.perturbation.experiment import Change, Experiment

BoolArray = NDArray[np.bool_]
# Takes a generator, the number of units and the number of draws. Returns each subset's kept units and its weight.
Draw = Callable[[np.random.Generator, int, int], tuple[BoolArray, Floats]]
FitFn = Callable[[BoolArray, Floats, Floats], Floats]

_FEWEST_DRAWS, _DRAWS_PER_UNIT, _MOST_UNITS = 128, 4, 2048
_KERNEL_WIDTH = 0.25  # in the cosine distance of a subset from the whole
_RIDGE = 1e-9  # relative to the weights' sum: just enough to solve an underdetermined fit


def lime(experiment: Experiment, draws: int | None) -> Tensor:
    """Return ``(B, n_units)`` LIME coefficients.

    Each unit is kept with probability 0.5, and subsets closer to the intact input weigh more.
    """
    return _fitted(experiment, "lime", draws, _lime_subsets, _least_squares)


def kernel_shap(experiment: Experiment, draws: int | None) -> Tensor:
    """Return ``(B, n_units)`` Shapley values, which are exact if the draws cover every subset.

    They add up to the output minus the output with all units removed.
    """
    return _fitted(experiment, "kernel_shap", draws, _coalitions, _constrained_least_squares)


def _fitted(experiment: Experiment, name: str, draws: int | None, draw: Draw, fit: FitFn) -> Tensor:
    """Draw each sample's subsets, run the model on them, and fit the surrogate. Return ``(B, n_units)``."""
    counts, units = experiment.counts, experiment.units
    if max(counts) > _MOST_UNITS:
        raise ValueError(
            f"{name!r} would fit {max(counts):,} units per sample, and takes at most {_MOST_UNITS:,}. Pass larger "
            "`segments` in `attribute_kwargs`."
        )
    subsets = []
    for key, count in zip(experiment.keys.tolist(), counts, strict=True):
        generator = np.random.default_rng(seed_of(experiment.seed, name, key))
        subsets.append(draw(generator, count, draws or max(_FEWEST_DRAWS, _DRAWS_PER_UNIT * count)))
    real = np.ones(units.values.shape, bool) if units.mask is None else units.mask.numpy(force=True)
    is_removed = np.zeros((experiment.max_over_ranks(max(len(kept) for kept, _ in subsets)), *real.shape), bool)
    for row, (kept, _) in enumerate(subsets):
        is_removed[: len(kept), row, real[row]] = ~kept
    changes = [Change((name, draws, number), any_map=True) for number in range(len(is_removed))]
    outputs = experiment.after(
        changes, lambda rows: experiment.removed(torch.from_numpy(is_removed[rows]).to(units.valid))
    )
    values = np.zeros(real.shape)
    for row, ((kept, weights), row_outputs) in enumerate(zip(subsets, outputs.numpy(force=True), strict=True)):
        values[row, real[row]] = fit(kept, weights, row_outputs[: len(kept)]) if kept.size else 0
    return torch.from_numpy(values)


def _every_subset(count: int) -> BoolArray:
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)


def _lime_subsets(generator: np.random.Generator, count: int, draws: int) -> tuple[BoolArray, Floats]:
    """Draw LIME's subsets and their kernel weights. The last subset keeps every unit."""
    kept = _every_subset(count) if 2**count <= draws else generator.random((draws, count)) < 0.5
    kept[-1] = True
    return kept, np.exp(-0.5 * ((1 - np.sqrt(kept.sum(1) / max(count, 1))) / _KERNEL_WIDTH) ** 2)


def _coalitions(generator: np.random.Generator, count: int, draws: int) -> tuple[BoolArray, Floats]:
    """Draw Kernel SHAP's subsets and weights, with the empty set first and the full set last.

    Random subsets are paired with their complements, which halves the variance.
    """
    sizes = np.arange(1, count)
    chances = 1 / (sizes * (count - sizes))
    if 2**count <= draws or count < 2:
        kept = _every_subset(count)
        return kept, np.array([0, *(chances / comb(count, sizes)), 0])[kept.sum(1)]
    drawn = generator.choice(sizes, (draws - 2) // 2, p=chances / chances.sum())
    half = generator.random((len(drawn), count)).argsort(1) < drawn[:, None]
    kept = np.concatenate([np.zeros((1, count), bool), half, ~half, np.ones((1, count), bool)])
    return kept, np.ones(len(kept))


def _least_squares(kept: BoolArray, weights: Floats, outputs: Floats) -> Floats:
    centre = partial(np.average, axis=0, weights=weights)
    return _ridge_solve(kept - centre(kept), weights, outputs - centre(outputs))


def _constrained_least_squares(kept: BoolArray, weights: Floats, outputs: Floats) -> Floats:
    """Fit values that add up to the total: each unit starts with an even share, and the fit only redistributes."""
    shares, total = kept.mean(1), outputs[-1] - outputs[0]
    moved = _ridge_solve(kept - shares[:, None], weights, outputs - outputs[0] - shares * total)
    return cast(Floats, moved - moved.mean() + total / kept.shape[1])


def _ridge_solve(rows: Floats, weights: Floats, targets: Floats) -> Floats:
    """Solve a weighted least-squares problem, with a tiny ridge penalty."""
    weighted = rows.T * weights
    ridge = _RIDGE * max(weights.sum(), 1e-3) * np.eye(rows.shape[1])
    return cast(Floats, np.linalg.solve(weighted @ rows + ridge, weighted @ targets))
