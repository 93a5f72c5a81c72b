"""Giving a model random weights for a while, without writing to its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from explainmetrics.core.draws import random_halfwords, seed_of
from explainmetrics.core.torch_private import parameter_slots
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import PASS_LOCK

_DRAWN_AT_ONCE = 2**19


@contextmanager
def random_weights(model: BoundModel, seed: int) -> Iterator[None]:
    """Exchange every float parameter for a new one with the same mean and spread. Tied parameters stay tied.

    The module stays the same object, so an explainer that holds on to it sees the new weights too.
    """
    weights = [weight for weight in model.module.parameters() if weight.is_floating_point()]
    if not weights:
        raise ValueError(
            "The model shows no parameters to randomise. Pass the module itself, and put any glue in `forward=`."
        )
    if model.is_sharded:
        raise ValueError("A sharded model's parameters cannot be randomised. Evaluate an unsharded copy.")
    with PASS_LOCK, ExitStack() as stack:
        drawn = {weight: _drawn_like(weight, seed_of(seed, "weights", n)) for n, weight in enumerate(weights)}
        for part in model.module.modules():
            slots = parameter_slots(part)
            for name, weight in list(slots.items()):
                if weight in drawn:
                    stack.callback(slots.__setitem__, name, weight)
                    slots[name] = drawn[weight]
        yield


@torch.inference_mode(False)
@torch.no_grad()
def _drawn_like(weight: nn.Parameter, seed: int) -> nn.Parameter:
    values = weight.float().flatten()
    mean = values.mean()
    variance = (values.norm().square() / len(values) - mean.square()).clamp(min=0)
    scale = (12 * variance).sqrt() / 2**16  # a uniform distribution's width, per step of an int16
    drawn = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    for number, piece in enumerate(drawn.view(-1).split(_DRAWN_AT_ONCE)):
        piece.copy_(random_halfwords(len(piece), seed_of(seed, number), weight.device).float().mul_(scale).add_(mean))
    return nn.Parameter(drawn, requires_grad=False)
