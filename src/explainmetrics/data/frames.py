"""Converting DataFrames to numeric arrays and back. pandas is duck-typed, and never imported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
        has_own_codes: False for a column of plain strings, whose codes depend on which strings occur in the rows.
    """

    name: object
    dtype: Any
    levels: tuple[object, ...] | None
    has_own_codes: bool = True

    @classmethod
    def of(cls, name: object, series: Any) -> "Column":
        if hasattr(series.dtype, "categories"):
            return cls(name, series.dtype, tuple(series.dtype.categories))
        if series.dtype.kind in "biuf":
            return cls(name, series.dtype, None)
        if series.dtype.kind != "O":
            raise TypeError(f"Column {name!r} holds {series.dtype}. Turn it into numbers, or leave it out.")
        levels = tuple(sorted(series.dropna().unique(), key=str))
        are_numbers = all(isinstance(x, Number | np.bool_) for x in levels)
        return cls(name, series.dtype, None if are_numbers else levels, are_numbers)

    @property
    def codes(self) -> Array2D:
        """The number that encodes each category, in the order of ``levels``."""
        levels = self.levels or ()
        return np.array(levels if all(isinstance(x, Number) for x in levels) else range(len(levels)), float)

    def with_known_levels(self, known: Sequence[object]) -> "Column":
        """Return the column with the ``known`` strings as its first categories, so their codes are fixed."""
        others = [x for x in self.levels or () if x not in known]
        return replace(self, levels=(*known, *others), has_own_codes=True)

    def encoded(self, series: Any) -> Array2D:
        """Return the series as floats, with categories as their codes and missing values as NaN."""
        if self.levels is not None:
            series = series.astype(object).map(dict(zip(self.levels, self.codes, strict=True)))
        return np.asarray(series.to_numpy(float, na_value=np.nan))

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
    """The metadata needed to rebuild a DataFrame from its numeric array: its columns and its class."""

    columns: tuple[Column, ...]
    kind: type[Any]

    @classmethod
    def of(cls, frame: Any) -> "Columns":
        return cls(tuple(Column.of(name, series) for name, series in frame.items()), type(frame))

    @property
    def names(self) -> list[str]:
        return [str(column.name) for column in self.columns]

    @property
    def have_own_codes(self) -> bool:
        return all(column.has_own_codes for column in self.columns)

    def encoded(self, frame: Any) -> Array2D:
        """Return the frame as a ``(rows, columns)`` array: floats, unless all columns are integers or categories."""
        if all(isinstance(x.dtype, np.dtype) and x.dtype.kind in "iuf" for x in self.columns):
            return np.asarray(frame)
        table = np.stack([x.encoded(series) for x, (_, series) in zip(self.columns, frame.items(), strict=True)], 1)
        are_codes = all(x.levels is not None for x in self.columns) and (table == table.round()).all()
        return table.astype(np.int64) if are_codes else table

    def decoded(self, table: Array2D) -> Any:
        """Rebuild a DataFrame from a ``(rows, columns)`` array."""
        frame = self.kind({x.name: x.decoded(values) for x, values in zip(self.columns, table.T, strict=True)})
        categories = {x.name: x.dtype for x in self.columns if x.levels is not None}
        return frame.astype(categories) if categories else frame

    def named_values(self, given: Any, what: str) -> Array2D:
        """Encode a Series or DataFrame as a ``(rows, columns)`` array, matching these columns by name.

        A Series is one row, named by its index. Columns that ``given`` lacks are 0.
        """
        frame = given if is_frame(given) else given.to_frame().T
        series = {str(name): values for name, values in frame.items()}
        if unknown := sorted(series.keys() - {*self.names}):
            raise ValueError(f"`{what}` has {unknown}, which are not columns of the data. Use the data's names.")
        table = np.zeros((len(frame), len(self.columns)))
        for index, (name, column) in enumerate(zip(self.names, self.columns, strict=True)):
            if name in series:
                table[:, index] = column.encoded(series[name])
                if (np.isnan(table[:, index]) & series[name].notna().to_numpy()).any():
                    raise ValueError(f"`{what}` has a value in column {name!r} that is not among its categories.")
        return table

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
