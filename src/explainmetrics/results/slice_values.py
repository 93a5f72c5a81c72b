"""Finding each sample's value for ``by``, and the rows that share one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor

from explainmetrics.data.checksums import index_checksum
from explainmetrics.data.frames import aligned
from explainmetrics.data.keys import Keys, keys_with_gaps, plain_key
from explainmetrics.data.labels import IGNORED
from explainmetrics.results.sample_records import SampleRecords

Order = Literal["data", "result"]
_MOST_SLICES = 25_000


def rows_by_value(records: SampleRecords, key: str | int | Keys, order: Order | None) -> dict[object, Tensor]:
    """Return the row indices for each value, sorted by value if possible.

    A sample without a class to explain creates no slice. Missing values make the slice None.
    """
    labels = records.labels
    if isinstance(key, str) and key == "label" and labels is not None and labels.dtype == torch.bool:
        has_any = (labels & records.labelled[:, None]).any(0).nonzero()[:, 0].tolist()
        return {label: labels[:, label].nonzero()[:, 0] for label in has_any}
    values = _recorded_values(records, key) if isinstance(key, str | int) else _given_values(records, key, order)
    rows: dict[Any, list[int]] = {}
    for row, (value, counts) in enumerate(zip(values, records.labelled.tolist(), strict=True)):
        if counts and value is not ...:
            rows.setdefault(value, []).append(row)
    has_fractions = any(isinstance(x, float) and not x.is_integer() for x in rows)
    if len(rows) > (max(20, len(records) / 4) if has_fractions else _MOST_SLICES):
        raise ValueError(
            f"That would make {len(rows):,} slices of {len(records):,} samples. Put the values into bins first."
        )
    names = list(rows)
    with suppress(TypeError):
        names = sorted(rows, key=lambda value: (value is None, 0 if value is None else value))
    return {value: torch.tensor(rows[value]) for value in names}


def _columns(records: SampleRecords) -> dict[str, Any]:
    """Return the evaluated DataFrame's columns by name, or an empty dict if there is none."""
    return {} if records.frame is None else {str(name): column for name, column in records.frame.items()}


def entry(records: SampleRecords, key: str) -> Sequence[object]:
    """Return each sample's value in a batch entry or a DataFrame's column, or its group."""
    known, columns = {**({} if records.groups is None else {"group": records.groups}), **records.entries}, {}
    if key not in known and key in (columns := _columns(records)):
        return [plain_key(x) for x in _given_values(records, columns[key], "data")]
    if key not in known:
        names = ", ".join(map(repr, [*["label"] * (records.labels is not None), "target", *known, *columns][:30]))
        raise ValueError(
            f"The result has no {key!r} to slice by. It has {names}. Or pass a value for each sample. A loaded result "
            "has only the entries that were named in `save(path, entries=[...])`."
        )
    return known[key]


def _recorded_values(records: SampleRecords, key: str | int) -> Sequence[object]:
    """Return each sample's recorded value for ``key``. ``...`` stands for a sample that is in no slice."""
    classes = {"label": records.labels, "target": records.targets}.get(str(key))
    if classes is not None and classes.ndim == 1:
        return [... if x == IGNORED else plain_key(x) for x in classes.tolist()]
    return entry(records, str(key))


def _given_values(records: SampleRecords, keys: Any, order: Order | None) -> Sequence[object]:
    """Return the user's value for each scored sample. They may have given one for every sample of the data."""
    positions = list(range(len(records))) if records.positions is None else records.positions.tolist()
    if not records.is_placed and order != "result":
        raise ValueError(
            "The loader did not show which samples a batch held, as a `collate_fn` may sort them. Put the values into "
            "the batches and pass their key, or evaluate `list(loader)`."
        )
    if hasattr(keys, "iloc") and order is None:
        if records.index_checksum is not None and len(keys) == records.data_size:
            keys, order = _in_order_of_frame(records, keys), "data"
        elif len(keys) != records.data_size and keys.index.is_unique and set(keys.index) == set(positions):
            keys, order = keys.loc[positions], "result"  # its index holds the sampler's indices
    values = keys_with_gaps(keys, "by")
    readings: dict[Order, Sequence[object]] = {}
    if order != "result" and len(values) == records.data_size:
        readings["data"] = [values[position] for position in positions]
    if (order != "data" and len(values) == len(records)) or (order == "data" and records.data_size is None):
        readings["result"] = values
    if not readings or len(next(iter(readings.values()))) != len(records):
        wanted = len(records) if order == "result" else records.data_size or len(records)
        raise ValueError(f"Got {len(values)} values to slice by, for {wanted} samples.")
    is_listed = len(readings) == 2 and positions != sorted(positions) and readings["data"] != readings["result"]
    if order is None and (is_listed or ("data" not in readings and records.is_reordered)):
        raise ValueError(
            "The sampler loaded the samples in an order of its own, so it is not clear which value is whose. Pass "
            "`order='data'` for a value per sample of the dataset, or `order='result'` if they follow `positions`."
        )
    return next(iter(readings.values()))


def _in_order_of_frame(records: SampleRecords, series: Any) -> Any:
    """Match a Series to the evaluated DataFrame by its index. A loaded result knows only that index's checksum."""
    if records.frame is not None:
        return aligned(series, records.frame, "by")
    if index_checksum(series.index) == records.index_checksum:
        return series
    raise ValueError(
        "The index of `by` is not that of the evaluated DataFrame. Pass `by.loc[data.index]`, or `order='data'` if "
        "the rows are in the same order."
    )
