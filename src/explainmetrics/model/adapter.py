"""A ``forward`` that also has a say in what a batch holds."""

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import TYPE_CHECKING, ClassVar

from explainmetrics.core.batch import Batch
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.execution.calling import call

if TYPE_CHECKING:
    from explainmetrics.model.bound import BoundModel

# In a measurement's pass, the `forward` that it was given, or else its model.
_ENTRY: ContextVar[object] = ContextVar("entry")


def measured_call(model: Model, inputs: object, forward: Forward | None) -> object:
    """:func:`call`, in which an adapter can see whether it is the one that holds the batch."""
    token = _ENTRY.set(model if forward is None else forward)
    try:
        return call(model, inputs, forward)
    finally:
        _ENTRY.reset(token)


class Adapter(ABC):
    """``forward`` is how it calls the model in its turn, and may be another adapter."""

    forward: Forward | None
    is_classifier: ClassVar[bool] = False  # whether it takes the outputs for classes, unless the user says otherwise

    @abstractmethod
    def __call__(self, model: Model, inputs: object) -> object:
        """The model's outputs, in a form that has a table of scores."""

    def convert(self, batch: Batch) -> Batch:
        """Change the inputs' form, in any batch. A second call must change nothing."""
        return self.forward.convert(batch) if isinstance(self.forward, Adapter) else batch

    def label_rows(self, batch: Batch) -> object:
        """The labels with a row for each row of class scores, to show the task; None if they cannot."""
        return batch.labels

    def hold(self, batch: Batch, model: "BoundModel") -> Batch:
        """Add to an evaluated batch whatever must stay as it is while its inputs change."""
        return batch

    def _check_is_outermost(self) -> None:
        """Only a measurement's own ``forward`` is asked to :meth:`hold`."""
        if _ENTRY.get(self) is not self:
            name = type(self).__name__
            raise ValueError(
                f"Inside another function, `{name}` cannot hold its positions fixed or see the labels. Pass it "
                f"itself as `forward`, with your own call inside: `{name}(..., forward=lambda model, inputs: ...)`."
            )

    def _outputs(self, model: Model, inputs: object) -> object:
        return call(model, inputs, self.forward)
