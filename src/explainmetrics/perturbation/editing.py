"""Applying a user's edit functions to a batch, with a fixed seed and with the inputs in their original form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from explainmetrics.core.checks import describe
from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import keep_random_state, random_state, reseeded
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.checksums import sample_checksums
from explainmetrics.data.nested import concatenated, fresh, map_tensors, tensors_in, with_tensors
from explainmetrics.data.texts import Chat, TextColumns, is_texts, texts_in

# From a batch's inputs, and its ``labels`` if it names them, to other inputs.
Edit = Callable[..., object]

_TRIALS = 8


def edited(edits: Sequence[Edit], batch: Batch, seed: int) -> list[Batch]:
    """Return the batch after each edit, with the same random draws for every edit.

    If the batch was concatenated from several, the edits see the original batches.
    """
    size = batch.size or 1
    parts = (batch.starting_at(0, size) if batch.positions is None else batch).split_as_joined()
    calls = [_with_labels(edit) for edit in edits]
    with keep_random_state(_device_of(batch)), torch.no_grad():
        edited_parts = [_edit_batch(calls, part, seed) for part in parts]
    return [_concatenated(each) for each in zip(*edited_parts, strict=True)]


def _with_labels(edit: Edit) -> Edit:
    """Wrap an edit as a function of the inputs and the labels, whether or not it takes ``labels``."""
    if "labels" in parameter_names(edit):
        return lambda inputs, labels: edit(inputs, labels=fresh(labels))
    return lambda inputs, labels: edit(inputs)


def _edit_batch(edits: Sequence[Edit], batch: Batch, seed: int) -> list[Batch]:
    """Apply each edit to one batch.

    Random edits run on each sample alone, so that no two samples share a draw and none depends on its batch. An edit
    that mixes rows, such as shuffling a column, needs the whole batch.
    """
    size, device = batch.size, _device_of(batch)
    with reseeded(device, _seed_for(batch, seed)):
        start = random_state(device)
    whole_batch_results, is_random = [], False
    for edit in edits:
        with reseeded(device, _seed_for(batch, seed)):
            whole_batch_results.append(_applied(edit, batch))
            is_random |= random_state(device) != start
    if is_random and size and size > 1:
        with logging_errors("Editing each sample alone"):  # an edit may hold something for each row of its batch
            if not any(_mixes_rows(edit, batch, size) for edit in edits):
                rows = [batch.rows(slice(row, row + 1), size) for row in range(size)]
                return [_concatenated([_seeded(edit, x, _seed_for(x, seed)) for x in rows]) for edit in edits]
    return whole_batch_results


def _seed_for(batch: Batch, seed: int) -> int:
    assert batch.positions is not None
    return seed_of(seed, "edit", batch.positions.tolist())


def _device_of(batch: Batch) -> torch.device | None:
    return next((x.device for x in tensors_in(batch.inputs)), None)


def _seeded(edit: Edit, batch: Batch, seed: int) -> Batch:
    with reseeded(_device_of(batch), seed):
        return _applied(edit, batch)


def _applied(edit: Edit, batch: Batch) -> Batch:
    """Call an edit, and return its result as a batch. Raise if the batch size changed."""
    result = edit(_as_given(batch), batch.labels)
    edited_batch = Batch.of(result).in_columns(batch.columns, "The edited batch")
    if result is None or edited_batch.size != batch.size:
        raise ValueError(f"An edit must return the edited inputs of all {batch.size} samples, got {describe(result)}.")
    return edited_batch if edited_batch.columns else replace(edited_batch, columns=batch.columns)


def _as_given(batch: Batch) -> object:
    """Return a copy of the inputs that the edit may modify.

    Texts, pairs, chats and DataFrames get their original form back.
    """
    if batch.raw is not None:
        return _texts_as_given(batch.raw)
    rows = None if batch.frame_rows is None else batch.frame_rows.tolist()
    frames = {position: x.iloc[rows].copy() for position, x in enumerate(batch.frames) if x is not None}
    return with_tensors(fresh(batch.model_inputs), frames)


def _texts_as_given(raw: object) -> object:
    if isinstance(raw, Mapping):
        return {key: _texts_as_given(x) for key, x in raw.items()}
    if isinstance(raw, TextColumns):
        return list(zip(*raw, strict=True))
    return [x.messages if isinstance(x, Chat) else x for x in raw] if is_texts(raw) else fresh(raw)


def _mixes_rows(edit: Edit, batch: Batch, size: int) -> bool:
    """Check whether the first row's result depends on the other rows, under the same seed.

    Only the first is compared, since a row may take any number of draws and so shift those of the next.
    """
    few = batch.resized(min(size, _TRIALS) if size > 3 else 4, size)
    other = _with_other_rows_changed(few)
    for trial in range(_TRIALS):
        checksum, other_checksum = (
            sample_checksums(_seeded(edit, x, trial).inputs, few.size or 0)[0] for x in (few, other)
        )
        if checksum != other_checksum:
            return True
    return False


def _with_other_rows_changed(batch: Batch) -> Batch:
    """Return the batch with the same first row and different other rows.

    Every value of the other rows changes, since equal values would hide a swap. Texts become copies of the first.
    """
    size = batch.size or 0
    if batch.raw is not None or texts_in(batch.inputs):
        return batch.rows(torch.zeros(size, dtype=torch.long, device="cpu"), size)

    def changed(x: Tensor) -> Tensor:
        return torch.cat([x[:1], (x[1:] == 0).to(x.dtype)]) if x.shape[:1] == (size,) else x

    inputs, frames = map_tensors(batch.inputs, changed), list(batch.frames)
    for position, (frame, columns) in enumerate(zip(batch.frames, batch.columns, strict=True)):
        if columns is not None and batch.frame_rows is not None:
            original = frame.iloc[batch.frame_rows.tolist()]
            others = columns.decoded(tensors_in(inputs)[position].numpy(force=True)).set_axis(original.index)
            frames[position] = others.astype(original.dtypes)[original.columns]
    return replace(batch, inputs=inputs, frames=tuple(frames), frame_rows=torch.arange(size, device="cpu"))


def _concatenated(batches: Sequence[Batch]) -> Batch:
    return batches[0] if len(batches) == 1 else replace(batches[0], inputs=concatenated([x.inputs for x in batches]))
