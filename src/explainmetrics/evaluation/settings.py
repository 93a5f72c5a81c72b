"""Recording a run's settings as JSON values, so that two runs can be compared."""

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

_SCORE_OPTIONS = ("target", "task", "features", "channel_dim", "ignore_special_tokens", "max_samples", "seed")


def settings_of(
    explainer_specs: Mapping[str, NamedExplainer],
    metrics: Mapping[str, SampleMetric],
    options: AttributionOptions,
    **more: object,
) -> Settings:
    """Return everything that the scores depend on as JSON values, keyed by its name in error messages."""
    settings = {
        f"`{name}`": _to_json(x)
        for name, x in ({name: getattr(options, name) for name in _SCORE_OPTIONS} | more).items()
    }
    settings |= {
        f"metric {name!r}": [type(x).__name__, _to_json(x.settings_of_scores())] for name, x in metrics.items()
    }
    settings |= {
        f"explainer {name!r}": [_method_setting(x.method), _to_json(x.keywords)] for name, x in explainer_specs.items()
    }
    layers = {name: x.layer if isinstance(x.layer, str) else _to_json(x.layer) for name, x in explainer_specs.items()}
    adapter = _to_json(options.forward) if isinstance(options.forward, Adapter) else None
    settings["`mask`"] = None if options.mask is None else "a function"
    return settings | {"`forward`": adapter, "the layers": layers, "`batch_size`": options.batch_size}


def weights_checksum(module: nn.Module) -> int:
    """Return a checksum of the parameters.

    It skips offloaded weights and buffers. A resumed run detects changes to those by running the model again.
    """
    weights = (x for x in module.parameters() if not x.is_meta and not torch.nn.parameter.is_lazy(x))
    return checksum(weights)


def _method_setting(method: object) -> object:
    """Return the setting that identifies an explainer.

    All functions count as the same: a name does not say what one does, and another model may need a different one.
    """
    if are_attributions(method):
        return "given"
    inner = method.func if isinstance(method, partial) else method
    return _to_json(method) if isinstance(inner, str | type) or not callable(inner) else "a function"


def _to_json(value: Any) -> object:
    """Convert a value to one that survives a JSON round trip unchanged."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return from_number(value)
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_json(item) for item in value]
    if isinstance(value, Tensor) or (is_array(value) and np.asarray(value).dtype.kind in "biuf"):
        tensor = as_tensor(value, "a setting")
        return _to_json(tensor.item()) if not tensor.ndim else f"{list(tensor.shape)}, checksum {checksum([tensor])}"
    if isinstance(value, partial):
        return [_to_json(value.func), _to_json(value.args), _to_json(value.keywords)]
    if isinstance(value, Adapter) and is_dataclass(value):  # record which output it selects, not how it calls the model
        options = {
            x.name: _to_json(getattr(value, x.name)) for x in fields(value) if x.name not in ("forward", "tokenizer")
        }
        return [type(value).__name__, options] if any(x is not None for x in options.values()) else None
    return getattr(value, "__name__", type(value).__name__)
