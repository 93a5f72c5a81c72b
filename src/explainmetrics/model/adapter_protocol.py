"""The protocol of an adapter. The ``Adapter`` class is in a higher layer, which this package cannot import."""

from typing import Any, ClassVar, Protocol, TypeVar, runtime_checkable

from torch import nn

from explainmetrics.core.types import Forward
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import LabelSummary
from explainmetrics.model.task import TaskOption

ModelT = TypeVar("ModelT", contravariant=True)  # `BoundModel`, which imports this file


@runtime_checkable
class AdapterLike(Protocol[ModelT]):
    """The members of :class:`~explainmetrics.Adapter` that a bound model uses."""

    is_classifier: ClassVar[bool]
    task: ClassVar[TaskOption]
    lengthens: ClassVar[bool]
    forward: Forward | None

    def convert_for(self, batch: Batch, module: nn.Module) -> Batch: ...

    def label_rows(self, batch: Batch) -> object: ...

    def hold(self, batch: Batch, model: ModelT) -> Batch: ...

    def hold_alike(self, edited: Batch, intact: Batch, model: ModelT) -> Batch: ...

    def check(self, batch: Batch, model: ModelT) -> None: ...


def as_adapter(forward: object) -> AdapterLike[Any] | None:
    """Return ``forward`` if it is an adapter, and otherwise None."""
    return forward if forward is not None and isinstance(forward, AdapterLike) else None  # isinstance is slow here


def summarise_labels(batch: Batch, forward: Forward | None) -> LabelSummary | None:
    """Summarise the labels that belong to the rows of scores that ``forward`` returns."""
    adapter = as_adapter(forward)
    return LabelSummary.of(batch.labels if adapter is None else adapter.label_rows(batch))


def tokenizer_of(forward: object) -> Any:
    """Return the tokenizer of an adapter or of the adapter inside it, or None."""
    if (adapter := as_adapter(forward)) is None:
        return None
    tokenizer = getattr(adapter, "tokenizer", None)
    return tokenizer_of(adapter.forward) if tokenizer is None else tokenizer
