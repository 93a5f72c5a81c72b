"""Loading each batch of examples under a seed of its own, in whichever process fetches it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from explainmetrics.core.randomness import keep_random_state


class PlannedBatch(NamedTuple):
    seed: int
    indices: list[int]


def seeded_loader(
    loader: DataLoader[object], plan: list[PlannedBatch], device: torch.device | None
) -> DataLoader[object]:
    """Draws the planned batches from ``loader``'s dataset, with its workers and its ``collate_fn``."""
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
    """Stands in for a dataset, whose attributes it passes on: a ``worker_init_fn`` may read and set them."""

    def __init__(
        self, dataset: Dataset[object], collate: Callable[[Any], object], batches: bool, device: torch.device | None
    ) -> None:
        vars(self)["_parts"] = dataset, collate, batches, device

    def __getitem__(self, planned: PlannedBatch) -> object:
        dataset, collate, batches, device = vars(self)["_parts"]
        with keep_random_state(device, planned.seed):
            if not batches:  # each item is a batch already
                return collate(dataset[planned.indices[0]])
            if fetch_many := getattr(dataset, "__getitems__", None):
                return collate(fetch_many(planned.indices))
            return collate([dataset[index] for index in planned.indices])

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_parts"][0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["_parts"][0], name, value)


def _unchanged(batch: object) -> object:
    return batch
