"""Applying a user's edit functions to a batch, with a fixed seed and with the inputs in their original form."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from explainmetrics.core.checks import describe
from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import keep_random_state, random_state, reseeded
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.frames import is_frame
from explainmetrics.data.nested import fresh, tensors_in
from explainmetrics.data.original_form import (
    copied,
    joined,
    original_inputs,
    row_keys,
    rows_of,
    with_other_rows_changed,
)
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import protect_weight_gradients

# From a batch's inputs, and its ``labels`` if it names them, to other inputs.
Edit = Callable[..., object]

_TRIALS = 8
_REORDERED = (
    "An edit returns the samples in another order, so each would be compared with another one. Keep the rows in their "
    "places, or give a DataFrame a unique index and keep that."
)


def edited(edits: Sequence[Edit], batch: Batch, model: BoundModel, seed: int) -> list[Batch]:
    """Return the batch after each edit, with the same random draws for every edit.

    An edit may call the model, which is in eval mode meanwhile and is restored afterwards.
    """
    batch = batch.starting_at(0, batch.size or 1) if batch.positions is None else batch
    with (
        keep_random_state(_device_of(batch)),
        model.caller.measuring(grad=False),
        protect_weight_gradients(model.module),
    ):
        editor = _Editor(edits, seed)
        key: Hashable = "edits", *map(id, edits), seed
        mixes_rows = model.cache.once((key, "mix rows"), partial(editor.mixes_rows, batch))
        if mixes_rows and batch.whole is not None and batch.extent.start is not None:
            # The user gave the data as one batch, so a shuffled column or a mean must span all of it.
            whole = batch.whole.starting_at(0, batch.whole.size or 1)
            rows = batch.dataset_indices(whole.size or 1, "The data", "pass a list of batches")
            results = [rows_of(x, rows) for x in model.cache.once((key, "whole"), partial(editor.apply, whole))]
        else:
            pieces = [batch] if mixes_rows is False else batch.split_as_joined()
            parts = [editor.apply(piece, may_split=mixes_rows is False) for piece in pieces]
            results = [joined(each) for each in zip(*parts, strict=True)]
    return [Batch.of(result) for result in results]


class _Editor:
    """Applies an edit and its control. Their results are in the form in which the user gave the inputs."""

    def __init__(self, edits: Sequence[Edit], seed: int) -> None:
        self._edits, self._seed = [_with_labels(edit) for edit in edits], seed

    def apply(self, batch: Batch, *, may_split: bool = False) -> list[object]:
        """Return each edit's result. If ``may_split``, a random edit runs on each sample alone.

        Then no two samples share a draw, and none depends on its batch.
        """
        results, is_random = self._apply_seeded(batch, self._seed_for(batch))
        if is_random and may_split and (size := batch.size or 0) > 1:
            with logging_errors("Editing each sample alone"):  # an edit may hold something for each row of its batch
                rows = [batch.rows(slice(row, row + 1), size) for row in range(size)]
                alone = [self._apply_seeded(row, self._seed_for(row))[0] for row in rows]
                return [joined(each) for each in zip(*alone, strict=True)]
        return results

    def mixes_rows(self, batch: Batch) -> bool | None:
        """Check whether a row's result depends on the other rows. Raise if whole rows change places.

        Return None for a single row, and if an edit rejects other rows than its batch's.
        """
        if (size := batch.size or 0) < 2:
            return None
        few = batch.resized(min(size, _TRIALS), size)
        with logging_errors("Editing other rows") as errors:
            is_mixed, is_reordered = self._first_row_depends_on_others(few), self._reorders(few)
        if errors:
            return None
        if is_reordered:
            raise ValueError(_REORDERED)
        return is_mixed

    def _first_row_depends_on_others(self, batch: Batch) -> bool:
        """Edit the first row among two sets of others.

        Only the first is compared, since a row may take any number of draws and so shift those of the next.
        """
        batch = batch.resized(max(4, batch.size or 0), batch.size or 0)
        other = with_other_rows_changed(batch)
        for trial in range(_TRIALS):
            (results, is_random), (other_results, _) = (self._apply_seeded(x, trial) for x in (batch, other))
            if any(row_keys(a)[0] != row_keys(b)[0] for a, b in zip(results, other_results, strict=True)):
                return True
            if not is_random:
                break
        return False

    def _reorders(self, batch: Batch) -> bool:
        """Check whether an edit gives a batch the same rows as it gives its samples alone, but in another order.

        An edit that changes nothing else swaps the samples on purpose, and does not count.
        """
        size, intact = batch.size or 0, row_keys(original_inputs(batch))
        alone = [self._apply_seeded(batch.rows(slice(row, row + 1), size), 0)[0] for row in range(size)]
        orders = [torch.arange(size), torch.arange(size).flip(0)]  # one of them may be sorted already
        for order in orders:
            for number, result in enumerate(self._apply_seeded(batch.rows(order, size), 0)[0]):
                keys, expected = row_keys(result), [row_keys(alone[row][number])[0] for row in order.tolist()]
                if keys != expected and sorted(keys) == sorted(expected) != sorted(intact):
                    return True
        return False

    def _apply_seeded(self, batch: Batch, seed: int) -> tuple[list[object], bool]:
        """Return each edit's result under this seed, and whether any edit has drawn random numbers."""
        device, results, is_random = _device_of(batch), [], False
        for edit in self._edits:
            with reseeded(device, seed):
                start = random_state(device)
                result, has_drawn = _applied(edit, batch), random_state(device) != start
            results.append(result := _in_original_order(result, batch, is_random=has_drawn))
            if not has_drawn and (batch.size or 0) > 1 and _has_moved_rows(result, batch):
                raise ValueError(_REORDERED)
            is_random |= has_drawn
        return results, is_random

    def _seed_for(self, batch: Batch) -> int:
        assert batch.positions is not None
        return seed_of(self._seed, "edit", batch.positions.tolist())


def _with_labels(edit: Edit) -> Edit:
    """Wrap an edit as a function of the inputs and the labels, whether or not it takes ``labels``."""
    if "labels" in parameter_names(edit):
        return lambda inputs, labels: edit(inputs, labels=fresh(labels))
    return lambda inputs, labels: edit(inputs)


def _device_of(batch: Batch) -> torch.device | None:
    return next((x.device for x in tensors_in(batch.inputs)), None)


def _applied(edit: Edit, batch: Batch) -> Any:
    """Return a copy of the edit's result, since it may reuse its buffer. Raise if the batch size changed."""
    result = copied(edit(original_inputs(batch), batch.labels))
    size = len(result) if is_frame(result) else Batch.of(result).size
    if result is None or size != batch.size:
        raise ValueError(f"An edit must return the edited inputs of all {batch.size} samples, got {describe(result)}.")
    return result


def _in_original_order(result: Any, batch: Batch, *, is_random: bool) -> Any:
    """Put a DataFrame's rows back in place by their index, unless shuffling them is all that the edit does."""
    if not is_frame(result) or len(batch.frames) != 1 or batch.frame_rows is None:
        return result
    index = batch.frames[0].index[batch.frame_rows.numpy()]
    if result.index.equals(index) or not (
        index.is_unique and result.index.is_unique and result.index.isin(index).all()
    ):
        return result
    # After `reset_index`, the labels are the old ones only by chance. `_reorders` finds any change of order then.
    if list(result.index) == list(range(len(index))):
        return result
    return result if is_random and result.loc[index].equals(original_inputs(batch)) else result.loc[index]


def _has_moved_rows(result: Any, batch: Batch) -> bool:
    """Check whether an edit has changed some of a DataFrame's columns, and only reordered all the others."""
    if not is_frame(result) or len(batch.frames) != 1 or batch.frame_rows is None or not result.columns.is_unique:
        return False
    original, moved = batch.frames[0].iloc[batch.frame_rows.numpy()], []
    names = [name for name in original.columns if name in result.columns] if original.columns.is_unique else []
    columns = ((original[name].array, result[name].array) for name in names)
    if any(before.equals(after) and not before[1:].equals(before[:-1]) for before, after in columns):
        return False  # a column that varies is still in its place
    for name in names:
        before, after = row_keys(original[[name]]), row_keys(result[[name]])
        if before != after and sorted(before) == sorted(after):
            moved.append(name)
    is_pure_shuffle = _same_rows(original, result)
    # One column alone may have been permuted on purpose.
    return len(moved) > 1 and not is_pure_shuffle and _same_rows(original[moved], result[moved])


def _same_rows(first: Any, second: Any) -> bool:
    return sorted(row_keys(first)) == sorted(row_keys(second))
