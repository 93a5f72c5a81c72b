"""Batching single samples: a ``datasets.Dataset``, or a list of sequences of different lengths.

Nothing is padded, since few models ignore padding without a mask. Instead, samples of the same shape share a batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.nested import is_array, is_numbers, listed, tensors_in
from explainmetrics.data.texts import is_texts

_NUM_INSPECTED = 8
Shapes = tuple[tuple[int, ...] | None, ...]  # the shape of each of a sample's entries


def has_columns(data: object) -> bool:
    """Check for a dataset from the ``datasets`` library, whose rows hold plain lists."""
    return hasattr(type(data), "column_names") and not isinstance(data, Mapping)


def is_indexed_dataset(data: object) -> bool:
    """Check for a ``datasets.Dataset``, as opposed to a streamed one."""
    return has_columns(data) and hasattr(data, "__getitems__")


def are_sequences(value: object) -> bool:
    """Check for a list of arrays with the same dtype, whose shapes differ in at most one dimension."""
    if type(value) is not list or not value or not all(_has_axes(x) or (is_numbers(x) and x) for x in value):
        return False
    shapes = {x.shape if _has_axes(x) else (len(x),) for x in value}
    are_alike = len({*map(len, shapes)}) == len({getattr(x, "dtype", None) for x in value}) == 1
    return are_alike and sum(len({*lengths}) > 1 for lengths in zip(*shapes, strict=True)) <= 1


def are_waveforms(value: Any) -> bool:
    """Check for 1-D sequences of different lengths, which can be neither batches nor a model's several inputs."""
    return are_sequences(value) and np.ndim(value[0]) == 1 and len({*map(len, value)}) > 1


def samples_in(data: Any) -> Any:
    """Return the data as an indexable collection of single samples, or None if it is in another form."""
    if is_indexed_dataset(data) or are_waveforms(data):
        return data
    if type(data) not in (tuple, list) or len(data) not in (2, 3) or not are_sequences(data[0]):
        return None
    inputs, labels, *regions = data
    if labels is None:
        return inputs if len({*map(len, inputs)}) > 1 and not regions else None
    labels = listed(labels)
    if not (is_array(labels) or is_numbers(labels)) or all(len(x) == len(labels) for x in inputs):  # several inputs
        return None
    if {len(labels), *map(len, regions)} != {len(inputs)}:
        raise ValueError(f"`data` has {len(inputs)} sequences and {len(labels)} labels: give one each.")
    return list(zip(inputs, as_tensor(labels, "labels"), *regions, strict=True))


class ShapeBatchSampler:
    """A batch sampler that groups samples of the same shape.

    The largest batches come first, since the model is probed on the first one, and a single sample reveals little.
    """

    def __init__(self, samples: Any, step: int) -> None:
        by_shape: dict[Shapes, list[int]] = {}
        for index, shape in enumerate(_shapes(samples)):
            by_shape.setdefault(shape, []).append(index)
        runs = (rows[start : start + step] for rows in by_shape.values() for start in range(0, len(rows), step))
        self._batches = sorted(runs, key=len, reverse=True)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def runs_of_one_shape(samples: Any, step: int) -> list[range]:
    """Return the index ranges of batches of at most ``step`` consecutive samples of the same shape."""
    runs, start = [], 0
    for _, alike in groupby(_shapes(samples)):
        stop = start + len(list(alike))
        runs += [range(first, min(stop, first + step)) for first in range(start, stop, step)]
        start = stop
    return runs


def collated(rows: Sequence[Any]) -> Any:
    """Collate samples into a batch.

    Unlike ``default_collate``, this treats a list of numbers as a vector, and does not transpose texts, chats or
    rationales.
    """
    if isinstance(rows[0], Mapping):
        return _collate_dicts(rows)
    if type(rows[0]) is tuple:
        return tuple(collated(column) for column in zip(*rows, strict=True))
    if isinstance(rows[0], Image):
        raise TypeError("The data holds PIL images. Make them the model's inputs with `dataset.with_transform(...)`.")
    shapes = {_array_shape(row) for row in rows}
    if None in shapes:
        return list(rows)
    if len(shapes) > 1:
        raise ValueError("The samples of a batch differ in shape. Resize them, or pass a DataLoader that pads them.")
    return torch.stack(list(rows)) if isinstance(rows[0], Tensor) else as_tensor(np.array(rows), "inputs")


PLAIN_COLLATE_FNS = (default_collate, default_convert, collated)  # they keep the samples' order and values


def _collate_dicts(rows: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Collate dict samples by key. Entries that no model could take, such as lists of tags, become None."""
    columns = {key: collated([row[key] for row in rows]) for key in rows[0] if key != "regions"}
    batch = {key: None if isinstance(x, list) and not is_texts(listed(x)) else x for key, x in columns.items()}
    if "regions" in rows[0]:
        regions = [row["regions"] for row in rows]
        if any(x.ndim > 1 for x in tensors_in(batch)):  # not raw text, so these are masks or boxes
            regions = [as_tensor(x, "regions") for x in regions]
            return {**batch, "regions": torch.stack(regions) if len({x.shape for x in regions}) == 1 else regions}
        batch["regions"] = regions
    return batch


def _has_axes(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _shapes(samples: Any) -> list[Shapes]:
    """Return the shapes of each sample's entries.

    A dataset's images are slow to load, so if the first few have the same shape, all are assumed to have it.
    """
    first = [_shapes_in(samples[index]) for index in range(min(_NUM_INSPECTED, len(samples)))]
    if has_columns(samples) and len({*first}) == 1 and any(len(shape or ()) > 2 for shape in first[0]):
        return first[:1] * len(samples)
    return first + [_shapes_in(samples[index]) for index in range(len(first), len(samples))]


def _shapes_in(sample: object) -> Shapes:
    if isinstance(sample, Mapping):
        sample = tuple(x for key, x in sample.items() if key != "regions")
    return tuple(chain(*map(_shapes_in, sample))) if type(sample) is tuple else (_array_shape(sample),)


def _array_shape(value: object) -> tuple[int, ...] | None:
    """Return the shape of a number, numeric array or nested list of numbers, or None for anything else."""
    if isinstance(value, list):
        inner = _array_shape(value[0]) if value else None
        return None if inner is None else (len(value), *inner)
    if isinstance(value, np.ndarray | np.generic):
        return value.shape if value.dtype.kind in "biuf" else None
    return tuple(value.shape) if isinstance(value, Tensor) else () if isinstance(value, Number) else None
