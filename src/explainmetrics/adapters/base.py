"""The adapters' protocol."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import replace
from typing import ClassVar

from torch import nn

from explainmetrics.adapters.tokens import Tokens
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import HELD, Batch, Held
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import call, is_outermost
from explainmetrics.model.task import TaskOption


class Adapter(PicklesLambdas, ABC):
    """The base of the choices for ``forward`` that also have a say in what a batch holds.

    Attributes:
        forward: How it calls the model in its turn, which may be another adapter.
    """

    forward: Forward | None = None
    is_classifier: ClassVar[bool] = False  # whether it takes the outputs for classes, unless the user says otherwise
    task: ClassVar[TaskOption] = "auto"  # what its own outputs mean, whatever the model's do
    lengthens: ClassVar[bool] = False  # whether `hold` adds positions, which a batch's pieces must then agree on

    @abstractmethod
    def __call__(self, model: Model, inputs: object) -> object:
        """The model's outputs, in a form that has a table of scores."""

    def convert(self, batch: Batch) -> Batch:
        """Change the inputs' form, in any batch. A second call must change nothing."""
        return self.forward.convert(batch) if isinstance(self.forward, Adapter) else batch

    def convert_for(self, batch: Batch, module: nn.Module) -> Batch:
        """Like :meth:`convert`, for a form that only the model shows."""
        return self.convert(batch)

    def label_rows(self, batch: Batch) -> object:
        """The labels with a row for each row of class scores, to show the task; None if they cannot."""
        return batch.labels

    def hold(self, batch: Batch, model: BoundModel) -> Batch:
        """Add to an evaluated batch whatever must stay as it is while its inputs change."""
        return batch

    def hold_alike(self, edited: Batch, intact: Batch, model: BoundModel) -> Batch:
        """Edited inputs, with what :meth:`hold` has fixed for the intact ones."""
        if not isinstance(intact.inputs, Held):
            return model.prepare(edited)
        if intact.raw is not None:
            raise ValueError("An edit of raw texts moves the tokens that `forward` follows. Edit tokenized batches.")
        edited = model.prepare(edited)
        return replace(edited, inputs=intact.like_inputs(edited.inputs), names=(*edited.names, HELD))

    def tokens(self, batch: Batch) -> Tokens:
        """The tokens of raw texts, with their words."""
        if not isinstance(self.forward, Adapter):
            raise ValueError(f"`{type(self).__name__}` reads no raw texts. Give it `forward=Tokenized(tokenizer)`.")
        return self.forward.tokens(batch)

    def _check_is_outermost(self) -> None:
        """Only a measurement's own ``forward`` is asked to :meth:`hold`."""
        if not is_outermost(self):
            name = type(self).__name__
            raise ValueError(
                f"Inside another function, `{name}` cannot hold its positions fixed or see the labels. Pass it "
                f"itself as `forward`, with your own call inside: `{name}(..., forward=lambda model, inputs: ...)`."
            )

    def _outputs(self, model: Model, inputs: object) -> object:
        return call(model, inputs, self.forward)


def innermost_forward(forward: Forward | None) -> Forward | None:
    """Return the user's own function inside any adapters, if there is one."""
    return innermost_forward(forward.forward) if isinstance(forward, Adapter) else forward


def with_innermost_forward(forward: Forward | None, inner: Forward | None) -> Forward | None:
    """Return ``inner``, inside copies of the adapters that ``forward`` consists of."""
    if inner is None or not isinstance(forward, Adapter):
        return inner or forward
    adapter = copy(forward)
    object.__setattr__(adapter, "forward", with_innermost_forward(forward.forward, inner))  # most are frozen
    return adapter
