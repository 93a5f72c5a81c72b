"""The CAVs that one layer's gradients are scored against."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from explainmetrics.concepts.examples.activations import check_shape
from explainmetrics.concepts.examples.comparisons import ConceptSets
from explainmetrics.concepts.fitting.contrasts import (
    collect_cavs,
    fit_contrasts,
    make_contrasts,
    mean_difference,
    origin_of,
)
from explainmetrics.concepts.fitting.solvers import Solver
from explainmetrics.core.checks import device_for_64_bit
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.functional.tcav import check_features, project, rescale


class FixedDirections:
    """One CAV per concept, given by the user."""

    def __init__(self, vectors: Tensor, device: torch.device) -> None:
        self._vectors = rescale(vectors).to(
            device, vectors.dtype if device_for_64_bit(device) == device else torch.float32
        )
        self._lengths: Tensor = self._vectors.flatten(1).norm(dim=1)
        self.valid = torch.ones(len(vectors), 1, dtype=torch.bool)
        self.width = 0  # no test, so no mean gradient is needed

    def sensitivities(self, layer: str, gradients: Tensor) -> Tensor:
        """Return the gradients' components along each unit CAV, of shape ``(B, concepts)``."""
        check_features(gradients, self._vectors, f"Gradients at layer {layer!r}")
        return project(gradients, self._vectors) / self._lengths.to(gradients)


class FittedDirections:
    """The CAVs of every concept and run at one layer. It keeps ``activations``, and centres them in place.

    Attributes:
        valid: ``(concepts, runs)``, true for each run that found a CAV.
        width: The number of features.
        differences: ``(concepts, width)``, each concept's mean minus the mean of its negatives.
        spans: The slice of each concept's examples and negatives in their concatenation over all concepts.
    """

    def __init__(
        self,
        concepts: ConceptSets,
        activations: Sequence[Tensor],
        sketches: Sequence[Tensor],
        solver: Solver,
        seed: int,
        runs: int,
        shuffles: int,
    ) -> None:
        self._shape, self._blocks = activations[0].shape[1:], [block.flatten(1) for block in activations]
        numbers = [[member.number for member in comparison.members] for comparison in concepts.comparisons]
        self.contrasts = make_contrasts(
            concepts.names, numbers, concepts.samplings(self._blocks, sketches), self._blocks
        )
        # Each run has a weight per example, in several working copies, and ends as at most as many coefficients.
        examples = sum(len(self._blocks[number]) for members in numbers for number in members)
        if (needed := 40 * (runs + shuffles) * examples) > 2**28:
            check_fits(needed, free_bytes(torch.device("cpu")), f"{runs:,} runs", "Lower `num_runs`.")
        self.fits = fit_contrasts(self.contrasts, solver, seed, resamples=runs, shuffles=shuffles)
        self.cavs = collect_cavs(concepts.names, self.fits).to("cpu")
        self.valid = torch.stack([fit.runs[:, 0].isfinite().cpu() & (fit.flaw is None) for fit in self.fits])
        self._valid_columns = self.valid.flatten().to(self._blocks[0].device)
        self.width = math.prod(self._shape)
        # The coefficients sum to zero, so centring changes no CAV, and it keeps float32 products accurate.
        origin = origin_of(self.contrasts)
        self.differences = torch.stack([mean_difference(contrast, origin) for contrast in self.contrasts])
        for block in self._blocks:
            block -= origin
        ends = accumulate((len(contrast.sampling.sides) for contrast in self.contrasts), initial=0)
        self.spans = [slice(*pair) for pair in pairwise(ends)]

    def variation(self, concept: int) -> float:
        """Return the sum of squared distances of a concept's examples and negatives from their own side's mean."""
        contrast = self.contrasts[concept]
        rows = np.flatnonzero(contrast.sampling.balance())
        cells = np.full(len(contrast.sampling.sides), -1)
        cells[rows] = contrast.sampling.cells(rows)
        numbers = torch.from_numpy(cells).to(self._blocks[0].device).split(list(map(len, contrast.blocks)))
        pairs, step = list(zip(contrast.blocks, numbers, strict=True)), max(1, 2**20 // self.width)
        means = self._blocks[0].new_zeros(cells.max() + 2, self.width)  # the first row takes the unused examples
        for block, cell_ids in pairs:
            means.index_add_(0, cell_ids + 1, block)
        means /= torch.from_numpy(np.bincount(cells + 1).clip(1)).to(means)[:, None]
        pieces = (
            piece for block, cell_ids in pairs for piece in zip(block.split(step), cell_ids.split(step), strict=True)
        )
        lengths = torch.cat([means[cell_ids + 1].sub_(x).norm(dim=1) for x, cell_ids in pieces])
        return float(lengths.cpu().double()[rows].square().sum())

    def sensitivities(self, layer: str, gradients: Tensor) -> Tensor:
        """Return the gradients' components along each CAV, ``(B, concepts * runs)``; 0 for a run without a CAV."""
        check_shape(layer, "The data", gradients.shape[1:], "The concept examples", self._shape)
        dual = [number for number, fit in enumerate(self.fits) if fit.dual]
        onto = dict(self.project_onto_examples(gradients, dual))
        columns = [project(onto.get(number, gradients), fit.runs) for number, fit in enumerate(self.fits)]
        return torch.cat(columns, dim=1).where(self._valid_columns.to(gradients.device), 0)

    def project_onto_examples(self, vectors: Tensor, concepts: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each concept's index, and the dot products of ``vectors`` with its examples and negatives.

        A set that several concepts share is multiplied only once.
        """
        uses = Counter(number for concept in concepts for number in self.contrasts[concept].numbers)
        shared = {number: project(vectors, self._blocks[number]) for number, count in uses.items() if count > 1}
        for concept in concepts:
            numbers = self.contrasts[concept].numbers
            yield (
                concept,
                torch.cat([shared[n] if n in shared else project(vectors, self._blocks[n]) for n in numbers], dim=1),
            )


Directions = FixedDirections | FittedDirections
