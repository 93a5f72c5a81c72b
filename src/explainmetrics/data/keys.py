"""Per-sample keys that say which samples belong together, such as a patient ID or a class."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.core.documents import from_number
from explainmetrics.core.types import ArrayLike

# A hashable value per example: numbers, strings, a tensor or a Series.
Keys = TypeAliasType("Keys", ArrayLike | Iterable[object])


def numbered(keys: Iterable[object]) -> NDArray[np.intp]:
    """Return an integer ID for each key. Equal keys share one, and IDs count from 0 in order of first appearance."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def read_keys(keys: Keys, what: str, size: int | None = None) -> list[object]:
    """Return the keys as a list of Python values. Raise if any is missing, or if there are not ``size`` of them."""
    items = keys_with_gaps(keys, what)
    if any(item is None for item in items):
        raise ValueError(f"`{what}` must have one value for each example, and none may be missing.")
    if size not in (None, len(items)):
        raise ValueError(f"`{what}` has {len(items)} values for {size} rows: give one each.")
    return items


def keys_with_gaps(keys: Keys, what: str) -> list[object]:
    """Return the keys as a list of Python values, with None for a missing one."""
    if hasattr(keys, "columns") and np.shape(cast(Any, keys))[1] == 1:  # a DataFrame's one column
        keys = np.asarray(keys)[:, 0]
    items: list[object] = keys.tolist() if hasattr(keys, "tolist") else list(keys)  # type: ignore[arg-type]
    items = [item.item() if hasattr(item, "item") else item for item in items]
    if any(isinstance(item, list) for item in items):
        raise ValueError(f"`{what}` must have one value for each example, and has several.")
    return [None if is_missing(item) else item for item in items]


def is_missing(key: object) -> bool:
    """Check for None, NaN, and pandas' ``NA`` and ``NaT``."""
    return key is None or (not isinstance(key, str | int | Tensor) and str(key) in ("nan", "<NA>", "NaT"))


def plain_key(key: object) -> object:
    """Convert a key for JSON: a date or a path becomes a string, and NaN becomes None."""
    if isinstance(key, tuple):
        return tuple(plain_key(item.item() if hasattr(item, "item") else item) for item in key)
    if isinstance(key, float):
        return from_number(key)
    return key if key is None or isinstance(key, int | str) else str(key)
