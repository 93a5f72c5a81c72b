"""Lightning callbacks that log the metrics during validation and testing."""

from explainmetrics.callbacks.attribution import AttributionCallback, SparsenessCallback
from explainmetrics.callbacks.tcav import TCAVCallback

__all__ = ["AttributionCallback", "SparsenessCallback", "TCAVCallback"]
