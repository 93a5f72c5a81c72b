"""Examples in any container, as batches in a fixed order."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from explainmetrics.concepts.contrasts import check_size
from explainmetrics.probe.inputs import batch_size, describe, is_bare, read_batch, take


def split(inputs: Any, step: int, what: str) -> list[Any]:
    """In-memory inputs as batches."""
    if isinstance(inputs, list | tuple) and is_bare(inputs):
        return [list(inputs[start : start + step]) for start in range(0, len(inputs), step)]
    if (size := batch_size(inputs)) is None:
        raise ValueError(
            f"{what} must be tensors with a row per example, all of one length; got {describe(inputs)}. "
            "Have a tokenizer pad, with `return_tensors='pt'`, or pass a DataLoader."
        )
    return [take(inputs, slice(start, start + step), size) for start in range(0, size, step)]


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
        self.is_inputs = is_bare(source) or isinstance(source, Mapping)
        self._plan: list[list[int]] | None = None
        if self.is_inputs:
            inputs = read_batch(source).inputs
            self._source: Any = split(inputs, step, what)
            self.size = batch_size(inputs) or sum(map(len, self._source))
        elif isinstance(source, tuple | Iterator) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise TypeError(
                f"{what} must be a tensor of model inputs, a dict of tensors, a Dataset or a DataLoader; "
                f"got {describe(source)}."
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
        return len(self._source) if self.is_inputs else None if self._plan is None else len(self._plan)

    def batches(self, first: int, step: int) -> Iterator[tuple[int, Any]]:
        """Every ``step``-th batch from ``first``, numbered. A stream's others are read and dropped."""
        if self._plan is None:
            return islice(enumerate(self._source), first, None, step)
        numbers, given = range(first, len(self._plan), step), self._source
        loader = DataLoader(
            given.dataset,
            batch_sampler=[self._plan[number] for number in numbers],
            collate_fn=given.collate_fn,
            num_workers=given.num_workers,
            worker_init_fn=given.worker_init_fn,
            multiprocessing_context=given.multiprocessing_context,
        )
        return zip(numbers, loader, strict=True)


def _indices(loader: Any) -> list[int] | None:
    """Every example that a loader can draw, once and in order; None if it can only be streamed."""
    stock = type(loader).__iter__ is DataLoader.__iter__
    if not stock or isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    whole = isinstance(sampler, RandomSampler) and sampler.num_samples >= len(loader.dataset)
    if whole or isinstance(sampler, DistributedSampler):
        return list(range(len(loader.dataset)))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # a sampler that draws must draw the same on every rank
        drawn = [i for batch in loader.batch_sampler for i in batch] if sampler is None else sampler
        return sorted(set(map(int, drawn)))
