"""Letting the small batches of several steps wait, so that one pass evaluates them together.

For a small model, and for most models on a GPU, a pass takes about as long for many rows as for a few.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.parts import Parts
from explainmetrics.model.execution.snapshot import Snapshot

_MOST_WEIGHTS = 2**25


class Weights:
    """A flat copy of a model's parameters. Values are compared, since a write to ``data`` leaves no other sign."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = Parts.of(model).weights
        self._values = self._flat()

    def _flat(self) -> Tensor:
        return torch.cat([x.detach().reshape(-1) for x in self._parameters] or [torch.zeros(0)])

    def are_current(self) -> bool:
        return torch.equal(self._values, self._flat())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the parameters the copied values inside the block, and their own memory back on exit."""
        own = [x.data for x in self._parameters]
        try:
            for parameter, values in zip(self._parameters, self._values.split([x.numel() for x in own]), strict=True):
                parameter.data = values.view(parameter.shape).to(parameter.dtype)
            yield
        finally:
            for parameter, memory in zip(self._parameters, own, strict=True):
                parameter.data = memory


def can_be_copied(model: nn.Module) -> bool:
    """Check for few, plain float parameters on one device."""
    weights = Parts.of(model).weights
    are_plain = all(type(x) is nn.Parameter and x.is_floating_point() and x.layout == torch.strided for x in weights)
    devices = {x.device for x in weights}
    return (
        are_plain
        and len(devices) <= 1
        and torch.device("meta") not in devices
        and sum(x.numel() for x in weights) <= _MOST_WEIGHTS
    )


@dataclass
class Waiting:
    """The batches of consecutive steps that found the model in one ``state``, for one group of evaluators."""

    group: Sequence[Evaluator]
    source: int
    state: Snapshot
    weights: Weights
    room: int
    batches: list[Batch] = field(default_factory=list)

    def takes(self, group: Sequence[Evaluator], source: int, state: Snapshot) -> bool:
        is_same_run = (group, source) == (self.group, self.source)
        return is_same_run and state.matches(self.state) and self.weights.are_current()

    @property
    def is_full(self) -> bool:
        """Whether another batch like the last one would exceed the ``room``, in rows."""
        sizes = [batch.size or 0 for batch in self.batches]
        return sum(sizes) + sizes[-1] > self.room


class Stillness:
    """Tests on a run's first two steps whether the model still gives one step's output after the next step."""

    def __init__(self) -> None:
        self._first: tuple[Batch, Snapshot] | None = None
        self._verdict: bool | None = None

    def is_shown(self, model: BoundModel, batch: Batch, state: Snapshot) -> bool:
        """Return the verdict so far. Call it once for each step."""
        if self._verdict is None and self._first is not None:
            (earlier, earlier_state), self._first, self._verdict = self._first, None, False
            if state.matches(earlier_state):
                with logging_errors("Repeating an earlier step's call") as errors:
                    model.run(earlier, []).check_against_step()
                self._verdict = not errors
        elif self._verdict is None:
            self._first = batch, state
        return bool(self._verdict)
