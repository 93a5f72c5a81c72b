"""A batch's inputs in the form in which the user gave them: tensors, texts, pairs, chats or DataFrames."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.checksums import sample_checksums
from explainmetrics.data.frames import is_frame
from explainmetrics.data.nested import concatenated, count_rows, fresh, map_tensors, take, with_tensors
from explainmetrics.data.texts import Chat, TextColumns, is_texts, texts_in


def original_inputs(batch: Batch) -> Any:
    """Return a copy of the batch's inputs in their original form."""
    if batch.raw is not None:
        return _original_texts(batch.raw)
    rows = None if batch.frame_rows is None else batch.frame_rows.tolist()
    frames = {position: x.iloc[rows].copy() for position, x in enumerate(batch.frames) if x is not None}
    inputs = batch.model_inputs
    if isinstance(inputs, Tensor) and not frames and batch.source is not None:  # integers
        inputs = batch.source.rebuild(inputs, torch.arange(len(inputs)))
    return with_tensors(fresh(inputs), frames)


def _original_texts(raw: object) -> object:
    if isinstance(raw, Mapping):
        return {key: _original_texts(x) for key, x in raw.items()}
    if isinstance(raw, TextColumns):
        return list(zip(*raw, strict=True))
    return [x.messages if isinstance(x, Chat) else x for x in raw] if is_texts(raw) else fresh(raw)


def copied(inputs: Any) -> Any:
    """Return a copy that shares no memory with ``inputs``."""
    if isinstance(inputs, Tensor):
        return fresh(inputs)
    if isinstance(inputs, Mapping):
        return {key: copied(x) for key, x in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(map(copied, inputs))
    return inputs.copy() if hasattr(inputs, "__array__") and hasattr(inputs, "copy") else fresh(inputs)


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate several batches' inputs."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if is_frame(first):
        return sys.modules[type(first).__module__.partition(".")[0]].concat(parts)
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts]) for key in first}
    if type(first) is tuple and any(map(is_frame, first)):
        return tuple(map(joined, zip(*parts, strict=True)))
    return concatenated([Batch.of(part).inputs for part in parts])


def rows_of(inputs: Any, rows: Tensor) -> Any:
    """Return some rows of a batch's inputs."""
    if is_frame(inputs):
        return inputs.iloc[rows.numpy()]
    plain = Batch.of(inputs).inputs
    return take(plain, rows, count_rows(plain) or 0)


def row_keys(inputs: Any) -> list[str]:
    """Return a key for each row, which is equal for equal rows."""
    if is_frame(inputs):
        return [repr(row) for row in inputs.to_numpy(object).tolist()]
    batch = Batch.of(inputs)
    return list(map(str, sample_checksums(batch.inputs, batch.size or 0).tolist()))


def with_other_rows_changed(batch: Batch) -> Batch:
    """Return the batch with the same first row and different other rows.

    Every number of the other rows changes, since equal values would hide a swap. Texts become copies of the first.
    """
    size = batch.size or 0
    if batch.raw is not None or texts_in(batch.inputs):
        return batch.rows(torch.zeros(size, dtype=torch.long, device="cpu"), size)

    def changed(x: Tensor) -> Tensor:
        return torch.cat([x[:1], (x[1:] == 0).to(x.dtype)]) if x.shape[:1] == (size,) else x

    frames = tuple(x if x is None else _frame_with_other_rows(x, batch.frame_rows) for x in batch.frames)
    inputs = batch.attach_held(map_tensors(batch.model_inputs, changed))
    return replace(batch, inputs=inputs, frames=frames, frame_rows=torch.arange(size, device="cpu"))


def _frame_with_other_rows(frame: Any, rows: Any) -> Any:
    """Keep the first of ``rows``. In the others, each column holds one value that differs from the first row's."""
    few = frame.iloc[rows.numpy()].copy()
    for column, (_, series) in enumerate(frame.items()):
        codes = (series.astype(str) if series.dtype == object else series).factorize()[0]
        other = int((codes != codes[int(rows[0])]).argmax())
        few.isetitem(column, series.iloc[[int(rows[0]), *[other] * (len(rows) - 1)]].set_axis(few.index))
    return few
