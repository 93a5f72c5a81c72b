"""Tracking a DataLoader through one run: the dataset position of each sample, and which samples are padding."""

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
)

from explainmetrics.core.checks import as_index
from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Collation, Runtime
from explainmetrics.core.types import Data
from explainmetrics.data.batch import Batch, Extent, read_batch
from explainmetrics.data.loading.batching import Piece, batches_of, mark_loader_text_columns
from explainmetrics.data.loading.collation import find_collation
from explainmetrics.data.loading.loaders import (
    RecordedDraws,
    has_stock_iteration,
    is_listed,
    row_sampler,
    sampler_of,
    unshuffled,
)
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.loading.repeats import Checksum, SamplerPadding, is_sharded_across_ranks
from explainmetrics.data.loading.samples import PLAIN_COLLATE_FNS, ShapeBatchSampler
from explainmetrics.data.nested import count_rows, listed, tensors_in
from explainmetrics.data.regions import as_corners, box_format

_RANK_OFFSET = 2**32  # more than the number of samples on any one rank
_NO_SUBSET = (
    "`max_samples` picks samples by their place in the data, which this loader does not show: it is a stream, or its "
    "sampler or `collate_fn` hides the order. Use a DataLoader with `shuffle=False`, a `Subset`, or `max_batches`."
)


class Source:
    """A tracker for a DataLoader that other code, such as a Trainer, iterates.

    A sample's position is its index in the dataset if the sampler reveals that, and otherwise a running count.

    Attributes:
        number: The index of the current batch, from 0.
        size: The number of samples, if it is known.
        repeats_an_earlier_rank: Whether this rank saw exactly the same samples as a lower rank. Set by ``finish``.
        has_order: Whether results should be sorted by position, rather than kept in the order of arrival.
        gives_subset: Whether an evaluator takes only a :meth:`subset` of the samples.
    """

    def __init__(self, loader: object, runtime: Runtime) -> None:
        self.number, self.has_order, self.repeats_an_earlier_rank = -1, True, False
        self.gives_subset = False
        self._checksum = Checksum() if runtime.world_size > 1 and not is_sharded_across_ranks(loader) else None
        self._loader, self._runtime, self._padding = loader, runtime, SamplerPadding(loader)
        self._indices: Tensor | None = None
        self._rows_before = self._rows = 0
        self._subsets: dict[tuple[int, int], Tensor] = {}
        # Without indices, the ranks' positions are interleaved, as a DistributedSampler would assign them.
        self._start, self._stride, self.size = runtime.rank, runtime.world_size, _length(loader)
        self._counts_in_order = runtime.world_size == 1 and not _samples_by_index(loader)
        self._draws: Iterator[object] | None = None
        if _samples_by_index(loader) and _is_repeatable(loader):
            self._draws, self._start = iter(row_sampler(loader) or ()), 0
        # Any other `collate_fn` may sort a batch's rows, as those for packed sequences do.
        self._keeps_rows = not _samples_by_index(loader) or loader.collate_fn in PLAIN_COLLATE_FNS

    @property
    def collation(self) -> Collation | None:
        """How the loader makes its batches, if that is by a function of the user's own."""
        return find_collation(self._loader)

    def find_padding(self) -> None:
        """Find the samples that a custom distributed sampler will repeat. Call on every rank, before the run."""
        self._padding.list_if_hidden(self._runtime)

    def advance(self) -> None:
        """Move on to the next batch, and look up its indices. Call once for each batch that the loader yields."""
        self.number, self._rows_before, self._rows = self.number + 1, self._rows_before + self._rows, 0
        drawn = None if self._draws is None else next(self._draws, None)
        are_indices = isinstance(drawn, Iterable) and all(as_index(index) is not None for index in drawn)
        self._indices = torch.as_tensor(drawn, dtype=torch.long, device="cpu") if are_indices else None

    def unambiguous(self, item: object) -> object:
        """Return the current batch with its text columns marked, which depends on the loader's ``collate_fn``."""
        return item if isinstance(item, Piece) else mark_loader_text_columns(self._loader, item)

    def place(self, batch: Batch) -> Batch:
        """Return the current batch with its ``positions`` set, and its padding rows marked as not ``real``."""
        return _with_real_rows(self._positioned(batch), self._padding.real_rows(self.number, batch.size))

    def _positioned(self, batch: Batch) -> Batch:
        """Return the current batch with its ``positions`` and ``extent`` set, and record its size."""
        size, indices = batch.size, self._indices
        self._rows = max(self._rows, 1 if size is None else size)
        counted = torch.arange(self._rows_before, self._rows_before + (1 if size is None else size))
        if indices is not None and size in (None, len(indices)):
            positions, is_known = self._start + indices, self._keeps_rows or self._is_whole(indices)
        elif indices is not None and size is not None and size < len(indices) and self.gives_subset:
            # Which samples the `collate_fn` has dropped is unknown, and any of their positions serve a random subset.
            positions, is_known, self.has_order = self._start + indices[:size], False, False
        elif self._draws is not None:  # a `collate_fn` has added or dropped rows, or the dataset has other keys
            positions, is_known, self.has_order = self._start + _RANK_OFFSET // 2 + counted, False, False
        else:
            positions, is_known = self._start + self._stride * counted, self._counts_in_order
        extent = Extent(self.size, self._start if is_known else None)
        return replace(batch, positions=positions, extent=extent)

    def place_picked(self, batch: Batch, rows: Tensor, size: int) -> Batch:
        """Do as :meth:`place` for a batch that holds only some ``rows``, in any order, of the loader's ``size``."""
        whole = self._positioned(Batch(torch.empty(size, 0), ()))
        assert whole.positions is not None
        batch = replace(batch, positions=whole.positions[rows], extent=whole.extent)
        real = _select(self._padding.real_rows(self.number, size), range(size))
        return _with_real_rows(batch, [index for index, row in enumerate(rows.tolist()) if row in real])

    def update_checksum(self, batch: Batch) -> None:
        """Add a batch to the checksum that detects ranks with the same data. Call once for each batch."""
        if self._checksum is not None:
            self._checksum.add(batch)

    def subset(self, count: int, seed: int) -> Tensor:
        """Return the positions of a random subset of ``count`` samples, independent of batching and of the ranks."""
        if (count, seed) not in self._subsets:
            population = self._population()
            generator = np.random.default_rng(seed_of(seed, "subset"))
            drawn = generator.choice(len(population), min(count, len(population)), replace=False)
            self._subsets[count, seed] = population[torch.from_numpy(drawn)]
        return self._subsets[count, seed]

    def _population(self) -> Tensor:
        """Return the positions that a subset is drawn from. Raise if they are unknown."""
        if self.size is None or not (self._counts_in_order or self._draws is not None):
            raise ValueError(_NO_SUBSET)
        return torch.arange(self.size, device="cpu")

    def with_xyxy_boxes(self, batch: Batch, item: object) -> Batch:
        """Return the batch with its boxes converted to XYXY from the dataset's box format, which collating drops.

        Only boxes taken unchanged from the loader's ``item`` are converted, since ``unpack`` may have converted others.
        """
        boxes = batch.regions
        may_be_boxes = isinstance(boxes, Tensor) and boxes.shape[-1:] == (4,) and boxes.ndim <= 3
        if not may_be_boxes or all(boxes is not x for x in tensors_in(item)):
            return batch
        return replace(batch, regions=as_corners(cast(Tensor, boxes), self._box_format))

    @cached_property
    def _box_format(self) -> str | None:
        """The torchvision box format of one sample of the dataset, or None."""
        loader = self._loader
        if not _samples_by_index(loader) or loader.collate_fn is not default_collate:
            return None
        with OwnGenerators(loader.dataset).kept(), keep_random_state(None):
            first = 0 if self._indices is None else int(self._indices[0])
            return next(filter(None, map(box_format, tensors_in(loader.dataset[first]))), None)

    def _is_whole(self, indices: Tensor) -> bool:
        """Check whether a batch is the whole dataset in order. Per-sample options then match its rows as they are."""
        return len(indices) == self.size and torch.equal(indices, torch.arange(len(indices)))

    def finish(self) -> None:
        """Warn about surplus draws, and set ``repeats_an_earlier_rank``. Call on every rank, after the run."""
        self._padding.check_total(self.number + 1, self._rows_before + self._rows, self._runtime)
        totals = self._runtime.gather(self._checksum and self._checksum.total())
        total = totals[self._runtime.rank]
        self.repeats_an_earlier_rank = total is not None and total in totals[: self._runtime.rank]


class IteratedSource(Source):
    """A ``Source`` that iterates the data itself, without changing the state of the user's loader or generators.

    Attributes:
        whole: All of the data as one ``Batch``, if it was passed in memory.
        length: The number of batches, if it is known.
    """

    def __init__(self, data: Data, step: int, seed: int, runtime: Runtime, *, unpacks: bool, regions: bool) -> None:
        self._items = batches_of(data, step, unpacks=unpacks, regions=regions)
        loader = unshuffled(self._items, seed) if isinstance(self._items, DataLoader) else self._items
        super().__init__(loader, runtime)
        if runtime.world_size == 1 and isinstance(sampler_of(loader), DistributedSampler):
            self._padding = SamplerPadding(None)
        self.whole = read_batch(data, regions=True) if _are_pieces(loader) else None
        if isinstance(data, tuple) and isinstance(row_sampler(loader), ShapeBatchSampler):
            self.whole = Batch(None, (), listed(data[1]))  # for the labels
        self.length = length_hint(loader) or None
        self._is_shared = is_sharded_across_ranks(loader)
        self._items, self._start, self._stride, self._draws = loader, 0, 1, None
        self._seed, self._sampler, self._all_positions = seed, cast(Any, None), torch.zeros(0, dtype=torch.long)
        self._counts_in_order = not _samples_by_index(loader) and not self._is_shared
        if isinstance(loader, DataLoader) and loader is not data:
            self.has_order = not is_listed(sampler_of(loader)) and not is_listed(loader.batch_sampler)
            vars(loader)["in_order"] = True
            if _samples_by_index(loader) and has_stock_iteration(loader, DataLoader):
                self._sampler = row_sampler(loader)
                self._draw_from(self._sampler)

    def _draw_from(self, batches: Iterable[object]) -> None:
        """Make the loader take its indices from ``batches``, and record them for :meth:`advance`."""
        recorded, loader = RecordedDraws(batches, self._seed), cast(DataLoader[object], self._items)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = recorded
        self._draws = recorded.replayed()

    @property
    def share(self) -> tuple[int, int]:
        """This rank's first position and dataset size, which are the same on ranks that share a dataset.

        The size is 0 if it is unknown, or if a lower rank already counts the same samples.
        """
        return self._start, 0 if self.repeats_an_earlier_rank and self._start else self.size or 0

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)

    def offset_by_lower_ranks(self) -> None:
        """Offset this rank's positions by the lower ranks' dataset sizes, unless the ranks share one dataset.

        Also find the sampler's padding. Call on every rank, before the run.
        """
        self.find_padding()
        sizes = self._runtime.gather(_RANK_OFFSET if self.size is None else self.size)
        if not self._is_shared or self._draws is None:
            self._start = sum(sizes[: self._runtime.rank])

    def find_population(self) -> None:
        """Gather the positions that all ranks will load, to draw a subset from. Call on every rank, before the run."""
        if self._sampler is None:
            self._rank_indices = super()._population()
        else:
            rows = [list(cast(Any, x)) for x in RecordedDraws(self._sampler, self._seed)]
            indices = [index for n, x in enumerate(rows) for index in _select(self._padding.real_rows(n, len(x)), x)]
            if any(as_index(index) is None for index in indices[:1]):
                raise ValueError(_NO_SUBSET)
            self._rank_indices = torch.tensor(indices, dtype=torch.long, device="cpu")
        signatures = self._runtime.gather((self.size, self._checksum and self._first_checksum()))
        if signatures[0][1] is not None and len(set(signatures)) == 1:  # unsharded data: all pick the same subset
            self._start = 0
        self._all_positions = torch.cat(self._runtime.gather(self._rank_indices + self._start)).unique()

    def skip_all_but(self, count: int) -> None:
        """Load only the random subset of ``count`` samples, if the loader uses torch's ``BatchSampler``."""
        if type(self._sampler) is BatchSampler:
            kept = self._rank_indices[
                torch.isin(self._rank_indices + self._start, self.subset(count, self._seed))
            ].tolist()
            batches = list(BatchSampler(kept, self._sampler.batch_size, drop_last=False))
            self._draw_from(batches)
            self._padding, self.length = SamplerPadding(None), len(batches) or None

    def _first_checksum(self) -> int | None:
        """Return the checksum of the first batch, or None if it cannot be read."""
        checksum, item = Checksum(), next(iter(self._items), None)
        checksum.add(Batch.of(item[:3] if isinstance(item, Piece) else item))
        if self._sampler is not None:
            self._draw_from(self._sampler)  # discards the indices recorded so far
        return checksum.total()

    def _population(self) -> Tensor:
        return self._all_positions


def _with_real_rows(batch: Batch, real: slice | list[int]) -> Batch:
    """Return the batch with only the ``real`` rows counting. They must come first, so the others move to the end."""
    if isinstance(real, slice):
        return replace(batch, real=real)
    size = batch.size or len(real)
    if len(real) in (0, size):
        return batch if real else replace(batch, real=slice(0))
    return batch.counting_only(real, size)


def _select(rows: slice | list[int], values: Sequence[int]) -> Sequence[int]:
    return values[rows] if isinstance(rows, slice) else [values[row] for row in rows]


def _samples_by_index(loader: object) -> TypeGuard[DataLoader[object]]:
    """Check for a DataLoader whose batch sampler picks rows by index from a map-style dataset."""
    return (
        isinstance(loader, DataLoader)
        and row_sampler(loader) is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _is_repeatable(loader: DataLoader[object]) -> bool:
    """Check whether iterating the loader's sampler again gives the same batches, and leaves the random state alone."""
    batches = row_sampler(loader)
    is_stock = has_stock_iteration(loader, DataLoader) and isinstance(batches, BatchSampler)
    is_stock = is_stock and has_stock_iteration(batches, BatchSampler)
    return is_stock and loader.in_order and type(sampler_of(loader)) in (SequentialSampler, DistributedSampler)


def _are_pieces(items: object) -> bool:
    return isinstance(items, list) and bool(items) and isinstance(items[0], Piece)


def _length(loader: object) -> int | None:
    """Return the number of samples in a loader's dataset or in a list of batches, or None if it is unknown."""
    if _samples_by_index(loader):
        return len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if isinstance(loader, DataLoader) and loader.batch_sampler is None and type(loader.sampler) is SequentialSampler:
        loader = loader.dataset
    if not isinstance(loader, list | tuple):
        return None
    sizes = [count_rows(item.inputs if isinstance(item, Piece) else item) for item in loader]
    return None if None in sizes else sum(filter(None, sizes))
