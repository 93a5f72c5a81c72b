"""The result of ``discover_concepts``."""

from dataclasses import dataclass

from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.discovery.factorisation import Factors
from explainmetrics.concepts.discovery.positions import LayerReader
from explainmetrics.concepts.discovery.sightings import Tokenizer, find_sightings
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.tables import format_table
from explainmetrics.core.types import Data, FilePath, Inputs
from explainmetrics.plots.gallery import Gallery, Sighting, plot_gallery
from explainmetrics.plots.latex import latex_table
from explainmetrics.plots.pages import Section, fragment, page
from explainmetrics.plots.tables import Cell, Table, number, number_format

_STABLE_FROM, _SHOWN = 0.9, 3


@dataclass(frozen=True, eq=False, repr=False)
class DiscoveredConcepts:
    """What :func:`discover_concepts` found, most important first. It prints as a table, and its tensors are on the CPU.

    Attributes:
        cavs: A pooled CAV per concept, to save or to score. They have no ``accuracy``.
        importance: ``(n_concepts,)``, what each concept adds to the target's output per sample, to first order.
        stability: ``(n_concepts,)``, the cosine similarity to the best match when refitted on half of the data. It is
            the lower value of the two halves.
        explained: The share of the activations' variance that the concepts reconstruct.
        num_samples: The number of the target's samples.
    """

    cavs: CAVs
    importance: Tensor
    stability: Tensor
    explained: float
    num_samples: int
    _factors: Factors
    _reader: LayerReader
    _target: TargetClasses
    _data: Data

    @property
    def stable(self) -> Tensor:
        """``(n_concepts,)``, true where the stability is at least 0.9. The rest may not recur on other samples."""
        return self.stability >= _STABLE_FROM

    def maps(self, inputs: Inputs) -> Tensor:
        """Return each concept's amount at each position, as ``(B, n_concepts, *positions)``. Padding is 0."""
        return self._reader.maps_of_inputs(inputs, self._factors.amounts)

    def plot(
        self,
        data: Data | None = None,
        *,
        count: int | None = None,
        tokenizer: Tokenizer | None = None,
        max_samples: int = 500,
    ) -> Gallery:
        """Draw a row per concept: the crops or words that show it most, and its map over one sample.

        Args:
            data: The samples to search, by default those of the discovery. This runs the model on them.
            count: Draw only the first concepts.
            tokenizer: A Hugging Face tokenizer, which turns ids into words.
            max_samples: Search about this many samples of the target.

        Returns:
            The figure and a grid of axes.
        """
        sightings = self._sightings(data, tokenizer, max_samples)
        figures = zip(self.cavs.names, self.importance.tolist(), self.stable.tolist(), strict=True)
        titles = [f"{name}\nimportance {x:+.2g}" + ("" if stable else "\nunstable") for name, x, stable in figures]
        return plot_gallery(titles[:count], sightings[:count])

    def to_latex(self, *, caption: str | None = None, label: str | None = None) -> str:
        """Return the concepts as a LaTeX ``table`` that needs no extra package."""
        return latex_table(self._table(), caption, label)

    def to_html(
        self,
        path: FilePath | None = None,
        *,
        data: Data | None = None,
        tokenizer: Tokenizer | None = None,
        max_samples: int = 500,
        title: str = "Concepts found in the model",
    ) -> str:
        """Return a self-contained HTML page, and write it to ``path`` if one is given.

        It shows the samples that activate each concept most. :meth:`plot` describes how they are searched.
        """
        pairs = zip(self.cavs.names, self._sightings(data, tokenizer, max_samples), strict=True)
        galleries = [
            (
                name + " (other samples may not give it)" * (not is_stable),
                {"": [("", x.picture()) for x in sightings[:_SHOWN]]},
            )
            for (name, sightings), is_stable in zip(pairs, self.stable.tolist(), strict=True)
        ]
        text = (
            "These patterns recur in the samples, and the most important comes first. Orange marks where each one is."
        )
        return page(
            title,
            [Section("Concepts", [text], galleries=galleries), Section("The numbers", tables=[self._table()])],
            path,
        )

    def _repr_html_(self) -> str:
        """Return the table without examples, since displaying a value in a notebook should not run the model."""
        return fragment([Section("Concepts", tables=[self._table()])])

    def _sightings(self, data: Data | None, tokenizer: Tokenizer | None, max_samples: int) -> list[list[Sighting]]:
        data = self._data if data is None else data
        return find_sightings(self._reader, self._factors.amounts, data, self._target, tokenizer, max_samples)

    def _table(self) -> Table:
        spec = number_format(self.importance.tolist())
        columns = self.cavs.names, self.importance.tolist(), self.stability.tolist(), self.stable.tolist()
        rows = [
            [Cell(name), Cell(number(importance, spec)), Cell(number(stability, ".2f"), mark="" if is_stable else "†")]
            for name, importance, stability, is_stable in zip(*columns, strict=True)
        ]
        caption = (
            f"Patterns that recur in {self.num_samples:,} samples at layer {self.cavs.layer}, where they explain "
            f"{self.explained:.0%} of the variance. Importance is what a concept adds to the model's output. "
            "Stability says how alike it is when found in half of the samples, and † marks one that other samples "
            "may not give."
        )
        return Table([Cell("Concept"), Cell("Importance"), Cell("Stability")], rows, caption)

    def __repr__(self) -> str:
        table = [["concept", "importance", "stability", ""]]
        columns = self.cavs.names, self.importance.tolist(), self.stability.tolist(), self.stable.tolist()
        for name, importance, stability, is_stable in zip(*columns, strict=True):
            table.append([name, f"{importance:+#.3g}", f"{stability:.2f}", "" if is_stable else "unstable"])
        summary = (
            f"They explain {self.explained:.0%} of the variance at {self.cavs.layer!r} in {self.num_samples} samples."
        )
        return "\n".join([*(line.rstrip() for line in format_table(table, text_columns=1)), summary])
