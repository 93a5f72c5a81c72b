"""The result of a study."""

import math
import textwrap
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.presenting import study_sections, study_table
from explainmetrics.concepts.study.printing import findings, format_report
from explainmetrics.concepts.study.row import TCAVRow, group_names
from explainmetrics.core.checks import check_choice, distinct
from explainmetrics.core.documents import Document, from_number, load_document, save_document, to_number
from explainmetrics.core.types import FilePath
from explainmetrics.model.description import Description, DescriptionRow
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.concepts import plot_bars, plot_heatmap
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment, page
from explainmetrics.plots.pictures import Picture
from explainmetrics.plots.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# Limits on the rows that are printed, the bars that are drawn, and a heat map's rows and columns.
_MOST_PRINTED, MOST_BARS, _MOST_CELLS = 100, 40, 40
FORMAT_VERSION, _MAX_LATEX_ROWS = 1, 20
_NON_FLOAT_FIELDS = ("layer", "target", "concept", "significant", "specific", "num_samples")
_BOUNDS = ("effect_low", "effect_high")  # saved separately, since the file format fixes the fields of a row


@dataclass(repr=False)
class TCAVReport:
    """The result of a TCAV study. It prints as a table.

    Attributes:
        rows: A :class:`TCAVRow` per layer, target and concept.
        notes: The cause of each NaN, and anything else that limits the result.
        cavs: By layer, the CAVs fitted on all examples. Checkpoints leave them out.
        facts: What was inferred about the model, as :func:`describe` returns it. Checkpoints leave that out too.
        examples: Thumbnails of each set's first examples, for :meth:`to_html`. Checkpoints leave them out as well.
        history: For a callback's report during or after training, the runs on its DataLoader up to this one.
    """

    rows: list[TCAVRow]
    notes: list[str] = field(default_factory=list)
    cavs: dict[str, CAVs] = field(default_factory=dict, compare=False)
    facts: Description = field(default_factory=Description, compare=False)
    examples: dict[str, list[Picture]] = field(default_factory=dict, compare=False)
    history: TCAVHistory = field(default_factory=TCAVHistory, compare=False)

    def to_dicts(self) -> list[dict[str, str | int | float]]:
        """Return one plain dict per row, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def means(self) -> dict[str, float]:
        """Return a dict of each row's score under the key ``"{layer}/{target}/{concept}"``, for a logger."""
        keys = distinct(f"{row.layer}/{row.target}/{row.concept}" for row in self.rows)
        return {key: row.score for key, row in zip(keys, self.rows, strict=True)}

    def save(self, path: FilePath) -> None:
        """Write the report and its CAVs as JSON. If writing fails, an existing file at ``path`` is left unchanged."""
        contents = {
            "rows": [
                {
                    name: from_number(x) if name not in _NON_FLOAT_FIELDS else x
                    for name, x in vars(row).items()
                    if name not in _BOUNDS
                }
                for row in self.rows
            ],
            "bounds": [{name: from_number(getattr(row, name)) for name in _BOUNDS} for row in self.rows],
            "history": self.history.to_document(),
            "notes": self.notes,
            "cavs": {layer: cavs.to_document() for layer, cavs in self.cavs.items()},
            "facts": self.facts.to_dicts(),
            "examples": {name: [x.to_document() for x in pictures] for name, pictures in self.examples.items()},
        }
        save_document(path, "TCAVReport", FORMAT_VERSION, contents)

    @classmethod
    def load(cls, path: FilePath) -> "TCAVReport":
        """Return the report that :meth:`save` wrote to ``path``."""
        return load_document(path, "TCAVReport", FORMAT_VERSION, cls._from_document)

    @classmethod
    def _from_document(cls, stored: Document) -> "TCAVReport":
        whole = (row | bounds for row, bounds in zip(stored["rows"], stored.get("bounds", repeat({})), strict=False))
        rows: list[Any] = [
            {name: x if name in _NON_FLOAT_FIELDS else to_number(x) for name, x in row.items()} for row in whole
        ]
        return cls(
            [TCAVRow(**row) for row in rows],
            stored["notes"],
            {layer: CAVs.from_document(cavs) for layer, cavs in stored["cavs"].items()},
            Description(DescriptionRow(**fact) for fact in stored["facts"]),
            {name: [Picture.from_document(x) for x in pictures] for name, pictures in stored["examples"].items()},
            TCAVHistory.from_document(stored["history"]) if "history" in stored else TCAVHistory(),
        )

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """Return the source of a LaTeX ``table`` that needs no package.

        Specific scores are bold. A large report shows only its strongest rows.
        """
        return latex_table(self._table(_MAX_LATEX_ROWS), caption, label)

    def to_html(self, path: FilePath | None = None, *, title: str = "Concepts that the model relies on") -> str:
        """Return a self-contained HTML page with examples of each concept, and write it to ``path`` if given."""
        return page(title, self._sections(), path)

    def _repr_html_(self) -> str:
        return fragment(self._sections())

    def _table(self, most: int) -> Table:
        return study_table(self.rows if len(self.rows) <= most else self.strongest(most), len(self.rows))

    def _sections(self) -> list[Section]:
        chart = self.history.chart() if len(self.history) > 1 else None
        sections = study_sections(findings(self.rows), self._table(_MOST_PRINTED), chart, self.examples)
        return [*sections, *self.facts.sections(self.notes)]

    def strongest(self, count: int) -> list[TCAVRow]:
        """Return a list of the ``count`` strongest rows.

        Specific rows come first, then significant ones, then the rest. Each group is sorted by absolute alignment.
        """
        return sorted(self.rows, key=_strength, reverse=True)[:count]

    def __repr__(self) -> str:
        shown = self.rows if len(self.rows) <= _MOST_PRINTED else self.strongest(_MOST_PRINTED // 2)
        headline = [textwrap.fill(line, 80, subsequent_indent="  ") for line in self.facts.headline]
        return "\n".join([*headline, format_report(shown, self.rows, self.notes)])

    def plot(self, kind: Literal["bars", "heatmap"] = "bars", ax: "Axes | None" = None) -> Plot:
        """Plot the scores as bars with error bars, or as a class by concept heat map. Return the figure and axes.

        A large report shows only its strongest rows.

        Scores that are not significant are grey, and those that are significant but not specific are hatched.
        """
        check_choice("kind", kind, ("bars", "heatmap"))
        rows = self._for_heatmap() if kind == "heatmap" else self.rows
        if kind == "bars" and len(rows) > MOST_BARS:
            rows = self.strongest(MOST_BARS)
        scores, spread = np.array([[row.score, row.score_std] for row in rows]).T
        chance = np.array([not row.significant and not math.isnan(row.p_adjusted) for row in rows])
        general = np.array([row.significant and not row.specific and not math.isnan(row.alignment) for row in rows])
        groups = group_names([(row.layer, row.target) for row in rows])
        if kind == "bars":
            several = len({(row.layer, row.target) for row in self.rows}) > 1
            names = [f"{g}: {row.concept}" if several else row.concept for g, row in zip(groups, rows, strict=True)]
            return plot_bars(scores, names, spread, chance, general, ax)
        # Layers with fixed CAVs may each have other concepts.
        lines, concepts = list(dict.fromkeys(groups)), list(dict.fromkeys(row.concept for row in rows))
        cells = [lines.index(group) for group in groups], [concepts.index(row.concept) for row in rows]
        grid = np.full((len(lines), len(concepts)), np.nan)
        grey, hatched = np.zeros((2, *grid.shape), bool)
        grid[cells], grey[cells], hatched[cells] = scores, chance, general
        return plot_heatmap(grid, lines, concepts, grey, hatched, ax)

    def _for_heatmap(self) -> list[TCAVRow]:
        """Return the rows of the strongest targets and concepts, as many as fit in a heat map."""
        ranked = self.strongest(len(self.rows))
        targets = set(list(dict.fromkeys((row.layer, row.target) for row in ranked))[:_MOST_CELLS])
        concepts = set(list(dict.fromkeys(row.concept for row in ranked))[:_MOST_CELLS])
        return [row for row in self.rows if (row.layer, row.target) in targets and row.concept in concepts]


def _strength(row: TCAVRow) -> tuple[bool, bool, float]:
    """Return the sort key of :meth:`TCAVReport.strongest`."""
    measures = row.alignment, row.score - 0.5  # fixed CAVs have only the second
    size = next((abs(x) for x in measures if not math.isnan(x)), -1.0)
    return row.specific, row.significant, size
