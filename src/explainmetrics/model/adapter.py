"""A ``forward`` that also has a say in what a batch holds."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from explainmetrics.core.batch import Batch
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.calling import call

if TYPE_CHECKING:
    from explainmetrics.model.bound import BoundModel


class Adapter(ABC):
    """``forward`` is how it calls the model in its turn, and may be another adapter."""

    forward: Forward | None

    @abstractmethod
    def __call__(self, model: Model, inputs: object) -> object:
        """The model's outputs, in a form that has a table of scores."""

    def convert(self, batch: Batch) -> Batch:
        """Change the inputs' form, in any batch. A second call must change nothing."""
        return self.forward.convert(batch) if isinstance(self.forward, Adapter) else batch

    def hold(self, batch: Batch, model: "BoundModel") -> Batch:
        """Add to an evaluated batch whatever must stay as it is while its inputs change."""
        return batch

    def _outputs(self, model: Model, inputs: object) -> object:
        return call(model, inputs, self.forward)
