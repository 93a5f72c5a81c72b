"""LIME and Kernel SHAP: linear models of the output over random subsets of units."""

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
# Takes the subsets, their weights and ``(n_subsets, n_samples)`` outputs. Returns ``(n_units, n_samples)`` values.
FitFn = Callable[[BoolArray, Floats, Floats], Floats]

_FEWEST_DRAWS, _DRAWS_PER_UNIT, _MOST_UNITS = 128, 4, 2048
_MOST_UNITS_ALONE = 64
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
    # Samples with many units share their subsets, and so one fit. Others have their own, seeded by their content.
    rows_by_draw: dict[tuple[int, int | None], list[int]] = {}
    for row, (key, count) in enumerate(zip(experiment.keys.tolist(), counts, strict=True)):
        rows_by_draw.setdefault((count, None if count > _MOST_UNITS_ALONE else key), []).append(row)
    subsets = [
        draw(
            np.random.default_rng(seed_of(experiment.seed, name, key)),
            count,
            draws or max(_FEWEST_DRAWS, _DRAWS_PER_UNIT * count),
        )
        for count, key in rows_by_draw
    ]
    real = np.ones(units.values.shape, bool) if units.mask is None else units.mask.numpy(force=True)
    # One table for all subsets, whose column 0 stands for padding, and the place of each sample's units in it.
    most_draws = experiment.max_over_ranks(max(len(kept) for kept, _ in subsets))
    is_removed, columns = np.zeros((most_draws, 1 + sum(count for count, _ in rows_by_draw)), bool), real.cumsum(1)
    start = 0
    for rows, (kept, _) in zip(rows_by_draw.values(), subsets, strict=True):
        is_removed[: len(kept), start + 1 : start + 1 + kept.shape[1]] = ~kept
        columns[rows] += start
        start += kept.shape[1]
    columns *= real
    outputs = experiment.after(
        [Change((name, draws, number), any_map=True) for number in range(most_draws)],
        lambda numbers: experiment.removed(torch.from_numpy(is_removed[numbers].take(columns, 1)).to(units.valid)),
    ).numpy(force=True)
    values = np.zeros(real.shape)
    for rows, (kept, weights) in zip(rows_by_draw.values(), subsets, strict=True):
        fitted = fit(kept, weights, outputs[rows, : len(kept)].T).T if kept.size else np.zeros((len(rows), 0))
        for row, coefficients in zip(rows, fitted, strict=True):
            values[row, real[row]] = coefficients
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
    moved = _ridge_solve(kept - shares[:, None], weights, outputs - outputs[0] - shares[:, None] * total)
    return cast(Floats, moved - moved.mean(0) + total / kept.shape[1])


def _ridge_solve(rows: Floats, weights: Floats, targets: Floats) -> Floats:
    """Solve a weighted least-squares problem, with a tiny ridge penalty."""
    weighted = rows.T * weights
    ridge = _RIDGE * max(weights.sum(), 1e-3) * np.eye(rows.shape[1])
    return cast(Floats, np.linalg.solve(weighted @ rows + ridge, weighted @ targets))
