"""Suppressing errors. Each one is logged with its traceback at DEBUG level."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from explainmetrics.core.memory import is_out_of_memory

_log = logging.getLogger("explainmetrics")


def log_error(action: str, error: Exception) -> None:
    """Log an error that will not be raised. ``action`` says what was tried, as in "Running a few rows"."""
    _log.debug("%s failed.", action, exc_info=error)


@contextmanager
def logging_errors(action: str, *, raises_out_of_memory: bool = False) -> Iterator[list[Exception]]:
    """Log and suppress an error in the block. It is added to the yielded list, to be the cause of a later error."""
    caught: list[Exception] = []
    try:
        yield caught
    except Exception as error:
        if raises_out_of_memory and is_out_of_memory(error):
            raise
        log_error(action, error)
        # The traceback's frames would keep the failed pass's activations alive.
        error.__cause__ = error.__context__ = None
        caught.append(error.with_traceback(None))


def suppress_model_errors(action: str) -> AbstractContextManager[list[Exception]]:
    """Log and suppress an error from a trial forward pass.

    An out-of-memory error is still raised, since it does not show whether the model accepts the inputs.
    """
    return logging_errors(action, raises_out_of_memory=True)
