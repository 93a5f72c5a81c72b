"""One row of a study's report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TCAVRow:
    """The result for one layer, target and concept. A value that could not be measured is NaN.

    Attributes:
        score: The fraction of samples with a positive sensitivity, averaged over the runs' CAVs.
        score_std: Its standard deviation over the runs.
        magnitude: The mean sensitivity along the unit CAVs.
        accuracy: The CAV's balanced accuracy on held-out examples.
        effect: How far the concept's examples lie beyond the negatives along the target's mean gradient,
            in standard deviations.
        p_value: The test's raw p-value.
        p_adjusted: The same after Holm's correction over the report.
        significant: Whether ``p_adjusted`` is at most ``alpha``.
        num_samples: The number of evaluated samples of this target.
        alignment: The cosine between the target's mean unit-length gradient and the difference of the two sets' means.
        specific: Whether the row is significant, and more aligned at level ``alpha`` than a random direction that
            is drawn like the examples' own variation.
        impact: With ``impact=True``, the mean drop in the target's probability when that difference is subtracted.
        impact_low: With ``impact_high``, its ``1 - alpha`` confidence interval, over draws of examples and samples.
        effect_low: With ``effect_high``, the effect's confidence interval at that level, over draws of the examples.
    """

    layer: str
    target: int | str
    concept: str
    score: float
    score_std: float
    magnitude: float
    accuracy: float
    effect: float
    p_value: float
    p_adjusted: float
    significant: bool
    num_samples: int
    alignment: float = math.nan
    specific: bool = False
    impact: float = math.nan
    impact_low: float = math.nan
    impact_high: float = math.nan
    effect_low: float = math.nan
    effect_high: float = math.nan

    def __eq__(self, other: object) -> bool:
        """Compare all fields, treating NaN as equal to NaN."""
        if not isinstance(other, TCAVRow):
            return NotImplemented
        return all(
            a == b or (a != a and b != b) for a, b in zip(vars(self).values(), vars(other).values(), strict=True)
        )

    def __hash__(self) -> int:
        return hash((self.layer, self.target, self.concept))


def group_names(pairs: Sequence[tuple[str, int | str]]) -> list[str]:
    """Return a name for each pair of a layer and a target, without the layer if there is only one."""
    has_layers = len({layer for layer, _ in pairs}) > 1
    return [f"{layer}, " * has_layers + (f"class {x}" if isinstance(x, int) else x) for layer, x in pairs]
