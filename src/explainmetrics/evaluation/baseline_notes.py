"""Pointing out an explainer and a metric whose baselines differ."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torchmetrics import Metric

from explainmetrics.core.equality import same_value
from explainmetrics.data.conversion import as_tensor
from explainmetrics.explainers.base import Explainer
from explainmetrics.metrics.removal import RemovalMetric


def baseline_notes(explainers: Mapping[str, Explainer], metrics: Mapping[str, Metric]) -> list[str]:
    """Return a note for each explainer whose baseline differs from that of a metric which removes features."""
    removing = {name: x.baseline for name, x in metrics.items() if isinstance(x, RemovalMetric)}
    notes = []
    for name, explainer in explainers.items():
        for own in explainer.baselines:
            if others := [metric for metric, theirs in removing.items() if not _same_baseline(own, theirs)]:
                notes.append(
                    f"Explainer {name!r} and metric {others[0]!r} have different baselines, so the maps are scored on "
                    "another question than they answer. If that is not meant, give both the same one."
                )
    return notes


def _same_baseline(a: object, b: object) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):  # a metric holds numbers and arrays as tensors
        with suppress(TypeError, RuntimeError):
            a, b = (as_tensor(0 if x is None else x, "baseline").cpu().float() for x in (a, b))
            return bool(torch.isclose(a, b, equal_nan=True).all())
    return same_value(0 if a is None else a, 0 if b is None else b)
