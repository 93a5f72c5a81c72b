"""Isolating an evaluator's failure from the other evaluators and from the training run."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from explainmetrics.core.runtime import Runtime, is_fatal
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.evaluation.loop.evaluator import Evaluator


class Failures:
    """Catches and records the errors of the ``forgiven`` evaluators in one run. All other errors propagate.

    Attributes:
        causes: Each failed evaluator's first error as text, since its traceback would keep a pass's tensors alive.
    """

    def __init__(self, runtime: Runtime, forgiven: Collection[Evaluator] = ()) -> None:
        self._runtime, self._forgiven = runtime, list(forgiven)
        self.causes: dict[Evaluator, str] = {}

    def forgives_any(self, evaluators: Collection[Evaluator]) -> bool:
        """Check whether the errors of any of these evaluators are caught."""
        return any(evaluator in self._forgiven for evaluator in evaluators)

    @contextmanager
    def on_this_rank(self, *evaluators: Evaluator) -> Iterator[None]:
        """Record an error in the block if all ``evaluators`` are forgiven. For work that no other rank waits for."""
        try:
            yield
        except Exception as error:
            if is_fatal(error) or not evaluators or not all(x in self._forgiven for x in evaluators):
                raise
            log_error("A callback", error)
            for evaluator in evaluators:
                self.causes.setdefault(evaluator, f"{type(error).__name__}: {error}")

    @contextmanager
    def on_all_ranks(self, *evaluators: Evaluator) -> Iterator[None]:
        """Guard a block that all ranks run together, like :meth:`on_this_rank`. It fails on all ranks or on none."""
        with self.on_this_rank(*evaluators), self._runtime.failing_together():
            yield

    def agree(self) -> None:
        """Exchange the recorded failures between the ranks. Call on every rank."""
        if self._forgiven:
            for rank, causes in enumerate(self._runtime.gather([self.causes.get(x) for x in self._forgiven])):
                for evaluator, cause in zip(self._forgiven, causes, strict=True):
                    if cause is not None:
                        self.causes.setdefault(evaluator, f"It failed on rank {rank}. {cause}")
