"""The callbacks for the Hugging Face ``Trainer``. They take the same options as those for Lightning."""

from explainmetrics.huggingface.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback

__all__ = ["AttributionCallback", "SparsenessCallback", "TCAVCallback"]
