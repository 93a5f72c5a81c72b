"""Normalising the ``metrics`` and ``explainers`` arguments of ``evaluate`` to dicts by name."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torchmetrics import MetricCollection
from typing_extensions import TypeAliasType

from explainmetrics.core.checks import distinct
from explainmetrics.core.types import Layer
from explainmetrics.data.frames import is_frame
from explainmetrics.explainer_registry import BUILT_IN, Given, Method, make_explainer
from explainmetrics.explainers.base import Explainer
from explainmetrics.explainers.given import are_attributions
from explainmetrics.metrics.sample_metric import SampleMetric


class NamedExplainer(NamedTuple):
    """An explainer and the layer that it explains, with the ``method`` and ``keywords`` that it was built from."""

    explainer: Explainer
    layer: Layer | None
    method: object = None
    keywords: Mapping[str, object] | None = None


Metrics = TypeAliasType("Metrics", Mapping[str, SampleMetric] | Sequence[SampleMetric] | SampleMetric)
# An explainer, alone or paired with its own keyword arguments, which may include ``layer``.
ExplainerEntry = Method | Given | tuple[Method | Given, Mapping[str, Any]]
Explainers = TypeAliasType("Explainers", Mapping[str, ExplainerEntry] | Sequence[ExplainerEntry] | ExplainerEntry)


def named_metrics(metrics: Metrics) -> dict[str, SampleMetric]:
    """Return the metrics by name. Raise if there are none, or if one is not a :class:`SampleMetric`."""
    given = dict(metrics.items()) if isinstance(metrics, Mapping | MetricCollection) else None
    items: list[Any] = list(metrics) if isinstance(metrics, Sequence) else [metrics]
    items = items if given is None else list(given.values())
    for metric in items:
        if not isinstance(metric, SampleMetric):
            raise TypeError(
                "`evaluate` needs a score for each sample, so each metric must be an instance of one of ours, such as "
                f"`Deletion()`, or of your own subclass of `SampleMetric`; got {metric!r}."
            )
    if not items:
        raise ValueError("`metrics` must map names to metrics, as in `{'deletion': Deletion()}`.")
    names = map(_name_of, items) if given is None else given
    return dict(zip(distinct(names), items, strict=True))


def named_explainers(
    explainers: Explainers, layer: Layer | None, shared: Mapping[str, Any]
) -> dict[str, NamedExplainer]:
    """Build the explainers and return them by name. ``shared`` keyword arguments go to each one that takes any."""
    given: list[Any] = [explainers]
    if isinstance(explainers, Mapping):
        given = list(explainers.values())
    elif isinstance(explainers, list | tuple) and not _has_keywords(explainers):
        given = list(explainers)
    entries: list[tuple[Method | Given, Mapping[str, Any]]] = [
        entry if _has_keywords(entry) else (entry, {}) for entry in given
    ]
    names = distinct(explainers if isinstance(explainers, Mapping) else (_name_of(method) for method, _ in entries))
    if not entries:
        raise ValueError("`explainers` is empty. Pass a name such as 'saliency', or map names to explainers.")
    takes_keywords = [_takes_keywords(method) for method, _ in entries]
    by_name = {}
    for name, (method, own_keywords), takes in zip(names, entries, takes_keywords, strict=True):
        method_name = method if isinstance(method, str) else None
        if name == "random" and method_name != "random":
            raise ValueError("The name 'random' is kept for the control. Give this explainer another.")
        keywords = {**(shared if takes or not any(takes_keywords) else {}), **own_keywords}
        own_layer = keywords.pop("layer", None if method_name == "edges" else layer)
        by_name[name] = NamedExplainer(make_explainer(method, keywords), own_layer, method, keywords)
    return by_name


def _takes_keywords(method: object) -> bool:
    is_built_in = isinstance(method, str) and method in BUILT_IN
    return not is_built_in and not isinstance(method, Explainer) and not are_attributions(method)


def _has_keywords(entry: object) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping)


def _name_of(item: object) -> str:
    """Return a default name: a string as is, a file's stem, or a function's or class's name in snake case."""
    if are_attributions(item):
        return Path(item).stem if isinstance(item, str | os.PathLike) else "given"
    if isinstance(item, str):
        return item
    named = item.func if isinstance(item, partial) else item
    name = getattr(named, "__name__", type(named).__name__).strip("<>")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def frame_of(data: object) -> Any:
    """Return the DataFrame that holds the inputs of ``data`` or of its first batch, or None if there is none."""
    while isinstance(data, tuple | list) and data:
        data = data[0]
    return data if is_frame(data) else None
