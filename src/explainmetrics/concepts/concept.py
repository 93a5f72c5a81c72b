"""A concept's examples, with what else is known about them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from explainmetrics.concepts.fitting.sampling import Ids
from explainmetrics.core.checks import as_tensor, distinct
from explainmetrics.core.types import ArrayLike, Examples

# A hashable value per example: numbers, strings, a tensor or a Series.
Keys = ArrayLike | Iterable[object]


class Concept:
    """A value in ``concepts``, for a concept that has negatives or groups of its own. It can also be ``negatives``.

    Args:
        examples: Model inputs that show the concept, in any form that ``concepts`` takes.
        negatives: This concept's negatives, in place of the study's. A ``Concept`` gives their groups too.
        groups: Each example's source, such as its photograph, patient or template. A value that occurs among both the
            examples and their negatives is one source.

    Example:
        >>> Concept(["It was superb.", "It was great.", "I adored it."], groups=["it was", "it was", "I"]).groups
        ['it was', 'it was', 'I']
    """

    def __init__(
        self, examples: Examples, *, negatives: "Examples | Concept | None" = None, groups: Keys | None = None
    ) -> None:
        self.examples, self.negatives = examples, negatives
        self.groups = None if groups is None else _as_list(groups, "groups")
        if groups is not None:
            _check_order(examples, "groups")


class LabelledConcept(Concept):
    """One column of a table. ``examples`` are all of the table's inputs, which its columns share."""

    def __init__(self, inputs: Examples, sides: Ids, groups: list[object] | None, strata: Ids) -> None:
        super().__init__(inputs)
        self.groups, self.sides, self.strata = groups, sides, strata


def concepts_from_labels(
    inputs: Examples,
    table: ArrayLike,
    *,
    names: Sequence[str] | None = None,
    groups: Keys | None = None,
    within: Keys | None = None,
) -> dict[str, Concept]:
    """A concept for each column of a table of attributes, against the rows without it. Pass ``negatives=None`` with it.

    Each input runs through the model once, and one correction covers all the attributes.

    Args:
        inputs: A model input for each row of the table, in any form that ``concepts`` takes but a folder.
            A ``DataLoader`` gives them in its dataset's order.
        table: ``(N, n_concepts)`` of 0/1 or -1/+1, with NaN for unknown.
        names: The concepts' names. The default is a DataFrame's column names, or else ``"0"``, ``"1"``, and so on.
        groups: Each row's source, such as its person.
        within: Each row's stratum, usually its class. Rows are compared only inside a stratum, so that an attribute
            which merely goes with a class is not credited with it.

    Example:
        >>> import torch
        >>> list(concepts_from_labels(torch.ones(4, 9), [[1, -1], [1, 1], [-1, 1], [-1, -1]], names=["old", "bald"]))
        ['old', 'bald']
    """
    _check_order(inputs, "table")
    read = read_table(table, names, "table")
    size = len(read.sides)
    sources = None if groups is None else _as_list(groups, "groups", size)
    strata = np.zeros(size, np.intp) if within is None else numbered(_as_list(within, "within", size))
    columns = zip(read.names, read.sides.T, strict=True)
    return {name: LabelledConcept(inputs, sides, sources, strata) for name, sides in columns}


class Table(NamedTuple):
    names: list[str]
    sides: Ids  # (N, n_concepts): 1 where a row shows the concept, -1 where it does not, 0 where that is unknown


def read_table(table: ArrayLike, names: Sequence[str] | None, what: str) -> Table:
    if hasattr(table, "columns") and hasattr(table, "to_numpy"):  # a DataFrame, whose columns may differ in dtype
        names = list(table.columns) if names is None else names
        try:
            table = table.astype("float64").to_numpy()  # type: ignore[union-attr]
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`{what}` has a column that is not numbers ({error}). Keep only the attributes."
            ) from error
    values = as_tensor(table, what).detach().cpu().double().numpy()
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size:
        raise ValueError(f"Expected `{what}` of shape (N, n_concepts), got {values.shape}.")
    present = set(np.unique(values[~np.isnan(values)]).tolist())
    if not (present <= {0, 1} or present <= {-1, 1}):
        raise ValueError(
            f"`{what}` must be 0 or 1, or else -1 or 1, with NaN for unknown. Threshold soft labels, and one-hot "
            "encode class indices."
        )
    names = [names] if isinstance(names, str) else names
    texts = distinct(range(values.shape[1]) if names is None else names)
    if len(texts) != values.shape[1]:
        raise ValueError(f"Got {len(texts)} `names` for {values.shape[1]} columns of `{what}`: give one each.")
    return Table(texts, np.where(np.isnan(values), 0, np.where(values > 0, 1, -1)))


def numbered(keys: Iterable[object]) -> Ids:
    """The same number for equal keys, from 0 in order of appearance."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _check_order(examples: Examples, what: str) -> None:
    """Rows are matched to examples by their place, so that place must be beyond doubt."""
    if isinstance(examples, str | os.PathLike) and Path(examples).is_dir():
        raise ValueError(f"A folder's files have no order to match `{what}` with. Pass a list of their paths.")
    if isinstance(examples, DataLoader) and not isinstance(examples.dataset, IterableDataset):
        batches = examples.batch_sampler
        sampler = examples.sampler if batches is None else getattr(batches, "sampler", None)
        if not isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
            raise ValueError(
                f"The loader has a sampler of its own, so `{what}` could be in its order or in the dataset's. "
                "Pass the dataset, or a `Subset` of it in that order."
            )


def _as_list(keys: Keys, what: str, size: int | None = None) -> list[object]:
    items: list[object] = keys.tolist() if hasattr(keys, "tolist") else list(keys)  # type: ignore[arg-type]
    items = [item.item() if hasattr(item, "item") else item for item in items]
    if any(item is None or isinstance(item, list) or str(item) in ("nan", "<NA>") for item in items):
        raise ValueError(f"`{what}` must have one value for each example, and none may be missing.")
    if size not in (None, len(items)):
        raise ValueError(f"`{what}` has {len(items)} values for {size} rows: give one each.")
    return items
