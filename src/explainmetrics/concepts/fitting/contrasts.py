"""Fitting contrasts. A contrast is one concept's examples set against its negatives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.fitting.matrix import ExampleMatrix
from explainmetrics.concepts.fitting.sampling import Sampling, plan_fits
from explainmetrics.concepts.fitting.solvers import Problem, Solution, Solver, solve
from explainmetrics.core.types import Floats

MIN_EXAMPLES = 2  # one to fit on and one to hold out
_PLANNED_AT_ONCE = 2**22  # caps the weights in memory: each concept has one per example and fit


class Contrast(NamedTuple):
    """A concept and its negatives: ``(n, d)`` blocks of activations, which contrasts may share, and their labels."""

    name: str
    blocks: list[Tensor]
    numbers: list[int]  # a shared block has the same number in each contrast
    sampling: Sampling
    flaw: str | None  # why it can have no CAV


class Fit(NamedTuple):
    """The CAV fitted on all examples, and the resampled or shuffled ``runs``, stored as in :class:`Solution`."""

    vector: Tensor
    bias: float
    accuracy: float
    runs: Tensor
    dual: bool
    flaw: str | None


class FeatureSums(NamedTuple):
    """The per-feature sum and largest magnitude of ``size`` rows."""

    total: Tensor
    size: int
    peak: Tensor

    @classmethod
    def of(cls, block: Tensor) -> "FeatureSums":
        return cls(block.sum(0), len(block), torch.maximum(block.amax(0), -block.amin(0)))


def check_size(what: str, size: int, *, is_shard: bool = False) -> None:
    """Raise if there are too few examples for a CAV. One rank's shard (``is_shard``) may have any size."""
    if size < MIN_EXAMPLES and not is_shard:
        raise ValueError(
            f"{what} has {size} examples. A CAV needs at least {MIN_EXAMPLES} on each side; aim for 30 or more."
        )


def find_flaw(concept: Sequence[FeatureSums], negatives: Sequence[FeatureSums]) -> str | None:
    """Return why no CAV can be fitted (non-finite activations or equal means), or None if one can."""
    peak = torch.stack([part.peak for part in (*concept, *negatives)]).amax(0)
    if not peak.isfinite().all():
        return "its activations, or the negatives', hold NaN or inf"
    concept_mean, negative_mean = (
        torch.stack([x.total for x in side]).sum(0) / sum(x.size for x in side) for side in (concept, negatives)
    )
    # The same examples, batched differently, differ by rounding error, even in features that a ReLU nearly zeroes.
    rounding = 8 * torch.finfo(peak.dtype).eps * (peak + peak[peak > 0].median().nan_to_num())
    if ((concept_mean - negative_mean).abs() <= rounding).all():
        return "its mean activation is identical to its negatives' (the same examples, or a dead layer)"
    return None


def make_contrasts(
    names: Sequence[str], numbers: Sequence[list[int]], samplings: Sequence[Sampling], blocks: Sequence[Tensor]
) -> list[Contrast]:
    """Build a contrast for each concept.

    ``numbers`` lists each concept's blocks: its own followed by its negatives', or a single block that holds both.
    """
    sums = [FeatureSums.of(block) for block in blocks]
    contrasts = []
    for name, used, sampling in zip(names, numbers, samplings, strict=True):
        flaw = (
            find_flaw([sums[used[0]]], [sums[n] for n in used[1:]])
            if used[1:]
            else _table_flaw(blocks[used[0]], sums[used[0]], sampling)
        )
        contrasts.append(Contrast(name, [blocks[number] for number in used], used, sampling, flaw))
    return contrasts


def _table_flaw(block: Tensor, whole: FeatureSums, sampling: Sampling) -> str | None:
    """Do what :func:`find_flaw` does, for a single block that holds both sides."""
    weights = sampling.balance()
    if not weights.any():
        return "no stratum has examples both with and without it"
    sides = [weights * (sampling.sides == side) for side in (1, -1)]
    matrix = ExampleMatrix([block], [0], block[0])
    means = [matrix.blend(torch.from_numpy(side / side.sum())).to(block) for side in sides]
    return find_flaw(*([FeatureSums(mean, 1, whole.peak)] for mean in means))


def origin_of(contrasts: Sequence[Contrast]) -> Tensor:
    """Return a finite negative example to subtract from all activations. It does not depend on the concepts' order."""
    return min(contrasts, key=lambda contrast: (contrast.flaw is not None, contrast.name)).blocks[-1][0].clone()


def mean_difference(contrast: Contrast, origin: Tensor) -> Tensor:
    """Return the concept's mean minus its negatives' mean, within strata, as ``(d,)``. NaN if it has a flaw."""
    if contrast.flaw is not None:
        return torch.full_like(origin, torch.nan)
    weights, positive = contrast.sampling.balance(), contrast.sampling.sides > 0
    coefficients = np.where(positive, weights / weights[positive].sum(), -weights / weights[~positive].sum())
    return ExampleMatrix(contrast.blocks, contrast.numbers, origin).blend(torch.from_numpy(coefficients)).to(origin)


def fit_contrasts(
    contrasts: Sequence[Contrast], solver: Solver, seed: int, *, resamples: int = 0, shuffles: int = 0
) -> list[Fit]:
    """Fit each contrast on all examples, the folds, ``resamples`` bootstrap samples and ``shuffles`` permutations."""
    origin, extra = origin_of(contrasts), resamples + shuffles
    fittable = [index for index, contrast in enumerate(contrasts) if contrast.flaw is None]
    chunk_size = max(1, _PLANNED_AT_ONCE // ((extra + 6) * max(len(c.sampling.sides) for c in contrasts)))
    fits = {}
    for chosen in (fittable[start : start + chunk_size] for start in range(0, len(fittable), chunk_size)):
        plans = [plan_fits(contrasts[index].sampling, seed, resamples, shuffles) for index in chosen]
        problems = []
        for index, plan in zip(chosen, plans, strict=True):
            matrix = ExampleMatrix(contrasts[index].blocks, contrasts[index].numbers, origin)
            problems.append(
                Problem(matrix, *(torch.from_numpy(x).to(matrix.device) for x in (plan.weights, plan.signs)))
            )
        for i, solution in solve(problems, solver, seed):
            fits[chosen[i]] = _fit_from_solution(problems[i], solution, plans[i].held_out, origin)
    nan_vector = torch.full_like(origin, torch.nan)
    return [
        fits.get(index) or Fit(nan_vector, math.nan, math.nan, nan_vector.expand(extra, -1), False, contrast.flaw)
        for index, contrast in enumerate(contrasts)
    ]


def _fit_from_solution(problem: Problem, solution: Solution, held_out: Floats, like: Tensor) -> Fit:
    """Extract the CAV, its bias, the held-out balanced accuracy and the extra runs from a solution."""
    first_run, full_fit = 1 + len(held_out), solution.coefficients[0]
    vector = problem.matrix.blend(full_fit) if solution.dual else full_fit
    length = vector.norm()  # a norm from the Gram matrix has half the digits
    bias = float((solution.bias[0] - vector @ problem.matrix.origin) / length)
    positive = problem.signs[0].numpy(force=True) > 0
    correct = held_out * ((solution.margins[1:first_run].numpy(force=True) > 0) == positive)
    with np.errstate(invalid="ignore"):
        accuracy = float(sum(correct[:, side].sum() / held_out[:, side].sum() for side in (positive, ~positive)) / 2)
    flaw = None
    if not math.isfinite(bias):
        flaw = "the solver found no direction (an estimator's penalty is too strong, or the activations need rescaling)"
    runs = solution.coefficients[first_run:].to(like.dtype, copy=True).to(like.device)
    vector = (vector / length).to(like.dtype).to(like.device)
    return Fit(vector, bias, math.nan if flaw else accuracy, runs, solution.dual, flaw)


def collect_cavs(names: Sequence[str], fits: Sequence[Fit]) -> CAVs:
    vectors = torch.stack([fit.vector for fit in fits])
    bias, accuracy = vectors.new_tensor([[fit.bias for fit in fits], [fit.accuracy for fit in fits]])
    return CAVs(vectors, bias, accuracy, list(names))
