"""One forward and backward pass for all the callbacks that need the same gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.faults import Faults, collecting
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.runtime import Runtime
from explainmetrics.explainers.gradient import GradientRequest, TakenGradients, take_gradients
from explainmetrics.model.bound import BoundModel


class Sharer(NamedTuple):
    request: GradientRequest
    read: Callable[[object], Batch]


class SharedPass:
    """Takes a batch's gradients at everything that its sharers need, and keeps them until all have had them."""

    def __init__(self, sharers: Sequence[Sharer], model: nn.Module, runtime: Runtime) -> None:
        layers = [layer for sharer in sharers for layer in sharer.request.layers]
        self.model = BoundModel(model, layers or None, forward=sharers[0].request.forward, precision=runtime.precision)
        self.faults: Faults = {}
        self._sharers = sharers
        self._leader = next(seat for seat, sharer in enumerate(sharers) if sharer.request.target is not None)
        self._readings: list[Batch] = []
        self._alike: list[int] = []
        self._kept: dict[int, TakenGradients] = {}

    def read(self, seat: int, batch: object) -> Batch:
        """The batch as the sharer at ``seat`` reads it. The first call reads it for all, to see who agrees."""
        if not self._readings:
            self._readings = [sharer.read(batch) for sharer in self._sharers]
            self._alike = [seat for seat in range(len(self._sharers)) if self._reads_like_leader(seat)]
        reading, lead = self._readings[seat], self._readings[self._leader]
        return replace(reading, inputs=lead.inputs, labels=lead.labels) if self.serves(seat) else reading

    def serves(self, seat: int) -> bool:
        return seat in self._alike and len(self._alike) > 1

    def gradients(self, piece: Batch, number: int) -> TakenGradients:
        """For piece ``number`` of the current batch."""
        if number not in self._kept:
            requests = [self._sharers[seat].request for seat in self._alike]
            with collecting(self.faults):
                self._kept[number] = take_gradients(self.model, piece, requests)
        return self._kept[number]

    def end_batch(self) -> None:
        self._readings, self._alike, self._kept = [], [], {}

    def _reads_like_leader(self, seat: int) -> bool:
        if self._sharers[seat].request.unpack == self._sharers[self._leader].request.unpack:
            return True
        ours, lead = self._readings[seat], self._readings[self._leader]
        tensors = [[id(tensor) for tensor in tensors_in(batch.inputs)] for batch in (ours, lead)]
        return bool(tensors[0]) and tensors[0] == tensors[1] and ours.names == lead.names and ours.labels is lead.labels
