"""Each evaluated sample's source, such as its patient: an entry of the batches, or a value per sample."""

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
    """Numbers this rank's sources as they come, and gives each batch those of its samples.

    Attributes:
        entry: The name of the batches' entry that holds them, if one does.
    """

    def __init__(self, given: str | int | Keys, options: ReadingOptions, model: Model) -> None:
        self._key = given if isinstance(given, str) else as_index(given)
        self.entry = None if self._key is None else str(self._key)
        self._names: list[object] = []
        self._numbers: dict[object, int] = {}
        self._given = self._numbered(cast(Keys, given)) if self._key is None else None
        self._is_an_input = options.unpack is not None or self._key in parameter_names(model)

    def taken_from(self, data: Data) -> Data:
        """For data that is given whole, the entry becomes a value per sample."""
        is_whole = isinstance(data, Mapping) or (isinstance(data, tuple) and len(data) > 1 and _is_column(data[1]))
        if self._key is None or not is_whole:
            return data
        rest, self._given = self._split(data)
        self._key = None
        return cast(Data, rest)

    def read(self, item: object, read: Callable[[object], Batch]) -> Batch:
        if self._key is None:
            return read(item)
        rest, numbers = self._split(item)
        batch = read(rest)
        if batch.size not in (None, len(numbers)):
            raise ValueError(f"The entry {self._key!r} has {len(numbers)} values for {batch.size} samples.")
        return replace(batch, groups=numbers)

    def of(self, batch: Batch, size: int) -> Tensor:
        """The numbers for a batch's ``size`` samples."""
        numbers = batch.groups
        if self._given is not None:
            numbers = self._given[
                batch.rows_among(len(self._given), "`groups`", "put the values into the batches and pass their key")
            ]
        if numbers is None or len(numbers) != size:
            raise ValueError(f"`groups` does not have one value for each of a batch's {size} samples.")
        return numbers

    def check_length(self, samples: int) -> None:
        if self._given is not None:
            check_row_count("`groups`", len(self._given), samples)

    def names(self, numbers: Tensor) -> list[object]:
        """Unlike their numbers, these mean the same on every rank."""
        if len(self._names) < len(self._numbers):
            self._names += map(plain_key, islice(self._numbers, len(self._names), None))
        return [self._names[number] for number in numbers.tolist()]

    def _numbered(self, keys: Keys) -> Tensor:
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in read_keys(keys, "groups")]
        return torch.tensor(numbers, dtype=torch.long, device="cpu")

    def _split(self, item: Any) -> tuple[object, Tensor]:
        """The batch without the entry, unless the user's own code reads it, and the entry."""
        if isinstance(self._key, str) and isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
            inputs, numbers = self._split(item[0])
            return (inputs, *item[1:]), numbers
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
                f"The entry {self._key!r} holds tuples, which collating transposes. Join each to one text."
            )
        return item, self._numbered(values)


def _is_column(item: object) -> bool:
    """Whether it is part of data that is given whole, and not one of several batches."""
    return item is None or is_array(item) or is_texts(item) or is_numbers(item)
