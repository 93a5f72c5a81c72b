"""Splitting the user's ``data``, in any supported container, into batches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from types import MappingProxyType
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from explainmetrics.core.checks import describe
from explainmetrics.core.types import Data, MaskFn, UnpackFn
from explainmetrics.data.batch import Batch, is_bare, read_batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.loading.loaders import private_copy, yields_batches
from explainmetrics.data.loading.samples import ShapeBatchSampler, collated, has_columns, samples_in
from explainmetrics.data.nested import count_rows, is_array, is_numbers, listed, plain, take
from explainmetrics.data.texts import is_texts, mark_text_columns, texts_in


class Piece(NamedTuple):
    """A batch sliced from in-memory data. It is already split into inputs and labels, so ``unpack`` is not applied."""

    inputs: object
    labels: object
    regions: object = None
    fields: Mapping[str, Any] = MappingProxyType({})  # the `Batch` fields for DataFrames and tensor subclasses


def read_item(item: object, unpack: UnpackFn | None, mask: MaskFn | None, *, regions: bool = False) -> Batch:
    """Convert a user's batch, or a ``Piece`` from :func:`batches_of`, to a ``Batch``."""
    if isinstance(item, Piece):
        return replace(read_batch(item[:3], None, mask, regions=True), **item.fields)
    return read_batch(item, unpack, mask, regions=regions)


def mark_loader_text_columns(loader: object, item: object) -> object:
    """Return a batch from ``loader`` with its text columns marked, so that they cannot be confused with text pairs."""
    is_collated = getattr(loader, "collate_fn", None) is default_collate
    return mark_text_columns(item, is_collated=is_collated) if texts_in(item) else item


def split(inputs: object, step: int, what: str) -> tuple[list[object], int]:
    """Split in-memory inputs into batches of ``step`` rows. Return the batches and the total number of rows."""
    if (size := count_rows(inputs)) is None:
        raise ValueError(
            f"{what} must be tensors with a row per example, all of one length; got {describe(inputs)}. "
            "Have a tokenizer pad, with `return_tensors='pt'`, or pass a DataLoader."
        )
    return [take(inputs, slice(start, start + step), size) for start in range(0, size, step)], size


def batches_of(data: Data, step: int, *, unpacks: bool, regions: bool = False) -> Iterable[object]:
    """Return an iterable over the batches of ``data``. Data that is not yet batched gets the batch size ``step``.

    ``unpacks`` says that the user has passed ``unpack``, so a mapping is only sliced, and left for it to read. With
    ``regions``, a tuple of three is inputs, labels and regions, and not three batches.
    """
    if (samples := samples_in(data)) is not None:
        return DataLoader(samples, batch_sampler=ShapeBatchSampler(samples, step), collate_fn=collated)
    if isinstance(data, IterableDataset) and yields_batches(data):
        return private_copy(data)
    if isinstance(data, Dataset):
        return DataLoader(private_copy(data), batch_size=step, collate_fn=collated if has_columns(data) else None)
    if isinstance(data, Mapping) and unpacks:
        return split(plain(data), step, "`data`")[0]
    is_triple = regions and isinstance(data, tuple) and len(data) == 3 and _is_pair(data[:2])
    if is_bare(data) or isinstance(data, Mapping) or _is_pair(data) or is_triple:
        return _pieces(data, step)
    if not isinstance(data, Iterable):
        raise TypeError(f"`data` must be a DataLoader or an (inputs, labels) pair, got {type(data).__name__}.")
    if isinstance(data, list) and data and not unpacks and _is_one_sample(data[0]):
        raise ValueError(
            "`data` is a list of batches, but its first has a bare number for a label, as a single sample does. "
            "Put single samples in a DataLoader, as in `DataLoader(data, batch_size=32)`."
        )
    return private_copy(data)


def _pieces(data: object, step: int) -> list[Piece]:
    """Split in-memory inputs, labels and regions into batches of ``step`` rows."""
    whole = read_batch(data, regions=True)
    pieces, size = split(whole.inputs, step, "`data`")
    if whole.regions is not None and count_rows(whole.regions) != size:
        raise ValueError(f"`data` has {size} inputs, and its regions are {describe(whole.regions)}: give one each.")
    labels = None if whole.labels is None else _checked_labels(whole, size)
    per_sample = labels, whole.regions, whole.frame_rows
    shared: dict[str, object] = {"columns": whole.columns, "frames": whole.frames, "subclasses": whole.subclasses}
    shared["whole"] = replace(whole, labels=labels) if len(pieces) > 1 else None
    rest = (take(per_sample, slice(start, start + step), size) for start in range(0, size, step))
    return [
        Piece(x, y, flags, {**shared, "frame_rows": rows}) for x, (y, flags, rows) in zip(pieces, rest, strict=True)
    ]


def _checked_labels(whole: Batch, size: int) -> object:
    """Return the labels as a tensor with ``size`` rows. Class names stay strings, for a model that knows them."""
    if is_texts(names := listed(whole.labels)) and len(names) == size:
        return names
    inputs, labels = whole.inputs, as_tensor(names, "labels")
    have_same_shape = (
        isinstance(inputs, Tensor) and inputs.shape[1:] == labels.shape[1:] and inputs.shape[1:].numel() > 1
    )
    if have_same_shape and labels.is_floating_point() and (labels != labels.round()).any():
        raise ValueError(
            "`data` looks like two batches of inputs, not inputs and labels. Join them with `torch.cat`. If the second "
            "does hold regression targets, pass `[(inputs, targets)]`."
        )
    if labels.shape[:1] != (size,):
        raise ValueError(f"`data` has {size} inputs, and labels of shape {tuple(labels.shape)}: give one each.")
    return labels


def _is_one_sample(item: object) -> bool:
    """Check whether an item has a scalar label, and so is a single sample rather than a batch."""
    label = read_batch(item).labels if isinstance(item, Mapping) or _has_two_entries(item) else None
    return isinstance(label, Number) or getattr(label, "ndim", None) == 0


def _has_two_entries(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_pair(data: object) -> bool:
    """Check for ``(inputs, labels)``, as opposed to a list of two batches."""
    if not _has_two_entries(data):
        return False
    are_names = is_array(data[0]) and is_texts(data[1])
    labels = listed(data[1])
    return labels is None or is_numbers(labels) or is_array(labels) or is_array(data[1]) or are_names
