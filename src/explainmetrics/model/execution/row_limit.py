"""Lowering the batch size when a forward or backward pass runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.swallowed_errors import log_error

T = TypeVar("T")


class RowLimit:
    """The largest batch size for one pass, shared by all the bound models of a run.

    Attributes:
        rows: The limit, which is None until a pass has run out of memory.
    """

    rows: int | None = None

    def retrying(self, run: Callable[[], T], size: int | None) -> T:
        """Return ``run()``, and halve the limit and retry whenever it runs out of memory.

        ``run`` must process its ``size`` rows in passes that stay within the limit.
        """
        while True:
            rows = self.rows  # read it first: a probe inside `run` may lower it after the batch has been split
            try:
                return run()
            except Exception as error:
                if not is_out_of_memory(error) or not size or rows == 1:
                    raise
                log_error(f"A pass of up to {rows or size} rows", error)
            self.rows = max(1, min(size, self.rows or size) // 2)
