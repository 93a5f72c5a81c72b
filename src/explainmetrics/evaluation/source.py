"""Following one loader through one run: where each batch's samples lie in the data, and which of them are padding."""

import warnings
from collections.abc import Iterable, Iterator, Sized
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

from explainmetrics.core.batch import Batch, Extent, read_batch
from explainmetrics.core.checks import as_index
from explainmetrics.core.draws import seed_of
from explainmetrics.core.nested import count_rows, tensors_in
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.regions import as_corners, box_format
from explainmetrics.core.runtime import Runtime, raising_on_every_rank
from explainmetrics.core.types import Data
from explainmetrics.evaluation.data import Piece, batches_of
from explainmetrics.evaluation.loaders import RecordedDraws, is_listed, row_sampler, sampler_of, unshuffled

_FAR = 2**32  # beyond the samples of any one rank
_NO_SUBSET = (
    "`max_samples` picks samples by their place in the data, which this loader does not show: it is a stream, or its "
    "sampler or `collate_fn` hides the order. Use a DataLoader with `shuffle=False`, a `Subset`, or `max_batches`."
)

# The samplers of torch and of both Lightning packages, which are known to put the padding last in a rank's stream.
_KNOWN = ("DistributedSampler.__iter__", "DistributedSamplerWrapper.__iter__")
_LIBRARIES = ("torch", "lightning", "lightning_fabric")


class Source:
    """A loader that a host iterates. A position is an index in its dataset if the sampler shows one, or else a count.

    Attributes:
        number: The current batch's, from 0.
        size: The number of samples, if it is known.
        has_order: Whether results belong in the order of their positions, and not in that of their arrival.
    """

    def __init__(self, loader: object, runtime: Runtime) -> None:
        self.number, self.has_order = -1, True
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
        self._keeps_rows = not _draws_rows(loader) or loader.collate_fn in (default_collate, default_convert)

    def advance(self) -> None:
        """Call once for each batch that the loader gives."""
        self.number, self._rows_before, self._rows = self.number + 1, self._rows_before + self._rows, 0
        drawn = None if self._draws is None else next(self._draws, None)
        are_indices = isinstance(drawn, Iterable) and all(as_index(index) is not None for index in drawn)
        self._indices = torch.as_tensor(drawn, dtype=torch.long, device="cpu") if are_indices else None

    def place(self, batch: Batch) -> Batch:
        """A reading of the current batch, with its positions and its real rows."""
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
        return replace(batch, positions=positions, extent=extent, real=self._repeat.real_rows(self.number, size))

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
        if runtime.world_size == 1:
            self._repeat = RepeatedSample(None)
        self.whole = read_batch(data, regions=True) if _are_pieces(loader) else None
        self.length = length_hint(loader) or None
        self._is_shared = isinstance(sampler_of(loader), DistributedSampler)
        self._items, self._start, self._stride, self._draws = loader, 0, 1, None
        self._seed, self._sampler, self._everyones = seed, cast(Any, None), torch.zeros(0, dtype=torch.long)
        self._counts_in_order = not _draws_rows(loader) and not self._is_shared
        if isinstance(loader, DataLoader) and loader is not data:
            self.has_order = not is_listed(sampler_of(loader)) and not is_listed(loader.batch_sampler)
            vars(loader)["in_order"] = True
            if _draws_rows(loader) and type(loader).__iter__ is DataLoader.__iter__:
                self._sampler = row_sampler(loader)
                self._draw_from(self._sampler)

    def _draw_from(self, batches: Iterable[object]) -> None:
        recorded, loader = RecordedDraws(batches, self._seed), cast(DataLoader[object], self._items)
        vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = recorded
        self._draws = recorded.replayed()

    def __iter__(self) -> Iterator[object]:
        return iter(self._items)

    def follow_earlier_ranks(self) -> None:
        """Call on every rank, before the run. Shards are numbered one after another, unless they share a dataset."""
        sizes = self._runtime.gather(_FAR if self.size is None else self.size)
        if not self._is_shared or self._draws is None:
            self._start = sum(sizes[: self._runtime.rank])

    def narrow_to(self, count: int, *, may_skip: bool) -> None:
        """Call on every rank, before the run. With ``may_skip``, a stock loader does not even load the others."""
        with raising_on_every_rank("Reading the data", self._runtime):
            if self._sampler is None:
                own = super()._population()
            else:
                rows = [list(cast(Any, x)) for x in RecordedDraws(self._sampler, self._seed)]
                indices = [index for n, x in enumerate(rows) for index in x[self._repeat.real_rows(n, len(x))]]
                if any(as_index(index) is None for index in indices[:1]):
                    raise ValueError(_NO_SUBSET)
                own = torch.tensor(indices, dtype=torch.long, device="cpu")
        self._everyones = torch.cat(self._runtime.gather(own + self._start)).unique()
        if may_skip and type(self._sampler) is BatchSampler:
            kept = own[torch.isin(own + self._start, self.subset(count, self._seed))].tolist()
            batches = list(BatchSampler(kept, self._sampler.batch_size, drop_last=False))
            self._draw_from(batches)
            self._repeat, self.length = RepeatedSample(None), len(batches) or None

    def _population(self) -> Tensor:
        return self._everyones


def _draws_rows(loader: object) -> TypeGuard[DataLoader[object]]:
    """Whether a sampler picks each row of a batch from a dataset."""
    return (
        isinstance(loader, DataLoader)
        and row_sampler(loader) is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _is_repeatable(loader: DataLoader[object]) -> bool:
    """Whether iterating its sampler again gives the same batches, and draws no random number."""
    is_stock = type(loader).__iter__ is DataLoader.__iter__ and type(row_sampler(loader)) is BatchSampler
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


class RepeatedSample:
    """Follows one loader through one run. A rank has at most one repeated sample, and it comes last."""

    def __init__(self, loader: object) -> None:
        self._batch, self._rows = -1, 0
        self._loader = loader
        batches, sampler = row_sampler(loader), sampler_of(loader)
        self._is_foreign = not isinstance(sampler, DistributedSampler)
        if not isinstance(sampler, DistributedSampler):
            return
        real = len(sampler.dataset)  # type: ignore[arg-type]
        if len(range(sampler.rank, real, sampler.num_replicas)) >= len(sampler):
            return
        stock = batches is None or type(batches).__iter__ is BatchSampler.__iter__
        if not stock or not _is_known(sampler) or not getattr(loader, "in_order", True):
            _warn("a custom sampler or `in_order=False` hides where it is")
        elif batches is None:  # each item is a batch already
            self._batch = len(sampler) - 1
        else:
            self._batch, row = divmod(len(sampler) - 1, batches.batch_size)
            self._rows = row + 1

    def real_rows(self, batch_number: int, rows: int | None) -> slice:
        """The rows of a batch that are not the repeat."""
        if batch_number != self._batch:
            return slice(None)
        if not self._rows:
            return slice(0)
        if rows not in (None, self._rows):
            _warn("the `collate_fn` adds or removes rows")
            return slice(None)
        return slice(-1)

    def check_total(self, batches: int, rows: int, runtime: Runtime) -> None:
        """Call on every rank, after the run. Another sampler's padding shows only in how much the ranks have drawn."""
        dataset = getattr(self._loader, "dataset", None)
        drawn = batches if row_sampler(self._loader) is None else rows
        sizes, draws = zip(*runtime.gather((len(dataset) if isinstance(dataset, Sized) else 0, drawn)), strict=True)
        # Ranks with datasets of their own draw all of them, and so do ranks that do not share one out.
        if self._is_foreign and len(set(sizes)) == 1 and sizes[0] < sum(draws) < sum(sizes):
            _warn(f"the ranks drew {sum(draws)} of {sizes[0]}, through a sampler that is no DistributedSampler")


def _is_known(sampler: DistributedSampler[object]) -> bool:
    method = type(sampler).__iter__
    return method.__qualname__ in _KNOWN and method.__module__.split(".")[0] in _LIBRARIES


def _warn(reason: str) -> None:
    warnings.warn(
        f"A sample that pads a rank's share is counted twice, because {reason}. "
        "Use the stock sampler, or a dataset whose size the number of ranks divides.",
        stacklevel=2,
    )
