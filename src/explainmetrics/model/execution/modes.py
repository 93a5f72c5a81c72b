"""The modes in which a model runs for a measurement, which are all restored afterwards."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import setitem
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.torch_private import is_flattened_by_fsdp, is_managed_by_fsdp, keeping_accumulated_gradients
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.execution.libraries import are_partitioned, checkpointing_as_in_training
from explainmetrics.model.execution.parts import Parts, has_any, has_lazy

T = TypeVar("T")

# Torch's global flags and a model's train mode are shared by all threads, so only one thread may run a pass at a time.
PASS_LOCK = threading.RLock()


def is_sharded(module: nn.Module) -> bool:
    """Check for FSDP or ZeRO-3, where each forward pass is a collective, so that all ranks must run the same passes."""
    return are_sharded(Parts.of(module))


def are_sharded(parts: Parts) -> bool:
    return any(map(is_managed_by_fsdp, parts.modules)) or are_partitioned(parts.weights)


@contextmanager
def override(objects: Iterable[object], attribute: str, value: object) -> Iterator[None]:
    """Set an attribute on several objects inside the block, and restore it on exit."""
    before = [(item, old) for item in objects if (old := getattr(item, attribute)) is not value]
    try:
        for item, _ in before:
            setattr(item, attribute, value)
        yield
    finally:
        for item, old in before:
            setattr(item, attribute, old)


@contextmanager
def measuring(
    module: nn.Module, undoing: Callable[[Parts], AbstractContextManager[None]], *, grad: bool, trains: bool = False
) -> Iterator[None]:
    """Enter eval mode, eager execution and the given grad mode, whatever the caller's modes are.

    ``undoing`` reverts what the forward passes write to the model. Unless ``trains`` is set, the parameters are frozen,
    so the autograd graph starts at the first tensor that requires a gradient.
    """
    with PASS_LOCK, ExitStack() as stack:
        modules, weights = parts = Parts.of(module)
        is_lazy = has_lazy(weights)
        # Even without gradients: a cache that the model fills now must be usable by a later backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Compiled code skips hooks added later, and recompiling for our shapes could change training.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The attention fast path would pass nested tensors to the hooked layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Not `eval()`: overrides of `train` have side effects, such as merging LoRA weights.
        for part in [part for part in modules if getattr(part, "training", False)]:
            # `Module.__setattr__` is slow, and only TorchScript needs it.
            assign = partial(setitem, vars(part)) if "training" in vars(part) else partial(setattr, part)
            stack.callback(assign, "training", True)
            assign("training", False)
        if grad and not trains and not any(map(is_managed_by_fsdp, modules)):  # FSDP records once which weights train
            trained = (p for p in weights if p.requires_grad)
            ordinary = [p for p in trained if (is_lazy and nn.parameter.is_lazy(p)) or not p.is_inference()]
            stack.enter_context(override(ordinary, "requires_grad", False))
        if grad and has_any(modules, nn.RNNBase):  # cuDNN has no backward in eval mode
            stack.enter_context(override([torch.backends.cudnn], "enabled", False))
        if has_any(modules, nn.RNNBase) and device_of(module) not in (None, torch.device("cpu")):
            stack.enter_context(_LengthsOnCPU())
        if trains:  # the fused kernels have no second derivative
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        elif grad:
            stack.enter_context(checkpointing_as_in_training(modules))
        else:  # a training step would reuse autocast's cached weights from this pass, which carry no gradient
            stack.callback(torch.clear_autocast_cache)
        # This pass initializes lazy weights in place of the user's first one, so it must advance the random state.
        if not is_lazy:
            stack.enter_context(keep_random_state(device_of(module)))
        if grad:
            stack.enter_context(keeping_accumulated_gradients(module))
        stack.enter_context(undoing(parts))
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


class _LengthsOnCPU(TorchFunctionMode):
    """Moves a packed sequence's lengths back to the CPU, as torch requires. We move all inputs to the device."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            args = args[0], args[1].cpu(), *args[2:]
        return func(*args, **(kwargs or {}))


def deterministic_if_possible(run: Callable[[], T]) -> T:
    """Return ``run()``. If it fails for lack of a deterministic kernel, run it again with ``warn_only=True``.

    Some backward passes have no deterministic kernel, which must not crash a training run that never needs them. Strict
    mode is tried first, since attention picks its deterministic kernels only in that mode.
    """
    try:
        return run()
    except RuntimeError as error:
        if not torch.are_deterministic_algorithms_enabled() or "use_deterministic_algorithms" not in str(error):
            raise
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return run()
    finally:
        torch.use_deterministic_algorithms(True)


@contextmanager
def protect_weight_gradients(module: nn.Module) -> Iterator[None]:
    """Protect the parameters' accumulated ``grad`` from code in the block that calls ``backward`` or ``zero_grad``."""
    weights = [x for x in Parts.of(module).weights if not is_flattened_by_fsdp(x)]  # FSDP's are protected separately
    with override(weights, "grad", None):
        try:
            yield
        finally:
            for weight in weights:
                weight.grad = None


@contextmanager
def differentiable_embeddings(
    module: nn.Module, on_output: Callable[[Tensor, Tensor], Tensor | None] = lambda ids, output: None
) -> Iterator[None]:
    """Make the output of each ``nn.Embedding`` require a gradient inside the block.

    With frozen weights and token ids as inputs, there would otherwise be no autograd graph. ``on_output`` is called
    with the ids and their embeddings, and may return other embeddings.
    """

    def start_graph(embedding: nn.Module, args: object, kwargs: object, output: Tensor) -> Tensor:
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        changed = on_output(next(iter(tensors_in([args, kwargs])), output), output)
        return output.clone() if changed is None else changed

    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                stack.enter_context(part.register_forward_hook(start_graph, prepend=True, with_kwargs=True))
        yield
