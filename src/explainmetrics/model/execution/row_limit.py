"""Making passes smaller when one runs out of memory."""

from collections.abc import Callable
from typing import TypeVar

from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.swallowed_errors import log_error

T = TypeVar("T")


class RowLimit:
    """Holds the most rows that a pass may take, for all the bound models of one run.

    Attributes:
        rows: None until a pass has run out of memory.
    """

    rows: int | None = None

    def retrying(self, run: Callable[[], T], size: int | None) -> T:
        """Call ``run``, which works on ``size`` rows in passes within the limit. Halve that until they fit."""
        while True:
            rows = self.rows  # which a probe may lower after the batch has been cut
            try:
                return run()
            except Exception as error:
                if not is_out_of_memory(error) or not size or rows == 1:
                    raise
                log_error(f"A pass of up to {rows or size} rows", error)
            self.rows = max(1, min(size, self.rows or size) // 2)
