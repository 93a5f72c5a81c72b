"""A concept's examples with their negatives and groups, and concepts read from a table of attributes."""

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

_CODING_HINT = "It must be 0 or 1, or else -1 or 1, with NaN for unknown."
_WORD_VALUES = {
    **dict.fromkeys(("yes", "y", "true"), 1.0),
    **dict.fromkeys(("no", "n", "false"), -np.inf),
    **dict.fromkeys(("", "none", "<na>", "na", "n/a"), np.nan),
}


class Concept:
    """A concept's examples, together with its own negatives or groups.

    Use it as a value in ``concepts``, or as ``negatives``.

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
    """A concept from one column of a table. ``examples`` holds all of the table's inputs, shared by its columns."""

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
    """Build a concept from each column of a table of attributes, with the rows that lack it as its negatives.

    Returns a dict from name to concept. Pass it as ``concepts``, with ``negatives=None``.

    Each input runs through the model once, and one multiple-testing correction covers all the attributes.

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
    annotations = read_table(table, names, "table")
    size = len(annotations.sides)
    sources = None if groups is None else read_keys(groups, "groups", size)
    strata: list[object] = [0] * size if within is None else read_keys(within, "within", size)
    columns = zip(annotations.names, annotations.sides.T, strict=True)
    return {name: LabelledConcept(inputs, sides, sources, strata) for name, sides in columns}


class AnnotationTable(NamedTuple):
    """A validated table of which samples show which concepts."""

    names: list[str]
    sides: NDArray[np.intp]  # (N, n_concepts): 1 if a row shows the concept, -1 if it does not, 0 if unknown


def read_table(table: ArrayLike, names: Sequence[str] | None, what: str) -> AnnotationTable:
    """Validate and parse a table of concept labels. ``what`` is the argument's name, for error messages."""
    if hasattr(table, "columns") and hasattr(table, "to_numpy"):  # a DataFrame, whose columns may differ in dtype
        names = list(table.columns) if names is None else names
    cells = np.asarray(table.detach().cpu().double() if isinstance(table, Tensor) else table)
    cells = cells[:, None] if cells.ndim == 1 else cells
    if cells.ndim != 2 or not cells.size:
        raise ValueError(f"Expected `{what}` of shape (N, n_concepts), got {cells.shape}.")
    names = [names] if isinstance(names, str) else names
    column_names = distinct(range(cells.shape[1]) if names is None else names)
    if len(column_names) != cells.shape[1]:
        raise ValueError(f"Got {len(column_names)} `names` for {cells.shape[1]} columns of `{what}`: give one each.")
    values = np.stack(
        [
            _parse_column(column, f"Column {name!r} of `{what}`")
            for name, column in zip(column_names, cells.T, strict=True)
        ],
        1,
    )
    has_zero, has_minus = ((values == code).any(0) for code in (0, -1))
    if has_zero.any() and has_minus.any():  # ambiguous: -1 could then mean unknown
        columns = sorted({column_names[has_zero.argmax()], column_names[has_minus.argmax()]})
        raise ValueError(f"`{what}` has both 0 and -1, in the columns {columns}. {_CODING_HINT}")
    return AnnotationTable(column_names, np.where(np.isnan(values), 0, np.where(values > 0, 1, -1)))


def _parse_column(column: "np.ndarray[Any, Any]", what: str) -> "np.ndarray[Any, Any]":
    """Convert a column to 1, 0 or -1, with NaN for unknown.

    A word such as "no" becomes -inf, so that it can be mixed with either the 0/1 or the -1/+1 coding.
    """
    values = column.astype(float) if column.dtype.kind in "biuf" else np.array([_parse_cell(x, what) for x in column])
    if wrong := sorted(set(values[~np.isnan(values)].tolist()) - {-1, 0, 1, -np.inf}):
        raise ValueError(
            f"{what} holds {wrong[0]:g}. {_CODING_HINT} Threshold soft labels, and one-hot encode class indices."
        )
    return values


def _parse_cell(cell: object, what: str) -> float:
    text = str(cell).strip().lower()
    try:
        return _WORD_VALUES[text] if text in _WORD_VALUES else float(text)
    except ValueError:
        raise TypeError(f"{what} holds {cell!r}, and not numbers or yes and no. Keep only the attributes.") from None


def _check_order(examples: Examples, what: str) -> None:
    """Raise if the examples' order is ambiguous, since ``what`` is matched to them by index."""
    if isinstance(examples, str | os.PathLike) and Path(examples).expanduser().is_dir():
        raise ValueError(f"A folder's files have no order to match `{what}` with. Pass a list of their paths.")
    if isinstance(examples, DataLoader) and not isinstance(examples.dataset, IterableDataset):
        batches = examples.batch_sampler
        sampler = examples.sampler if batches is None else getattr(batches, "sampler", None)
        if not isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
            raise ValueError(
                f"The loader has a sampler of its own, so `{what}` could be in its order or in the dataset's. "
                "Pass the dataset, or a `Subset` of it in that order."
            )
