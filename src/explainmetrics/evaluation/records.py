"""Recording what a result needs besides the scores, so that it can be sliced, compared and resumed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.data.batch import Batch, Extent
from explainmetrics.data.checksums import checksum, sample_checksums
from explainmetrics.data.keys import is_missing, plain_key
from explainmetrics.data.labels import IGNORED, label_table
from explainmetrics.data.loading.batching import Piece
from explainmetrics.data.nested import is_array, tensors_in
from explainmetrics.data.texts import is_texts, texts_in
from explainmetrics.evaluation.extremes import labels_as_table
from explainmetrics.evaluation.groups import Groups
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.results.sample_records import NAMED_TENSORS

_CHECKSUMS, _ENTRY = "checksums", "entry "
_MAX_KEY_LENGTH = 256  # characters; enough for a path or an id, but not for a document


class SampleRecorder:
    """Collects each sample's position, checksum, label, explained class, group and other batch entries.

    ``reads_texts`` says that the texts among the inputs go to the model, so they are not recorded as entries.
    """

    def __init__(self, groups: Groups | None, *, reads_texts: bool) -> None:
        self._groups, self._reads_texts = groups, reads_texts
        self._ids: dict[str, dict[object, int]] = {}  # batches carry non-tensor entries as these integer ids
        self._pieces: list[dict[str, Tensor]] = []
        self.extent = Extent()
        self.is_placed, self.has_groups = True, groups is not None

    def read(self, item: object, batch: Batch) -> Batch:
        """Attach the checksums and ``item``'s entries to the batch, so that they are split and concatenated with it."""
        if not batch.size:
            return replace(batch, records={_CHECKSUMS: torch.tensor(checksum(tensors_in(batch.inputs)))})
        labels = batch.labels if isinstance(batch.labels, Tensor) else label_table(batch.labels)
        records = {_CHECKSUMS: sample_checksums((batch.inputs, labels, batch.regions), batch.size)}
        inputs = texts_in(batch.inputs) if self._reads_texts else []
        for name, values in _entries_of(item):
            if values is batch.labels:
                continue
            if isinstance(values, Tensor):
                if values.shape == (batch.size,):
                    records[_ENTRY + name] = values.detach().clone()
            elif (keys := _short_keys(values, batch.size)) is not None and keys not in inputs:
                ids = self._ids.setdefault(name, {})
                records[_ENTRY + name] = torch.tensor([ids.setdefault(key, len(ids)) for key in keys])
        return replace(batch, records=records)

    def identify(self, batch: Batch) -> tuple[Tensor, list[object] | None]:
        """Return a batch's checksums and groups without recording it."""
        assert batch.records is not None
        groups = None if self._groups is None else self._groups.names(self._groups.of(batch, batch.size or 0))
        return batch.records[_CHECKSUMS].long().cpu(), groups

    def add(self, explained: ExplainedBatch, predictions: Tensor | None, **named: Mapping[str, Tensor]) -> None:
        """Record the samples of a scored batch, without its filler rows. ``named`` has the ``NAMED_TENSORS``."""
        batch, size = explained.batch, explained.size
        assert batch.classes is not None
        columns = {name: x.expand(size) for name, x in (batch.records or {}).items() if x.shape in ((), (size,))}
        columns |= {"positions": batch.positions_of(size), "targets": batch.classes, "labelled": explained.has_class}
        if (labels := _labels(explained)) is not None:
            columns["labels"] = labels
        if predictions is not None:
            columns["predictions"] = predictions
        columns |= {f"{field} {name}": x for field, by_name in named.items() for name, x in by_name.items()}
        if self._groups is not None:
            columns["groups"] = self._groups.of(batch, size)
        self._pieces.append({name: values[batch.real] for name, values in columns.items()})
        self.extent, self.is_placed = batch.extent, self.is_placed and batch.extent.start is not None

    def entries_in(self, records: Mapping[str, Tensor]) -> dict[str, list[object]]:
        """Return the batch entries among ``records`` by key, decoded to their original values."""
        entries = {}
        for name in (name.removeprefix(_ENTRY) for name in records if name.startswith(_ENTRY)):
            values, keys = records[_ENTRY + name].tolist(), list(self._ids.get(name, ()))
            entries[name] = [keys[x] for x in values] if keys else list(map(plain_key, values))
        return entries

    def groups_as_entry(self, groups: Sequence[object] | None) -> dict[str, list[object]]:
        """Return ``{key: groups}`` if the groups came from a batch entry, and otherwise an empty dict."""
        name = None if self._groups is None else self._groups.entry
        return {} if name is None else {name: list(groups or ())}

    def clear(self) -> None:
        self._pieces = []

    def __len__(self) -> int:
        """Return the number of batches that were added."""
        return len(self._pieces)

    def columns(self, batches: int) -> dict[str, Any]:
        """Return the records of the first ``batches`` batches, as keyword arguments for ``SampleRecords``."""
        pieces = self._pieces[:batches]
        if not pieces:
            return {"labelled": torch.zeros(0, dtype=torch.bool)}
        fields: dict[str, Any] = joined_records(pieces)
        entries = self.entries_in(fields)
        named = {
            field: {name.partition(" ")[2]: x for name, x in fields.items() if name.startswith(f"{field} ")}
            for field in NAMED_TENSORS
        }
        fields = {name: values for name, values in fields.items() if " " not in name} | named
        if self._groups is not None:
            fields["groups"] = self._groups.names(fields["groups"])
            entries |= self.groups_as_entry(fields["groups"])
            fields["saved_entries"] = list(self.groups_as_entry(None))
        return fields | {"entries": entries, _CHECKSUMS: fields[_CHECKSUMS].long() if _CHECKSUMS in fields else None}


def joined_records(pieces: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the pieces on the CPU, dropping any record that is missing from a piece or differs in shape."""
    return {
        name: torch.cat([piece[name] for piece in pieces]).cpu()
        for name, first in pieces[0].items()
        if all(name in piece and piece[name].shape[1:] == first.shape[1:] for piece in pieces)
    }


def _short_keys(values: Any, size: int) -> list[object] | None:
    """Return ``values`` as a list if it has one number, date or short string per sample, and otherwise None."""
    is_column = isinstance(values, list | tuple) or (is_array(values) and np.ndim(values) == 1)
    if not is_column or len(values) != size:
        return None
    keys = [None if is_missing(x) else x.item() if isinstance(x, np.generic) else x for x in values]
    are_short = all(
        x is None or isinstance(x, Real | date) or (isinstance(x, str) and len(x) <= _MAX_KEY_LENGTH) for x in keys
    )
    return list(map(plain_key, keys)) if are_short else None


def _entries_of(item: object) -> Iterator[tuple[str, object]]:
    """Yield a batch's named entries: a mapping's items, or a tuple's items after the labels, named by index.

    Mappings inside a tuple yield their items too.
    """
    if isinstance(item, Mapping):
        yield from ((str(name), value) for name, value in item.items())
    elif isinstance(item, tuple | list) and not is_texts(item):
        for index, part in enumerate(item):
            if isinstance(part, Mapping):
                yield from _entries_of(part)
            elif index > 1 and not isinstance(item, Piece):
                yield str(index), part


def _labels(explained: ExplainedBatch) -> Tensor | None:
    """Return the labels to store: integers for classes, booleans for multilabel tasks, and otherwise floats."""
    table, task = labels_as_table(explained), explained.task
    if table is None:
        return None
    if task.name == "multilabel":
        return table > 0.5
    if task.name not in ("binary", "multiclass"):
        return table.float().squeeze(1).clone()
    if table.shape[1] > 1:
        return table.argmax(1).where((table > 0).any(1), IGNORED)
    return table[:, 0].nan_to_num(IGNORED).long()
