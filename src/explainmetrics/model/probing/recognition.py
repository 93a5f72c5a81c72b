"""Recognising a model of tables that an earlier call has probed. For such a model the probe is most of a call."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from explainmetrics.core.memory import suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import fresh
from explainmetrics.model.execution.parts import Parts
from explainmetrics.model.probing.model_facts import ModelFacts

_PLAIN = (bool, int, float, str)


class _Probed(NamedTuple):
    settings: object
    rows: Tensor
    table: Tensor
    facts: ModelFacts


# The last probe of each model, which holds nothing that would keep the model alive.
_PROBED: WeakKeyDictionary[nn.Module, _Probed] = WeakKeyDictionary()


def recognised(
    module: nn.Module, batch: Batch, options: object, scores: Callable[[Tensor], Tensor]
) -> ModelFacts | None:
    """The earlier facts, if the model has the same parts and settings and gives the probed rows the same scores."""
    known = _PROBED.get(module)
    if known is None or known.settings != _settings(module, batch, options):
        return None
    with suppress_model_errors():  # the probe will meet that error too
        if torch.equal(scores(known.rows.clone()), known.table):
            return _unshared(known.facts)
    return None


def remember(module: nn.Module, options: object, rows: Batch, table: Tensor, facts: ModelFacts) -> None:
    """Only a model that has passed every experiment, and has no masks."""
    assert isinstance(rows.inputs, Tensor)
    if facts.work is not None and facts.depth == "inputs" and not facts.mask_sources(list(facts.sites)):
        _PROBED[module] = _Probed(_settings(module, rows, options), *fresh((rows.inputs, table)), _unshared(facts))


def _settings(module: nn.Module, batch: Batch, options: object) -> object:
    x = cast(Tensor, batch.inputs)
    parts = [(id(part), [v for v in vars(part).values() if type(v) in _PLAIN]) for part in Parts.of(module).modules]
    return options, batch.names, x.shape[1:], x.dtype, x.device, parts


def _unshared(facts: ModelFacts) -> ModelFacts:
    """Later batches add to some of the facts."""
    sites = {key: copy(site) for key, site in facts.sites.items()}
    return replace(facts, sites=sites, settled=set(), placements={}, ignores_trimming={}, follows_weights=False)
