"""Giving a model the user's own table again, in which only the perturbed cells differ.

The metrics work on a float tensor with a number for each cell. A source remembers the table that the tensor stands for.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.types import Floats
from explainmetrics.data.frames import Column, Columns, encode_by_name


class IntegerSource(NamedTuple):
    """An array of integers or flags, which gets its dtype back unless a perturbation has made fractions."""

    dtype: torch.dtype

    def rebuild(self, table: Tensor, rows: Tensor) -> Tensor:
        restored = table.to(self.dtype)
        return restored if bool((restored == table).all()) else table


class FrameSource:
    """A DataFrame, with a number for each of its cells.

    Args:
        frame: The user's DataFrame, which is never written to.
        categories: By column name, the categories that the model's encoders were fitted on.

    Attributes:
        table: The ``(rows, columns)`` numbers. Missing values are NaN.
    """

    def __init__(self, frame: Any, categories: Mapping[object, Sequence[object]]) -> None:
        self.frame, self.names = frame, [str(name) for name in frame.columns]
        columns = Columns.of(frame).columns
        self._coders = [
            _Coder(column, series, categories.get(column.name, ()))
            for column, (_, series) in zip(columns, frame.items(), strict=True)
        ]
        cells = [coder.encode(series) for coder, (_, series) in zip(self._coders, frame.items(), strict=True)]
        self.table = np.stack(cells, axis=1)
        dtype, *others = {column.dtype for column in columns}
        self._float_dtype = dtype if not others and isinstance(dtype, np.dtype) and dtype.kind == "f" else None

    def rebuild(self, table: Tensor, rows: Tensor) -> Any:
        """Return the frame's ``rows``, with new values wherever the ``(B, columns)`` table differs from them."""
        numbers, indices = table.numpy(force=True), rows.numpy(force=True)
        if self._float_dtype is not None:  # many times faster for a wide table
            values = numbers.astype(self._float_dtype)
            return type(self.frame)(values, index=self.frame.index[indices], columns=self.frame.columns)
        frame, intact = self.frame.iloc[indices].copy(), self.table[indices]
        changed = (numbers != intact) & ~(np.isnan(numbers) & np.isnan(intact))
        for column in np.flatnonzero(changed.any(0)).tolist():
            cells = np.flatnonzero(changed[:, column])
            frame.isetitem(
                column, self._coders[column].with_cells(frame.iloc[:, column], cells, numbers[cells, column])
            )
        return frame

    @property
    def default_row(self) -> Floats:
        """What each column holds when it is removed without a ``baseline``."""
        return np.array([coder.default for coder in self._coders])

    @property
    def guessed_columns(self) -> list[int]:
        """The columns whose default is neither a number nor a known category, so that the model may reject it."""
        return [index for index, coder in enumerate(self._coders) if coder.is_guessed]

    @property
    def integer_columns(self) -> list[int]:
        return [index for index, coder in enumerate(self._coders) if coder.is_integer]

    def with_floats(self, columns: Sequence[int]) -> "FrameSource":
        """Return the same source, in which these integer columns hold floats."""
        other = copy(self)
        other.frame = self.frame.astype({self.frame.columns[index]: float for index in columns})
        return other

    def named_values(self, given: Any, what: str) -> Floats:
        """Encode a Series or DataFrame as rows, matching the columns by name. Those that it lacks get their default."""
        return encode_by_name(given, dict(zip(self.names, self._coders, strict=True)), what)


class _Coder:
    """Turns one column's values into numbers and back.

    A number stands for itself, and a known category for its code. Any other value, such as a text or a date, gets a
    hash, so that its number does not depend on the other rows.
    """

    def __init__(self, column: Column, series: Any, categories: Sequence[object]) -> None:
        self._column, self._values = column, dict[float, object]()
        self.is_integer = column.levels is None and column.dtype.kind in "iu"
        self.is_guessed, self.default = False, column.default
        if not column.has_stable_codes:
            self.is_guessed = not categories
            self._values = dict(enumerate(categories or [_blank(series)]))
        elif column.levels is None and categories and 0 not in categories and not isinstance(categories[0], str):
            self.default = float(categories[0])  # type: ignore[arg-type]
        self._codes = {str(value): code for code, value in self._values.items()}

    def encode(self, series: Any) -> Floats:
        if self._column.has_stable_codes:
            return self._column.encoded(series)
        places = slice(None)
        if series.dtype != object:  # look up each distinct value once; objects may be unhashable
            places, series = series.factorize(use_na_sentinel=False)
        pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
        return np.array([np.nan if is_missing else self._code_of(value) for value, is_missing in pairs], float)[places]

    def encoded_checked(self, series: Any, what: str) -> Floats:
        """Encode values that the user has given for this column, and raise if it cannot hold them."""
        return self._column.encoded_checked(series, what) if self._column.has_stable_codes else self.encode(series)

    def _code_of(self, value: object) -> float:
        if (code := self._codes.get(text := str(value))) is None:
            digest = blake2b(text.encode(errors="surrogatepass"), digest_size=6).digest()
            code = self._codes[text] = float(2**32 + int.from_bytes(digest, "little"))
            self._values[code] = value
        return code

    def with_cells(self, series: Any, cells: Any, numbers: Floats) -> Any:
        """Return a copy of the series, with the values that ``numbers`` stand for at the row indices ``cells``."""
        if self.is_integer and not _fits(numbers, series.dtype):
            series = series.astype(float if isinstance(series.dtype, np.dtype) else "Float64")
        values = series.array.copy()
        values[cells] = self._decode(numbers, series.dtype)
        return type(series)(values, index=series.index, dtype=series.dtype)

    def _decode(self, numbers: Floats, dtype: Any) -> Any:
        is_missing = np.isnan(numbers)
        if not self._column.has_stable_codes:
            codes, values = np.array(sorted(self._values)), np.empty(len(numbers), object)
            nearest = codes[np.searchsorted((codes[1:] + codes[:-1]) / 2, np.where(is_missing, 0, numbers))]
            for row, code in enumerate(nearest.tolist()):
                values[row] = None if is_missing[row] else self._values[code]
            return dtype.na_value if hasattr(dtype, "na_value") and all(x is None for x in values) else values
        if self._column.levels is not None:
            return self._column.decoded(numbers)
        if isinstance(dtype, np.dtype):
            return numbers > 0.5 if dtype.kind == "b" else numbers.astype(dtype)
        # Nullable and pyarrow types
        known = numbers > 0.5 if dtype.kind == "b" else numbers
        known = np.nan_to_num(numbers).astype(int) if dtype.kind in "iu" else known
        return [None if missing else x for x, missing in zip(known.tolist(), is_missing, strict=True)]


def _fits(numbers: Floats, dtype: Any) -> bool:
    """Check whether an integer dtype can hold these numbers. Only a nullable one can hold NaN."""
    known = numbers if isinstance(dtype, np.dtype) else numbers[~np.isnan(numbers)]
    limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
    return bool(((known == known.round()) & (known >= limits.min) & (known <= limits.max)).all())


def _blank(series: Any) -> object:
    """Return the counterpart of 0 for a column: an empty text, the zero of a date or duration, or else None."""
    if series.dtype.kind in "mM" and isinstance(getattr(series.dtype, "base", None), np.dtype):
        return type(series)([0]).astype(series.dtype).iloc[0]
    return "" if any(isinstance(value, str) for value in series.dropna().iloc[:1]) else None
