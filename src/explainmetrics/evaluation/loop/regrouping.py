"""Rebatching: selecting the rows for ``max_samples``, and concatenating small batches while a pass stays cheap."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import Constant, concatenated, fresh, is_numbers
from explainmetrics.data.texts import is_texts
from explainmetrics.model.bound import BoundModel


def narrowed(batch: Batch, subset: Tensor, model: BoundModel) -> Batch | None:
    """Return the batch's rows whose positions are in ``subset``, or None if no forward pass is needed."""
    if batch.size is None or batch.positions is None:
        raise ValueError("`max_samples` picks rows, and these batches have no row per sample. Pass a `Subset`.")
    is_chosen = torch.isin(batch.positions, subset)
    is_chosen[len(range(batch.size)[batch.real]) :] = False
    rows = is_chosen.nonzero()[:, 0]
    if len(rows) == batch.size or not (len(rows) or model.is_sharded):
        return batch if len(rows) else None
    # A model that depends on the rest of the batch, or is sharded, still gets the other rows. They do not count.
    if model.is_sharded or model.facts(model.prepare(batch)).batching != "any":
        return batch.rows(torch.cat([rows, (~is_chosen).nonzero()[:, 0]]), batch.size, slice(len(rows)))
    return batch.rows(rows, batch.size)


def joined(batches: Iterable[Batch], rows_that_fit: Callable[[Batch], int]) -> Iterator[Batch]:
    """Yield the same samples in the same order, concatenating consecutive batches that differ only in batch size."""
    pending: list[Batch] = []
    pending_structure, room = None, 0
    for batch in batches:
        structure, size = _structure_of(batch), batch.size or 0
        if pending and (structure != pending_structure or size > room):
            yield _concatenated(pending)
            pending = []
        if not pending:
            pending_structure, room = structure, 0 if structure is None else rows_that_fit(batch)
        room -= size
        if pending or room >= size > 0:
            pending.append(batch.with_per_sample(fresh(batch.per_sample)))  # a loader may reuse its buffers
        else:
            yield batch
    if pending:
        yield _concatenated(pending)


def _structure_of(batch: Batch) -> object:
    """Return a key that is equal for batches that can be concatenated.

    Return None if the batch has filler rows, or holds anything but constants and tensors with a batch dimension.
    """

    def form(value: object) -> object:
        if isinstance(value, Tensor) and value.shape[:1] == (batch.size,):
            return value.shape[1:], value.dtype, value.device
        if type(value) is dict:
            return [(key, form(item)) for key, item in value.items()]
        if isinstance(value, tuple | list) and not is_texts(value) and not is_numbers(value):
            return type(value), [form(item) for item in value]
        if isinstance(value, Constant) and value.value is batch.source:
            return value.value
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError

    with suppress(TypeError):
        return (
            (form(batch.per_sample), batch.names, batch.extent, [*map(id, batch.frames)])
            if batch.real == slice(None)
            else None
        )
    return None


def _concatenated(batches: Sequence[Batch]) -> Batch:
    whole = batches[0].with_per_sample(concatenated([batch.per_sample for batch in batches]))
    return replace(whole, parts=tuple(batch.size or 0 for batch in batches))
