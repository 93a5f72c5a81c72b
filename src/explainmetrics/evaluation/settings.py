"""A run's settings in plain values, so that two runs can be told apart."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.documents import from_number
from explainmetrics.data.checksums import checksum
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.nested import is_array
from explainmetrics.evaluation.attributions import AttributionOptions
from explainmetrics.evaluation.naming import NamedExplainer
from explainmetrics.explainers.given import are_attributions
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.results.sample_records import Settings

_MEASURED = ("target", "task", "features", "channel_dim", "ignore_special_tokens", "max_samples", "seed")


def settings_of(
    entrants: Mapping[str, NamedExplainer],
    metrics: Mapping[str, SampleMetric],
    options: AttributionOptions,
    **more: object,
) -> Settings:
    found = {
        f"`{name}`": _plain(x) for name, x in ({name: getattr(options, name) for name in _MEASURED} | more).items()
    }
    found |= {f"metric {name!r}": [type(x).__name__, _plain(x.settings_of_scores())] for name, x in metrics.items()}
    found |= {f"explainer {name!r}": [_method(x.method), _plain(x.keywords)] for name, x in entrants.items()}
    layers = {name: x.layer if isinstance(x.layer, str) else _plain(x.layer) for name, x in entrants.items()}
    followed = _plain(options.forward) if isinstance(options.forward, Adapter) else None
    found["`mask`"] = None if options.mask is None else "a function"
    return found | {"`forward`": followed, "the layers": layers, "`batch_size`": options.batch_size}


def weights_checksum(module: nn.Module) -> int:
    """Offloaded weights and buffers are left to the experiment that a resumed run makes."""
    weights = (x for x in module.parameters() if not x.is_meta and not torch.nn.parameter.is_lazy(x))
    return checksum(weights)


def _method(method: object) -> object:
    """A function has no name that shows what it does, and another model may need another one."""
    if are_attributions(method):
        return "given"
    inner = method.func if isinstance(method, partial) else method
    return _plain(method) if isinstance(inner, str | type) or not callable(inner) else "a function"


def _plain(value: Any) -> object:
    """What JSON gives back unchanged."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return from_number(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor) or (is_array(value) and np.asarray(value).dtype.kind in "biuf"):
        tensor = as_tensor(value, "a setting")
        return _plain(tensor.item()) if not tensor.ndim else f"{list(tensor.shape)}, checksum {checksum([tensor])}"
    if isinstance(value, partial):
        return [_plain(value.func), _plain(value.args), _plain(value.keywords)]
    if isinstance(value, Adapter) and is_dataclass(value):  # what it follows, and not how it calls the model
        own = {x.name: _plain(getattr(value, x.name)) for x in fields(value) if x.name not in ("forward", "tokenizer")}
        return [type(value).__name__, own] if any(x is not None for x in own.values()) else None
    return getattr(value, "__name__", type(value).__name__)
