"""Iterating the user's loaders without moving them, since training may be in the middle of the same one."""

from typing import TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

T = TypeVar("T")


def private_copy(source: T) -> T:
    """A loader or stream over the same data, with workers, generators and a position of its own."""
    if isinstance(source, IterableDataset):
        return _twin(source)
    if not isinstance(source, DataLoader):
        return source
    loader = _twin(source)
    if loader is source:
        return source
    # Lightning seeds the workers of the loaders that it runs by rank, and all ranks must draw alike.
    by_rank = getattr(getattr(source.worker_init_fn, "func", None), "__name__", "") == "pl_worker_init_function"
    vars(loader).update(  # a DataLoader refuses these assignments
        dataset=private_copy(source.dataset),
        sampler=_private_sampler(source.sampler),
        batch_sampler=_private_sampler(source.batch_sampler),
        generator=None,
        persistent_workers=False,
        worker_init_fn=None if by_rank else source.worker_init_fn,
    )
    return loader


def _private_sampler(sampler: T) -> T:
    original, sampler = sampler, _twin(sampler)
    if sampler is original:  # None, or plain indices
        return sampler
    for name, value in vars(sampler).items():
        if isinstance(value, torch.Generator):
            vars(sampler)[name] = torch.Generator(value.device).manual_seed(0)
        elif name == "sampler":
            vars(sampler)[name] = _private_sampler(value)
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
    vars(twin).update(vars(item))
    return twin


def unshuffled(source: T) -> T:
    """A private copy of a loader with ``shuffle=True`` in the dataset's order, so that results can be matched to it."""
    batches = getattr(source, "batch_sampler", None)
    sampler = getattr(batches, "sampler", None)
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
        source = private_copy(source)
        own: object = getattr(source, "batch_sampler", None)
        if own is not batches:
            vars(own)["sampler"] = SequentialSampler(sampler.data_source)
    return source
