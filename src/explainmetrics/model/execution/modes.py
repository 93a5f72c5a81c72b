"""Running a model for a measurement, and leaving it and the process as they were."""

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

# Torch's switches and a model's modes belong to the whole process, so threads take turns with their passes.
PASS_LOCK = threading.RLock()


def is_sharded(module: nn.Module) -> bool:
    """Check whether each pass is a collective, as under FSDP and ZeRO-3, so that all ranks must make the same ones."""
    modules, weights = Parts.of(module)
    return any(map(is_managed_by_fsdp, modules)) or are_partitioned(weights)


@contextmanager
def override(objects: Iterable[object], attribute: str, value: object) -> Iterator[None]:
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
def measuring(
    module: nn.Module, undoing: Callable[[Parts], AbstractContextManager[None]], *, grad: bool, trains: bool = False
) -> Iterator[None]:
    """Eval mode, eager execution and the given grad mode, whatever the caller's modes are.

    ``undoing`` takes back what the passes write into the model. Unless the pass ``trains`` them, weights need no
    gradient, so the graph starts at the first tensor that asks for one.
    """
    with PASS_LOCK, ExitStack() as stack:
        modules, weights = parts = Parts.of(module)
        is_lazy = has_lazy(weights)
        # Also without grad: a cache that the model fills now must be usable by a later backward pass.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Compiled code skips hooks added later, and recompiling for our shapes could change training.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Attention's fused path hands its layers nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Not `eval()`: overrides of `train` have side effects, such as merging LoRA weights.
        for part in [part for part in modules if getattr(part, "training", False)]:
            # A module's own way to assign is slow, and only TorchScript needs it.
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
        else:  # autocast would hand a training step the casts of this pass, which lead to no weight
            stack.callback(torch.clear_autocast_cache)
        # Lazy weights are drawn in this pass instead of the user's first one, so those draws must stand.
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
    """We move all inputs to the device, and a packed sequence takes its lengths only from the CPU."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            args = args[0], args[1].cpu(), *args[2:]
        return func(*args, **(kwargs or {}))


def deterministic_if_possible(run: Callable[[], T]) -> T:
    """Some backward passes have no deterministic kernel, and must not end a run that never takes them.

    Strict mode comes first, since attention chooses its deterministic kernels only there.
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
def own_weight_gradients(module: nn.Module) -> Iterator[None]:
    """Shield the weights' gradients from code that calls ``backward`` or ``zero_grad`` during accumulation."""
    weights = [x for x in Parts.of(module).weights if not is_flattened_by_fsdp(x)]  # which shields its own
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
    """Start a graph at each embedding: with frozen weights and token ids for inputs, nothing else would.

    ``on_output`` sees the ids and their embeddings, and may return other embeddings.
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
