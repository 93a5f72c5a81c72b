"""Samples that come twice: as a sampler's padding, or because several ranks were given the same data."""

import warnings
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from explainmetrics.core.batch import Batch
from explainmetrics.core.draws import fingerprints, seed_of
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.texts import texts_in
from explainmetrics.evaluation.loaders import row_sampler, sampler_of, whole_batches

# The samplers of torch and of both Lightning packages, which are known to put the padding last in a rank's stream.
_KNOWN = ("DistributedSampler.__iter__", "DistributedSamplerWrapper.__iter__")
_LIBRARIES = ("torch", "lightning", "lightning_fabric")


def is_shared_out(loader: object) -> bool:
    """Whether its sampler gives each rank a part of one dataset."""
    batches = row_sampler(loader)
    return isinstance(sampler_of(loader), DistributedSampler) or whole_batches(batches) is not batches


class RepeatedSample:
    """Follows one loader through one run. A rank's padding comes last: one sample, or Accelerate's several."""

    def __init__(self, loader: object) -> None:
        self._batch, self._rows = -1, 0
        self._loader = loader
        batches, sampler = row_sampler(loader), sampler_of(loader)
        self._shard = batches if whole_batches(batches) is not batches else None
        self._is_foreign = not is_shared_out(loader)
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
        if self._shard is not None:
            return self._accelerates_real_rows(self._shard, batch_number, rows)
        if batch_number != self._batch:
            return slice(None)
        if not self._rows:
            return slice(0)
        if rows not in (None, self._rows):
            _warn("the `collate_fn` adds or removes rows")
            return slice(None)
        return slice(-1)

    def _accelerates_real_rows(self, shard: Any, batch_number: int, rows: int | None) -> slice:
        """It deals batches out in turn, or splits each, and starts again at the first samples until all are full."""
        whole, turn = shard.batch_sampler, batch_number * shard.num_processes + shard.process_index
        if shard.batch_size is None or not hasattr(whole, "sampler"):
            return slice(None) if turn < len(whole) else slice(0)
        size = shard.batch_size // (shard.num_processes if shard.split_batches else 1)
        real = len(whole.sampler) - turn * size
        if 0 < real < size and shard.even_batches and rows not in (None, size):
            _warn("the `collate_fn` adds or removes rows")
            return slice(None)
        return slice(None) if real >= size else slice(max(0, real))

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


class Checksum:
    """Of the samples that a rank has seen, in any order. It is None if a batch holds anything that cannot be read."""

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
        return sum(map(int, self._sums)) if self._sums else None
