"""Which examples each concept is made of and set against, and which of them share a source."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from copy import copy
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.concepts.concept import Concept, LabelledConcept
from explainmetrics.concepts.examples.images import Transform, concept_folders
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.concepts.fitting.fit import check_has_others, concept_names
from explainmetrics.concepts.fitting.matrix import ExampleMatrix
from explainmetrics.concepts.fitting.sampling import ExampleIndices, Sampling
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Examples, FilePath
from explainmetrics.data.keys import numbered

# The mapping comes first, since LightningCLI would make a path of anything.
Concepts = TypeAliasType("Concepts", Mapping[str, Examples | Concept] | FilePath)
_NEAR = 0.3  # of the set's median distance
_BEYOND, _FEW_MORE = 1.5, 1.4  # even along a line, 1.5 times the distance takes in 1.5 times the pairs
_COMPARED_AT_ONCE = 1024


class Member(NamedTuple):
    """One set's part in a comparison: its number, and the sources of its examples if the user gave them."""

    number: int
    groups: list[object] | None


class Comparison(NamedTuple):
    """A concept's own set and then its negatives, or the one set of a table."""

    name: str
    members: list[Member]
    sides: ExampleIndices | None = None
    within: list[object] | None = None

    def joined(self, others: Sequence["Comparison"]) -> "Comparison":
        """With the groups and the table's rows of further ranks' shares."""
        shares = [self, *others]
        members = [
            x._replace(groups=None if x.groups is None else [group for y in same for group in y.groups or ()])
            for x, same in zip(self.members, zip(*(share.members for share in shares), strict=True), strict=True)
        ]
        if self.sides is None:
            return self._replace(members=members)
        sides = np.concatenate([cast(ExampleIndices, share.sides) for share in shares])
        return Comparison(self.name, members, sides, [key for share in shares for key in share.within or ()])


class ConceptSets:
    """Every set that a study runs through its model, once each, and the comparisons that are made of them."""

    def __init__(
        self,
        concepts: Concepts,
        negatives: Examples | Concept | None,
        batch_size: int,
        transform: Transform | None,
        *,
        sharded: bool = False,
    ) -> None:
        given = concept_folders(concepts) if isinstance(concepts, str | os.PathLike) else concepts
        self.names = concept_names(given)
        self.sets: list[ExampleSet] = []
        self._batch_size, self._transform, self._sharded = batch_size, transform, sharded
        self._shared: list[tuple[object, int]] = []
        items = dict(zip(self.names, map(_as_concept, given.values()), strict=True))
        own = {
            name: self._member(f"Concept {name!r}", item, shared=isinstance(item, LabelledConcept))
            for name, item in items.items()
        }
        self.comparisons = []
        for name, item in items.items():
            if isinstance(item, LabelledConcept):
                check_size(f"Concept {name!r}", int((item.sides > 0).sum()), is_share=sharded)
                check_size(f"The set without concept {name!r}", int((item.sides < 0).sum()), is_share=sharded)
                others = []
            elif item.negatives is not None:
                others = [self._member(f"The negatives of {name!r}", _as_concept(item.negatives), shared=True)]
            elif negatives is not None:
                others = [self._member("`negatives`", _as_concept(negatives), shared=True)]
            else:  # sorted, so that the order in which concepts are listed changes nothing
                others = [own[x] for x in sorted(own) if x != name and not isinstance(items[x], LabelledConcept)]
                check_has_others(len(others))
            table = (item.sides, item.within) if isinstance(item, LabelledConcept) else (None, None)
            self.comparisons.append(Comparison(name, [own[name], *others], *table))
        for comparison in self.comparisons:
            self._check_lengths(comparison, [examples.size for examples in self.sets])

    def of_all_ranks(self, runtime: Runtime) -> "ConceptSets":
        """With the comparisons of the whole sets, in the ranks' order. All ranks must call this."""
        names, everyones = zip(*runtime.gather((self.names, self.comparisons if self._sharded else [])), strict=True)
        if any(theirs != self.names for theirs in names):
            raise ValueError("The ranks have different concepts. Give each rank the same names, in the same order.")
        whole = copy(self)
        if self._sharded:
            whole.comparisons = [first.joined(rest) for first, *rest in zip(*everyones, strict=True)]
        return whole

    def samplings(self, blocks: Sequence[Tensor]) -> list[Sampling]:
        """For each comparison, given each set's ``(n, d)`` activations at one layer."""
        found: dict[tuple[int, bytes], ExampleIndices] = {}  # by set and strata, which many comparisons share
        return [self._sampling(comparison, blocks, found) for comparison in self.comparisons]

    def _sampling(
        self, comparison: Comparison, blocks: Sequence[Tensor], found: dict[tuple[int, bytes], ExampleIndices]
    ) -> Sampling:
        sizes = [len(block) for block in blocks]
        self._check_lengths(comparison, sizes)
        strata = None if comparison.within is None else numbered(comparison.within)
        keys: list[object] = []
        for number, groups in comparison.members:
            if groups is not None:
                keys += [("given", group) for group in groups]
                continue
            search = number, b"" if strata is None else strata.tobytes()
            if search not in found:
                found[search] = find_sources(blocks[number], strata)
            keys += [(number, source) for source in found[search].tolist()]
        if comparison.sides is not None and strata is not None:
            return Sampling(comparison.sides, numbered(keys), strata)
        positive = np.arange(len(keys)) < sizes[comparison.members[0].number]
        return Sampling.independent(positive)._replace(groups=numbered(keys))

    def _check_lengths(self, comparison: Comparison, sizes: Sequence[int | None]) -> None:
        for number, groups in comparison.members:
            described: dict[str, Sized | None] = {"`groups`": groups, "its `table`": comparison.sides}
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
        self.sets.append(ExampleSet(what, item.examples, self._batch_size, self._transform, is_share=self._sharded))
        if shared:
            self._shared.append((item.examples, len(self.sets) - 1))
        return Member(len(self.sets) - 1, item.groups)


def _as_concept(given: Examples | Concept) -> Concept:
    return given if isinstance(given, Concept) else Concept(given)


def find_sources(activations: Tensor, strata: ExampleIndices | None = None) -> ExampleIndices:
    """A number for each of ``(n, d)`` examples, the same for those that average linkage joins at a short distance.

    Each stratum is searched on its own, or its examples, being alike, would pass for copies.
    """
    sources = np.arange(len(activations))
    if not activations.sum().isfinite():
        return sources
    generator = np.random.default_rng(0)
    strata = np.zeros_like(sources) if strata is None else strata
    for stratum in np.flatnonzero(np.bincount(strata) > 1):
        members = np.flatnonzero(strata == stratum)
        is_small = len(members) <= _COMPARED_AT_ONCE
        sample = _distances(activations, members if is_small else generator.choice(members, _COMPARED_AT_ONCE, False))
        near = _near(sample)
        for rows in _neighbourhoods(activations, members, generator):
            distances = sample if is_small else _distances(activations, rows)
            if distances.min() <= near:
                clusters = hierarchy.fcluster(hierarchy.linkage(distances, "average"), near, "distance")
                _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
                sources[rows] = rows[first][inverse]
    return sources


def _near(distances: NDArray[np.float64]) -> float:
    """The largest short distance that has far more pairs below it than just beyond it.

    With few features, independent examples also lie close, but their pairs only grow in number with the distance.
    """
    for near in _NEAR * np.median(distances) / _BEYOND ** np.arange(16):
        if (distances <= _BEYOND * near).sum() <= _FEW_MORE * (distances <= near).sum():
            return float(near)
    return 0.0


def _neighbourhoods(
    activations: Tensor, rows: ExampleIndices, generator: np.random.Generator
) -> Iterator[ExampleIndices]:
    """Halve a large set again and again, so that the time stays about linear. Few close pairs are parted."""
    if len(rows) <= _COMPARED_AT_ONCE:
        yield np.sort(rows)
        return
    one, other = activations[generator.choice(rows, 2, replace=False).tolist()]
    pieces = torch.from_numpy(rows).split(max(1, 2**22 // activations.shape[1]))
    along = torch.cat([activations[piece] @ (one - other) for piece in pieces]).numpy(force=True)
    order = along.argsort(kind="stable")
    middle = np.arange(len(rows) // 3, 2 * len(rows) // 3)
    cut = middle[np.diff(along[order])[middle].argmax()] + 1  # at the widest gap
    for half in (order[:cut], order[cut:]):
        yield from _neighbourhoods(activations, rows[half], generator)


def _distances(activations: Tensor, rows: ExampleIndices) -> NDArray[np.float64]:
    chosen = activations if len(rows) == len(activations) else activations[torch.from_numpy(rows)]
    gram = ExampleMatrix([chosen], [0], chosen[0]).gram({}).numpy(force=True)
    squares = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    squares[squares < 1e-10 * squares.max()] = 0  # the same example in another batch differs by rounding
    return np.sqrt(squareform(squares, checks=False))  # type: ignore[no-any-return]
