"""Support for scikit-learn estimators, which take arrays or DataFrames and have their own class labels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.frames import Columns
from explainmetrics.data.labels import IGNORED
from explainmetrics.data.nested import map_tensors

_METHODS = ("predict_proba", "predict", "decision_function", "predict_log_proba")  # in order of preference


class Estimator:
    """Wraps an estimator's method as a function from tensors to a tensor of scores.

    Attributes:
        columns: The columns of the current batch, if it came as a DataFrame.
    """

    def __init__(self, estimator: Any, method: str) -> None:
        self._estimator, self._method = estimator, method
        self.columns: Columns | None = None

    @classmethod
    def of(cls, model: Any, forward: object = None) -> "Estimator | None":
        """Wrap an estimator or one of its methods. Return None for any other model, or if ``forward`` is given."""
        estimator = getattr(model, "__self__", model)
        if forward is not None or isinstance(estimator, torch.nn.Module) or not hasattr(estimator, "get_params"):
            return None
        methods = [
            name for name in _METHODS if hasattr(estimator, name) and (estimator is model or name == model.__name__)
        ]
        return cls(estimator, methods[0]) if methods else None

    @property
    def classes(self) -> list[object] | None:
        """The estimator's class labels, or None for a regressor."""
        classes_ = getattr(self._estimator, "classes_", None)
        return None if classes_ is None else list(classes_.tolist() if isinstance(classes_, np.ndarray) else classes_)

    def __call__(self, inputs: Any) -> Tensor:
        table = inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs
        if self.columns is not None and isinstance(inputs, Tensor):
            has_levels = any(column.levels is not None for column in self.columns.columns)
            table = (
                self.columns.decoded(table) if has_levels or hasattr(self._estimator, "feature_names_in_") else table
            )
        outputs = getattr(self._estimator, self._method)(table)
        if isinstance(outputs, list):
            raise ValueError("The estimator gives a table for each of its outputs. Pass a function that picks one.")
        outputs = np.asarray(outputs)
        if self._method == "predict" and self.classes is not None and outputs.ndim == 1:
            outputs = outputs[:, None] == np.asarray(self.classes)
        outputs = np.exp(outputs) if self._method == "predict_log_proba" else outputs
        return torch.from_numpy(outputs.astype(np.float64))

    def read(self, batch: Batch) -> Batch:
        """Return the batch with float inputs, and with the estimator's own category codes and class indices.

        Integer inputs become floats because a baseline may lie between two integers.
        """
        batch = replace(batch, inputs=map_tensors(batch.inputs, lambda x: x if x.is_floating_point() else x.double()))
        if batch.columns and (frame := batch.columns[0]) is not None and not frame.have_own_codes:
            fitted = dict(_fitted_categories(self._estimator))
            columns = (
                x if x.has_own_codes or x.name not in fitted else x.with_known_levels(fitted[x.name])
                for x in frame.columns
            )
            batch = batch.in_columns((replace(frame, columns=tuple(columns)),), "The data")
        return self._with_numbered_labels(batch)

    def _with_numbered_labels(self, batch: Batch) -> Batch:
        """Replace each label, which may be a string or any number, by the index of its class's output column."""
        labels: Any = batch.labels
        if labels is None or self.classes is None or np.ndim(labels) != 1:
            return batch
        indices = {IGNORED: IGNORED} | {label: index for index, label in enumerate(self.classes)}
        given = labels.tolist() if hasattr(labels, "tolist") else labels
        if unknown := [label for label in given if label not in indices]:
            raise ValueError(f"`labels` holds {unknown[0]!r}, and the estimator's classes are {self.classes[:20]}.")
        return replace(batch, labels=torch.tensor([indices[label] for label in given], device="cpu"))


def _fitted_categories(part: object) -> Iterator[tuple[object, list[object]]]:
    """Yield ``(column name, string categories)`` for the fitted encoders anywhere inside an estimator."""
    if isinstance(part, list | tuple):
        for item in part:
            yield from _fitted_categories(item)
    elif hasattr(part, "get_params") and not isinstance(part, type):
        attributes = vars(part)
        for name, categories in zip(
            attributes.get("feature_names_in_", ()), attributes.get("categories_", ()), strict=False
        ):
            yield name, [x for x in categories if isinstance(x, str)]
        yield from _fitted_categories(list(attributes.values()))
