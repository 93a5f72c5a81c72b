"""Detecting duplicate samples: a distributed sampler's padding, or the same data given to several ranks."""

import warnings
from collections.abc import Sequence, Sized
from itertools import islice, zip_longest
from operator import length_hint
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from explainmetrics.core.draws import fingerprints, seed_of
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.data.batch import Batch
from explainmetrics.data.loading.loaders import (
    has_stock_iteration,
    is_listed,
    private_sampler,
    row_sampler,
    sampler_of,
    unsharded_batch_sampler,
)
from explainmetrics.data.loading.order import keeping_order
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.nested import tensors_in
from explainmetrics.data.texts import texts_in

# The samplers of torch and of both Lightning packages, which are known to put the padding last on each rank.
_PADS_AT_END = ("DistributedSampler.__iter__", "DistributedSamplerWrapper.__iter__")
_LIBRARIES = ("torch", "lightning", "lightning_fabric")
_OTHER_ROWS = "the `collate_fn` or the step adds or removes rows"


def is_sharded_across_ranks(loader: object) -> bool:
    """Check whether the loader shards one dataset across ranks, with a ``DistributedSampler`` or with Accelerate."""
    batches = row_sampler(loader)
    return isinstance(sampler_of(loader), DistributedSampler) or unsharded_batch_sampler(batches) is not batches


class SamplerPadding:
    """A tracker for the samples that a sampler repeats so that all ranks get equally many, over one run of a loader.

    This padding normally comes last on a rank: one sample with a ``DistributedSampler``, or several with Accelerate.
    """

    def __init__(self, loader: object) -> None:
        self._batch, self._rows = -1, 0
        self._loader = loader
        batches, sampler = row_sampler(loader), sampler_of(loader)
        self._shard = batches if unsharded_batch_sampler(batches) is not batches else None
        self._has_other_sampler, self._is_padding_hidden = not is_sharded_across_ranks(loader), False
        self._index_sampler = loader.sampler if isinstance(loader, DataLoader) and batches is None else batches
        self._real_flags: dict[int, list[bool]] | None = None  # for a batch with padding, which rows are real
        if not isinstance(sampler, DistributedSampler):
            return
        real = len(sampler.dataset)  # type: ignore[arg-type]
        if len(range(sampler.rank, real, sampler.num_replicas)) >= len(sampler):
            return
        stock = batches is None or has_stock_iteration(batches, BatchSampler)
        if not stock or not _pads_at_end(sampler) or not getattr(loader, "in_order", True):
            self._is_padding_hidden = True
        elif batches is None:  # each item is a batch already
            self._batch = len(sampler) - 1
        else:
            self._batch, row = divmod(len(sampler) - 1, batches.batch_size)
            self._rows = row + 1

    def list_if_hidden(self, runtime: Runtime) -> None:
        """Find a custom sampler's padding by listing the indices that each rank will draw. Call on every rank."""
        if runtime.world_size == 1:
            return
        dataset = getattr(self._loader, "dataset", None)
        size = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else 0
        is_custom = self._has_other_sampler and type(sampler_of(self._loader)) not in (SequentialSampler, RandomSampler)
        if any(runtime.gather(size > 0 and (self._is_padding_hidden or is_custom))):
            predicted = (
                _predict_indices(self._index_sampler, size) if getattr(self._loader, "in_order", False) else None
            )
            sampler = sampler_of(self._loader)
            length = len(sampler) if is_custom and isinstance(sampler, Sized) else 0
            sizes, draws, lengths = zip(*runtime.gather((size, predicted, length)), strict=True)
            if None in draws and len(set(sizes)) == 1 and 0 < sum(lengths) - size < runtime.world_size:
                _refuse("the sampler gives another order each time")
            if None not in draws and len(set(sizes)) == 1:
                indices = [index for batches in draws for batch in batches for index in batch]
                # If each rank draws a whole dataset (its own, or an unsharded one), repeated indices are not padding.
                if not self._has_other_sampler or len(set(indices)) == size < len(indices) < sum(sizes):
                    self._real_flags = _padded_batches(draws, runtime.rank)
        if self._is_padding_hidden and self._real_flags is None:
            _refuse("a random sampler or `in_order=False` hides where it is")

    def real_rows(self, batch_number: int, rows: int | None) -> slice | list[int]:
        """Return the rows of a batch that are not padding, as a slice or a list of indices."""
        if self._real_flags is not None and (flags := self._real_flags.get(batch_number)):
            if not any(flags):
                return slice(0)
            if rows == len(flags):
                return [row for row, is_real in enumerate(flags) if is_real]
            _refuse(_OTHER_ROWS)
        if self._shard is not None:
            return self._accelerates_real_rows(self._shard, batch_number, rows)
        if batch_number != self._batch:
            return slice(None)
        if not self._rows:
            return slice(0)
        if rows not in (None, self._rows):
            _refuse(_OTHER_ROWS)
        return slice(-1)

    def _accelerates_real_rows(self, shard: Any, batch_number: int, rows: int | None) -> slice:
        """Return the rows that are not padding under Accelerate's ``BatchSamplerShard``.

        It assigns batches to the ranks in turn, or splits each batch, and fills up the last ones from the start of the
        dataset.
        """
        whole, turn = shard.batch_sampler, batch_number * shard.num_processes + shard.process_index
        if shard.batch_size is None or not hasattr(whole, "sampler"):
            return slice(None) if turn < len(whole) else slice(0)
        size = shard.batch_size // (shard.num_processes if shard.split_batches else 1)
        real = len(whole.sampler) - turn * size
        if 0 < real < size and shard.even_batches and rows not in (None, size):
            _refuse(_OTHER_ROWS)
        return slice(None) if real >= size else slice(max(0, real))

    def check_total(self, batches: int, rows: int, runtime: Runtime) -> None:
        """Warn if the ranks have drawn more samples than the dataset has. Call on every rank, after the run."""
        dataset = getattr(self._loader, "dataset", None)
        drawn = batches if row_sampler(self._loader) is None else rows
        size = length_hint(dataset)  # a chain of streams has a `__len__` that may raise
        sizes, draws = zip(*runtime.gather((size, drawn)), strict=True)
        # If each rank draws a whole dataset (its own, or an unsharded one), the total is `sum(sizes)` without padding.
        if (
            self._has_other_sampler
            and self._real_flags is None
            and len(set(sizes)) == 1
            and sizes[0] < sum(draws) < sum(sizes)
        ):
            warnings.warn(
                f"The ranks drew {sum(draws)} samples from a dataset of length {sizes[0]}, and every draw counts.",
                stacklevel=2,
            )


def _predict_indices(sampler: Any, size: int) -> list[list[int]] | None:
    """Return the indices of each batch, if a copy of the sampler gives the same ones twice."""
    copy = private_sampler(sampler)
    if copy is sampler and not is_listed(sampler):
        return None
    with OwnGenerators(copy).kept(), keeping_order(sampler=copy), keep_random_state(None):
        first, second = ([np.ravel(batch).tolist() for batch in islice(copy, size + 1)] for _ in range(2))
    are_indices = all(type(index) is int for batch in first for index in batch)
    return first if first == second and are_indices else None


def _padded_batches(draws: Sequence[list[list[int]]], this_rank: int) -> dict[int, list[bool]]:
    """Return, for each of this rank's batches that has padding, its number and which of its rows are real.

    ``draws`` holds every rank's batches of indices. The first occurrence of an index is the real one.
    """
    seen: set[int] = set()
    real_by_batch = {}
    for number, batches in enumerate(zip_longest(*draws, fillvalue=[])):
        for rank, batch in enumerate(batches):
            flags = []
            for index in batch:
                flags.append(index not in seen)
                seen.add(index)
            if rank == this_rank and not all(flags):
                real_by_batch[number] = flags
    return real_by_batch


def _pads_at_end(sampler: DistributedSampler[object]) -> bool:
    method = type(sampler).__iter__
    return method.__qualname__ in _PADS_AT_END and method.__module__.split(".")[0] in _LIBRARIES


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The sampler repeats a sample to give all ranks equally many. It would count twice, because {reason}. Use "
        "torch's `DistributedSampler` and a row per sample, or a dataset whose size the number of ranks divides."
    )


class Checksum:
    """An order-independent checksum of the samples that a rank has seen."""

    def __init__(self) -> None:
        self._sums: list[Tensor | int] | None = []

    def add(self, batch: Batch) -> None:
        tensors, size = [x for x in tensors_in((batch.inputs, batch.labels)) if x.numel()], batch.size
        if self._sums is None or size is None:
            self._sums = None
        elif size and (tensors or texts_in(batch.inputs)):
            rows = [fingerprints(x).long() for x in tensors if x.shape[:1] == (size,)]
            rows += [torch.tensor([seed_of(text) for text in texts]) for texts in texts_in(batch.inputs)]
            self._sums += [size, fingerprints(torch.stack([row.to(rows[0].device) for row in rows], dim=1)).sum()]

    def total(self) -> int | None:
        """Return the checksum, or None if there were no samples or a batch's size was unknown."""
        return sum(map(int, self._sums)) if self._sums else None
