"""Going on after an error. Each one is logged with its traceback, at the level DEBUG."""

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
    """Log and suppress an error in the block. The yielded list then holds it, as the cause for a later refusal."""
    caught: list[Exception] = []
    try:
        yield caught
    except Exception as error:
        if raises_out_of_memory and is_out_of_memory(error):
            raise
        log_error(action, error)
        # Its frames would keep the failed pass's activations alive.
        error.__cause__ = error.__context__ = None
        caught.append(error.with_traceback(None))


def suppress_model_errors(action: str) -> AbstractContextManager[list[Exception]]:
    """Go on if the model rejects an experiment. Running out of memory says nothing about the model, and is raised."""
    return logging_errors(action, raises_out_of_memory=True)
