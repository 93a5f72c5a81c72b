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
from explainmetrics.core.nested import fresh, take, tensors_in, with_tensors
from explainmetrics.core.randomness import keep_random_state, random_state
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.texts import Chat, TextColumns, is_texts, texts_in

# From a batch's inputs, and its ``labels`` if it names them, to other inputs.
Edit = Callable[..., object]

_BLOCK_ELEMENTS, _TRIALS = 4096, 8


def edited(edit: Edit, batch: Batch, seed: int) -> Batch:
    """A random edit's draws follow each sample's position, and no batch.

    One that mixes rows, as a shuffled column does, needs its batch.
    """
    size = batch.size
    batch = batch.starting_at(0, size or 1) if batch.positions is None else batch
    assert batch.positions is not None
    own_seed = seed_of(seed, "edit", batch.positions.tolist())
    whole, has_drawn = _applied(edit, batch, own_seed)
    if not has_drawn or not size or _mixes_rows(edit, batch, own_seed, size):
        return whole
    return replace(whole, inputs=_by_position(edit, batch, seed, batch.positions))


def _by_position(edit: Edit, batch: Batch, seed: int, positions: Tensor) -> object:
    """Each sample is edited at its own place in a block of fixed size. A large one, or a text, is a block alone."""
    size, elements = len(positions), sum(x.numel() for x in tensors_in(batch.inputs))
    width = 1 if batch.raw is not None or texts_in(batch.inputs) else max(1, _BLOCK_ELEMENTS * size // max(1, elements))
    numbers, block_of = (positions // width).unique(return_inverse=True)
    places = block_of * width + positions % width
    rows = torch.zeros(len(numbers) * width, dtype=torch.long, device="cpu")
    rows[places] = torch.arange(size, device="cpu")
    blocks = [
        _applied(edit, batch.rows(own, size), seed_of(seed, "block", number))[0].inputs
        for number, own in zip(numbers.tolist(), rows.split(width), strict=True)
    ]
    return take(_joined(blocks), places, len(rows))


def _applied(edit: Edit, batch: Batch, seed: int) -> tuple[Batch, bool]:
    """The edited batch, and whether the edit drew random numbers."""
    device = next((x.device for x in tensors_in(batch.inputs)), None)
    labels = {"labels": fresh(batch.labels)} if "labels" in parameter_names(edit) else {}
    with keep_random_state(device, seed), torch.no_grad():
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


def _mixes_rows(edit: Edit, batch: Batch, seed: int, size: int) -> bool:
    """Whether some rows come out otherwise, under the same seed, when the others are replaced.

    A text may take any number of draws and so shift those of the next, so of texts only the first is compared.
    """
    rows = torch.arange(size, device="cpu")
    trials = [(rows % 2 == 0, seed), (rows % 2 == 1, seed)]
    if batch.raw is not None or texts_in(batch.inputs):
        trials = [(rows == 0, seed_of(seed, trial)) for trial in range(_TRIALS)]
    for stays, own_seed in trials:
        other = batch.rows(rows.where(stays, (rows + 1) % size), size)
        ours, theirs = (sample_checksums(_applied(edit, x, own_seed)[0].inputs, size).cpu() for x in (batch, other))
        if (ours != theirs)[stays].any():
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
