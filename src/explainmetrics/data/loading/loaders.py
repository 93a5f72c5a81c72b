"""Iterating the user's DataLoaders without changing their state, since training may be iterating the same one."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain, count
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.data.nested import is_array

T = TypeVar("T")

# The attributes in which torchdata's loaders and samplers and `datasets` streams track progress, with initial values.
_INITIAL_STATE = {
    "_iterator": None,
    "next_iter_state": None,
    "_initial_iter_for_state_dict": False,
    "next_yielded": None,
    "_starting_state_dict": None,
}
_BATCHING = ("_batched", "_batch_fn", "_batch_arrow_table")  # the functions behind `batched` and `batch`


def private_copy(source: T) -> T:
    """Return a copy of a DataLoader or ``IterableDataset`` with its own workers, generators and iteration state.

    The data is shared. Anything else, or an object that cannot be copied safely, is returned as it is.
    """
    if isinstance(source, IterableDataset):
        return _shallow_copy(source)
    if not isinstance(source, DataLoader):
        return source
    if (base := getattr(source, "base_dataloader", None)) is not None:
        return cast(T, _without_accelerate(base))
    loader = _shallow_copy(source)
    if loader is source:
        return source
    # Lightning's `worker_init_fn` seeds workers by rank, but here all ranks must draw the same random numbers.
    seeds_by_rank = getattr(getattr(source.worker_init_fn, "func", None), "__name__", "") == "pl_worker_init_function"
    vars(loader).update(  # `DataLoader.__setattr__` rejects some of these assignments
        dataset=private_copy(source.dataset),
        sampler=private_sampler(source.sampler),
        batch_sampler=private_sampler(source.batch_sampler),
        generator=None,
        persistent_workers=False,
        worker_init_fn=None if seeds_by_rank else source.worker_init_fn,
    )
    return loader


def _without_accelerate(base: DataLoader[object]) -> DataLoader[object]:
    """Copy the DataLoader inside Accelerate's wrapper, since the wrapper communicates with the other ranks.

    A sharded ``IterableDataset`` is replaced by the whole dataset, without the shard's padding.
    """
    loader = private_copy(base)
    if type(loader.dataset).__name__ == "IterableDatasetShard":
        vars(loader)["dataset"] = private_copy(cast(Any, loader.dataset).dataset)
    return loader


def unsharded_batch_sampler(batches: Any) -> Any:
    """Return the unsharded batch sampler inside Accelerate's ``BatchSamplerShard``, and any other unchanged."""
    return batches.batch_sampler if hasattr(batches, "even_batches") else batches


def private_sampler(sampler: T) -> T:
    """Return a copy of a sampler with its own generators, or the sampler itself if it cannot be copied."""
    original, sampler = sampler, _shallow_copy(sampler)
    if sampler is original:  # None, or plain indices
        return sampler
    for name, value in vars(sampler).items():
        if isinstance(value, torch.Generator):
            vars(sampler)[name] = torch.Generator(value.device).manual_seed(0)
        elif name in ("sampler", "batch_sampler"):
            vars(sampler)[name] = private_sampler(value)
    return sampler


def _shallow_copy(item: T) -> T:
    """Return a new object with the same attributes, and with any known iteration state reset.

    Return ``item`` itself if it has state outside ``__dict__``, or a ``__del__`` that could close shared files.
    ``copy.copy`` is avoided because it calls the pickling methods, in which datasets drop their open files.
    """
    kind = type(item)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if kind.__new__ is not object.__new__ or has_slots or hasattr(kind, "__del__") or not hasattr(item, "__dict__"):
        return item
    clone = object.__new__(kind)
    is_stateful = any(base.__module__.split(".")[0] in ("torchdata", "datasets") for base in kind.__mro__)
    vars(clone).update(
        vars(item), **{name: x for name, x in _INITIAL_STATE.items() if is_stateful and name in vars(item)}
    )
    return clone


def row_sampler(loader: object) -> Any:
    """Return the sampler that yields each batch's indices, or None.

    This is the ``batch_sampler``, or a ``BatchSampler`` passed as ``sampler`` for a dataset that fetches whole batches.
    """
    batches, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return sampler if batches is None and isinstance(sampler, BatchSampler) else batches


def sampler_of(loader: object) -> object:
    """Return the sampler of single indices. With a ``batch_sampler``, ``loader.sampler`` is only a placeholder."""
    batches = unsharded_batch_sampler(row_sampler(loader))
    return getattr(loader if batches is None else batches, "sampler", None)


def is_listed(sampler: object) -> bool:
    """Check whether a sampler is an explicit list or array of indices, whose order the user has chosen."""
    return isinstance(sampler, Sequence) or is_array(sampler)


def unshuffled(loader: DataLoader[object], seed: int) -> DataLoader[object]:
    """Return a private copy of the loader, in dataset order if it has ``shuffle=True`` or samples pre-built batches."""
    sampler, private = sampler_of(loader), private_copy(loader)
    if private is loader or isinstance(loader.dataset, IterableDataset):
        return private
    keeps_order = is_listed(sampler) or isinstance(sampler, SequentialSampler | DistributedSampler)
    if row_sampler(private) is None and isinstance(sampler, Sized) and not keeps_order:
        with keep_random_state(None, seed):
            vars(private)["sampler"] = sorted(private.sampler)
    if _shuffles(sampler) and row_sampler(private) is not row_sampler(loader):
        vars(unsharded_batch_sampler(row_sampler(private)))["sampler"] = SequentialSampler(
            range(len(cast(Sized, sampler)))
        )
    return private


def is_random_sampler(sampler: object) -> TypeGuard[RandomSampler]:
    """Check for torch's ``RandomSampler``, or for torchdata's, which does not subclass it."""
    kind = type(sampler)
    return kind is RandomSampler or (kind.__name__ == "RandomSampler" and kind.__module__.startswith("torchdata."))


def _shuffles(sampler: object) -> bool:
    """Check whether a sampler yields a random permutation of the whole dataset, as ``shuffle=True`` does."""
    return is_random_sampler(sampler) and not sampler.replacement and len(sampler) == len(sampler.data_source)


def has_stock_iteration(item: object, base: type[DataLoader[object] | BatchSampler]) -> bool:
    """Check whether a loader or batch sampler uses the ``__iter__`` of torch's ``base`` class, or torchdata's."""
    method = type(item).__iter__  # type: ignore[attr-defined]
    return method is base.__iter__ or method.__module__.startswith("torchdata.stateful_dataloader.")


def yields_batches(stream: object) -> bool:
    """Check for a ``WebLoader``, or a webdataset or ``datasets`` stream whose pipeline already batches its samples."""
    stages = [x if isinstance(x, DataLoader) else getattr(x, "f", None) for x in getattr(stream, "pipeline", ())]
    stage = getattr(stream, "_ex_iterable", None)
    while stage is not None:
        function, stage = getattr(stage, "function", None), getattr(stage, "ex_iterable", None)
        stages.insert(0, getattr(function, "func", function))
    names = ["_batched" if isinstance(x, DataLoader) else getattr(x, "__name__", "") for x in stages]
    return [name for name in names if name in (*_BATCHING, "_unbatched")][-1:] not in ([], ["_unbatched"])


class RecordedDraws:
    """A replacement for a private loader's ``batch_sampler`` that seeds its draws and records each batch's indices."""

    def __init__(self, batches: Iterable[object], seed: int) -> None:
        self._batches, self._seed = batches, seed
        self._drawn: deque[object] = deque()

    def __iter__(self) -> Iterator[object]:
        batches = chain.from_iterable([self._batches])  # delays `iter()` until the first seeded draw
        for number in count():
            with keep_random_state(None, seed_of(self._seed, "sampler", number)):
                indices = next(batches, None)
            if indices is None:
                return
            self._drawn.append(indices)
            yield indices

    def replayed(self) -> Iterator[object]:
        """Yield each batch's indices in order, for the caller to take one per batch, as workers may prefetch more."""
        while self._drawn:
            yield self._drawn.popleft()
