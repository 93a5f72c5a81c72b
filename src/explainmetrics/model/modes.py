"""Running a model for a measurement, and leaving it and the process as they were."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from explainmetrics.core.randomness import keep_random_state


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
def probing(model: Callable[..., Any], *, grad: bool) -> Iterator[None]:
    """Eval mode, eager execution and the given grad mode, whatever the caller's modes are.

    Weights need no gradient here, so the graph starts at the first tensor that asks for one.
    """
    module = owner(model)
    modules, weights = list(module.modules()), list(module.parameters())
    if grad and any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.running_mean is None for m in modules):
        raise ValueError(
            "A BatchNorm without running statistics mixes a batch's samples, so none has a gradient of its own. "
            "Use `track_running_stats=True`, or a norm that works per sample."
        )
    with ExitStack() as stack:
        # Also without grad: a cache that the model fills now must be usable by a later backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Compiled code skips hooks added later, and recompiling for our shapes could change training.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Lazy weights are drawn in this pass instead of the user's first one, so those draws must stand.
        if not any(map(nn.parameter.is_lazy, weights)):
            stack.enter_context(keep_random_state(device_of(module)))
        # Not `eval()`: overrides of `train` have side effects, such as merging LoRA weights.
        stack.enter_context(override([m for m in modules if hasattr(m, "training")], "training", False))
        # Quantisation observers learn in eval mode too, so they get copies of their statistics.
        for part in (part for m in modules if hasattr(m, "observer_enabled") for part in m.modules()):
            copies = {name: x if x is None else x.clone() for name, x in part._buffers.items()}
            stack.enter_context(override([part], "_buffers", copies))
        if grad and not is_sharded(module):  # FSDP records once which weights train
            ordinary = [p for p in weights if nn.parameter.is_lazy(p) or not p.is_inference()]
            stack.enter_context(override(ordinary, "requires_grad", False))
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
