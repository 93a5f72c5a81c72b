"""Making other batches of the user's: fewer rows for a subset, and more while a pass is cheap."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import concatenated, fresh, is_numbers
from explainmetrics.data.texts import is_texts
from explainmetrics.model.bound import BoundModel


def narrowed(batch: Batch, subset: Tensor, model: BoundModel) -> Batch | None:
    """The rows at the ``subset`` of positions, or None if that leaves no pass to make."""
    if batch.size is None or batch.positions is None:
        raise ValueError("`max_samples` picks rows, and these batches have no row per sample. Pass a `Subset`.")
    is_chosen = torch.isin(batch.positions, subset)
    is_chosen[len(range(batch.size)[batch.real]) :] = False
    rows = is_chosen.nonzero()[:, 0]
    if len(rows) == batch.size or not (len(rows) or model.is_sharded):
        return batch if len(rows) else None
    if model.is_sharded or model.facts(model.prepare(batch)).batching != "any":  # it needs the others for company
        return batch.rows(torch.cat([rows, (~is_chosen).nonzero()[:, 0]]), batch.size, slice(len(rows)))
    return batch.rows(rows, batch.size)


def joined(batches: Iterable[Batch], rows_that_fit: Callable[[Batch], int]) -> Iterator[Batch]:
    """The same samples in the same order. Batches are joined only if they are alike but for their number of rows."""
    waiting: list[Batch] = []
    form, room = None, 0
    for batch in batches:
        own, size = _form_of(batch), batch.size or 0
        if waiting and (own != form or size > room):
            yield _concatenated(waiting)
            waiting = []
        if not waiting:
            form, room = own, 0 if own is None else rows_that_fit(batch)
        room -= size
        if waiting or room >= size > 0:
            waiting.append(batch.with_per_sample(fresh(batch.per_sample)))  # a loader may reuse its buffers
        else:
            yield batch
    if waiting:
        yield _concatenated(waiting)


def _form_of(batch: Batch) -> object:
    """None if anything in the batch is more than a tensor with a row per sample, or a constant."""

    def form(value: object) -> object:
        if isinstance(value, Tensor) and value.shape[:1] == (batch.size,):
            return value.shape[1:], value.dtype, value.device
        if type(value) is dict:
            return [(key, form(item)) for key, item in value.items()]
        if isinstance(value, tuple | list) and not is_texts(value) and not is_numbers(value):
            return type(value), [form(item) for item in value]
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
