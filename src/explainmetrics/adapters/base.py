"""The base class of adapters: ``forward`` functions that also convert batches or select part of the output."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any, ClassVar

from torch import Tensor, nn

from explainmetrics.adapters.tokens import Tokens
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import call, is_outermost
from explainmetrics.model.task import TaskOption

_PADDING_TOLERANCE = 0.02  # the largest change that padding may cause, relative to the outputs' range


class Adapter(PicklesLambdas, ABC):
    """The base class for a ``forward`` that also converts batches, or follows one part of the model's output.

    A subclass defines ``__call__``. If what it follows must not move while the inputs are perturbed, such as a
    detector's box, it also defines :meth:`hold`.

    Attributes:
        forward: The function that the adapter calls the model with, which may be another adapter.
        is_classifier: Whether its scores are class scores, unless the user passes another ``task``.
        task: What its scores mean, whatever the model's outputs do. ``"auto"`` infers it from the labels.
        reads_one_tensor: Whether a callback may hand it only the tensor that the step's loss reads, in place of the
            model's whole result.
        lengthens: Whether :meth:`hold` adds positions to the inputs, so that a batch is held before it is split.
    """

    forward: Forward | None = None
    is_classifier: ClassVar[bool] = False
    task: ClassVar[TaskOption] = "auto"
    lengthens: ClassVar[bool] = False
    reads_one_tensor: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, model: Model, inputs: object) -> object:
        """Run the model with :meth:`call_model`, and return ``(B, n_outputs)`` scores.

        An adapter that defines :meth:`hold` also takes the keyword ``held=None``. It is None before a batch has been
        held, and for concept examples.
        """

    def call_model(self, model: Model, inputs: object) -> Any:
        """Return the model's own result, from ``self.forward`` or else from the usual call."""
        if type(self).hold is not Adapter.hold and not is_outermost(self):
            name = type(self).__name__
            raise ValueError(
                f"Inside another function, `{name}` cannot hold its positions fixed or see the labels. Pass it "
                f"itself as `forward`, with your own call inside: `{name}(..., forward=lambda model, inputs: ...)`."
            )
        return call(model, inputs, self.forward)

    def convert(self, batch: Batch) -> Batch:
        """Return the batch with its inputs in the form that the model takes. A second call must change nothing."""
        return self.forward.convert(batch) if isinstance(self.forward, Adapter) else batch

    def convert_for(self, batch: Batch, module: nn.Module) -> Batch:
        """Do what :meth:`convert` does, for a conversion that depends on the model."""
        return self.convert(batch)

    def label_rows(self, batch: Batch) -> object:
        """Return the labels to infer the task from, one row per row of scores, or None if they do not tell."""
        return batch.labels

    def hold(self, batch: Batch, model: BoundModel) -> Batch:
        """Return ``batch.holding(values)``, with what must stay fixed while the batch's inputs are perturbed.

        It is called once for each intact batch. ``model.outputs(batch.inputs)`` runs the model.
        """
        return batch

    def hold_alike(self, edited: Batch, intact: Batch, model: BoundModel) -> Batch:
        """Return the ``edited`` batch, prepared and with the values that are held for the ``intact`` one."""
        if intact.held is None:
            return model.prepare(edited)
        if intact.raw is not None:
            raise ValueError("An edit of raw texts moves the tokens that `forward` follows. Edit tokenized batches.")
        return model.prepare(edited).holding(intact.held)

    def check(self, batch: Batch, model: BoundModel) -> None:
        """Raise if the adapter would misread this model or this held batch."""

    def tokens(self, batch: Batch) -> Tokens:
        """Tokenize a batch of raw texts. Return the tokens, with the word that each belongs to."""
        if not isinstance(self.forward, Adapter):
            raise ValueError(f"`{type(self).__name__}` reads no raw texts. Give it `forward=Tokenized(tokenizer)`.")
        return self.forward.tokens(batch)


def check_padding_is_ignored(
    model: BoundModel, batch: Batch, outputs: Callable[[], tuple[Tensor, Tensor] | None], message: str
) -> None:
    """Raise unless a sample's outputs are the same with and without padding. The check runs only once.

    ``outputs`` returns both as vectors, or None if the batch has no padding.
    """

    def experiment() -> bool | None:
        if (pair := outputs()) is None:
            return None
        if model.facts(batch).rounding.differ(pair[0][:, None], pair[1][:, None], _PADDING_TOLERANCE):
            raise ValueError(message)
        return True

    model.once(batch, "ignores padding", experiment)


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
