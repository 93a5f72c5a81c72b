"""Deciding which models get the user's own table in place of a tensor, and preparing batches for them."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.frame_source import FrameSource, IntegerSource
from explainmetrics.data.nested import map_tensors
from explainmetrics.model.execution.estimators import Estimator


class TableReader:
    """Prepares batches for a model that is not a torch module.

    An estimator or another object's method gets a DataFrame as it is. So does a function, unless every column holds
    numbers. A torch module always gets a tensor.
    """

    def __init__(self, model: Model, forward: Forward | None) -> None:
        self.estimator = Estimator.of(model, forward)
        self._is_torch = isinstance(getattr(model, "__self__", model), nn.Module) or hasattr(forward, "hold")
        self._always_takes_frames = self.estimator is not None or (forward is None and inspect.ismethod(model))
        self._first_columns: list[object] | None = None
        self._last: tuple[object, FrameSource] | None = None  # the pieces of one frame share its source

    def read(self, batch: Batch) -> Batch:
        """Return the batch with the table that the model takes, and with an estimator's labels as class indices."""
        estimator, labels = self.estimator, cast(Any, batch.labels)
        if estimator is not None and estimator.classes is not None and labels is not None:
            is_column = np.shape(labels)[1:] == (1,)
            labels = np.asarray(labels)[:, 0] if is_column else labels
            if np.ndim(labels) == 1:
                batch = replace(batch, labels=estimator.indices_of(labels, "labels"))
        if not self._takes_frame(batch):
            return self._with_floats(batch)
        (frame,) = batch.frames
        if self._last is None or self._last[0] is not frame:
            self._last = frame, FrameSource(self._in_first_order(frame), self._categories)
        return _with_source(batch, self._last[1])

    def read_edited(self, edited: Batch, intact: Batch) -> Batch:
        """Return an edit's result as the model takes it. A DataFrame stays as the edit has made it."""
        if isinstance(intact.source, FrameSource):
            if not edited.frames:
                return replace(edited, inputs=intact.attach_held(edited.inputs), names=intact.names)
            (frame,), columns = edited.frames, intact.source.frame.columns
            is_reordered = not frame.columns.equals(columns) and set(frame.columns) == set(columns)
            frame = _with_categories_of(intact.source.frame, frame[columns] if is_reordered else frame)
            return _with_source(edited, FrameSource(frame, {}))
        edited = edited.in_columns(intact.columns, "The edited batch")
        return self._with_floats(edited if edited.columns else replace(edited, columns=intact.columns))

    def _takes_frame(self, batch: Batch) -> bool:
        if self._is_torch or not isinstance(batch.inputs, Tensor) or not batch.columns or batch.columns[0] is None:
            return False
        return self._always_takes_frames or any(x.levels is not None for x in batch.columns[0].columns)

    def _with_floats(self, batch: Batch) -> Batch:
        """Give an estimator's batch float inputs, since a baseline may lie between two integers."""
        if self.estimator is None:
            return batch
        if isinstance(table := batch.inputs, Tensor) and not table.is_floating_point() and table.ndim:
            return batch.standing_for(IntegerSource(table.dtype), table.double(), torch.arange(len(table)))
        return replace(batch, inputs=map_tensors(table, lambda x: x if x.is_floating_point() else x.double()))

    def _in_first_order(self, frame: Any) -> Any:
        """Return the frame with the first batch's order of columns, in which the attributions are reported."""
        columns = list(frame.columns)
        first = self._first_columns = self._first_columns or columns
        if columns != first and sorted(map(str, columns)) != sorted(map(str, first)):
            differing = sorted({*map(str, columns)} ^ {*map(str, first)})
            raise ValueError(f"A batch and the first one differ in the columns {differing}. Give both the same ones.")
        return frame if columns == first else frame[first]

    @cached_property
    def _categories(self) -> dict[object, Sequence[object]]:
        return {} if self.estimator is None else dict(_fitted_categories(self.estimator.estimator, ()))


def _with_categories_of(intact: Any, edited: Any) -> Any:
    """Restore the categorical dtypes that an assignment has dropped, where the new values are among the categories."""
    if not edited.columns.is_unique:
        return edited
    dropped = {
        name: dtype
        for name, dtype in intact.dtypes.items()
        if hasattr(dtype, "categories") and name in edited and not hasattr(edited[name].dtype, "categories")
    }
    fitting = {name: dtype for name, dtype in dropped.items() if edited[name].dropna().isin(dtype.categories).all()}
    return edited.astype(fitting) if fitting else edited


def _with_source(batch: Batch, source: FrameSource) -> Batch:
    assert batch.frame_rows is not None
    return batch.standing_for(source, torch.from_numpy(source.table)[batch.frame_rows], batch.frame_rows)


def _fitted_categories(part: object, names: Sequence[object]) -> Iterator[tuple[object, Sequence[object]]]:
    """Yield each column's name and categories from the fitted encoders inside an estimator.

    ``names`` are the columns that reach ``part``, which does not know them if an earlier step has returned an array.
    """
    if isinstance(part, list | tuple):
        for item in part:
            yield from _fitted_categories(item, ())
    elif hasattr(part, "get_params") and not isinstance(part, type):
        attributes = vars(part)
        own_names = list(attributes.get("feature_names_in_", names))
        if len(own_names) == len(categories := attributes.get("categories_", ())):
            for name, values in zip(own_names, categories, strict=True):
                yield name, [x for x in values.tolist() if x is not None and x == x]
        for _, step in attributes.get("steps", ()):
            yield from _fitted_categories(step, own_names)
            with logging_errors("Asking a pipeline's step for its columns") as errors:
                own_names = list(step.get_feature_names_out(own_names or None))
            own_names = [] if errors else own_names
        yield from _fitted_categories([x for name, x in attributes.items() if name != "steps"], ())
