"""Applying a user's edit to a batch, in the form in which they gave it, and under a seed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import describe
from explainmetrics.core.checksums import sample_checksums
from explainmetrics.core.draws import seed_of
from explainmetrics.core.nested import fresh, tensors_in, with_tensors
from explainmetrics.core.randomness import keep_random_state, random_state
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.texts import Chat, TextColumns, is_texts

# From a batch's inputs, and its ``labels`` if it names them, to other inputs.
Edit = Callable[..., object]


def edited(edit: Edit, batch: Batch, seed: int) -> Batch:
    """A random edit is made for each sample alone, so that its draws follow the sample's position and no batch.

    One that mixes rows, as a shuffled column does, needs its batch.
    """
    size = batch.size
    batch = batch.starting_at(0, size or 1) if batch.positions is None else batch
    whole, has_drawn = _applied(edit, batch, seed)
    if not has_drawn or size is None or size < 2 or _mixes_rows(edit, batch, seed, whole):
        return whole
    rows = [_applied(edit, batch.rows(slice(row, row + 1), size), seed)[0].inputs for row in range(size)]
    return replace(whole, inputs=_joined(rows))


def _applied(edit: Edit, batch: Batch, seed: int) -> tuple[Batch, bool]:
    """The edited batch, and whether the edit drew random numbers."""
    assert batch.positions is not None
    device = next((x.device for x in tensors_in(batch.inputs)), None)
    labels = {"labels": fresh(batch.labels)} if "labels" in parameter_names(edit) else {}
    with keep_random_state(device, seed_of(seed, "edit", batch.positions.tolist())), torch.no_grad():
        before = random_state(device)
        result = edit(_as_given(batch), **labels)
        has_drawn = random_state(device) != before
    found = Batch.of(result).in_columns(batch.columns, "The edited batch")
    if result is None or found.size != batch.size:
        raise ValueError(f"An edit must return the edited inputs of all {batch.size} samples, got {describe(result)}.")
    return replace(found, columns=found.columns or batch.columns), has_drawn


def _as_given(batch: Batch) -> object:
    """Copies, which the edit may write to. Texts, pairs, chats and DataFrames are themselves again."""
    if batch.raw is not None:
        return _texts_as_given(batch.raw)
    inputs = fresh(batch.users_inputs)
    tables = enumerate(zip(batch.columns, tensors_in(inputs), strict=False))
    return with_tensors(inputs, {n: frame.decoded(x.numpy(force=True)) for n, (frame, x) in tables if frame})


def _texts_as_given(raw: object) -> object:
    if isinstance(raw, Mapping):
        return {key: _texts_as_given(x) for key, x in raw.items()}
    if isinstance(raw, TextColumns):
        return list(zip(*raw, strict=True))
    return [x.messages if isinstance(x, Chat) else x for x in raw] if is_texts(raw) else fresh(raw)


def _mixes_rows(edit: Edit, batch: Batch, seed: int, whole: Batch) -> bool:
    """Whether half of the rows come out otherwise, with the same draws, when the other half are replaced."""
    size = batch.size or 0
    rows, wanted = torch.arange(size, device="cpu"), sample_checksums(whole.inputs, size).cpu()
    for stays in (rows % 2 == 0, rows % 2 == 1):
        other = replace(batch.rows(rows.where(stays, (rows + 1) % size), size), positions=batch.positions)
        if (sample_checksums(_applied(edit, other, seed)[0].inputs, size).cpu() != wanted)[stays].any():
            return True
    return False


def _joined(rows: Sequence[Any]) -> object:
    first = rows[0]
    if isinstance(first, Tensor):
        return torch.cat(list(rows)) if first.ndim else first
    if is_texts(first):
        return [text for row in rows for text in row]
    if isinstance(first, dict):
        return {key: _joined([row[key] for row in rows]) for key in first}
    if isinstance(first, tuple | list):
        return type(first)(_joined(parts) for parts in zip(*rows, strict=True))
    return first
