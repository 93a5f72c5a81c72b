"""Letting the small batches of several steps wait, so that one pass evaluates them together.

For a small model, and for most models on a GPU, a pass takes about as long for many rows as for a few.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.snapshot import Snapshot


@dataclass
class Waiting:
    """The batches of consecutive steps that found the model in one ``state``, for one group of evaluators."""

    group: Sequence[Evaluator]
    source: int
    state: Snapshot
    room: int
    batches: list[Batch] = field(default_factory=list)

    def takes(self, group: Sequence[Evaluator], source: int, state: Snapshot) -> bool:
        return (group, source) == (self.group, self.source) and state.matches(self.state)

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
