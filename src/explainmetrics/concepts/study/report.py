"""The result of a study."""

import math
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.study.history import TCAVHistory
from explainmetrics.concepts.study.presenting import study_sections, study_table
from explainmetrics.concepts.study.printing import findings, print_rows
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


_MOST_PRINTED, MOST_BARS, _MOST_CELLS = 100, 40, 40  # rows; rows; and a heat map's rows and columns
FORMAT_VERSION, _MOST_TYPESET = 1, 20
_NAMES = ("layer", "target", "concept", "significant", "specific", "num_samples")  # the fields that are no floats
_BOUNDS = ("effect_low", "effect_high")  # they stand beside the rows, whose fields the format fixes


@dataclass(repr=False)
class TCAVReport:
    """What a study found. It prints as a table.

    Attributes:
        rows: A :class:`TCAVRow` per layer, target and concept.
        notes: The cause of each NaN, and anything else that limits the result.
        cavs: By layer, the CAVs fitted on all examples. Checkpoints leave them out.
        facts: What was concluded about the model, as :func:`describe` gives it. Checkpoints leave that out too.
        examples: For its page, small pictures of each set's first examples, which checkpoints leave out as well.
        history: If a callback has made it during or after a training, the runs on its loader up to this one.
    """

    rows: list[TCAVRow]
    notes: list[str] = field(default_factory=list)
    cavs: dict[str, CAVs] = field(default_factory=dict, compare=False)
    facts: Description = field(default_factory=Description, compare=False)
    examples: dict[str, list[Picture]] = field(default_factory=dict, compare=False)
    history: TCAVHistory = field(default_factory=TCAVHistory, compare=False)

    def to_dicts(self) -> list[dict[str, str | int | float]]:
        """The rows as plain dicts, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [dict(vars(row)) for row in self.rows]

    def means(self) -> dict[str, float]:
        """Each score under ``"{layer}/{target}/{concept}"``, for a logger."""
        keys = distinct(f"{row.layer}/{row.target}/{row.concept}" for row in self.rows)
        return {key: row.score for key, row in zip(keys, self.rows, strict=True)}

    def save(self, path: FilePath) -> None:
        """Write it all as JSON, with its CAVs. If that fails, a file that was at the path stays as it was."""
        contents = {
            "rows": [
                {
                    name: from_number(x) if name not in _NAMES else x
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
        """Read what :meth:`save` wrote."""
        return load_document(path, "TCAVReport", FORMAT_VERSION, cls._from_document)

    @classmethod
    def _from_document(cls, stored: Document) -> "TCAVReport":
        whole = (row | bounds for row, bounds in zip(stored["rows"], stored.get("bounds", repeat({})), strict=False))
        rows: list[Any] = [{name: x if name in _NAMES else to_number(x) for name, x in row.items()} for row in whole]
        return cls(
            [TCAVRow(**row) for row in rows],
            stored["notes"],
            {layer: CAVs.from_document(cavs) for layer, cavs in stored["cavs"].items()},
            Description(DescriptionRow(**fact) for fact in stored["facts"]),
            {name: [Picture.from_document(x) for x in pictures] for name, pictures in stored["examples"].items()},
            TCAVHistory.from_document(stored["history"]) if "history" in stored else TCAVHistory(),
        )

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """A ``table`` that needs no package, with specific scores in bold. A large report shows its strongest rows."""
        return latex_table(self._table(_MOST_TYPESET), caption, label)

    def to_html(self, path: FilePath | None = None, *, title: str = "Concepts that the model relies on") -> str:
        """One page that needs no other file, with examples of each concept. It is also written to ``path``."""
        return page(title, self._sections(), path)

    def _repr_html_(self) -> str:
        return fragment(self._sections())

    def _table(self, most: int) -> Table:
        return study_table(self.rows if len(self.rows) <= most else self.strongest(most), len(self.rows))

    def _sections(self) -> list[Section]:
        chart = self.history.chart() if len(self.history) > 1 else None
        own = study_sections(findings(self.rows), self._table(_MOST_PRINTED), chart, self.examples)
        return [*own, *self.facts.sections(self.notes)]

    def strongest(self, count: int) -> list[TCAVRow]:
        """The specific rows, then the significant ones, then the others, each by the size of their alignment."""
        return sorted(self.rows, key=_strength, reverse=True)[:count]

    def __repr__(self) -> str:
        shown = self.rows if len(self.rows) <= _MOST_PRINTED else self.strongest(_MOST_PRINTED // 2)
        return print_rows(shown, self.rows, self.notes)

    def plot(self, kind: Literal["bars", "heatmap"] = "bars", ax: "Axes | None" = None) -> Plot:
        """Bars with their spread, or a class by concept heat map. A large report shows its strongest rows.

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
        """The rows of those targets and concepts that have the strongest rows."""
        ranked = self.strongest(len(self.rows))
        targets = set(list(dict.fromkeys((row.layer, row.target) for row in ranked))[:_MOST_CELLS])
        concepts = set(list(dict.fromkeys(row.concept for row in ranked))[:_MOST_CELLS])
        return [row for row in self.rows if (row.layer, row.target) in targets and row.concept in concepts]


def _strength(row: TCAVRow) -> tuple[bool, bool, float]:
    measures = row.alignment, row.score - 0.5  # fixed CAVs have only the second
    size = next((abs(x) for x in measures if not math.isnan(x)), -1.0)
    return row.specific, row.significant, size
