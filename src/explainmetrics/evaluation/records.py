"""What a result keeps of each sample beside its scores, so that it can be sliced, paired and resumed."""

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
from explainmetrics.data.keys import plain_key
from explainmetrics.data.labels import IGNORED, label_table
from explainmetrics.data.loading.batching import Piece
from explainmetrics.data.nested import is_array, tensors_in
from explainmetrics.data.texts import is_texts, texts_in
from explainmetrics.evaluation.extremes import own_labels
from explainmetrics.evaluation.groups import Groups
from explainmetrics.explainers.explained_batch import ExplainedBatch

_CHECKSUMS, _ENTRY = "checksums", "entry "
_LONGEST = 256  # letters: a path or an id, and no document


class SampleRecorder:
    """``reads_texts`` says that the texts among the inputs are what the model gets."""

    def __init__(self, groups: Groups | None, *, reads_texts: bool) -> None:
        self._groups, self._reads_texts = groups, reads_texts
        self._numbers: dict[str, dict[object, int]] = {}  # of the entries that are no tensors, which batches carry so
        self._pieces: list[dict[str, Tensor]] = []
        self.extent = Extent()
        self.is_placed, self.has_groups = True, groups is not None

    def read(self, item: object, batch: Batch) -> Batch:
        """The batch as the user gave it, with what must follow its rows through any cutting and joining."""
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
                numbers = self._numbers.setdefault(name, {})
                records[_ENTRY + name] = torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
        return replace(batch, records=records)

    def identify(self, batch: Batch) -> tuple[Tensor, list[object] | None]:
        """The checksums and the groups of a batch that is not scored."""
        assert batch.records is not None
        groups = None if self._groups is None else self._groups.names(self._groups.of(batch, batch.size or 0))
        return batch.records[_CHECKSUMS].long().cpu(), groups

    def add(self, explained: ExplainedBatch) -> None:
        batch, size = explained.batch, explained.size
        assert batch.classes is not None
        own = {name: x.expand(size) for name, x in (batch.records or {}).items() if x.shape in ((), (size,))}
        own |= {"positions": batch.positions_of(size), "targets": batch.classes, "labelled": explained.has_class}
        if (labels := _labels(explained)) is not None:
            own["labels"] = labels
        if self._groups is not None:
            own["groups"] = self._groups.of(batch, size)
        self._pieces.append({name: values[batch.real] for name, values in own.items()})
        self.extent, self.is_placed = batch.extent, self.is_placed and batch.extent.start is not None

    def entries_in(self, records: Mapping[str, Tensor]) -> dict[str, list[object]]:
        entries = {}
        for name in (name.removeprefix(_ENTRY) for name in records if name.startswith(_ENTRY)):
            values, keys = records[_ENTRY + name].tolist(), list(self._numbers.get(name, ()))
            entries[name] = [keys[x] for x in values] if keys else list(map(plain_key, values))
        return entries

    def groups_as_entry(self, groups: Sequence[object] | None) -> dict[str, list[object]]:
        """Under their key, if the batches held them."""
        name = None if self._groups is None else self._groups.entry
        return {} if name is None else {name: list(groups or ())}

    def clear(self) -> None:
        self._pieces = []

    def __len__(self) -> int:
        """The number of batches that were added."""
        return len(self._pieces)

    def columns(self, batches: int) -> dict[str, Any]:
        """Of the first batches, as the fields of a sheet."""
        pieces = self._pieces[:batches]
        if not pieces:
            return {"labelled": torch.zeros(0, dtype=torch.bool)}
        found: dict[str, Any] = joined_records(pieces)
        entries = self.entries_in(found)
        found = {name: values for name, values in found.items() if not name.startswith(_ENTRY)}
        if self._groups is not None:
            found["groups"] = self._groups.names(found["groups"])
            entries |= self.groups_as_entry(found["groups"])
        return found | {"entries": entries, _CHECKSUMS: found[_CHECKSUMS].long() if _CHECKSUMS in found else None}


def joined_records(pieces: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """What all pieces have in one shape, on the CPU."""
    return {
        name: torch.cat([piece[name] for piece in pieces]).cpu()
        for name, first in pieces[0].items()
        if all(name in piece and piece[name].shape[1:] == first.shape[1:] for piece in pieces)
    }


def _short_keys(values: Any, size: int) -> list[object] | None:
    """A list or an array with one number or short text per sample; None for anything else."""
    is_column = isinstance(values, list | tuple) or (is_array(values) and np.ndim(values) == 1)
    if not is_column or len(values) != size:
        return None
    keys = [x.item() if isinstance(x, np.generic) else x for x in values]
    are_short = all(
        x is None or isinstance(x, Real | date) or (isinstance(x, str) and len(x) <= _LONGEST) for x in keys
    )
    return list(map(plain_key, keys)) if are_short else None


def _entries_of(item: object) -> Iterator[tuple[str, object]]:
    """Those of a mapping, or a tuple's later items under their index and its mappings' entries."""
    if isinstance(item, Mapping):
        yield from ((str(name), value) for name, value in item.items())
    elif isinstance(item, tuple | list) and not is_texts(item):
        for index, part in enumerate(item):
            if isinstance(part, Mapping):
                yield from _entries_of(part)
            elif index > 1 and not isinstance(item, Piece):
                yield str(index), part


def _labels(explained: ExplainedBatch) -> Tensor | None:
    """Classes as integers, findings as flags, and anything else as floats."""
    table, task = own_labels(explained), explained.task
    if table is None:
        return None
    if task.name == "multilabel":
        return table > 0.5
    if task.name not in ("binary", "multiclass"):
        return table.float().squeeze(1).clone()
    if table.shape[1] > 1:
        return table.argmax(1).where((table > 0).any(1), IGNORED)
    return table[:, 0].nan_to_num(IGNORED).long()
