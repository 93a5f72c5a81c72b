"""A concept against its negatives: which examples each fit sees, and what comes of the fits."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.fitting.matrix import ExampleMatrix
from explainmetrics.concepts.fitting.solvers import Problem, Solution, Solver, solve

MIN_EXAMPLES = 2  # one to fit on and one to hold out
_FOLDS = 5
_ENOUGH_HELD_OUT = 1000  # per side; beyond it, further folds only cost time


class Contrast(NamedTuple):
    """Rows of ``(n, d)`` blocks, which contrasts may share, and which rows show the concept."""

    name: str
    blocks: list[Tensor]
    numbers: list[int]  # a shared block has the same number in each contrast
    positive: NDArray[np.bool_]
    flaw: str | None  # why it can have no CAV


class Fit(NamedTuple):
    """The CAV of all examples, and the extra runs as in :class:`Solution`."""

    vector: Tensor
    bias: float
    accuracy: float
    runs: Tensor
    dual: bool
    flaw: str | None


class FeatureSums(NamedTuple):
    """Some rows' sum and largest magnitude, per feature."""

    total: Tensor
    size: int
    peak: Tensor

    @classmethod
    def of(cls, block: Tensor) -> "FeatureSums":
        return cls(block.sum(0), len(block), torch.maximum(block.amax(0), -block.amin(0)))


def check_size(what: str, size: int) -> None:
    if size < MIN_EXAMPLES:
        raise ValueError(
            f"{what} has {size} examples. A CAV needs at least {MIN_EXAMPLES} on each side; aim for 30 or more."
        )


def find_flaw(concept: Sequence[FeatureSums], negatives: Sequence[FeatureSums]) -> str | None:
    peak = torch.stack([part.peak for part in (*concept, *negatives)]).amax(0)
    if not peak.isfinite().all():
        return "its activations, or the negatives', hold NaN or inf"
    ours, theirs = (
        torch.stack([x.total for x in side]).sum(0) / sum(x.size for x in side) for side in (concept, negatives)
    )
    # The same examples in other batches differ by a few roundings, also in features that a ReLU nearly silences.
    rounding = 8 * torch.finfo(peak.dtype).eps * (peak + peak[peak > 0].median().nan_to_num())
    if ((ours - theirs).abs() <= rounding).all():
        return "its mean activation is identical to its negatives' (the same examples, or a dead layer)"
    return None


def contrast_sets(concepts: Mapping[str, Tensor], negatives: Tensor | None) -> list[Contrast]:
    """Each concept against the negatives or, without them, against the other concepts."""
    names, blocks = list(concepts), [*concepts.values(), *([] if negatives is None else [negatives])]
    sums = [FeatureSums.of(block) for block in blocks]
    contrasts = []
    for own, name in enumerate(names):
        others = [len(names)]
        if negatives is None:  # sorted, so that the order in which concepts are listed changes nothing
            others = [names.index(other) for other in sorted(names) if other != name]
        numbers = [own, *others]
        positive = np.arange(sum(len(blocks[number]) for number in numbers)) < len(blocks[own])
        flaw = find_flaw([sums[own]], [sums[number] for number in others])
        contrasts.append(Contrast(name, [blocks[number] for number in numbers], numbers, positive, flaw))
    return contrasts


def origin_of(contrasts: Sequence[Contrast]) -> Tensor:
    """One negative example, the same in any order of the concepts."""
    return min(contrasts, key=lambda contrast: contrast.name).blocks[-1][0].clone()


def fit_contrasts(
    contrasts: Sequence[Contrast], solver: Solver, seed: int, *, resamples: int = 0, shuffles: int = 0
) -> list[Fit]:
    """Fit all examples, the folds, ``resamples`` bootstrap runs and ``shuffles`` runs on random labels."""
    origin, extra = origin_of(contrasts), resamples + shuffles
    sound = [index for index, contrast in enumerate(contrasts) if contrast.flaw is None]
    problems = []
    for index in sound:
        matrix = ExampleMatrix(contrasts[index].blocks, contrasts[index].numbers, origin)
        plan = _plan(contrasts[index].positive, seed, resamples, shuffles)
        problems.append(Problem(matrix, *(torch.from_numpy(part).to(matrix.device) for part in plan)))
    fits = {sound[i]: _read(problems[i], solution, origin, extra) for i, solution in solve(problems, solver, seed)}
    nothing = torch.full_like(origin, torch.nan)
    return [
        fits.get(index) or Fit(nothing, math.nan, math.nan, nothing.expand(extra, -1), False, contrast.flaw)
        for index, contrast in enumerate(contrasts)
    ]


def _plan(positive: NDArray[np.bool_], seed: int, resamples: int, shuffles: int) -> tuple[NDArray[np.float64], ...]:
    """Weights and signs of the fits. They depend on the seed and the sets' sizes, never on other concepts."""
    sides = [np.flatnonzero(positive), np.flatnonzero(~positive)]
    smaller = min(map(len, sides))
    folds = min(_FOLDS, smaller)
    used = min(folds, math.ceil(_ENOUGH_HELD_OUT * folds / smaller))
    weights = np.ones((1 + used + resamples + shuffles, len(positive)))
    for number, side in enumerate(sides):
        generator = np.random.default_rng([seed, number])
        weights[1 : 1 + used, side] = generator.permutation(len(side)) % folds != np.arange(used)[:, None]
        draws = generator.multinomial(len(side), np.full(len(side), 1 / len(side)), resamples)
        weights[1 + used : 1 + used + resamples, side] = draws
    signs = np.tile(np.where(positive, 1.0, -1.0), (len(weights), 1))
    shuffled = signs[len(signs) - shuffles :]
    np.random.default_rng([seed, 2]).permuted(shuffled, axis=1, out=shuffled)
    return weights, signs


def _read(problem: Problem, solution: Solution, like: Tensor, extra: int) -> Fit:
    first_run, whole = len(problem.weights) - extra, solution.coefficients[0]
    vector = problem.matrix.blend(whole) if solution.dual else whole
    length = vector.norm()  # a norm from the Gram matrix has half the digits
    bias = float((solution.bias[0] - vector @ problem.matrix.origin) / length)
    held_out, positive = problem.weights[1:first_run] == 0, problem.signs[0] > 0
    right = held_out & ((solution.margins[1:first_run] > 0) == positive)
    accuracy = sum(int(right[:, side].sum()) / int(held_out[:, side].sum()) for side in (positive, ~positive)) / 2
    flaw = (
        None
        if math.isfinite(bias)
        else "the solver found no direction (an estimator's penalty is too strong, or the activations need rescaling)"
    )
    runs = solution.coefficients[first_run:].to(like.dtype, copy=True).to(like.device)
    vector = (vector / length).to(like.dtype).to(like.device)
    return Fit(vector, bias, math.nan if flaw else accuracy, runs, solution.dual, flaw)


def collect_cavs(names: Sequence[str], fits: Sequence[Fit]) -> CAVs:
    vectors = torch.stack([fit.vector for fit in fits])
    bias, accuracy = vectors.new_tensor([[fit.bias for fit in fits], [fit.accuracy for fit in fits]])
    return CAVs(vectors, bias, accuracy, list(names))
