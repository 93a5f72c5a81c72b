"""Estimators with scikit-learn's interface, and the boosters of XGBoost and LightGBM, as functions to scores."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.data.labels import IGNORED

_METHODS = ("predict_proba", "decision_function", "predict", "predict_log_proba")  # in order of preference
_SEVERAL_OUTPUTS = "The estimator gives a table for each of its outputs. Pass a function that picks one."


class Estimator:
    """Calls an estimator's method on an array or a DataFrame, and returns ``(B, n_outputs)`` scores.

    Attributes:
        gives_margins: Whether the scores are distances from a boundary, as an SVM's are, and so no logits.
    """

    def __init__(self, estimator: Any, method: str) -> None:
        self.estimator, self._method = estimator, method
        self.gives_margins = method == "decision_function" and not hasattr(estimator, "predict_proba")
        self._objective = _objective_of(estimator) if _is_booster(estimator) else None

    @classmethod
    def of(cls, model: Any, forward: object = None) -> "Estimator | None":
        """Wrap an estimator or one of its methods. Return None for any other model, or if ``forward`` is given."""
        if isinstance(model, Estimator):
            return model
        estimator = getattr(model, "__self__", model)
        if forward is not None or isinstance(estimator, torch.nn.Module):
            return None
        if not (hasattr(estimator, "get_params") or _is_booster(estimator) or not callable(model)):
            return None
        wanted = _METHODS if estimator is model else [model.__name__.removeprefix("inplace_")]
        methods = [name for name in wanted if name in _METHODS and hasattr(estimator, name)]
        return cls(estimator, methods[0]) if methods else None

    @cached_property
    def classes(self) -> list[object] | None:
        """The class labels in the order of the outputs, or None for a regressor."""
        if self._objective is not None:
            objective, count = self._objective
            return list(range(max(2, count))) if objective.startswith(("binary", "multi")) else None
        classes = getattr(self.estimator, "classes_", None)
        if isinstance(classes, list) and np.ndim(classes[0]):
            raise ValueError(_SEVERAL_OUTPUTS)
        return None if classes is None else list(classes.tolist() if isinstance(classes, np.ndarray) else classes)

    @property
    def has_one_output(self) -> bool:
        """Whether it is a binary classifier whose method gives a single logit."""
        is_logit = self._method == "decision_function" and not self.gives_margins
        is_logit = is_logit or (self._objective is not None and self._objective[0].endswith("logitraw"))
        return is_logit and len(self.classes or ()) == 2

    @property
    def knows_its_task(self) -> bool:
        """False for an object that only has a ``predict`` method, which may be a classifier's or a regressor's."""
        return self.classes is not None or hasattr(self.estimator, "get_params") or self._objective is not None

    @cached_property
    def _is_pairwise(self) -> bool:
        """Whether an SVM's decision function is one-versus-one. With three classes, its shape does not show that."""
        fitted = getattr(self.estimator, "best_estimator_", self.estimator)
        parameters = fitted.get_params() if hasattr(fitted, "get_params") else {}
        return any(name.endswith("decision_function_shape") and x == "ovo" for name, x in parameters.items())

    def __call__(self, inputs: Any) -> Tensor:
        outputs, classes = self._run(self._method, inputs), self.classes
        if classes is not None and outputs.ndim == 1:
            if self.gives_margins:
                outputs = np.stack([-outputs, outputs], axis=1)
            elif self._objective is not None and self._objective[0].startswith("binary"):
                outputs = outputs if self.has_one_output else np.stack([1 - outputs, outputs], axis=1)
            elif self._method == "predict":
                outputs = outputs[:, None] == np.asarray(classes)
        elif classes is not None and self.gives_margins and (self._is_pairwise or outputs.shape[1] != len(classes)):
            raise ValueError("The decision function has a column for each pair of classes. Use `ovr` in its place.")
        outputs = np.exp(outputs) if self._method == "predict_log_proba" else outputs
        return torch.from_numpy(outputs.astype(np.float64))

    @property
    def decide(self) -> Callable[[Any], Tensor] | None:
        """Gives the ``(B,)`` class indices of ``predict``, which a threshold may set apart from the largest score."""
        has_own_rule = self._method != "predict" and self.classes is not None and hasattr(self.estimator, "predict")
        return self._predicted if has_own_rule else None

    def _predicted(self, inputs: Any) -> Tensor:
        labels = self._run("predict", inputs)
        return torch.from_numpy(labels) if labels.size != len(labels) else self.indices_of(labels.ravel(), "predict")

    def _run(self, method: str, inputs: Any) -> Any:
        if method == "predict" and hasattr(self.estimator, "inplace_predict"):  # XGBoost's `predict` takes a DMatrix
            method = "inplace_predict"
        outputs = getattr(self.estimator, method)(inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs)
        if isinstance(outputs, list) and np.ndim(outputs[0]) > 1:
            raise ValueError(_SEVERAL_OUTPUTS)
        return np.asarray(outputs)

    def indices_of(self, labels: Any, what: str) -> Tensor:
        """Return the output column of each class label. Beside labels that are strings, an index is itself."""
        assert self.classes is not None
        indices: dict[object, int] = {IGNORED: IGNORED}
        if all(isinstance(label, str) for label in self.classes):
            indices |= {index: index for index in range(len(self.classes))}
        indices |= {label: index for index, label in enumerate(self.classes)}
        given = labels.tolist() if hasattr(labels, "tolist") else labels
        if unknown := [label for label in given if label not in indices]:
            raise ValueError(f"`{what}` holds {unknown[0]!r}, and the estimator's classes are {self.classes[:20]}.")
        return torch.tensor([indices[label] for label in given], device="cpu")


def output_index(model: object, forward: object, target: Any) -> Any:
    """Return the output column for a ``target`` that is one of an estimator's classes, and any other one unchanged."""
    estimator = Estimator.of(model, forward)
    is_rule = isinstance(target, str) and target in ("label", "prediction")
    if estimator is None or estimator.classes is None or is_rule or np.ndim(target) or estimator.has_one_output:
        return target
    return int(estimator.indices_of([target.item() if hasattr(target, "item") else target], "target"))


def _is_booster(model: object) -> bool:
    return type(model).__name__ == "Booster" and (hasattr(model, "save_config") or hasattr(model, "dump_model"))


def _objective_of(booster: Any) -> tuple[str, int]:
    """Return the name of the objective that a booster was trained on, and its number of classes."""
    if hasattr(booster, "save_config"):
        learner = json.loads(booster.save_config())["learner"]
        return learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
    header = booster.dump_model(num_iteration=1)
    return header.get("objective", ""), header["num_class"]
