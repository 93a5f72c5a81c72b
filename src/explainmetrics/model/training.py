"""Binding a model for a loss. A training step cannot afford a probe, so what the first step learns is kept."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.types import Forward, Layer, Model
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import device_of, owner, unwrap
from explainmetrics.model.execution.gradients import backward, earlier_nodes
from explainmetrics.model.execution.parts import Parts
from explainmetrics.model.facts.experiments import noise_like
from explainmetrics.model.facts.model_facts import SiteKey
from explainmetrics.model.knowledge import Knowledge
from explainmetrics.model.task import Clues, TaskOption
from explainmetrics.model.trace.graph import reachable

_DIFFERENT = 0.05  # of a gradient's length, which allows for half precision

# For each model, by how it is called: its parts when it was probed, and what that showed.
_KNOWN: WeakKeyDictionary[nn.Module, dict[object, tuple[object, Knowledge]]] = WeakKeyDictionary()


@contextmanager
def bound_for_loss(
    model: Model, layer: Layer | None, forward: Forward | None, task: TaskOption, batch_size: int | None = None
) -> Iterator[BoundModel]:
    """Without gradients enabled, as in a validation step, it gives the same values without a graph."""
    module, way = owner(unwrap(model)), (_code_of(unwrap(model)), _code_of(forward), batch_size)
    modules, weights = Parts.of(module)
    parts = [id(x) for x in modules], [(x.requires_grad, x.dtype, x.device) for x in weights]
    ways = _KNOWN.setdefault(module, {}) if type(module).__hash__ is object.__hash__ else {}
    probed_parts, knowledge = ways.pop(way, (None, None))
    bound = BoundModel(
        model,
        layer,
        forward=forward,
        clues=Clues(task),
        batch_size=batch_size,
        trains=torch.is_grad_enabled(),
        knowledge=knowledge if probed_parts == parts else None,
    )
    if bound.is_sharded and bound.trains:
        raise ValueError("FSDP frees its weights after one backward pass, so no loss can use a gradient. Use DDP.")
    yield bound
    if _let_go_of(module, bound.knowledge):
        ways[way] = parts, bound.knowledge


def check_trains(model: BoundModel, batch: Batch, sites: Sequence[SiteKey], *, with_values: bool) -> None:
    """Once, that a loss on the gradients at ``sites`` moves some weight, and alike in whatever mode the model is."""
    if not model.trains:
        return
    facts, modes = model.facts(batch), tuple(part.training for part in Parts.of(model.module).modules)
    key = tuple(sites), batch.names, with_values, modes
    if key in model.knowledge.trainable:
        return
    rows = batch.resized(facts.size, batch.size) if batch.size and facts.batching == "any" else batch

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
    model.knowledge.trainable.add(key)


def _to_the_weights(loss: Tensor) -> Tensor:
    """The length of its gradient at each parameter that it reaches."""
    nodes = [] if loss.grad_fn is None else reachable([loss.grad_fn], earlier_nodes)
    weights = [x for node in nodes if isinstance(x := getattr(node, "variable", None), nn.Parameter)]
    try:
        gradients = backward(loss, weights, torch.ones_like(loss), False)
    except RuntimeError as error:
        raise ValueError(f"The model's gradients cannot be differentiated, so no loss can use them: {error}") from error
    norms = [x.float().norm().cpu() for x in gradients if x is not None]
    return torch.stack(norms) if norms else torch.zeros(0)


def _code_of(function: Any) -> object:
    """A step may make its lambda or its adapter anew each time."""
    if is_dataclass(function):
        return type(function), *(_code_of(getattr(function, field.name)) for field in fields(function))
    if isinstance(function, partial):
        return _code_of(function.func)
    is_plain = function is None or isinstance(function, int | str)
    return function if is_plain else getattr(function, "__code__", type(function))


def _let_go_of(module: nn.Module, knowledge: Knowledge) -> bool:
    """Whether it can be kept without keeping the model alive. The model's own arguments show in the batch too."""
    for site in (site for known in knowledge.facts.values() for x in known.values() for site in x.sites.values()):
        others = [source for source in site.masks if source.key.module is not module]
        if site.masks and not others:
            return False
        site.masks = others
    return True
