"""Examples in any container, as batches in a fixed order."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from itertools import count
from typing import Any
from zlib import crc32

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Host
from explainmetrics.model.inputs import Batch, MaskOf, Unpack, batch_size, describe, is_bare, read_batch, take


def split(inputs: Any, step: int, what: str) -> tuple[list[Any], int]:
    """In-memory inputs as batches, and their number of rows."""
    if isinstance(inputs, list | tuple) and is_bare(inputs):
        return [list(inputs[start : start + step]) for start in range(0, len(inputs), step)], len(inputs)
    if (size := batch_size(inputs)) is None:
        raise ValueError(
            f"{what} must be tensors with a row per example, all of one length; got {describe(inputs)}. "
            "Have a tokenizer pad, with `return_tensors='pt'`, or pass a DataLoader."
        )
    return [take(inputs, slice(start, start + step), size) for start in range(0, size, step)], size


class ExampleSet:
    """A concept's examples, or the negatives.

    Batches are the same on every rank and at every run, so that ranks can share them out.
    """

    def __init__(self, what: str, source: Any, step: int) -> None:
        if isinstance(source, str | os.PathLike):
            source = torch.load(source, map_location="cpu", weights_only=True)
        self.what = what
        self.size: int | None = None
        # Tensors, dicts of them and texts are model inputs. Anything else yields batches, perhaps labelled.
        self._is_inputs = is_bare(source) or isinstance(source, Mapping)
        self._source: Any
        self._plan: list[list[int]] | None = None
        if self._is_inputs:
            self._source, self.size = split(read_batch(source).inputs, step, what)
        elif isinstance(source, tuple | Iterator) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise TypeError(
                f"{what} must be a tensor of model inputs, a dict of tensors, a Dataset or a DataLoader; "
                f"got {describe(source)}. Give a model's several inputs as a dict, by argument name."
            )
        else:
            examples = isinstance(source, Dataset) or hasattr(source, "__getitem__")
            self._source = DataLoader(source, batch_size=step) if examples else source
            if (indices := _indices(self._source)) is not None:
                step = getattr(self._source.batch_sampler, "batch_size", step)
                self._plan = [indices[start : start + step] for start in range(0, len(indices), step)]
                self.size = len(indices)
        if self.size is not None:
            check_size(what, self.size)

    @property
    def expected_size(self) -> int:
        """For estimates: a stream's own idea of its length, or 0."""
        dataset = getattr(self._source, "dataset", None)
        return self.size or (len(dataset) if isinstance(dataset, Sized) else 0)

    @property
    def num_batches(self) -> int | None:
        return len(self._source) if self._is_inputs else None if self._plan is None else len(self._plan)

    def batches(self, first: int, step: int, seed: int, read: Callable[[Any], Batch]) -> Iterator[tuple[int, Batch]]:
        """Every ``step``-th batch from ``first``, numbered. A stream's others are drawn and dropped.

        Random augmentations depend on the seed, the set and the batch, and on nothing else.
        """

        def seeded(number: int) -> AbstractContextManager[None]:
            return keep_random_state(None, crc32(repr((seed, self.what, number)).encode()))

        numbers, source = count(), self._source
        if self._plan is not None:
            options = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
            same = {name: getattr(source, name) for name in options}
            numbers = count(first, step)
            source = DataLoader(source.dataset, batch_sampler=self._plan[first::step], **same)
        with seeded(-1):
            iterator = iter(source)
        for number in numbers:
            with seeded(number):
                if (drawn := next(iterator, None)) is None:
                    return
                batch = read(drawn) if number % step == first else None
            if batch is not None:
                yield number, batch

    def read(self, batch: Any, host: Host, unpack: Unpack | None, mask: MaskOf | None) -> Batch:
        """Bare inputs go to the model as they are. A whole batch is treated like an evaluated one."""
        single = isinstance(batch, list | tuple) and len(batch) == 1 and not is_bare(batch)
        if self._is_inputs or single or is_bare(batch):
            if host.transforms and not self._is_inputs:
                raise ValueError(
                    f"{self.what} yields bare inputs, which may or may not need your batch transfer hooks. Have it "
                    "yield whole batches, with any label, to apply them; or pass a tensor of finished model inputs."
                )
            return read_batch(batch if single else (batch, None), None, mask)
        try:
            return read_batch(host.prepare(batch), unpack, mask)
        except (TypeError, LookupError, ValueError) as error:
            raise TypeError(
                f"{self.what} yields batches that cannot be read like the evaluated ones ({error!r}). "
                "Have it yield the same structure, or bare inputs, or set `unpack`."
            ) from error


def _indices(loader: Any) -> list[int] | None:
    """Every example that a loader can draw, once and in order; None if it can only be streamed."""
    stock = type(loader).__iter__ is DataLoader.__iter__
    if not stock or isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    whole = isinstance(sampler, RandomSampler) and sampler.num_samples >= len(loader.dataset)
    if whole or isinstance(sampler, DistributedSampler):
        return list(range(len(loader.dataset)))
    with keep_random_state(None, 0):  # a sampler that draws must draw the same on every rank
        drawn = [i for batch in loader.batch_sampler for i in batch] if sampler is None else sampler
        return sorted(set(map(int, drawn)))
