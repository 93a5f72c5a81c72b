"""One forward and backward pass for all the callbacks that need the same gradients."""

from collections.abc import Sequence

from torch import nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.faults import Faults, collecting
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.runtime import Runtime
from explainmetrics.explainers.gradient import GradientRequest, TakenGradients, take_gradients
from explainmetrics.model.bound import BoundModel


class SharedPass:
    """Takes a batch's gradients at everything that some requests name, and keeps them for the next that asks."""

    def __init__(self, requests: Sequence[GradientRequest], model: nn.Module, runtime: Runtime) -> None:
        layers = [layer for request in requests for layer in request.layers]
        first = requests[0]
        self._requests = requests
        self.model = BoundModel(model, layers or None, forward=first.forward, precision=runtime.precision)
        # The one that has the most to tell apart; the others are content with either class of a single output.
        self._chooser = max((r.chooser for r in requests if r.chooser), key=lambda chooser: chooser.signs_matter)
        self.faults: Faults = {}
        self._kept: dict[int, tuple[GradientRequest, Batch, TakenGradients]] = {}

    def gradients(self, request: GradientRequest, whole: Batch, piece: Batch, number: int) -> TakenGradients | None:
        """For piece ``number`` of the current batch; None if this request reads that batch in another way."""
        if number not in self._kept:
            with collecting(self.faults):
                self._kept[number] = request, whole, take_gradients(self.model, piece, self._requests, self._chooser)
        first, first_whole, taken = self._kept[number]
        return taken if first.unpack == request.unpack or _same_tensors(first_whole, whole) else None

    def end_batch(self) -> None:
        self._kept.clear()


def _same_tensors(a: Batch, b: Batch) -> bool:
    ours, theirs = ([id(tensor) for tensor in tensors_in((x.inputs, x.labels))] for x in (a, b))
    return ours == theirs and bool(tensors_in(a.inputs)) and a.names == b.names
