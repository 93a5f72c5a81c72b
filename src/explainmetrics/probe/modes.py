"""Running a model for a measurement, and leaving it and the process as they were."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def owner(model: Callable[..., Any]) -> nn.Module:
    """The module behind a module or one of its methods; an empty one for any other callable."""
    module = getattr(model, "__self__", model)
    return module if isinstance(module, nn.Module) else nn.Module()


def is_sharded(model: Callable[..., Any]) -> bool:
    """Whether each pass is a collective (FSDP2), so that every rank must make the same passes."""
    return any(hasattr(type(module), "reshard") for module in owner(model).modules())


def device_of(model: Callable[..., Any]) -> torch.device | None:
    module = owner(model)
    return next((t.device for group in (module.parameters(), module.buffers()) for t in group), None)


@contextmanager
def override(objects: Iterable[Any], attribute: str, value: Any) -> Iterator[None]:
    """Set an attribute on some objects for the length of the block."""
    before = [(item, old) for item in objects if (old := getattr(item, attribute)) is not value]
    try:
        for item, _ in before:
            setattr(item, attribute, value)
        yield
    finally:
        for item, old in before:
            setattr(item, attribute, old)


@contextmanager
def keep_random_state(device: torch.device | None) -> Iterator[None]:
    """Undo every draw from the global generators of torch, NumPy and Python, also after an error."""
    python, numpy = random.getstate(), np.random.get_state()
    others = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def probing(model: Callable[..., Any], *, grad: bool, freeze: bool = True) -> Iterator[None]:
    """Eval mode, eager execution and the given grad mode, whatever the caller's modes are.

    With ``freeze``, weights need no gradient, so the graph starts at the first tensor that asks for one.
    """
    module = owner(model)
    modules = list(module.modules())
    with ExitStack() as stack:
        # Also without grad: a cache that the model fills now must be usable by a later backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Compiled code skips hooks added later, and recompiling for our shapes could change training.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(keep_random_state(device_of(module)))
        # Not `eval()`: overrides of `train` have side effects, such as merging LoRA weights.
        stack.enter_context(override(modules, "training", False))
        if grad and freeze and not is_sharded(module):  # FSDP records once which weights train
            weights = [p for p in module.parameters() if nn.parameter.is_lazy(p) or not p.is_inference()]
            stack.enter_context(override(weights, "requires_grad", False))
        if grad and any(isinstance(m, nn.RNNBase) for m in modules):  # cuDNN has no backward in eval mode
            stack.enter_context(override([torch.backends.cudnn], "enabled", False))
        try:
            yield
        except RuntimeError as error:
            if "Inference tensors cannot be saved" not in str(error):
                raise
            raise RuntimeError(
                "The model holds a tensor (a cache, or a lazy weight) that was created in inference mode, so "
                "no gradient can pass through it. Create it under `torch.no_grad()`; in Lightning, use "
                "`Trainer(inference_mode=False)` from the model's first run."
            ) from error
