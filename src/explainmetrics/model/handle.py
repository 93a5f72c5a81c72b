"""A metric's reference to a model that it does not own."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from explainmetrics.model.modes import owner


class Handle:
    """Hides a model from ``state_dict``, ``parameters`` and ``train``.

    A copy of the metric keeps pointing at the live model, unless the model was copied along with it.
    """

    def __init__(self, model: Callable[..., Any] | None, memo: dict[int, Any] | None = None) -> None:
        if model is not None and not callable(model):
            raise TypeError(f"Expected a module or a function as the model, got {type(model).__name__}.")
        self._model = model
        self._memo = memo

    def get(self) -> Callable[..., Any] | None:
        # Decided at first use: a parent's copy may reach the metric before it reaches the model.
        if self._memo is not None and self._model is not None:
            module = owner(self._model)
            if any(id(part) in self._memo for part in (module, *module.parameters())):
                self._model = deepcopy(self._model, self._memo)
        self._memo = None
        return self._model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        model = self.get()
        return Handle(model, None if model is None else memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (None,), {"_model": self.get()}
