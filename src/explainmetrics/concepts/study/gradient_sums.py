"""The running sums that a TCAV study accumulates over the evaluated samples."""

import torch
from torch import Tensor

from explainmetrics.concepts.study.directions import Directions, FittedDirections
from explainmetrics.core.rows import row_peak, unit_scale
from explainmetrics.functional.tcav import SignCounts
from explainmetrics.metrics.tcav import SignCounter

DIRECTION_UNIT = 2**32  # the fixed-point scale of unit gradients; integer sums do not depend on the order


class GradientSums(SignCounter):
    """Sums over one layer's gradients, per target.

    Attributes:
        num_moving: The number of scored samples whose gradient is not zero.
        sensitivity: The sum of the sensitivities along each CAV.
        direction: The sum of the gradients at unit length, in fixed point.
        falls: With ``impact``, the sum of the drops in output when each concept is subtracted, and of their squares.
        slopes: The sum of those drops' gradients, projected on each concept's examples and negatives in turn.
    """

    num_moving: Tensor
    sensitivity: Tensor
    direction: Tensor
    falls: Tensor
    slopes: Tensor

    def __init__(self, targets: int, directions: Directions, *, impact: bool) -> None:
        super().__init__()
        columns = directions.valid.numel()
        self._add_counts(targets, columns)
        self.add_state("num_moving", torch.zeros(targets, dtype=torch.long), "sum")
        self.add_state("sensitivity", torch.zeros(targets, columns, dtype=torch.float64), "sum")
        if impact and isinstance(directions, FittedDirections):
            self.add_state("falls", torch.zeros(targets, len(directions.valid), 2, dtype=torch.float64), "sum")
            self.add_state("slopes", torch.zeros(targets, directions.spans[-1].stop, dtype=torch.float32), "sum")
        self.add_state("direction", torch.zeros(targets, max(1, directions.width), dtype=torch.long), "sum")

    def update(self, layer: str, directions: Directions, targets: Tensor, gradients: Tensor) -> None:
        """Add a batch's pooled gradients to the sums. ``targets`` is -1 for a sample that does not count."""
        peak = row_peak(gradients)
        scale = unit_scale(peak)[:, None]
        scaled = gradients.flatten(1) * scale
        sensitivities = directions.sensitivities(layer, scaled.view(gradients.shape)).where(
            peak.isfinite()[:, None], torch.nan
        )
        self._count(SignCounts.of(targets, sensitivities, len(self.num_scored)))
        # The other samples add zeros, since boolean indexing would synchronise with the device.
        counted = (targets >= 0) & sensitivities.isfinite().all(1)
        rows = targets.clamp(min=0).to(self.device)
        self.num_moving.index_add_(0, rows, (counted & (peak > 0)).to(self.device).long())
        self.sensitivity.index_add_(
            0, rows, (sensitivities / scale).where(counted[:, None], 0).to(self.device).double()
        )
        if directions.width:
            unit = torch.nn.functional.normalize(scaled).masked_fill_(~counted[:, None], 0).to(self.device)
            self.direction.index_add_(0, rows, unit.mul_(DIRECTION_UNIT).round_().long())

    def add_falls(
        self, directions: FittedDirections, concept: int, targets: Tensor, falls: Tensor, slopes: Tensor
    ) -> None:
        """Add a batch's drops in output for one concept, and their gradients, to the sums for ``impact``."""
        ((_, projections),) = directions.project_onto_examples(slopes, [concept])
        rows, counted = targets.clamp(min=0).to(self.device), (targets >= 0).to(self.device)[:, None]
        falls = falls.to(self.device).double()
        for state, values in (
            (self.falls[:, concept], torch.stack([falls, falls.square()], dim=1)),
            (self.slopes[:, directions.spans[concept]], projections.to(self.slopes)),
        ):
            state.index_add_(0, rows, values.nan_to_num(0, 0, 0).where(counted, 0))

    def compute(self) -> None:
        """Do nothing: the evaluator syncs the states and reads them itself."""
