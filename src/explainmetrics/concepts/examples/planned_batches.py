"""Loading chosen indices of a DataLoader's dataset, with a seed for each batch."""

from collections.abc import Sized
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.types import CollateFn
from explainmetrics.data.loading.loaders import has_stock_iteration, is_random_sampler, sampler_of


def sampled_indices(loader: DataLoader[object]) -> list[int] | None:
    """Return every index that a DataLoader can sample, once each and sorted. Return None if it can only be iterated."""
    if not has_stock_iteration(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    batches = loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else sampler_of(loader)
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, DistributedSampler | RandomSampler) or is_random_sampler(sampler):
        size = len(cast(Sized, loader.dataset))
        if isinstance(sampler, DistributedSampler) or sampler.num_samples >= size:
            return list(range(size))
    with keep_random_state(None, 0):  # a random sampler must give the same indices on every rank
        drawn = [i for batch in batches or () for i in batch] if sampler is None else sampler
        return sorted(set(map(int, drawn)))


class PlannedBatch(NamedTuple):
    """The dataset indices of one batch, and the seed to load them with."""

    seed: int
    indices: list[int]


def seeded_loader(
    loader: DataLoader[object], plan: list[PlannedBatch], device: torch.device | None
) -> DataLoader[object]:
    """Return a DataLoader of the planned batches, with ``loader``'s dataset, workers and ``collate_fn``."""
    fetcher = _Fetcher(
        loader.dataset, loader.collate_fn, loader.batch_sampler is not None, None if loader.num_workers else device
    )
    return DataLoader(
        fetcher,
        batch_size=None,
        sampler=plan,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


class _Fetcher(Dataset[object]):
    """A dataset wrapper that loads a whole ``PlannedBatch`` under its seed.

    It forwards attribute access to the dataset, since a ``worker_init_fn`` may read and set attributes.
    """

    def __init__(
        self, dataset: Dataset[object], collate: CollateFn, batches: bool, device: torch.device | None
    ) -> None:
        vars(self)["_parts"] = dataset, collate, batches, device

    def __getitem__(self, planned: PlannedBatch) -> object:
        dataset, collate, batches, device = vars(self)["_parts"]
        with keep_random_state(device, planned.seed):
            if not batches:  # each item is a batch already
                return collate(dataset[planned.indices[0]])
            if fetch_many := getattr(dataset, "__getitems__", None):
                return collate(fetch_many(planned.indices))
            samples = [dataset[index] for index in planned.indices]
            # A `collate_fn` that drops unreadable samples may never have met a batch of nothing else.
            return None if all(x is None for x in samples) else collate(samples)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_parts"][0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["_parts"][0], name, value)


def _unchanged(batch: object) -> object:
    return batch
