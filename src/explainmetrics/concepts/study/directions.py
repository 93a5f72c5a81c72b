"""The CAVs that one layer's gradients are scored against, and the running totals of that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from explainmetrics.concepts.examples.activations import check_shape
from explainmetrics.concepts.fitting.contrasts import collect_cavs, contrast_sets, fit_contrasts, origin_of
from explainmetrics.core.rows import row_peak, unit_scale
from explainmetrics.functional.tcav import check_features, project, rescale, tally
from explainmetrics.metrics.base import GuardedMetric
from explainmetrics.metrics.per_sample import ONE


class Given:
    """One CAV per concept, fixed by the user."""

    def __init__(self, vectors: Tensor) -> None:
        self._vectors = rescale(vectors)
        self._lengths: Tensor = self._vectors.flatten(1).norm(dim=1)
        self.valid = torch.ones(len(vectors), 1, dtype=torch.bool)
        self.width = 0  # no test, so no mean gradient is needed

    def sensitivities(self, layer: str, gradients: Tensor) -> Tensor:
        check_features(gradients, self._vectors, f"Gradients at layer {layer!r}")
        return project(gradients, self._vectors) / self._lengths.to(gradients)


class Fitted:
    """Many CAVs per concept, fitted on activations that this object takes over."""

    def __init__(
        self, concepts: Mapping[str, Tensor], negatives: Tensor | None, solver: Any, seed: int, runs: int, shuffles: int
    ) -> None:
        self._shape = next(iter(concepts.values())).shape[1:]
        flat = {name: block.flatten(1) for name, block in concepts.items()}
        self.contrasts = contrast_sets(flat, None if negatives is None else negatives.flatten(1))
        self.fits = fit_contrasts(self.contrasts, solver, seed, resamples=runs, shuffles=shuffles)
        self.cavs = collect_cavs(list(concepts), self.fits).to("cpu")
        self.valid = torch.stack([fit.runs[:, 0].isfinite().cpu() & (fit.flaw is None) for fit in self.fits])
        self.width = math.prod(self._shape)
        self._blocks = {id(block): block for contrast in self.contrasts for block in contrast.blocks}
        # The coefficients sum to zero, so centring changes no CAV, and it keeps float32 products accurate.
        origin = origin_of(self.contrasts)
        for block in self._blocks.values():
            block -= origin

    def sensitivities(self, layer: str, gradients: Tensor) -> Tensor:
        """``(B, concepts * runs)``; 0 for a run without a CAV."""
        check_shape(layer, "The data", gradients.shape[1:], "The concept examples", self._shape)
        onto = self.onto_examples(gradients, [fit.dual for fit in self.fits])
        columns = [
            project(examples if fit.dual else gradients, fit.runs)
            for fit, examples in zip(self.fits, onto, strict=True)
        ]
        return torch.cat(columns, dim=1).where(self.valid.flatten().to(gradients.device), 0)

    def onto_examples(self, vectors: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
        """Dot products with each wanted concept's examples and negatives; shared sets are multiplied once."""
        groups = [c.blocks if want else [] for c, want in zip(self.contrasts, wanted, strict=True)]
        needed = {id(block) for group in groups for block in group}
        products = {key: project(vectors, self._blocks[key]) for key in needed}
        return [torch.cat([products[id(b)] for b in group], dim=1) if group else vectors[:, :0] for group in groups]


class Totals(GuardedMetric):
    """Sums over one layer's evaluated samples, per target."""

    counts: Tensor
    sensitivity: Tensor
    direction: Tensor

    def __init__(self, targets: int, directions: Given | Fitted) -> None:
        super().__init__()
        columns = directions.valid.numel()
        self.add_state("counts", torch.zeros(targets, columns + 2, dtype=torch.long), "sum")
        self.add_state("sensitivity", torch.zeros(targets, columns, dtype=torch.float32), "sum")
        self.add_state("direction", torch.zeros(targets, max(1, directions.width), dtype=torch.long), "sum")

    def update(self, layer: str, directions: Given | Fitted, targets: Tensor, gradients: Tensor) -> None:
        """``targets`` is -1 for a sample that does not count."""
        peak = row_peak(gradients)
        scale = unit_scale(peak)[:, None]
        scaled = (gradients.flatten(1) * scale).view(gradients.shape)
        along = directions.sensitivities(layer, scaled).where(peak.isfinite()[:, None], torch.nan)
        targets = targets.to(self.device)
        self.counts += tally(targets, along.to(self.device), len(self.counts))
        counted = ((targets >= 0) & along.isfinite().all(1).to(self.device)).nonzero()[:, 0]
        self.sensitivity.index_add_(0, targets[counted], (along / scale).float().to(self.device)[counted])
        if directions.width:
            unit = torch.nn.functional.normalize(scaled.flatten(1).to(self.device)[counted])
            self.direction.index_add_(0, targets[counted], unit.mul_(ONE).round_().long())

    def compute(self) -> None:
        """The study syncs the states and reads them itself."""
