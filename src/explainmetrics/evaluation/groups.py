"""The ``groups`` option: each sample's source, such as its patient, from a batch entry or a value per sample."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.types import Data, Model
from explainmetrics.data.batch import Batch, check_row_count
from explainmetrics.data.keys import Keys, plain_key, read_keys
from explainmetrics.data.loading.batching import Piece
from explainmetrics.data.nested import is_array, is_numbers
from explainmetrics.data.texts import TextColumns, is_texts
from explainmetrics.evaluation.loop.evaluator import ReadingOptions


class Groups:
    """Assigns an integer id to each group that this rank encounters, and looks up the ids of a batch's samples.

    Attributes:
        entry: The key of the batch entry that holds the groups, or None if they were given as a value per sample.
    """

    def __init__(self, given: str | int | Keys, options: ReadingOptions, model: Model) -> None:
        self._key = given if isinstance(given, str) else as_index(given)
        self.entry = None if self._key is None else str(self._key)
        self._names: list[object] = []
        self._ids: dict[object, int] = {}
        self._given = self._to_ids(cast(Keys, given)) if self._key is None else None
        self._is_an_input = options.unpack is not None or (callable(model) and self._key in parameter_names(model))

    def taken_from(self, data: Data) -> Data:
        """Return ``data``. If it is one mapping or tuple of all samples, split off the groups entry first."""
        is_whole = isinstance(data, Mapping) or (isinstance(data, tuple) and len(data) > 1 and _is_column(data[1]))
        if self._key is None or not is_whole:
            return data
        rest, self._given = self._split(data)
        self._key = None
        return cast(Data, rest)

    def read(self, item: object, read: Callable[[object], Batch]) -> Batch:
        """Parse ``item`` with ``read``, and attach the group ids if they come from a batch entry."""
        if self._key is None:
            return read(item)
        rest, ids = self._split(item)
        batch = read(rest)
        if batch.size not in (None, len(ids)):
            raise ValueError(f"The entry {self._key!r} has {len(ids)} values for {batch.size} samples.")
        return replace(batch, groups=ids)

    def of(self, batch: Batch, size: int) -> Tensor:
        """Return the ``(size,)`` group ids of a batch's samples."""
        ids = batch.groups
        if self._given is not None:
            ids = self._given[
                batch.dataset_indices(
                    len(self._given), "`groups`", "put the values into the batches and pass their key"
                )
            ]
        if ids is None or len(ids) != size:
            raise ValueError(f"`groups` does not have one value for each of a batch's {size} samples.")
        return ids

    def check_length(self, samples: int) -> None:
        """Raise if the groups were given per sample and their number is not ``samples``."""
        if self._given is not None:
            check_row_count("`groups`", len(self._given), samples)

    def names(self, numbers: Tensor) -> list[object]:
        """Return the original values for group ids. Unlike the ids, these mean the same on every rank."""
        if len(self._names) < len(self._ids):
            self._names += map(plain_key, islice(self._ids, len(self._names), None))
        return [self._names[number] for number in numbers.tolist()]

    def _to_ids(self, keys: Keys) -> Tensor:
        ids = [self._ids.setdefault(key, len(self._ids)) for key in read_keys(keys, "groups")]
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def _split(self, item: Any) -> tuple[object, Tensor]:
        """Return the batch without the groups entry (unless ``unpack`` or the model reads it), and the group ids."""
        if isinstance(self._key, str) and isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
            inputs, ids = self._split(item[0])
            return (inputs, *item[1:]), ids
        try:
            values = None if isinstance(item, Piece | Tensor) else item[self._key]
        except (LookupError, TypeError):
            values = None
        if values is None:
            raise ValueError(
                f"`groups` is {self._key!r}, but a batch has no such entry. Name a key of the batches or the index of "
                "one of their items, or pass a value for each sample."
            )
        if isinstance(item, Mapping) and not self._is_an_input:
            item = {key: value for key, value in item.items() if key != self._key}
        elif isinstance(item, tuple | list) and not self._is_an_input:
            item = tuple(x for place, x in enumerate(item) if place != cast(int, self._key) % len(item))
        if isinstance(values, TextColumns) or (
            isinstance(values, list | tuple) and any(type(x) is tuple for x in values)
        ):
            raise ValueError(
                f"The entry {self._key!r} holds tuples, which collating transposes. Join each into one string."
            )
        return item, self._to_ids(values)


def _is_column(item: object) -> bool:
    """Check whether ``item`` is one field of a whole dataset, such as its labels, as opposed to a batch."""
    return item is None or is_array(item) or is_texts(item) or is_numbers(item)
