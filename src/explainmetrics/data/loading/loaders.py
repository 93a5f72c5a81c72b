"""Iterating the user's loaders without moving them, since training may be in the middle of the same one."""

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

# Where torchdata's loaders and samplers, and the streams of `datasets`, keep a position, with its value at the start.
_POSITIONS = {
    "_iterator": None,
    "next_iter_state": None,
    "_initial_iter_for_state_dict": False,
    "next_yielded": None,
    "_starting_state_dict": None,
}
_BATCHING = ("_batched", "_batch_fn", "_batch_arrow_table")  # the functions behind `batched` and `batch`


def private_copy(source: T) -> T:
    """A loader or stream over the same data, with workers, generators and a position of its own."""
    if isinstance(source, IterableDataset):
        return _twin(source)
    if not isinstance(source, DataLoader):
        return source
    if (base := getattr(source, "base_dataloader", None)) is not None:
        return cast(T, _unprepared(base))
    loader = _twin(source)
    if loader is source:
        return source
    # Lightning seeds the workers of the loaders that it runs by rank, and all ranks must draw alike.
    by_rank = getattr(getattr(source.worker_init_fn, "func", None), "__name__", "") == "pl_worker_init_function"
    vars(loader).update(  # a DataLoader refuses these assignments
        dataset=private_copy(source.dataset),
        sampler=private_sampler(source.sampler),
        batch_sampler=private_sampler(source.batch_sampler),
        generator=None,
        persistent_workers=False,
        worker_init_fn=None if by_rank else source.worker_init_fn,
    )
    return loader


def _unprepared(base: DataLoader[object]) -> DataLoader[object]:
    """The loader inside Accelerate's, which talks to the other ranks. A stream is read whole, without its padding."""
    loader = private_copy(base)
    if type(loader.dataset).__name__ == "IterableDatasetShard":
        vars(loader)["dataset"] = private_copy(cast(Any, loader.dataset).dataset)
    return loader


def whole_batches(batches: Any) -> Any:
    """The batch sampler of all ranks, if this is Accelerate's shard of it; else itself."""
    return batches.batch_sampler if hasattr(batches, "even_batches") else batches


def private_sampler(sampler: T) -> T:
    """Return a copy with generators of its own."""
    original, sampler = sampler, _twin(sampler)
    if sampler is original:  # None, or plain indices
        return sampler
    for name, value in vars(sampler).items():
        if isinstance(value, torch.Generator):
            vars(sampler)[name] = torch.Generator(value.device).manual_seed(0)
        elif name in ("sampler", "batch_sampler"):
            vars(sampler)[name] = private_sampler(value)
    return sampler


def _twin(item: T) -> T:
    """An object with the same attributes; ``item`` itself if it holds more, or would close shared files at its end.

    ``copy.copy`` goes through pickling's methods, in which datasets drop their open files.
    """
    kind = type(item)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if kind.__new__ is not object.__new__ or has_slots or hasattr(kind, "__del__") or not hasattr(item, "__dict__"):
        return item
    twin = object.__new__(kind)
    is_theirs = any(base.__module__.split(".")[0] in ("torchdata", "datasets") for base in kind.__mro__)
    vars(twin).update(vars(item), **{name: x for name, x in _POSITIONS.items() if is_theirs and name in vars(item)})
    return twin


def row_sampler(loader: object) -> Any:
    """What draws each batch's indices, if anything. A dataset that fetches rows in bulk has it as its ``sampler``."""
    batches, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return sampler if batches is None and isinstance(sampler, BatchSampler) else batches


def sampler_of(loader: object) -> object:
    """The sampler of single items. Beside a ``batch_sampler``, the loader's own is a dummy."""
    batches = whole_batches(row_sampler(loader))
    return getattr(loader if batches is None else batches, "sampler", None)


def is_listed(sampler: object) -> bool:
    """Whether the user has written down which samples to take, and so in which order."""
    return isinstance(sampler, Sequence) or is_array(sampler)


def unshuffled(loader: DataLoader[object], seed: int) -> DataLoader[object]:
    """A private copy in the dataset's order, if it has ``shuffle=True`` or draws ready batches."""
    sampler, own = sampler_of(loader), private_copy(loader)
    if own is loader or isinstance(loader.dataset, IterableDataset):
        return own
    keeps_order = is_listed(sampler) or isinstance(sampler, SequentialSampler | DistributedSampler)
    if row_sampler(own) is None and isinstance(sampler, Sized) and not keeps_order:
        with keep_random_state(None, seed):
            vars(own)["sampler"] = sorted(own.sampler)
    if _shuffles(sampler) and row_sampler(own) is not row_sampler(loader):
        vars(whole_batches(row_sampler(own)))["sampler"] = SequentialSampler(range(len(cast(Sized, sampler))))
    return own


def is_random_sampler(sampler: object) -> TypeGuard[RandomSampler]:
    """Check for torch's own, or for torchdata's, which is no subclass of it."""
    kind = type(sampler)
    return kind is RandomSampler or (kind.__name__ == "RandomSampler" and kind.__module__.startswith("torchdata."))


def _shuffles(sampler: object) -> bool:
    return is_random_sampler(sampler) and not sampler.replacement and len(sampler) == len(sampler.data_source)


def has_stock_iteration(item: object, base: type[DataLoader[object] | BatchSampler]) -> bool:
    """Check that a loader or a batch sampler draws as its ``base`` class in torch does. So do torchdata's."""
    method = type(item).__iter__  # type: ignore[attr-defined]
    return method is base.__iter__ or method.__module__.startswith("torchdata.stateful_dataloader.")


def yields_batches(stream: object) -> bool:
    """Check for a WebLoader, or for a stream of webdataset or ``datasets`` that has a stage which makes batches."""
    stages = [x if isinstance(x, DataLoader) else getattr(x, "f", None) for x in getattr(stream, "pipeline", ())]
    stage = getattr(stream, "_ex_iterable", None)
    while stage is not None:
        function, stage = getattr(stage, "function", None), getattr(stage, "ex_iterable", None)
        stages.insert(0, getattr(function, "func", function))
    names = ["_batched" if isinstance(x, DataLoader) else getattr(x, "__name__", "") for x in stages]
    return [name for name in names if name in (*_BATCHING, "_unbatched")][-1:] not in ([], ["_unbatched"])


class RecordedDraws:
    """Stands in for a private loader's ``batch_sampler``: it fixes the draws by a seed, and notes each batch's."""

    def __init__(self, batches: Iterable[object], seed: int) -> None:
        self._batches, self._seed = batches, seed
        self._drawn: deque[object] = deque()

    def __iter__(self) -> Iterator[object]:
        batches = chain.from_iterable([self._batches])  # which starts them only at the first draw
        for number in count():
            with keep_random_state(None, seed_of(self._seed, "sampler", number)):
                indices = next(batches, None)
            if indices is None:
                return
            self._drawn.append(indices)
            yield indices

    def replayed(self) -> Iterator[object]:
        """The indices of each batch that the loader has given, though its workers may be further on."""
        while self._drawn:
            yield self._drawn.popleft()
