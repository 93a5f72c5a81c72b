"""Undoing the updates of a batch that failed partway, so that it can be retried."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy

from torch import Tensor
from torchmetrics import Metric


@contextmanager
def rolling_back_on_error(metrics: Iterable[Metric]) -> Iterator[None]:
    """Restore the states of the metrics, including nested metrics, if the block raises."""
    parts = [part for metric in metrics for part in metric.modules() if isinstance(part, Metric)]
    states = [
        {name: x.clone() if isinstance(x, Tensor) else copy(x) for name, x in m.metric_state.items()} for m in parts
    ]
    try:
        yield
    except Exception:
        for part, state in zip(parts, states, strict=True):
            for name, value in state.items():
                setattr(part, name, value)
        raise
