"""A concept's examples, with what else is known about them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from explainmetrics.concepts.fitting.sampling import ExampleIndices
from explainmetrics.core.checks import distinct
from explainmetrics.core.types import ArrayLike, Examples
from explainmetrics.data.keys import Keys, read_keys

_CODES = "It must be 0 or 1, or else -1 or 1, with NaN for unknown."
_WORDS = {
    **dict.fromkeys(("yes", "y", "true"), 1.0),
    **dict.fromkeys(("no", "n", "false"), -np.inf),
    **dict.fromkeys(("", "none", "<na>", "na", "n/a"), np.nan),
}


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
        self.groups = None if groups is None else read_keys(groups, "groups")
        if groups is not None:
            _check_order(examples, "groups")


class LabelledConcept(Concept):
    """One column of a table. ``examples`` are all of the table's inputs, which its columns share."""

    def __init__(
        self, inputs: Examples, sides: ExampleIndices, groups: list[object] | None, within: list[object]
    ) -> None:
        super().__init__(inputs)
        self.groups, self.sides, self.within = groups, sides, within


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
        table: ``(N, n_concepts)`` of 0/1, -1/+1, True/False or yes/no, with NaN or nothing for unknown.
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
    sources = None if groups is None else read_keys(groups, "groups", size)
    strata: list[object] = [0] * size if within is None else read_keys(within, "within", size)
    columns = zip(read.names, read.sides.T, strict=True)
    return {name: LabelledConcept(inputs, sides, sources, strata) for name, sides in columns}


class AnnotationTable(NamedTuple):
    names: list[str]
    sides: NDArray[np.intp]  # (N, n_concepts): 1 if a row shows the concept, -1 if it does not, 0 if unknown


def read_table(table: ArrayLike, names: Sequence[str] | None, what: str) -> AnnotationTable:
    if hasattr(table, "columns") and hasattr(table, "to_numpy"):  # a DataFrame, whose columns may differ in dtype
        names = list(table.columns) if names is None else names
    cells = np.asarray(table.detach().cpu().double() if isinstance(table, Tensor) else table)
    cells = cells[:, None] if cells.ndim == 1 else cells
    if cells.ndim != 2 or not cells.size:
        raise ValueError(f"Expected `{what}` of shape (N, n_concepts), got {cells.shape}.")
    names = [names] if isinstance(names, str) else names
    texts = distinct(range(cells.shape[1]) if names is None else names)
    if len(texts) != cells.shape[1]:
        raise ValueError(f"Got {len(texts)} `names` for {cells.shape[1]} columns of `{what}`: give one each.")
    values = np.stack(
        [_numbers(column, f"Column {name!r} of `{what}`") for name, column in zip(texts, cells.T, strict=True)], 1
    )
    has_zero, has_minus = ((values == code).any(0) for code in (0, -1))
    if has_zero.any() and has_minus.any():  # -1 would then as likely mean unknown
        columns = sorted({texts[has_zero.argmax()], texts[has_minus.argmax()]})
        raise ValueError(f"`{what}` has both 0 and -1, in the columns {columns}. {_CODES}")
    return AnnotationTable(texts, np.where(np.isnan(values), 0, np.where(values > 0, 1, -1)))


def _numbers(column: "np.ndarray[Any, Any]", what: str) -> "np.ndarray[Any, Any]":
    """1, 0 or -1 for each cell, and NaN where it is unknown. A word for no is negative, and goes with either code."""
    values = column.astype(float) if column.dtype.kind in "biuf" else np.array([_number(x, what) for x in column])
    if wrong := sorted(set(values[~np.isnan(values)].tolist()) - {-1, 0, 1, -np.inf}):
        raise ValueError(
            f"{what} holds {wrong[0]:g}. {_CODES} Threshold soft labels, and one-hot encode class indices."
        )
    return values


def _number(cell: object, what: str) -> float:
    text = str(cell).strip().lower()
    try:
        return _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        raise TypeError(f"{what} holds {cell!r}, and not numbers or yes and no. Keep only the attributes.") from None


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
