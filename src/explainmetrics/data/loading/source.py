"""Following one loader through one run: where each batch's samples lie in the data, and which of them are padding."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from operator import length_hint
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    default_collate,
    default_convert,
)

from explainmetrics.core.checks import as_index
from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data
from explainmetrics.data.batch import Batch, Extent, read_batch
from explainmetrics.data.loading.batching import Piece, as_loaded_by, batches_of
from explainmetrics.data.loading.loaders import (
    RecordedDraws,
    has_stock_iteration,
    is_listed,
    row_sampler,
    sampler_of,
    unshuffled,
)
from explainmetrics.data.loading.repeats import Checksum, RepeatedSample, is_shared_out
from explainmetrics.data.loading.samples import ByShape, collated
from explainmetrics.data.nested import count_rows, listed, tensors_in
from explainmetrics.data.regions import as_corners, box_format

_FAR = 2**32  # beyond the samples of any one rank
_NO_SUBSET = (
    "`max_samples` picks samples by their place in the data, which this loader does not show: it is a stream, or its "
    "sampler or `collate_fn` hides the order. Use a DataLoader with `shuffle=False`, a `Subset`, or `max_batches`."
)


class Source:
    """A loader that a host iterates. A position is an index in its dataset if the sampler shows one, or else a count.

    Attributes:
        number: The current batch's, from 0.
        size: The number of samples, if it is known.
        repeats_an_earlier_rank: Whether it turned out to hold the very samples that an earlier rank's did.
        has_order: Whether results belong in the order of their positions, and not in that of their arrival.
    """

    def __init__(self, loader: object, runtime: Runtime) -> None:
        self.number, self.has_order, self.repeats_an_earlier_rank = -1, True, False
        self._checksum = Checksum() if runtime.world_size > 1 and not is_shared_out(loader) else None
        self._loader, self._runtime, self._repeat = loader, runtime, RepeatedSample(loader)
        self._indices: Tensor | None = None
        self._rows_before = self._rows = 0
        self._subsets: dict[tuple[int, int], Tensor] = {}
        # Without indices, the ranks count in turn, as a DistributedSampler deals samples out.
        self._start, self._stride, self.size = runtime.rank, runtime.world_size, _length(loader)
        self._counts_in_order = runtime.world_size == 1 and not _draws_rows(loader)
        self._draws: Iterator[object] | None = None
        if _draws_rows(loader) and _is_repeatable(loader):
            self._draws, self._start = iter(row_sampler(loader) or ()), 0
        # Any other `collate_fn` may sort a batch's rows, as those for packed sequences do.
        self._keeps_rows = not _draws_rows(loader) or loader.collate_fn in (default_collate, default_convert, collated)

    def find_padding(self) -> None:
        """Call on every rank, before the run."""
        self._repeat.list_if_hidden(self._runtime)

    def advance(self) -> None:
        """Call once for each batch that the loader gives."""
        self.number, self._rows_before, self._rows = self.number + 1, self._rows_before + self._rows, 0
        drawn = None if self._draws is None else next(self._draws, None)
        are_indices = isinstance(drawn, Iterable) and all(as_index(index) is not None for index in drawn)
        self._indices = torch.as_tensor(drawn, dtype=torch.long, device="cpu") if are_indices else None

    def unambiguous(self, item: object) -> object:
        """The current batch, with what only its loader shows: whether a table of texts is listed by column."""
        return item if isinstance(item, Piece) else as_loaded_by(self._loader, item)

    def place(self, batch: Batch) -> Batch:
        """Return a reading of the current batch with its positions and its real rows."""
        return _with_real_rows(self._positioned(batch), self._repeat.real_rows(self.number, batch.size))

    def _positioned(self, batch: Batch) -> Batch:
        size, indices = batch.size, self._indices
        self._rows = max(self._rows, 1 if size is None else size)
        counted = torch.arange(self._rows_before, self._rows_before + (1 if size is None else size))
        if indices is not None and size in (None, len(indices)):
            positions, is_known = self._start + indices, self._keeps_rows or self._is_whole(indices)
        elif self._draws is not None:  # a `collate_fn` has added or dropped rows, or the dataset has other keys
            positions, is_known, self.has_order = self._start + _FAR // 2 + counted, False, False
        else:
            positions, is_known = self._start + self._stride * counted, self._counts_in_order
        extent = Extent(self.size, self._start if is_known else None)
        return replace(batch, positions=positions, extent=extent)

    def place_picked(self, batch: Batch, rows: Tensor, size: int) -> Batch:
        """Place a reading that holds some ``rows`` of the loader's batch of ``size``, in any order."""
        whole = self._positioned(Batch(torch.empty(size, 0), ()))
        assert whole.positions is not None
        batch = replace(batch, positions=whole.positions[rows], extent=whole.extent)
        real = _listed(self._repeat.real_rows(self.number, size), range(size))
        return _with_real_rows(batch, [place for place, row in enumerate(rows.tolist()) if row in real])

    def note_contents(self, batch: Batch) -> None:
        """Call once for each batch."""
        if self._checksum is not None:
            self._checksum.add(batch)

    def subset(self, count: int, seed: int) -> Tensor:
        """The positions of a random subset, which depends on neither the batches nor the ranks."""
        if (count, seed) not in self._subsets:
            population = self._population()
            generator = np.random.default_rng(seed_of(seed, "subset"))
            drawn = generator.choice(len(population), min(count, len(population)), replace=False)
            self._subsets[count, seed] = population[torch.from_numpy(drawn)]
        return self._subsets[count, seed]

    def _population(self) -> Tensor:
        if self.size is None or not (self._counts_in_order or self._draws is not None):
            raise ValueError(_NO_SUBSET)
        return torch.arange(self.size, device="cpu")

    def with_corners(self, batch: Batch, item: object) -> Batch:
        """Collating drops the format that the dataset's boxes carry. An ``unpack`` may have converted them, though."""
        boxes = batch.regions
        may_be_boxes = isinstance(boxes, Tensor) and boxes.shape[-1:] == (4,) and boxes.ndim <= 3
        if not may_be_boxes or all(boxes is not x for x in tensors_in(item)):
            return batch
        return replace(batch, regions=as_corners(cast(Tensor, boxes), self._box_format))

    @cached_property
    def _box_format(self) -> str | None:
        loader = self._loader
        if not _draws_rows(loader) or loader.collate_fn is not default_collate:
            return None
        with keep_random_state(None):
            first = 0 if self._indices is None else int(self._indices[0])
            return next(filter(None, map(box_format, tensors_in(loader.dataset[first]))), None)

    def _is_whole(self, indices: Tensor) -> bool:
        """For the only batch, an option's rows are meant as they come."""
        return len(indices) == self.size and torch.equal(indices, torch.arange(len(indices)))

    def finish(self) -> None:
        """Call on every rank, after the run."""
        self._repeat.check_total(self.number + 1, self._rows_before + self._rows, self._runtime)
        totals = self._runtime.gather(self._checksum and self._checksum.total())
        own = totals[self._runtime.rank]
        self.repeats_an_earlier_rank = own is not None and own in totals[: self._runtime.rank]


class OwnSource(Source):
    """Data in any container, which we iterate ourselves without moving the user's loader or generators.

    Attributes:
        whole: All of the data, if it was given at once.
        length: The number of batches, if it is known.
    """

    def __init__(self, data: Data, step: int, seed: int, runtime: Runtime, *, unpacks: bool, regions: bool) -> None:
        self._items = batches_of(data, step, unpacks=unpacks, regions=regions)
        loader = unshuffled(self._items, seed) if isinstance(self._items, DataLoader) else self._items
        super().__init__(loader, runtime)
        if runtime.world_size == 1 and isinstance(sampler_of(loader), DistributedSampler):
            self._repeat = RepeatedSample(None)
        self.whole = read_batch(data, regions=True) if _are_pieces(loader) else None
        if isinstance(data, tuple) and isinstance(row_sampler(loader), ByShape):
            self.whole = Batch(None, (), listed(data[1]))  # for the labels
        self.length = length_hint(loader) or None
        self._is_shared = is_shared_out(loader)
        self._items, self._start, self._stride, self._draws = loader, 0, 1, None
        self._seed, self._sampler, self._everyones = seed, cast(Any, None), torch.zeros(0, dtype=torch.long)
        self._counts_in_order = not _draws_rows(loader) and not self._is_shared
        if isinstance(loader, DataLoader) and loader is not data:
            self.has_order = not is_listed(sampler_of(loader)) and not is_listed(loader.batch_sampler)
            vars(loader)["in_order"] = True
            if _draws_rows(loader) and has_stock_iteration(loader, DataLoader):
                self._sampler = row_sampler(loader)
                self._draw_from(self._sampler)

    def _draw_from(self, batches: Iterable[object]) -> None:
        recorded, loader = RecordedDraws(batches, self._seed), cast(DataLoader[object], self._items)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = recorded
        self._draws = recorded.replayed()

    @property
    def share(self) -> tuple[int, int]:
        """Its first position and its number of samples, which ranks with one dataset have in common. 0 if unknown."""
        return self._start, 0 if self.repeats_an_earlier_rank and self._start else self.size or 0

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)

    def follow_earlier_ranks(self) -> None:
        """Call on every rank, before the run. Shards are numbered one after another, unless they share a dataset."""
        self.find_padding()
        sizes = self._runtime.gather(_FAR if self.size is None else self.size)
        if not self._is_shared or self._draws is None:
            self._start = sum(sizes[: self._runtime.rank])

    def find_population(self) -> None:
        """Call on every rank before a run that takes a subset, which is drawn from what all ranks' samplers give."""
        if self._sampler is None:
            self._own = super()._population()
        else:
            rows = [list(cast(Any, x)) for x in RecordedDraws(self._sampler, self._seed)]
            indices = [index for n, x in enumerate(rows) for index in _listed(self._repeat.real_rows(n, len(x)), x)]
            if any(as_index(index) is None for index in indices[:1]):
                raise ValueError(_NO_SUBSET)
            self._own = torch.tensor(indices, dtype=torch.long, device="cpu")
        signs = self._runtime.gather((self.size, self._checksum and self._first_checksum()))
        if signs[0][1] is not None and len(set(signs)) == 1:  # nobody sharded it, so all must pick the same
            self._start = 0
        self._everyones = torch.cat(self._runtime.gather(self._own + self._start)).unique()

    def skip_all_but(self, count: int) -> None:
        """A stock loader then does not even load the samples outside the subset."""
        if type(self._sampler) is BatchSampler:
            kept = self._own[torch.isin(self._own + self._start, self.subset(count, self._seed))].tolist()
            batches = list(BatchSampler(kept, self._sampler.batch_size, drop_last=False))
            self._draw_from(batches)
            self._repeat, self.length = RepeatedSample(None), len(batches) or None

    def _first_checksum(self) -> int | None:
        checksum, item = Checksum(), next(iter(self._items), None)
        checksum.add(Batch.of(item[:3] if isinstance(item, Piece) else item))
        if self._sampler is not None:
            self._draw_from(self._sampler)  # which forgets the draws so far
        return checksum.total()

    def _population(self) -> Tensor:
        return self._everyones


def _with_real_rows(batch: Batch, real: slice | list[int]) -> Batch:
    """The rows that count come first in a batch, so others move to its end."""
    if isinstance(real, slice):
        return replace(batch, real=real)
    size = batch.size or len(real)
    if len(real) in (0, size):
        return batch if real else replace(batch, real=slice(0))
    return batch.counting_only(real, size)


def _listed(rows: slice | list[int], values: Sequence[int]) -> Sequence[int]:
    return values[rows] if isinstance(rows, slice) else [values[row] for row in rows]


def _draws_rows(loader: object) -> TypeGuard[DataLoader[object]]:
    """Whether a sampler picks each row of a batch from a dataset."""
    return (
        isinstance(loader, DataLoader)
        and row_sampler(loader) is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _is_repeatable(loader: DataLoader[object]) -> bool:
    """Whether iterating its sampler again gives the same batches, and draws no random number."""
    batches = row_sampler(loader)
    is_stock = has_stock_iteration(loader, DataLoader) and isinstance(batches, BatchSampler)
    is_stock = is_stock and has_stock_iteration(batches, BatchSampler)
    return is_stock and loader.in_order and type(sampler_of(loader)) in (SequentialSampler, DistributedSampler)


def _are_pieces(items: object) -> bool:
    return isinstance(items, list) and bool(items) and isinstance(items[0], Piece)


def _length(loader: object) -> int | None:
    """The number of samples in a loader's dataset, or in a list of batches."""
    if _draws_rows(loader):
        return len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if isinstance(loader, DataLoader) and loader.batch_sampler is None and type(loader.sampler) is SequentialSampler:
        loader = loader.dataset
    if not isinstance(loader, list | tuple):
        return None
    sizes = [count_rows(item.inputs if isinstance(item, Piece) else item) for item in loader]
    return None if None in sizes else sum(filter(None, sizes))
