"""Keeping one evaluator's failure from the others, and from the training run that they are guests in."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from explainmetrics.core.runtime import Runtime, is_fatal
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.evaluation.loop.evaluator import Evaluator


class Failures:
    """Notes the errors of the ``forgiven`` evaluators in one run, and lets all others be raised.

    Attributes:
        causes: Each failed evaluator's first error as text, since its traceback would keep a pass's tensors alive.
    """

    def __init__(self, runtime: Runtime, forgiven: Collection[Evaluator] = ()) -> None:
        self._runtime, self._forgiven = runtime, list(forgiven)
        self.causes: dict[Evaluator, str] = {}

    def forgives_any(self, evaluators: Collection[Evaluator]) -> bool:
        return any(evaluator in self._forgiven for evaluator in evaluators)

    @contextmanager
    def on_this_rank(self, *evaluators: Evaluator) -> Iterator[None]:
        """Guard work for ``evaluators`` that no other rank waits for."""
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
        """Guard work that all ranks do at once. It then fails on all of them or on none."""
        with self.on_this_rank(*evaluators), self._runtime.failing_together():
            yield

    def agree(self) -> None:
        """Call on every rank, to learn of the failures on the others."""
        if self._forgiven:
            for rank, causes in enumerate(self._runtime.gather([self.causes.get(x) for x in self._forgiven])):
                for evaluator, cause in zip(self._forgiven, causes, strict=True):
                    if cause is not None:
                        self.causes.setdefault(evaluator, f"It failed on rank {rank}. {cause}")
