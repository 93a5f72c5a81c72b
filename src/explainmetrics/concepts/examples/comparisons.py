"""Each concept's examples and negatives, and which of them share a source (a user's group, or near-duplicates)."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from explainmetrics.concepts.concept import Concept, LabelledConcept
from explainmetrics.concepts.examples.collator_state import keeping_collator, keeping_counters
from explainmetrics.concepts.examples.images import Transform, concept_folders
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.examples.sources import find_sources
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.concepts.fitting.fit import check_has_other_concepts, concept_names
from explainmetrics.concepts.fitting.sampling import ExampleIndices, Sampling
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Examples, FilePath
from explainmetrics.data.keys import numbered
from explainmetrics.data.loading.order import keeping_order
from explainmetrics.data.loading.own_generators import OwnGenerators

# The mapping comes first, since LightningCLI would make a path of anything.
Concepts = Mapping[str, Examples | Concept] | FilePath
_OWN_SOURCE = object()  # keeps our groups apart from the user's


class Member(NamedTuple):
    """One set in a comparison: its index in ``ConceptSets.sets``, and its examples' groups if the user gave them."""

    number: int
    groups: list[object] | None


class Comparison(NamedTuple):
    """The sets that one CAV is fitted on: a concept's examples and then its negatives.

    A concept from a table of labels has a single set, with each example's label in ``sides`` and its stratum in
    ``within``.
    """

    name: str
    members: list[Member]
    sides: ExampleIndices | None = None
    within: list[object] | None = None

    def joined(self, others: Sequence["Comparison"]) -> "Comparison":
        """Return this comparison with the groups and table rows of the other ranks' shards appended."""
        shards = [self, *others]
        members = [
            x._replace(groups=None if x.groups is None else [group for y in same for group in y.groups or ()])
            for x, same in zip(self.members, zip(*(shard.members for shard in shards), strict=True), strict=True)
        ]
        if self.sides is None:
            return self._replace(members=members)
        sides = np.concatenate([cast(ExampleIndices, shard.sides) for shard in shards])
        return Comparison(self.name, members, sides, [key for shard in shards for key in shard.within or ()])


class ConceptSets:
    """The sets of examples that a study runs through the model, once each, and the comparisons between them."""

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
        with OwnGenerators([items, negatives]).kept():  # a set runs its sampler
            self.comparisons = self._compare(items, negatives)
        for comparison in self.comparisons:
            self._check_lengths(comparison, [examples.size for examples in self.sets])

    def _compare(self, items: Mapping[str, Concept], negatives: Examples | Concept | None) -> list[Comparison]:
        """Register every set of examples, and return each concept's comparison."""
        members = {
            name: self._member(f"Concept {name!r}", item, shared=isinstance(item, LabelledConcept))
            for name, item in items.items()
        }
        comparisons, sharded = [], self._sharded
        for name, item in items.items():
            if isinstance(item, LabelledConcept):
                check_size(f"Concept {name!r}", int((item.sides > 0).sum()), is_shard=sharded)
                check_size(f"The set without concept {name!r}", int((item.sides < 0).sum()), is_shard=sharded)
                others = []
            elif item.negatives is not None:
                others = [self._member(f"The negatives of {name!r}", _as_concept(item.negatives), shared=True)]
            elif negatives is not None:
                others = [self._member("`negatives`", _as_concept(negatives), shared=True)]
            else:  # sorted, so that the order in which concepts are listed changes nothing
                others = [
                    members[x] for x in sorted(members) if x != name and not isinstance(items[x], LabelledConcept)
                ]
                check_has_other_concepts(len(others))
            table = (item.sides, item.within) if isinstance(item, LabelledConcept) else (None, None)
            comparisons.append(Comparison(name, [members[name], *others], *table))
        return comparisons

    @contextmanager
    def keeping_state(self, runtime: Runtime) -> Iterator[None]:
        """Restore the loaders' generators, order and collators on exit, and not after each set, as sets share them."""
        loaded = dict(enumerate(examples.loaded for examples in self.sets))  # a long list would be cut short
        collate_fn = None if runtime.collation is None else runtime.collation.collate_fn
        own_collate_fns = [x.collate_fn for x in loaded.values() if isinstance(x, DataLoader)]
        with (
            OwnGenerators(loaded, collate_fn).kept(),
            keeping_order(loaded.values()),
            keeping_counters([collate_fn, *own_collate_fns]),
            keeping_collator(collate_fn),
        ):
            yield

    def choose_batches(self, runtime: Runtime) -> None:
        """Fit each set's batches to its ``collate_fn``. A set with ``groups`` or a table must keep its order."""
        members = [(x, comparison.sides) for comparison in self.comparisons for x in comparison.members]
        ordered = {x.number for x, table in members if x.groups is not None or table is not None}
        for number, examples in enumerate(self.sets):
            examples.choose_batches(runtime, needs_order=number in ordered)

    def gathered_from_ranks(self, runtime: Runtime) -> "ConceptSets":
        """Return a copy whose comparisons cover all ranks' shards, in rank order. Every rank must call this."""
        names, gathered = zip(*runtime.gather((self.names, self.comparisons if self._sharded else [])), strict=True)
        if any(rank_names != self.names for rank_names in names):
            raise ValueError("The ranks have different concepts. Give each rank the same names, in the same order.")
        whole = copy(self)
        if self._sharded:
            whole.comparisons = [first.joined(rest) for first, *rest in zip(*gathered, strict=True)]
        return whole

    def samplings(self, blocks: Sequence[Tensor], sketches: Sequence[Tensor]) -> list[Sampling]:
        """Return each comparison's labels, sources and strata, given each set's activations and sketch of inputs."""
        cache: dict[tuple[int, bytes], ExampleIndices] = {}  # by set and strata, which many comparisons share
        return [self._sampling(comparison, blocks, sketches, cache) for comparison in self.comparisons]

    def _sampling(
        self,
        comparison: Comparison,
        blocks: Sequence[Tensor],
        sketches: Sequence[Tensor],
        cache: dict[tuple[int, bytes], ExampleIndices],
    ) -> Sampling:
        comparison, sizes = self._by_row(comparison), [len(block) for block in blocks]
        self._check_lengths(comparison, sizes)
        strata = None if comparison.within is None else numbered(comparison.within)
        keys: list[object] = []
        for number, groups in comparison.members:
            if groups is not None:
                keys += [("given", group) for group in groups]
                continue
            cache_key = number, b"" if strata is None else strata.tobytes()
            if cache_key not in cache:
                cache[cache_key] = find_sources(blocks[number], sketches[number], strata)
            keys += [(number, source) for source in cache[cache_key].tolist()]
        if comparison.sides is not None and strata is not None:
            return Sampling(comparison.sides, numbered(keys), strata)
        positive = np.arange(len(keys)) < sizes[comparison.members[0].number]
        return Sampling.independent(positive)._replace(groups=numbered(keys))

    def _by_row(self, comparison: Comparison) -> Comparison:
        """Return the comparison by row, where an example gave none or several. Several share its source."""
        members, sides, within = [], comparison.sides, comparison.within
        for number, groups in comparison.members:
            if (sources := self.sets[number].sources) is not None:
                if groups is not None:
                    groups = [groups[x] for x in sources]
                elif len(set(sources)) < len(sources):
                    groups = [(_OWN_SOURCE, number, x) for x in sources]
                if sides is not None and within is not None:
                    sides, within = sides[sources], [within[x] for x in sources]
            members.append(Member(number, groups))
        return Comparison(comparison.name, members, sides, within)

    def _check_lengths(self, comparison: Comparison, sizes: Sequence[int | None]) -> None:
        """Raise if ``groups`` or a table does not have one row per example."""
        for number, groups in comparison.members:
            described: dict[str, Sized | None] = {"`groups`": groups, "its `table`": comparison.sides}
            for what, rows in described.items():
                if rows is not None and sizes[number] not in (None, len(rows)):
                    raise ValueError(
                        f"{self.sets[number].what} has {sizes[number]} examples, and {what} has {len(rows)} rows: "
                        "give one each."
                    )

    def _member(self, what: str, item: Concept, *, shared: bool) -> Member:
        """Register a set of examples and return its ``Member``. With ``shared``, the same object is added only once."""
        known = [number for examples, number in self._shared if shared and examples is item.examples]
        if known:
            return Member(known[0], item.groups)
        what = "The table's `inputs`" if isinstance(item, LabelledConcept) else what
        self.sets.append(ExampleSet(what, item.examples, self._batch_size, self._transform, is_shard=self._sharded))
        if shared:
            self._shared.append((item.examples, len(self.sets) - 1))
        return Member(len(self.sets) - 1, item.groups)


def _as_concept(given: Examples | Concept) -> Concept:
    return given if isinstance(given, Concept) else Concept(given)
