"""Every private torch API that the package uses. None has a public equivalent."""

import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tag, Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

P = ParamSpec("P")
T = TypeVar("T")

CALL_METHODS = ("_call_impl", "_compiled_call_impl", "forward", "__getstate__")
MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the attributes that every module has, such as its hooks


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Keep ``torch.compile`` out of a function that a compiled step may call.

    ``torch.compiler.disable`` would import the compiler, which takes seconds, for every user.
    """
    disabled: Callable[P, T] = _disable_dynamo(function)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run


def sync_buffers(model: DistributedDataParallel) -> None:
    """Broadcast rank 0's buffers now. DDP would do so in its next forward pass, which an idle rank never runs."""
    if model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False  # as that pass would leave it


def buffer_slots(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Return the module's dict of buffers.

    Assigning to it avoids the hooks and checks of ``setattr``, which take longer than a small model's forward pass.
    """
    return module._buffers


def parameter_slots(module: nn.Module) -> MutableMapping[str, nn.Parameter | None]:
    return module._parameters


def child_slots(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target in one kernel launch. All must have the same dtype and device."""
    torch._foreach_copy_(targets, sources)


@cache
def takes_generator(operation: Any) -> bool:
    """Check whether a dispatched operation is random and has an overload that accepts a ``generator``."""
    packet = operation.overloadpacket if Tag.nondeterministic_seeded in getattr(operation, "tags", ()) else None
    overloads = [] if packet is None else [getattr(packet, name) for name in packet.overloads()]
    return any(argument.name == "generator" for overload in overloads for argument in overload._schema.arguments)


@cache
def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that a dispatched operation modifies in place."""
    arguments = operation._schema.arguments if hasattr(operation, "_schema") else []
    return [(position, x.name) for position, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write]


def without_subclass_overrides() -> AbstractContextManager[object]:
    """Turn off the ``__torch_function__`` of tensor subclasses, but not that of modes."""
    return cast(AbstractContextManager[object], torch._C.DisableTorchFunctionSubclass())


def has_own_dispatch(tensor: Tensor) -> bool:
    """Check for a subclass that implements its own operations, such as ``DTensor``."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_compiled(function: object) -> bool:
    """Check whether ``torch.compile`` has wrapped a function or a method."""
    return hasattr(function, "_torchdynamo_orig_callable")


def runs_compiled(module: nn.Module) -> bool:
    """Check whether a call of the module enters ``torch.compile`` or TorchScript."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted or module._compiled_call_impl is not None or is_compiled(module.forward)


def call_method(module: nn.Module) -> str:
    """Return the name of the method that ``module(...)`` runs, and that in turn runs the hooks and ``forward``."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def calls_only_forward(module: nn.Module) -> bool:
    """Check that a call of the module runs its class's ``forward`` eagerly, and no hook of its own or global one."""
    torchs = nn.modules.module
    hooks = [torchs._global_forward_hooks, torchs._global_forward_pre_hooks, module._backward_pre_hooks]
    hooks += [torchs._global_backward_hooks, torchs._global_backward_pre_hooks, module._backward_hooks]
    is_patched = not vars(module).keys().isdisjoint(CALL_METHODS) or module._compiled_call_impl is not None
    return not (is_patched or has_forward_hooks(module) or any(hooks))


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Check whether FSDP1 or FSDP2 shards a module's weights, directly or through an enclosing module."""
    return "_is_fsdp_managed_module" in vars(module)


def is_flattened_by_fsdp(weight: Tensor) -> bool:
    return "_fsdp_flattened" in vars(weight)


@contextmanager
def keeping_accumulated_gradients(wrapper: nn.Module | None) -> Iterator[None]:
    """Keep a backward pass in the block from ending FSDP1's gradient accumulation or dropping its gradients."""
    if wrapper is None or not hasattr(type(wrapper), "summon_full_params"):
        yield
        return
    fsdp: Any = wrapper
    flat = [part._handle.flat_param for part in fsdp.fsdp_modules(fsdp) if part._handle]
    is_unsynced = any(weight._post_backward_called for weight in flat)
    gradients = [] if is_unsynced else [(x, x.grad) for x in (*flat, *fsdp.parameters()) if x.grad is not None]
    with fsdp.no_sync() if is_unsynced else nullcontext(), ExitStack() as hooks:
        for weight in (x for x in flat if x.requires_grad):
            hooks.enter_context(weight.register_hook(_refuse_backward))
        yield
    for weight, gradient in gradients:
        weight.grad = gradient


def _refuse_backward(gradient: Tensor) -> None:
    raise RuntimeError("Under FSDP, `backward` would add to the training's gradients. Use `torch.autograd.grad`.")


def is_transformed() -> bool:
    """Check whether the code runs under ``vmap``, ``jacrev`` or ``torch.jit.trace``, where tensors are proxies."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch._C._get_tracing_state() is not None


def innermost_function_mode() -> object:
    """Return the innermost active ``TorchFunctionMode``, or None."""
    return torch.overrides._get_current_function_mode()


def collation_behind(item: object) -> tuple[Any, int | None, Any, bool] | None:
    """Return the ``collate_fn``, batch size and dataset of an ``iter(loader)``, and whether it batches. Else None."""
    if not issubclass(type(item), _BaseDataLoaderIter):
        return None
    state = vars(item)
    batch_size = getattr(state["_index_sampler"], "batch_size", None)
    return state["_collate_fn"], batch_size, state["_dataset"], state["_auto_collation"]


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None."""
    return tensor._base


def version_of(tensor: Tensor) -> int | None:
    """Return the counter that each in-place operation on the tensor increases. An inference tensor has none."""
    try:
        return tensor._version
    except RuntimeError:
        return None
