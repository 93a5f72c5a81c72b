"""The result of a study."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.core.checks import check_choice
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.concepts import plot_bars, plot_heatmap

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class TCAVRow:
    """One layer, target and concept. A figure that could not be measured is NaN.

    Attributes:
        score: The share of samples with a positive sensitivity, averaged over the runs' CAVs.
        score_std: Its standard deviation over the runs.
        magnitude: The mean sensitivity along the unit CAVs.
        accuracy: The CAV's balanced accuracy on held-out examples.
        effect: How far the concept's examples lie beyond the negatives along the target's mean gradient,
            in standard deviations.
        p_value: The test's raw p-value.
        p_adjusted: The same after Holm's correction over the report.
        significant: Whether ``p_adjusted`` is at most ``alpha``.
        num_samples: The evaluated samples of this target.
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


_FORMATS = {
    "score": ".3f",
    "score_std": ".3f",
    "magnitude": "+.3g",
    "accuracy": ".2f",
    "effect": "+.2f",
    "p_adjusted": ".2g",
    "num_samples": "d",
}


@dataclass(repr=False)
class TCAVReport:
    """What a study found. It prints as a table.

    Attributes:
        rows: A :class:`TCAVRow` per layer, target and concept.
        notes: The cause of each NaN, and anything else that limits the result.
        cavs: By layer, the CAVs fitted on all examples. Checkpoints leave them out.
    """

    rows: list[TCAVRow]
    notes: list[str] = field(default_factory=list)
    cavs: dict[str, CAVs] = field(default_factory=dict, compare=False)

    def to_dicts(self) -> list[dict[str, str | int | float]]:
        """The rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [asdict(row) for row in self.rows]

    def __repr__(self) -> str:
        table = [["layer", "target", "concept", *_FORMATS, "significant"]]
        for row in self.rows:
            numbers = [(getattr(row, name), spec) for name, spec in _FORMATS.items()]
            verdict = "-" if math.isnan(row.p_adjusted) else "yes" if row.significant else "no"
            cells = ["-" if math.isnan(value) else format(value, spec) for value, spec in numbers]
            table.append([row.layer, str(row.target), row.concept, *cells, verdict])
        widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
        lines = []
        for cells in table:
            gaps = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join(c + g if i < 3 else g + c for i, (c, g) in enumerate(zip(cells, gaps, strict=True))))
        return "\n".join([lines[0], "-" * _width(lines[0]), *lines[1:], *(f"Note: {note}" for note in self.notes)])

    def plot(self, kind: Literal["bars", "heatmap"] = "bars", ax: "Axes | None" = None) -> Plot:
        """Bars with their spread, or a class by concept heat map. Non-significant scores are grey."""
        check_choice("kind", kind, ("bars", "heatmap"))
        scores, spread = np.array([[row.score, row.score_std] for row in self.rows]).T
        chance = np.array([not row.significant and not math.isnan(row.p_adjusted) for row in self.rows])
        groups = _group_names(self.rows)
        if kind == "bars":
            several = len({(row.layer, row.target) for row in self.rows}) > 1
            names = [
                f"{g}: {row.concept}" if several else row.concept for g, row in zip(groups, self.rows, strict=True)
            ]
            return plot_bars(scores, names, spread, chance, ax)
        # Layers with fixed CAVs may each have other concepts.
        lines, concepts = list(dict.fromkeys(groups)), list(dict.fromkeys(row.concept for row in self.rows))
        cells = [lines.index(group) for group in groups], [concepts.index(row.concept) for row in self.rows]
        grid, grey = np.full((len(lines), len(concepts)), np.nan), np.zeros((len(lines), len(concepts)), bool)
        grid[cells], grey[cells] = scores, chance
        return plot_heatmap(grid, lines, concepts, grey, ax)


def _group_names(rows: Sequence[TCAVRow]) -> list[str]:
    layers = len({row.layer for row in rows}) > 1
    targets = [f"class {row.target}" if isinstance(row.target, int) else row.target for row in rows]
    return [f"{row.layer}, {target}" if layers else target for row, target in zip(rows, targets, strict=True)]


def _width(text: str) -> int:
    """Terminal columns: East Asian letters take two, and accents none."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
