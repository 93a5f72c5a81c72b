"""Binding a model for a loss. A training step cannot afford a probe, so what the first step learns is kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.caller import Caller
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.execution.gradients import backward, earlier_nodes
from explainmetrics.model.execution.parts import Parts
from explainmetrics.model.probe_cache import ProbeCache, StaleCache
from explainmetrics.model.probing.experiments import noise_like
from explainmetrics.model.probing.model_facts import ModelFacts, SiteKey
from explainmetrics.model.task import TaskResolver
from explainmetrics.model.trace.graph import reachable

_DIFFERENT = 0.05  # of a gradient's length, which allows for half precision

_MOST_KEPT = 8  # ways to call one model

T = TypeVar("T")

# For each model, what its probes have shown, each with the model's parts and the options at that time.
_CACHES: WeakKeyDictionary[nn.Module, list[tuple[object, ProbeCache]]] = WeakKeyDictionary()


def run_for_loss(run: Callable[[BoundModel], T], bound: BoundModel) -> T:
    """Return what ``run`` gives, with a graph to the weights unless gradients are disabled.

    An earlier call's cache serves only if the passes have that call's graph. Otherwise the model is probed.
    """
    trains = torch.is_grad_enabled()
    bound = replace(bound, trains=trains)
    if bound.is_sharded and trains:
        raise ValueError(
            "A sharded model frees its weights after one backward pass, so no loss can use a gradient. Use DDP."
        )
    module = bound.module
    modules, weights = Parts.of(module)
    parts = [id(x) for x in modules], [(x.requires_grad, x.dtype, x.device) for x in weights]
    setting = parts, list(bound.layers), bound.batch_size, trains, bound.forward is None, id(bound.tokenizer)
    kept = _CACHES.setdefault(module, []) if type(module).__hash__ is object.__hash__ else []
    for cache in [cache for theirs, cache in kept if theirs == setting]:
        # An error of this call's own comes again below.
        with suppress(StaleCache), suppress_model_errors("Reusing an earlier call's probe"):
            result = run(_with_cache(bound, cache))
            break
    else:
        cache = ProbeCache(checks_graphs=True)
        result = run(_with_cache(bound, cache))
        kept.insert(0, (setting, cache))
    kept[:] = [pair for pair in kept[:_MOST_KEPT] if pair[1].prepare_for_reuse(module)]
    return result


def _with_cache(bound: BoundModel, cache: ProbeCache) -> BoundModel:
    """Return the bound model with this cache, and without any state of an earlier attempt."""
    caller = Caller(bound.model, bound.forward)
    if not cache.is_empty and not cache.keeps_state:
        caller.guard.note_whole_pass()
    return replace(bound, caller=caller, cache=cache, tasks=TaskResolver())


def check_trains(model: BoundModel, batch: Batch, sites: Sequence[SiteKey], *, with_values: bool) -> None:
    """Once, that a loss on the gradients at ``sites`` moves some weight, and alike in whatever mode the model is."""
    if model.trains:
        key = "trains", tuple(sites), with_values, tuple(part.training for part in Parts.of(model.module).modules)
        model.once(batch, key, partial(_reaches_weights, model, batch, sites, with_values))


def _reaches_weights(model: BoundModel, batch: Batch, sites: Sequence[SiteKey], with_values: bool) -> bool:
    """Return True or raise."""
    rows = few_rows(batch, model.facts(batch))

    def loss() -> Tensor:
        with model.differentiate(rows, sites, keep=with_values) as (found, differentiator):
            table = found.scores.per_class()
            terms = differentiator.of_columns(table, table.argmax(1))
        terms += [found.values(site) for site in sites if with_values and isinstance(site, str)]
        return torch.stack([(x * noise_like(x)).sum().to(table.device) for x in terms]).sum()

    with keep_random_state(device_of(model.module)):
        later, meant = _to_the_weights(loss()), loss()
        with model.measuring(grad=True, trains=True):
            wanted = _to_the_weights(meant)
    if not wanted.any():
        raise ValueError(
            "These gradients depend on no weight that trains, so a loss on them would train nothing. Unfreeze some "
            "weights after the inputs or the `layer`, or choose an earlier one."
        )
    if later.shape != wanted.shape or (later - wanted).norm() > _DIFFERENT * wanted.norm():
        raise ValueError(
            "The model runs some layers again in the backward pass, in train mode, so a loss would get other gradients "
            "than its maps have. Checkpoint only `if self.training`, or not at all."
        )
    return True


def few_rows(batch: Batch, facts: ModelFacts) -> Batch:
    """Return as many rows as were probed, or the whole batch if the model takes no other size."""
    return batch.resized(facts.size, batch.size) if batch.size and facts.batching == "any" else batch


def weights_behind(tensors: Sequence[Tensor]) -> list[nn.Parameter]:
    """Return the parameters that a backward pass from these tensors would reach."""
    nodes = reachable([x.grad_fn for x in tensors if x.grad_fn is not None], earlier_nodes)
    return [x for node in nodes if isinstance(x := getattr(node, "variable", None), nn.Parameter)]


def _to_the_weights(loss: Tensor) -> Tensor:
    """The length of its gradient at each parameter that it reaches."""
    weights = weights_behind([loss])
    try:
        gradients = backward(loss, weights, torch.ones_like(loss), False)
    except RuntimeError as error:
        raise ValueError(f"The model's gradients cannot be differentiated, so no loss can use them: {error}") from error
    norms = [x.float().norm().cpu() for x in gradients if x is not None]
    return torch.stack(norms) if norms else torch.zeros(0)
