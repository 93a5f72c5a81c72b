"""Temporarily randomising a model's weights without overwriting them, and checking that this takes effect."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import random_halfwords, seed_of
from explainmetrics.core.rows import row_cosine
from explainmetrics.core.torch_private import parameter_slots
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.probing.experiments import noise_like
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.probing.rounding import Rounding

_DRAWN_AT_ONCE = 2**19
_TRIALS, _ENOUGH = 6, 5  # with fewer distinct inputs, two sets of outputs may be proportional by chance
_ROUNDING = 1e-6
_REMEDY = "Evaluate a copy whose weights are float parameters that it reads at each call."


@contextmanager
def random_weights(model: BoundModel, seed: int) -> Iterator[None]:
    """Swap every float parameter for noise of the same magnitude, inside the context. Tied parameters stay tied.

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


def _check_reachable(module: nn.Module, called: Iterable[nn.Module]) -> None:
    """Raise unless most weights are float parameters of ``module``. ``called`` lists the modules that it runs."""
    registered = {id(weight): weight for weight in module.parameters()}
    unregistered = {id(x): x for part in called for x in part.parameters(recurse=False) if id(x) not in registered}
    integers = [x for x in tensors_in(module.state_dict()) if x.is_quantized or _looks_quantised(x)]
    floats = sum(weight.numel() for weight in registered.values() if weight.is_floating_point())
    for what, others in {"integers": integers, "in modules that it does not register": unregistered.values()}.items():
        if sum(x.numel() for x in others) > floats:
            raise ValueError(f"Most of the model's weights are {what}, so they cannot be randomised. {_REMEDY}")


def _looks_quantised(x: Tensor) -> bool:
    """Check whether an integer tensor looks like quantised weights, and not like a mask or an edge list."""
    is_table = x.dtype in (torch.int8, torch.uint8, torch.int32) and x.ndim > 1 and min(x.shape[:2]) > 2
    return is_table and bool(x.max() > 1)


@torch.inference_mode(False)
@torch.no_grad()
def _drawn_like(weight: nn.Parameter, seed: int) -> nn.Parameter:
    """Return zero-mean uniform noise with about the norm of ``weight``.

    Each filter of a convolution keeps its own norm, since a later BatchNorm divides by it.
    """
    rows = weight.reshape(len(weight) if weight.ndim > 2 and weight.numel() else 1, -1)
    sizes = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=float_dtype(rows))
    scale = sizes * math.sqrt(12 / max(1, rows.shape[1])) / 2**16  # the distribution's width, per step of an int16
    drawn = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    for number, piece in enumerate(drawn.view(-1).split(_DRAWN_AT_ONCE)):
        piece.copy_(random_halfwords(len(piece), seed_of(seed, number), weight.device))
    drawn.view(rows.shape).mul_(scale)
    return nn.Parameter(drawn, requires_grad=False)


def check_randomisation_changes_outputs(model: BoundModel, batch: Batch, seed: int) -> None:
    """Raise if random weights leave the model's outputs unchanged, up to an offset and a factor for each output.

    If the model reads its other weights from elsewhere, new biases and scales change only that offset and factor.
    """
    model.once(batch, "follows its weights", partial(_answers_differently, model, batch, seed))


def _answers_differently(model: BoundModel, batch: Batch, seed: int) -> bool | None:
    """Run the check of :func:`check_randomisation_changes_outputs`. Return True, or None if this batch cannot tell."""
    facts = model.facts(batch)
    score_fn, trials = model.probe(batch).score_fn(facts, facts.size), list(_varied_inputs(model, batch))
    if any(weight.is_meta for weight in model.module.parameters()):
        raise ValueError(f"The model's weights are offloaded, so they cannot be randomised. {_REMEDY}")
    called, thread = list[nn.Module](), threading.current_thread()

    def record_call(part: nn.Module, args: object) -> None:
        called.extend([part] if threading.current_thread() is thread else [])

    with register_module_forward_pre_hook(record_call):
        trained = torch.cat([score_fn(inputs) for inputs in trials])
    if next(model.module.parameters(), None) is not None:
        _check_reachable(model.module, called)
    with random_weights(model, seed):
        randomised = torch.cat([score_fn(inputs) for inputs in trials])
    is_informative = trained.isfinite().all(1) & (trained != 0).any(1)
    if not is_informative.any():  # a later batch may tell
        return None
    trained, randomised = trained[is_informative], randomised[is_informative]
    correlation = row_cosine(_logits(trained, facts).T, _logits(randomised, facts).T, centred=True).abs()
    is_proportional = len(trained.cpu().unique(dim=0)) >= _ENOUGH and bool((correlation > 1 - _ROUNDING).all())
    if is_proportional or not Rounding().differ(randomised, trained, 0):
        raise ValueError(
            "With random parameters the model responds to its inputs as before, so any explainer would seem to fail. "
            f"Its weights may be cached, quantised or held in buffers. {_REMEDY}"
        )
    return True


def _logits(table: Tensor, facts: ModelFacts) -> Tensor:
    """Convert the model's outputs to logits, undoing a final sigmoid or softmax."""
    table = table.cpu().double()
    if facts.scale == "logit":
        return table
    probabilities = table if facts.scale == "probability" else table.exp()
    return (
        probabilities.logit()
        if facts.ends_in_sigmoid
        else probabilities.log() - probabilities.log().mean(1, keepdim=True)
    )


def _varied_inputs(model: BoundModel, batch: Batch) -> Iterator[object]:
    """Yield trial inputs that cycle through the batch's rows, with noise on floats so that a few rows suffice."""
    facts, size = model.facts(batch), batch.size
    for start in range(0, _TRIALS, facts.size):
        rows = batch
        if size and facts.batching != "whole":
            rows = batch.rows(torch.arange(start, start + facts.size) % size, size)
        noisy = {
            role.position: x * (1 + noise_like(torch.ones_like(x), start) / 4)  # padding stays 0
            for role, x in zip(facts.roles, tensors_in(rows.inputs), strict=True)
            if role.role == "feature" and role.is_float
        }
        yield with_tensors(rows.inputs, noisy)
