"""A metric's reference to a model that it does not own."""

from copy import deepcopy
from typing import Any

from explainmetrics.core.types import Model
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.execution.estimators import Estimator


class ModelReference:
    """A reference that hides a model from the metric's ``state_dict``, ``parameters`` and ``train``.

    A copy of the metric keeps pointing at the live model, unless the model was copied along with it.
    """

    def __init__(self, model: Model | None, memo: dict[int, object] | None = None) -> None:
        if model is not None and not callable(model) and Estimator.of(model) is None:
            raise TypeError(f"Expected a module or a function as the model, got {type(model).__name__}.")
        self._model = model
        self._memo = memo
        self._bound: tuple[tuple[object, ...], BoundModel] | None = None

    def get(self) -> Model | None:
        """Return the model, or its copy if it was deep-copied together with this reference."""
        # Resolved lazily: deep-copying a parent module may reach the metric before it reaches the model.
        if self._memo is not None and self._model is not None:
            module = owner(self._model)
            if any(id(part) in self._memo for part in (module, *module.parameters())):
                self._model = deepcopy(self._model, self._memo)
        self._memo = None
        return self._model

    def bind(self, model: Model, **options: Any) -> BoundModel:
        """Return the bound model, cached while the arguments stay the same so that it is probed only once."""
        if self._bound is None or self._bound[0] != (model, options):
            self._bound = (model, options), bind_model(model, **options)
        return self._bound[1]

    def unbind(self) -> None:
        self._bound = None

    def __deepcopy__(self, memo: dict[int, object]) -> "ModelReference":
        model = self.get()
        return ModelReference(model, None if model is None else memo)

    def __reduce__(self) -> tuple[object, ...]:
        return ModelReference, (None,), {"_model": self.get()}
