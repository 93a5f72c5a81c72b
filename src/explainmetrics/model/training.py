"""Binding a model for use in a loss. Probing is too slow for every training step, so the first step's is cached."""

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

_GRADIENT_TOLERANCE = 0.05  # relative to the gradient's norm, with room for half precision

_MAX_CACHES = 8  # per model, one for each way to call it

T = TypeVar("T")

# Each model's probe caches, with the submodules, weight settings and options that each was made for.
_CACHES: WeakKeyDictionary[nn.Module, list[tuple[object, ProbeCache]]] = WeakKeyDictionary()


def run_for_loss(run: Callable[[BoundModel], T], bound: BoundModel) -> T:
    """Return ``run(bound)``, with an autograd graph to the weights unless gradients are disabled.

    An earlier call's cache is reused only if the autograd graph is the same. Otherwise the model is probed.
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
    caches = _CACHES.setdefault(module, []) if type(module).__hash__ is object.__hash__ else []
    for cache in [cache for cached_setting, cache in caches if cached_setting == setting]:
        # An error that is not due to the cache is raised again by the fresh attempt below.
        with suppress(StaleCache), suppress_model_errors("Reusing an earlier call's probe"):
            result = run(_with_cache(bound, cache))
            break
    else:
        cache = ProbeCache(checks_graphs=True)
        result = run(_with_cache(bound, cache))
        caches.insert(0, (setting, cache))
    caches[:] = [pair for pair in caches[:_MAX_CACHES] if pair[1].prepare_for_reuse(module)]
    return result


def _with_cache(bound: BoundModel, cache: ProbeCache) -> BoundModel:
    """Return the bound model with this cache, and without any state of an earlier attempt."""
    caller = Caller(bound.model, bound.forward)
    if not cache.is_empty and not cache.keeps_state:
        caller.guard.note_whole_pass()
    return replace(bound, caller=caller, cache=cache, tasks=TaskResolver())


def check_trains(model: BoundModel, batch: Batch, sites: Sequence[SiteKey], *, with_values: bool) -> None:
    """Raise unless a loss on the gradients at ``sites`` trains some weight, equally in train and eval mode.

    The check runs once for each configuration.
    """
    if model.trains:
        key = "trains", tuple(sites), with_values, tuple(part.training for part in Parts.of(model.module).modules)
        model.once(batch, key, partial(_reaches_weights, model, batch, sites, with_values))


def _reaches_weights(model: BoundModel, batch: Batch, sites: Sequence[SiteKey], with_values: bool) -> bool:
    """Run the experiment of :func:`check_trains`. Return True, so that the result is cached, or raise."""
    rows = few_rows(batch, model.facts(batch))

    def loss() -> Tensor:
        with model.differentiate(rows, sites, keep=with_values) as (forward_pass, differentiator):
            table = forward_pass.scores.per_class()
            terms = differentiator.of_columns(table, table.argmax(1))
        terms += [forward_pass.values(site) for site in sites if with_values and isinstance(site, str)]
        return torch.stack([(x * noise_like(x)).sum().to(table.device) for x in terms]).sum()

    with keep_random_state(device_of(model.module)):
        actual, second_loss = _gradient_norms(loss()), loss()
        with model.measuring(grad=True, trains=True):
            expected = _gradient_norms(second_loss)
    if not expected.any():
        raise ValueError(
            "These gradients depend on no weight that trains, so a loss on them would train nothing. Unfreeze some "
            "weights after the inputs or the `layer`, or choose an earlier one."
        )
    if actual.shape != expected.shape or (actual - expected).norm() > _GRADIENT_TOLERANCE * expected.norm():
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


def _gradient_norms(loss: Tensor) -> Tensor:
    """Return the norm of the loss's gradient for each parameter that it reaches."""
    weights = weights_behind([loss])
    try:
        gradients = backward(loss, weights, torch.ones_like(loss), False)
    except RuntimeError as error:
        raise ValueError(f"The model's gradients cannot be differentiated, so no loss can use them: {error}") from error
    norms = [x.float().norm().cpu() for x in gradients if x is not None]
    return torch.stack(norms) if norms else torch.zeros(0)
