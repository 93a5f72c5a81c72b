"""Which sets of examples each concept is made of, and which it is set against."""

import os
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

import numpy as np
from torch import Tensor

from explainmetrics.concepts.concept import Concept, LabelledConcept, numbered
from explainmetrics.concepts.examples.duplicates import find_sources
from explainmetrics.concepts.examples.images import Transform, concept_folders
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.concepts.fitting.fit import check_has_others, concept_names
from explainmetrics.concepts.fitting.sampling import Ids, Sampling
from explainmetrics.core.types import Examples, FilePath

# The mapping comes first, since LightningCLI would make a path of anything.
Concepts = Mapping[str, Examples | Concept] | FilePath


class Member(NamedTuple):
    """One set's part in a comparison: its number, and the sources of its examples if the user gave them."""

    number: int
    groups: list[object] | None


class Comparison(NamedTuple):
    """A concept's own set and then its negatives, or the one set of a table."""

    name: str
    members: list[Member]
    labelled: LabelledConcept | None = None


class ConceptSets:
    """Every set that a study runs through its model, once each, and the comparisons that are made of them."""

    def __init__(
        self, concepts: Concepts, negatives: Examples | Concept | None, batch_size: int, transform: Transform | None
    ) -> None:
        given = concept_folders(concepts) if isinstance(concepts, str | os.PathLike) else concepts
        self.names = concept_names(given)
        self.sets: list[ExampleSet] = []
        self._batch_size, self._transform = batch_size, transform
        self._shared: list[tuple[object, int]] = []
        items = dict(zip(self.names, map(_as_concept, given.values()), strict=True))
        own = {
            name: self._member(f"Concept {name!r}", item, shared=isinstance(item, LabelledConcept))
            for name, item in items.items()
        }
        self.comparisons = []
        for name, item in items.items():
            if isinstance(item, LabelledConcept):
                check_size(f"Concept {name!r}", int((item.sides > 0).sum()))
                check_size(f"The set without concept {name!r}", int((item.sides < 0).sum()))
                others = []
            elif item.negatives is not None:
                others = [self._member(f"The negatives of {name!r}", _as_concept(item.negatives), shared=True)]
            elif negatives is not None:
                others = [self._member("`negatives`", _as_concept(negatives), shared=True)]
            else:  # sorted, so that the order in which concepts are listed changes nothing
                others = [own[x] for x in sorted(own) if x != name and not isinstance(items[x], LabelledConcept)]
                check_has_others(len(others))
            labelled = item if isinstance(item, LabelledConcept) else None
            self.comparisons.append(Comparison(name, [own[name], *others], labelled))
        for comparison in self.comparisons:
            self._check_lengths(comparison, [examples.size for examples in self.sets])

    def samplings(self, blocks: Sequence[Tensor]) -> list[Sampling]:
        """For each comparison, given each set's ``(n, d)`` activations at one layer."""
        found: dict[tuple[int, bytes], Ids] = {}  # by set and strata, which many comparisons share
        return [self._sampling(comparison, blocks, found) for comparison in self.comparisons]

    def _sampling(
        self, comparison: Comparison, blocks: Sequence[Tensor], found: dict[tuple[int, bytes], Ids]
    ) -> Sampling:
        sizes = [len(block) for block in blocks]
        self._check_lengths(comparison, sizes)
        strata = None if comparison.labelled is None else comparison.labelled.strata
        keys: list[object] = []
        for number, groups in comparison.members:
            if groups is not None:
                keys += [("given", group) for group in groups]
                continue
            search = number, b"" if strata is None else strata.tobytes()
            if search not in found:
                found[search] = find_sources(blocks[number], strata)
            keys += [(number, source) for source in found[search].tolist()]
        if comparison.labelled is not None:
            return Sampling(comparison.labelled.sides, numbered(keys), comparison.labelled.strata)
        positive = np.arange(len(keys)) < sizes[comparison.members[0].number]
        return Sampling.independent(positive)._replace(groups=numbered(keys))

    def _check_lengths(self, comparison: Comparison, sizes: Sequence[int | None]) -> None:
        for number, groups in comparison.members:
            table = None if comparison.labelled is None else comparison.labelled.sides
            described: dict[str, Sized | None] = {"`groups`": groups, "its `table`": table}
            for what, rows in described.items():
                if rows is not None and sizes[number] not in (None, len(rows)):
                    raise ValueError(
                        f"{self.sets[number].what} has {sizes[number]} examples, and {what} has {len(rows)} rows: "
                        "give one each."
                    )

    def _member(self, what: str, item: Concept, *, shared: bool) -> Member:
        known = [number for examples, number in self._shared if shared and examples is item.examples]
        if known:
            return Member(known[0], item.groups)
        what = "The table's `inputs`" if isinstance(item, LabelledConcept) else what
        self.sets.append(ExampleSet(what, item.examples, self._batch_size, self._transform))
        if shared:
            self._shared.append((item.examples, len(self.sets) - 1))
        return Member(len(self.sets) - 1, item.groups)


def _as_concept(given: Examples | Concept) -> Concept:
    return given if isinstance(given, Concept) else Concept(given)
