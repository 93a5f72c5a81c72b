"""Calling a model on a batch's inputs."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from explainmetrics.core.checks import describe
from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.signatures import parameter_names, takes_any_keyword
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch, Held
from explainmetrics.data.nested import map_tensors, plain, tensors_in
from explainmetrics.data.texts import is_texts
from explainmetrics.model.execution.libraries import unwrap_deepspeed
from explainmetrics.model.execution.parts import Parts

T = TypeVar("T")

_REMEDY = "Pass `forward=lambda model, inputs: ...` to say how to call it, or `unpack` to pick its inputs."


# What the running measurement calls first: its `forward` if it has one, and otherwise its model.
_ENTRY: ContextVar[object] = ContextVar("entry")


def owner(model: Model) -> nn.Module:
    """Return the module itself, the module that a method is bound to, or an empty module for any other callable."""
    module = getattr(model, "__self__", model)
    return module if isinstance(module, nn.Module) else nn.Module()


def unwrap(model: Model) -> Model:
    """Remove Fabric's, DDP's and DeepSpeed's wrappers, which expect a training step after each forward pass."""
    if isinstance(model, nn.Module) and hasattr(model, "mark_forward_method"):  # Fabric's
        model = cast(nn.Module, model.module)
    model = unwrap_deepspeed(model)
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model


def device_of(model: Model) -> torch.device | None:
    """Return the device of the model's first parameter or buffer, or None if there is none.

    Offloaded weights on the meta device are skipped: the hook that loads them also moves their inputs.
    """
    module = owner(model)
    return next((t.device for group in (module.parameters, module.buffers) for t in group() if not t.is_meta), None)


def to_model(inputs: T, model: Model) -> T:
    """Move the inputs to the model's device, and cast floats to its dtype if all its float parameters share one."""
    device, dtypes = device_of(model), _float_dtypes(owner(model))

    def convert(tensor: Tensor) -> Tensor:
        tensor = as_plain(tensor)
        if not tensor.is_floating_point() or len(dtypes) != 1 or tensor.dtype in dtypes:
            return tensor.to(device)
        # float32 cannot hold integers this large, such as timestamps, so assume that float64 is intended.
        if tensor.dtype == torch.float64 and (tensor.abs().nan_to_num(0, 0) > 2**24).any():
            return tensor.to(device)
        return tensor.to(device, dtypes[0])

    return map_tensors(cast(T, plain(inputs)), convert)


def _annotation_to_device(model: Model, tensor: Tensor) -> Tensor:
    """Move boxes or a mask to the model's device. float64 becomes float32, since not every device supports it."""
    return (tensor.float() if tensor.dtype == torch.float64 else tensor).to(device_of(model))


def _float_dtypes(module: nn.Module) -> list[torch.dtype]:
    return [dtype for dtype in {weight.dtype for weight in Parts.of(module).weights} if dtype.is_floating_point]


def to_device(batch: Batch, model: Model) -> Batch:
    """Return the batch with its inputs converted by :func:`to_model`, and its masks and regions on the same device."""
    annotations = {name: getattr(batch, name) for name in ("regions", "mask", "attention_mask", "special_tokens_mask")}
    moved = {
        name: map_tensors(x, partial(_annotation_to_device, model)) for name, x in annotations.items() if x is not None
    }
    return replace(batch, inputs=to_model(batch.inputs, model), **moved)


def argument_names(model: Model, inputs: object) -> list[str]:
    """Return for each tensor in ``inputs`` the positional parameter that :func:`call` passes it as, or ``""``."""
    args = () if isinstance(inputs, Mapping) else _arguments(model, inputs)[0]
    parameters = dict(enumerate(parameter_names(model)))
    names = [parameters.get(position, "") for position, item in enumerate(args) for _ in tensors_in(item)]
    return names or [""] * len(tensors_in(inputs))


def call(model: Model, inputs: object, forward: Forward | None = None) -> object:
    """Return ``forward(model, inputs)`` if given, and otherwise ``model(x)``, ``model(*xs)`` or ``model(**named)``."""
    if isinstance(inputs, Held) and inputs.source is not None:
        inputs = inputs.source.value.rebuild(inputs.inputs, inputs.values)
        outputs = model(inputs) if forward is None else forward(model, inputs)
        return np.asarray(outputs, float) if hasattr(type(outputs), "iloc") else outputs
    if forward is not None and isinstance(inputs, Held):
        return cast(Callable[..., object], forward)(model, inputs.inputs, held=inputs.values)
    if forward is not None:
        return forward(model, inputs)
    if isinstance(model, nn.Module) and not has_forward(model):
        raise TypeError(f"{type(model).__name__} has no `forward` method. {_REMEDY}")
    args, kwargs = _arguments(model, inputs)
    try:
        return model(*args, **kwargs)
    except (AttributeError, TypeError) as error:
        if is_texts(inputs):
            raise TypeError(f"The model failed on raw texts ({error}). Pass `forward=Tokenized(tokenizer)`.") from error
        try:
            inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
        except TypeError:
            raise TypeError(f"The model does not take {describe(inputs)} ({error}). {_REMEDY}") from error
        raise


def has_forward(module: nn.Module) -> bool:
    """Check whether the module implements ``forward``."""
    # A LightningModule's own `forward` only passes the call on to torch's, which raises.
    name = getattr(module.forward, "__qualname__", "")
    return name not in (nn.Module.forward.__qualname__, "LightningModule.forward")


def _arguments(model: Model, inputs: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the ``(args, kwargs)`` with which to call the model on ``inputs``."""
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
        if "special_tokens_mask" in kwargs and "special_tokens_mask" not in parameter_names(model):
            del kwargs["special_tokens_mask"]  # tokenizers return it, but this model does not take it
        return _dict_arguments(model, kwargs)
    if isinstance(inputs, tuple | list) and not is_texts(inputs):
        return tuple(inputs), {}
    return (inputs,), {}


def _dict_arguments(model: Model, entries: dict[str, object]) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return ``(args, kwargs)`` for a dict of inputs whose keys may not be the model's parameter names.

    If no key matches and there is just one tensor, it is passed by position. Strings and None under keys that the model
    does not take are metadata, such as file names, and are dropped.
    """
    names = parameter_names(model)
    others = {key: x for key, x in entries.items() if key not in names}
    if not names or not others:
        return (), entries
    tensors = [x for x in others.values() if not _is_metadata(x)]
    if len(others) == len(entries) and len(tensors) == 1 and isinstance(tensors[0], Tensor):
        return (tensors[0],), {}
    if len(others) == len(entries) or takes_any_keyword(model):
        return (), entries
    return (), {key: x for key, x in entries.items() if key in names or not _is_metadata(x)}


def _is_metadata(entry: object) -> bool:
    return entry is None or is_texts(entry)


def measured_call(model: Model, inputs: object, forward: Forward | None) -> object:
    """Run :func:`call`, and note what it calls first, so that an adapter can check :func:`is_outermost`."""
    token = _ENTRY.set(model if forward is None else forward)
    try:
        return call(model, inputs, forward)
    finally:
        _ENTRY.reset(token)


def is_from_the_model(error: Exception) -> bool:
    """Check whether the user's code raised this error in one of our passes. Out-of-memory errors do not count."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # Skip the frames of our torch function and dispatch modes, which only forward the model's operations.
    modules = [x.f_globals.get("__name__", "") for x in frames if not x.f_code.co_name.startswith("__torch_")]
    ours = [name for name in modules if name.startswith("explainmetrics.")]
    is_in_a_pass = bool(ours) and ours[-1] != modules[-1] and ours[-1].startswith(__package__ or "")
    return is_in_a_pass and not isinstance(error, MemoryError) and not is_out_of_memory(error)


def is_outermost(forward: object) -> bool:
    """Return False if the running measurement was given another ``forward``, which calls this one."""
    return _ENTRY.get(forward) is forward
