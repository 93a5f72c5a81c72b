"""Calling the user's model, and restoring whatever the call changes in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from torch import nn

from explainmetrics.core.subclasses import Subclass
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors, without_subclasses
from explainmetrics.model.execution.calling import argument_names, measured_call, owner, unwrap
from explainmetrics.model.execution.modes import is_sharded, measuring
from explainmetrics.model.execution.state_guard import StateGuard
from explainmetrics.model.execution.tables import TableReader

T = TypeVar("T")


class Caller:
    """Calls a model, directly or through ``forward``. Every call starts from the same model state.

    Attributes:
        model: The model without its DDP, Fabric or DeepSpeed wrapper.
        module: The module behind it, or an empty one for a plain function.
        is_sharded: Whether each forward pass is a collective, as under FSDP and ZeRO-3.
        guard: Restores the buffers and weights that a forward pass writes to.
    """

    def __init__(self, model: Model, forward: Forward | None) -> None:
        self.tables = TableReader(model, forward)
        self.estimator = self.tables.estimator
        self.model, self.forward = self.estimator or unwrap(model), forward
        self.module = owner(self.model)
        self.is_sharded = is_sharded(self.module)
        self.guard = StateGuard(weights=not self.is_sharded)
        self._subclasses: dict[int, Subclass] = {}

    def __call__(self, inputs: object) -> object:
        """Run one forward pass. Call it inside :meth:`measuring`."""
        self.guard.rewind()
        return without_subclasses(measured_call(self.model, self.with_subclasses(inputs), self.forward))

    @contextmanager
    def measuring(self, *, grad: bool, spared: nn.Module | None = None, trains: bool = False) -> Iterator[None]:
        """Enter eval mode and the given grad mode. On exit, undo all writes to the model outside ``spared``."""
        with measuring(self.module, partial(self.guard.undoing, spared, lasting=trains), grad=grad, trains=trains):
            yield

    def note_input_types(self, batch: Batch) -> None:
        """Remember the batch's tensor subclasses, which later calls restore. Raise for a column without numbers."""
        self._subclasses.update(batch.subclasses)
        columns = () if batch.source is not None else (x for frame in batch.columns if frame for x in frame.columns)
        if column := next((x for x in columns if not x.has_stable_codes), None):
            raise TypeError(
                f"The column {column.name!r} holds strings or other objects ({column.dtype}), which have no number of "
                "their own. Give it the `CategoricalDtype` that the model was trained with, or turn it into numbers. "
                "For texts, pass `frame.to_dict('list')`."
            )

    def with_subclasses(self, inputs: T) -> T:
        """Give the input tensors back the subclasses that they had in the user's batch."""
        if not self._subclasses:
            return inputs
        tensors = dict(enumerate(tensors_in(inputs)))
        return with_tensors(inputs, {n: x.apply(tensors[n]) for n, x in self._subclasses.items() if n in tensors})

    def input_names(self, batch: Batch) -> list[str]:
        """Return each input tensor's key in the batch, or else the name of the argument that it is passed as."""
        if self.forward is not None:
            return list(batch.names)
        return [key or name for key, name in zip(batch.names, argument_names(self.model, batch.inputs), strict=True)]
