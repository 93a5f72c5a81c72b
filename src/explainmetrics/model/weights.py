"""Giving a model random weights for a while, without writing to its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.randomness import PROCESS_LOCK
from explainmetrics.core.torch_private import parameter_slots
from explainmetrics.model.bound import BoundModel

_DRAWN_AT_ONCE = 2**18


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
    with PROCESS_LOCK, ExitStack() as stack:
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
    width = (values - mean).square_().mean().mul(12).sqrt()  # of a uniform distribution with that spread
    drawn = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    for number, piece in enumerate(drawn.view(-1).split(_DRAWN_AT_ONCE)):
        key = torch.full((1,), number, dtype=torch.int32, device=weight.device)
        piece.copy_(uniform(key, (1, len(piece)), None, seed)[0].sub_(0.5).mul_(width).add_(mean))
    return nn.Parameter(drawn, requires_grad=False)
