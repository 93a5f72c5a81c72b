"""Converting DataFrames to numeric arrays and back. pandas is duck-typed, and never imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array2D = NDArray[Any]


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "iloc")


@dataclass(frozen=True)
class Column:
    """One DataFrame column's name, dtype and categories (``levels``, which is None for a numeric column).

    A category is encoded as its index in ``levels``, or as itself if all categories are numbers.

    Attributes:
        has_stable_codes: False for texts, dates and other objects, whose codes depend on which of them occur.
    """

    name: object
    dtype: Any
    levels: tuple[object, ...] | None
    has_stable_codes: bool = True

    @classmethod
    def of(cls, name: object, series: Any) -> "Column":
        if hasattr(series.dtype, "categories"):
            return cls(name, series.dtype, tuple(series.dtype.categories))
        if series.dtype.kind in "biuf":
            return cls(name, series.dtype, None)
        values = series.dropna()
        if series.dtype.kind == "O" and all(isinstance(x, Number | np.bool_) for x in values):
            return cls(name, series.dtype, None)
        return cls(
            name,
            series.dtype,
            tuple(sorted({*map(str, values if series.dtype == object else values.unique())})),
            has_stable_codes=False,
        )

    @property
    def codes(self) -> Array2D:
        """The number that encodes each category, in the order of ``levels``."""
        levels = self.levels or ()
        return np.array(levels if all(isinstance(x, Number) for x in levels) else range(len(levels)), float)

    @property
    def default(self) -> float:
        """The number that a removed cell holds by default: 0, or the first category's code."""
        return float(self.codes[0]) if self.levels and self.has_stable_codes else 0.0

    def encoded(self, series: Any) -> Array2D:
        """Return the series as floats, with categories as their codes and missing values as NaN."""
        if self.levels is not None:
            if series.dtype != object and len(series) > 2 * len(self.levels):  # look up each distinct value once
                places, distinct = series.factorize(use_na_sentinel=False)
                return np.asarray(self.encoded(type(series)(distinct).astype(object))[places])
            values = series.astype(object)
            values = values if self.has_stable_codes else values.map(str, na_action="ignore")
            series = values.map(dict(zip(self.levels, self.codes, strict=True)))
        elif series.dtype == object:  # which may hold None or pandas' NA
            series = series.where(series.notna(), np.nan)
        return np.asarray(series.to_numpy(float, na_value=np.nan))

    def encoded_checked(self, series: Any, what: str) -> Array2D:
        """Encode values that the user has given as ``what``, and raise if one is not among the categories."""
        numbers = self.encoded(series)
        if (np.isnan(numbers) & series.notna().to_numpy()).any():
            raise ValueError(f"`{what}` has a value in column {str(self.name)!r} that is not among its categories.")
        return numbers

    def decoded(self, values: Array2D) -> Array2D:
        """Convert numbers back to the column's values. A number between two codes becomes the nearer category."""
        if self.levels is None:
            return values > 0.5 if self.dtype == bool else values
        order = self.codes.argsort()
        nearest = (
            order[np.searchsorted((self.codes[order][1:] + self.codes[order][:-1]) / 2, values)] if len(order) else -1
        )
        return np.array([*self.levels, np.nan], object)[np.where(np.isnan(values), -1, nearest)]


@dataclass(frozen=True)
class Columns:
    """A DataFrame's columns, which say what the numbers in its array stand for."""

    columns: tuple[Column, ...]

    @classmethod
    def of(cls, frame: Any) -> "Columns":
        return cls(tuple(Column.of(name, series) for name, series in frame.items()))

    @property
    def names(self) -> list[str]:
        return [str(column.name) for column in self.columns]

    @property
    def have_stable_codes(self) -> bool:
        return all(column.has_stable_codes for column in self.columns)

    def encoded(self, frame: Any) -> Array2D:
        """Return the frame as a ``(rows, columns)`` array: floats, unless all columns are integers or categories."""
        if all(isinstance(x.dtype, np.dtype) and x.dtype.kind in "iuf" for x in self.columns):
            return np.asarray(frame)
        table = np.stack([x.encoded(series) for x, (_, series) in zip(self.columns, frame.items(), strict=True)], 1)
        are_codes = all(x.levels is not None for x in self.columns) and (table == table.round()).all()
        return table.astype(np.int64) if are_codes else table

    @property
    def default_row(self) -> Array2D:
        """What each column holds when it is removed without a ``baseline``."""
        return np.array([column.default for column in self.columns])

    def named_values(self, given: Any, what: str) -> Array2D:
        """Encode a Series or DataFrame as rows, matching the columns by name. Those that it lacks get their default."""
        return encode_by_name(given, dict(zip(self.names, self.columns, strict=True)), what)

    def convert_from(self, table: Array2D, theirs: "Columns", what: str) -> Array2D:
        """Convert an array that was encoded with the columns ``theirs`` to these columns' order and category codes."""
        if sorted(self.names) != sorted(theirs.names) or len({*self.names}) < len(self.names):
            raise ValueError(
                f"{what} and the first evaluated batch differ in the columns "
                f"{sorted({*self.names} ^ {*theirs.names})}. Give both the same ones, each once."
            )
        order = [theirs.names.index(name) for name in self.names]
        table = table[:, order]
        for column, other, values in zip(self.columns, (theirs.columns[x] for x in order), table.T, strict=True):
            if column.levels != other.levels and other.levels is not None:
                levels, codes = other.decoded(values), dict(zip(column.levels or (), column.codes, strict=False))
                if unknown := {x for x in levels[~np.isnan(values)] if x not in codes}:
                    raise ValueError(
                        f"{what} has {min(map(str, unknown))!r} in column {column.name!r}, which is not a category in "
                        "the first evaluated batch. Give the column one `CategoricalDtype` everywhere."
                    )
                values[:] = [codes.get(x, np.nan) for x in levels]
        return table


def encode_by_name(given: Any, columns: Mapping[str, Any], what: str) -> Array2D:
    """Encode a DataFrame, or a Series as one row, with each column's ``encoded_checked`` or else its ``default``."""
    frame = given if is_frame(given) else given.to_frame().T
    series = {str(name): values for name, values in frame.items()}
    if unknown := sorted(series.keys() - columns.keys()):
        raise ValueError(f"`{what}` has {unknown}, which are not columns of the data. Use the data's names.")
    encoded = [
        column.encoded_checked(series[name], what) if name in series else np.full(len(frame), column.default)
        for name, column in columns.items()
    ]
    return np.stack(encoded, axis=1)


def aligned(values: Any, frame: Any, what: str) -> Any:
    """Return a Series or DataFrame with its rows in the order of ``frame``'s index, and anything else unchanged.

    pandas' default index, from 0, may name rows or only count them. It counts beside an index of other labels, and is
    ambiguous beside the same labels in another order.
    """
    if not (hasattr(values, "iloc") and is_frame(frame)) or len(values) != len(frame):
        return values
    given, wanted = values.index, frame.index
    if given.equals(wanted):
        return values
    has_same_labels = given.is_unique and wanted.is_unique and bool(given.isin(wanted).all())
    has_default_index = any(list(index) == list(range(len(index))) for index in (given, wanted))
    if has_same_labels != has_default_index:
        return values.loc[wanted] if has_same_labels else values
    raise ValueError(
        f"The index of `{what}` and that of the data {'have another order' if has_same_labels else 'differ'}. Pass "
        f"`{what}.loc[data.index]` to match the rows by it, or `{what}.set_axis(data.index)` to match them by position."
    )
