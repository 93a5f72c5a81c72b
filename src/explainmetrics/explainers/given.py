"""Precomputed attributions, with one row for each sample of the dataset."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explainmetrics.core import files
from explainmetrics.core.checks import as_index, check_choice
from explainmetrics.core.rows import per_row
from explainmetrics.core.signatures import check_keywords
from explainmetrics.core.types import ChannelDim, Flags
from explainmetrics.data.batch import check_row_count
from explainmetrics.data.checksums import checksum
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.frames import aligned, is_frame
from explainmetrics.data.nested import is_array, is_numbers, tensors_in
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.model.layout import Layout

CANNOT_EXPLAIN_AGAIN = "it explains changed inputs or weights, and attributions that are given cannot be made again"
_READ_AT_ONCE = 256  # rows
_WHAT = "The array of attributions"


def are_attributions(method: object) -> bool:
    """Check whether ``method`` is precomputed attributions or a file of them, rather than an explainer."""
    if isinstance(method, str):
        return Path(method).suffix.lower() in (".npy", ".pt", ".pth")
    if isinstance(method, tuple | list):
        return bool(method) and (all(map(are_attributions, method)) or (type(method) is list and is_numbers(method)))
    return isinstance(method, os.PathLike) or (not callable(method) and (is_array(method) or _is_shap(method)))


class GivenAttributions(Explainer):
    """Serves precomputed attributions. It reads only each batch's rows, so a file may be larger than memory.

    A tuple has an entry for each explained input. A list has one for each sample, and its lengths may differ.
    """

    scales_gradients = explains_rows_alone = True
    is_random = can_explain_again = False

    def __init__(self, given: object, options: Mapping[str, object]) -> None:
        check_keywords(options, ["of"], " for attributions that are given")
        check_choice("of", options.get("of", "class"), ("class", "output"))
        self._of, self._columns = options.get("of"), list[str]()
        opened = _load(given)
        self._parts = [_load(part) for part in opened] if isinstance(opened, tuple) else [opened]
        if len({len(part) for part in self._parts}) != 1:
            raise ValueError("A tuple of attributions has an entry per input, each with a row for every sample.")

    def __deepcopy__(self, memo: object) -> "GivenAttributions":
        return self

    @property
    def column_names(self) -> list[str]:
        """The column names of a DataFrame or a SHAP ``Explanation``. Empty if they are just default numbering."""
        names = getattr(self._parts[0], "feature_names" if _is_shap(self._parts[0]) else "columns", None)
        texts = [] if names is None or len(self._parts) > 1 or np.ndim(names[:1]) != 1 else [str(x) for x in names]
        return [] if all(name in (str(n), f"Feature {n}") for n, name in enumerate(texts)) else texts

    def follow(self, frame: Any) -> None:
        """Match the rows and the columns to those of the input DataFrame."""
        self._parts[0] = aligned(self._parts[0], frame, "attributions")
        self.follow_columns([str(name) for name in frame.columns])

    def follow_columns(self, data_columns: list[str]) -> None:
        """Read the columns in the order of the data's ``data_columns``. Raise if the names differ."""
        if (columns := self.column_names) and columns != data_columns:
            if sorted(set(columns)) != sorted(data_columns):
                raise ValueError(
                    f"The attributions and the data differ in the columns {sorted(set(columns) ^ set(data_columns))}. "
                    "Name them alike, or pass the attributions' `.values` to take the columns as they stand."
                )
            self._columns = data_columns

    def checksum(self) -> int:
        """Return a checksum of all attributions, which are read in chunks."""
        pieces = (
            _rows_of(part.values if _is_shap(part) else part, rows)
            for part in self._parts
            for rows in torch.arange(len(part), device="cpu").split(_READ_AT_ONCE)
        )
        return checksum(x for piece in pieces for x in tensors_in(piece))

    def check_length(self, samples: int) -> None:
        check_row_count(_WHAT, len(self._parts[0]), samples)

    def explain(self, request: Request) -> Explanation:
        rows = request.batch.dataset_indices(len(self._parts[0]), _WHAT, "pass a function as the explainer")
        if len(self._parts) != len(request.layouts):
            raise ValueError(
                f"Got {len(self._parts)} arrays of attributions for {len(request.layouts)} explained tensors. Give a "
                "tuple with one for each, or name those that they explain in `features` or `layer`."
            )
        parts = zip(self._parts, request.layouts, strict=True)
        return request.answer(*(self._maps(part, rows, layout, request) for part, layout in parts))

    def _maps(self, part: Any, rows: Tensor, layout: Layout, request: Request) -> Tensor:
        """Return the batch's attributions for one explained tensor and for each sample's class."""
        values = _rows_of(part.values if _is_shap(part) else part, rows)
        if isinstance(values, list):
            values = _stack_with_padding(values, layout)
        values = values.to(request.classes.device, torch.float32 if request.classes.is_mps else None)
        if self._columns:
            values = values[:, [self.column_names.index(name) for name in self._columns]]
        if _is_shap(part):
            self._check_same_data(part.data, rows, request)
        has_classes = _has_output_dim(part) if _is_shap(part) else _has_class_dim(values, layout, request)
        if has_classes and values.shape[-1] > 1:
            values = _select_classes(values, request)
        else:
            values = self._from_single_output(values[..., 0] if has_classes else values, request, part)
        return _fit_to_layout(values if values.is_floating_point() else values.float(), layout, request)

    def _from_single_output(self, values: Tensor, request: Request, part: Any) -> Tensor:
        """Convert attributions without a class dimension to those of each sample's class, by negating where needed.

        SHAP explains one output for all samples, whereas we explain each sample's own class.
        """
        task, of = request.task, self._of or ("output" if _is_shap(part) else None)
        if of == "class" or not (isinstance(request.batch.target, str) or (_is_shap(part) and task.width == 2)):
            return values
        if task.width == 2 and task.name == "multiclass" and of == "output":  # negate for the other class
            return values.where(per_row(request.classes == (_sliced_class(part) != 0), values), -values)
        if not task.is_single and of == "output":
            # Labels that are passed along with the maps say which class the maps explain.
            picked, classes = _sliced_class(part), request.classes[request.classes >= 0]
            if request.batch.target == "given" if picked is None else (classes == picked).all():
                return values
            raise ValueError(
                "The attributions are of one output for all samples, but each sample follows its own class. Pass the "
                "SHAP values of all classes, or name that output, as in `target=1`."
            )
        if not task.is_single_output_binary and (task.width, task.name) != (2, "multiclass"):
            return values
        is_class_zero = per_row(request.classes == 0, values)
        if of is None and (is_class_zero & (values < 0)).any():
            raise ValueError(
                "The model has two classes, and these signed attributions may explain class 1 or each sample's own. "
                "Pass `(attributions, {'of': 'output'})` for class 1's, as from SHAP or a booster, which are negated "
                "for class 0, or `{'of': 'class'}` for those of `explain`."
            )
        return values if of is None else values.where(~is_class_zero, -values)

    def _check_same_data(self, data: object, rows: Tensor, request: Request) -> None:
        """Raise if a SHAP ``Explanation`` was computed on other samples than the batch's."""
        if not request.roles or not isinstance(data, np.ndarray):
            return
        data, position = data[rows.numpy()], request.roles[0].position
        data = data[:, [self.column_names.index(name) for name in self._columns]] if self._columns else data
        inputs = tensors_in(request.batch.inputs)[position].cpu().double().numpy()
        if data.shape != inputs.shape or not request.roles[0].is_float:
            return
        columns = request.batch.columns[position] if request.batch.columns else None
        if columns is not None:  # SHAP may hold a category as its name or as its code
            are_numbers = [column.levels is None for column in columns.columns]
            data, inputs = data[:, are_numbers], inputs[:, are_numbers]
        if data.dtype.kind not in "biuf":
            numbers = [x if isinstance(x, Number | np.bool_) else np.nan for x in data.flat]
            data = np.reshape(np.array(numbers, float), data.shape)
        if not np.allclose(data, inputs, 1e-2, 1e-4, equal_nan=True):
            raise ValueError(
                "The SHAP `Explanation` holds other samples than the data, or in another order. If its `data` is only "
                "scaled differently, set that to None."
            )


def _is_shap(value: object) -> bool:
    return hasattr(type(value), "base_values")


def _sliced_class(part: Any) -> int | None:
    """Return the class that a SHAP ``Explanation`` was sliced to, according to its history, or None."""
    for step in getattr(part, "op_history", ()):
        key = step.args[0] if step.name == "__getitem__" and isinstance(step.args[0], tuple) else ()
        reaches_last = key and (len(key) == len(step.prev_shape) or any(x is ... for x in key))
        if reaches_last and len(step.prev_shape) > 2 and (picked := as_index(key[-1])) is not None:
            return picked % int(step.prev_shape[-1])
    return None


def explained_from_attributions(
    attributions: Any, request: Request, mask: Flags | None, channel_dim: ChannelDim
) -> ExplainedBatch:
    """Return an :class:`ExplainedBatch` for maps that the caller passes with a batch.

    A SHAP ``Explanation`` or a DataFrame is read in the same way as in ``evaluate``.
    """
    batch = request.batch
    if (_is_shap(attributions) or (is_frame(attributions) and batch.columns)) and batch.size:
        given = GivenAttributions(attributions, {} if _is_shap(attributions) else {"of": "class"})
        if len(batch.columns) == 1 and batch.columns[0] is not None:
            given.follow(batch.frames[0])
        attributions, _, classes = given.explain(request)
        batch = replace(batch, classes=classes)
    explained = ExplainedBatch.of(attributions, batch, mask=mask, channel_dim=channel_dim)
    return replace(explained, bound=request.model, features=request.features, seed=request.seed)


def _load(given: Any) -> Any:
    """Load attributions if given a path, and memory-map a ``.npy`` file. Return anything else unchanged."""
    if not isinstance(given, str | os.PathLike):
        return given
    if Path(given).suffix.lower() == ".npy":
        return files.load_array(given)
    if not are_attributions(loaded := files.load(given, "attributions")):
        raise ValueError(f"{given} holds a {type(loaded).__name__}. Load it, and pass the tensor of attributions.")
    return loaded


def _rows_of(values: Any, rows: Tensor) -> Tensor | list[Tensor]:
    """Return the given rows as one tensor, or as a list if the samples may differ in length."""
    if isinstance(values, Tensor):
        return as_tensor(values[rows.to(values.device)], "attributions").detach()
    if hasattr(values, "iloc"):
        return _rows_of(values.iloc[rows.numpy()].to_numpy(), torch.arange(len(rows), device="cpu"))
    if isinstance(values, np.ndarray) and values.dtype != object:
        return as_tensor(values[rows.numpy()], "attributions")
    return [as_tensor(values[row], "attributions").detach() for row in rows.tolist()]


def _has_output_dim(explanation: Any) -> bool:
    """Check whether the last dimension of a SHAP ``Explanation`` runs over the model's outputs."""
    if explanation.data is None:
        return np.ndim(explanation.base_values) > 1
    return np.ndim(explanation.values[0]) > np.ndim(explanation.data[0])


def _has_class_dim(values: Tensor, layout: Layout, request: Request) -> bool:
    """Check for a trailing class dimension. Never for token ids, whose embedding dimension may have that size."""
    are_floats = bool(request.model.layers) or all(role.is_float for role in request.roles)
    return are_floats and values.shape == (*layout.shape, request.task.width)


def _select_classes(values: Tensor, request: Request) -> Tensor:
    """Select each sample's class from the last dimension."""
    if values.shape[-1] != max(2, request.task.width):
        raise ValueError(
            f"The attributions are for {values.shape[-1]} outputs, and the model has {request.task.width}."
        )
    picked = per_row(request.classes.clamp(min=0), values)
    return values.take_along_dim(picked, -1)[..., 0]


def _stack_with_padding(samples: list[Tensor], layout: Layout) -> Tensor:
    """Stack per-sample attributions into a batch, and add zeros for the padding of sequences that lack it."""
    if not layout.padding and len({x.shape for x in samples}) == 1:
        return torch.stack(samples)
    real = _real_positions(layout)
    for sample, count in zip(samples, real.sum(1).tolist(), strict=True):
        if len(sample) not in (count, real.shape[1]):
            raise ValueError(
                f"A sample has {len(sample)} attributions for {count} positions. Give one for each token, special "
                "tokens included."
            )
    placed = samples[0].new_zeros(*real.shape, *samples[0].shape[1:])
    for row, sample, flags in zip(placed, samples, real, strict=True):
        row[flags.to(row.device) if len(sample) < len(row) else slice(None)] = sample
    return placed


def _real_positions(layout: Layout) -> Tensor:
    """Return the ``(B, T)`` mask of non-padding positions, for a sequence along dimension 1."""
    real = layout.mask(None)
    real = torch.ones(layout.shape[:2], dtype=torch.bool) if real is None else real
    return real.reshape(*layout.shape[:2], -1).any(2)


def _fit_to_layout(values: Tensor, layout: Layout, request: Request) -> Tensor:
    """Pad or truncate token attributions to the batch's length, and raise if the shape cannot fit.

    Images and series may have coarser maps. Columns and tokens need one value each, however much padding the
    attributions have.
    """
    is_tokens = all(request.model.facts(request.batch).sites[site].is_tokens for site in request.model.layers)
    is_tokens = is_tokens and any(role.is_ids for role in request.roles) and layout.channels != 1
    if values.ndim < 2:
        raise ValueError("The attributions have one number per sample. Give one for each feature.")
    is_aligned = (
        request.batch.raw is not None and request.batch.mask is not None
    )  # left-aligned, as `Answer` makes them
    if is_tokens and is_aligned and not values[:, layout.shape[1] :].nan_to_num().any():
        return pad(values, [0, 0] * (values.ndim - 2) + [0, layout.shape[1] - values.shape[1]])
    if is_tokens and values.shape[1] != layout.shape[1]:
        counts = _real_positions(layout).sum(1).tolist()
        if not any(row[count:].nan_to_num().any() for row, count in zip(values, counts, strict=True)):
            return _stack_with_padding([row[:count] for row, count in zip(values, counts, strict=True)], layout)
    is_table = len(layout.shape) == 2 and not request.model.facts(request.batch).unfolds
    if (is_tokens or is_table) and values.shape[1] != layout.shape[1]:
        raise ValueError(
            f"The attributions have {values.shape[1]} values per sample, and {layout.what} has {layout.shape[1]}. "
            "Give one for each column or token. Any beyond a text's end must be 0."
        )
    return values
