"""Reading batches, and calling a model on the inputs in them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from explainmetrics.core.checks import as_tensor
from explainmetrics.model.modes import device_of, owner

Forward = Callable[[Any, Any], Any]
Unpack = Callable[[Any], Any]
MaskOf = Callable[[Any], Tensor]

_LABEL_KEYS = ("labels", "label")


class Batch(NamedTuple):
    inputs: Any
    labels: Any = None
    regions: Any = None
    mask: Tensor | None = None  # true at real positions


def is_bare(batch: Any) -> bool:
    """Whether a batch is nothing but inputs: an array, a table, or texts."""
    texts = isinstance(batch, list | tuple) and all(isinstance(item, str) for item in batch)
    return texts or hasattr(type(batch), "__array__")


def read_batch(batch: Any, unpack: Unpack | None = None, mask: MaskOf | None = None, *, regions: bool = False) -> Batch:
    """Split a batch. A third item is read only if ``regions`` are wanted: it could be anything."""
    if unpack is not None:
        parts = unpack(batch)
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
            raise TypeError(f"`unpack` must return `(inputs, labels)`, got {describe(parts)}.")
    elif is_bare(batch):
        parts = (batch,)
    elif isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in (*_LABEL_KEYS, "regions")}
        parts = (inputs, next((batch[key] for key in _LABEL_KEYS if key in batch), None), batch.get("regions"))
    elif isinstance(batch, tuple | list) and len(batch) <= 2 + regions:
        parts = batch
    else:
        raise TypeError(
            f"Cannot tell the inputs from the labels in a batch that is {describe(batch)}. "
            "Pass `unpack=lambda batch: (inputs, labels)`."
        )
    read = Batch(plain(parts[0]), *parts[1:])
    real = attention_mask(read.inputs, batch) if mask is None else as_tensor(mask(read.inputs), "mask").bool()
    return read._replace(regions=plain(read.regions), mask=real)


def attention_mask(*candidates: Any) -> Tensor | None:
    found = (item.get("attention_mask") for item in candidates if isinstance(item, Mapping))
    return next((mask.bool() for mask in found if isinstance(mask, Tensor)), None)


def plain(inputs: Any) -> Any:
    """A tokenizer's mapping as a dict, and arrays and tables as tensors."""
    if hasattr(type(inputs), "__array__") and not isinstance(inputs, Tensor):
        return as_tensor(inputs, "inputs")
    return apply_to_collection(dict(inputs) if isinstance(inputs, Mapping) else inputs, np.ndarray, as_tensor, "inputs")


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with keys {list(value)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, Sequence) else "")


def to_model(inputs: Any, model: Callable[..., Any]) -> Any:
    """Inputs on the model's device, with floats in its dtype if it has just one."""
    device, dtypes = device_of(model), {p.dtype for p in owner(model).parameters() if p.is_floating_point()}

    def convert(tensor: Tensor) -> Tensor:
        # Timestamps and the like would lose whole units, so their float64 is taken to be on purpose.
        exact = tensor.dtype == torch.float64 and (tensor.abs().nan_to_num(0, 0) > 2**24).any()
        cast = tensor.is_floating_point() and len(dtypes) == 1 and not exact
        return tensor.to(device=device, dtype=next(iter(dtypes)) if cast else None)

    return apply_to_collection(plain(inputs), Tensor, convert)


def fresh(inputs: Any) -> Any:
    """Copies that autograd accepts (inference tensors are refused) and the model may overwrite."""
    return apply_to_collection(inputs, Tensor, lambda t: t.detach().clone())


def batch_size(inputs: Any) -> int | None:
    """The number of samples, or None where the inputs are not all tensors with one first axis."""
    sizes = {len(x) if isinstance(x, Tensor) and x.ndim else None for x in tree_leaves(inputs)}
    return sizes.pop() if len(sizes) == 1 else None


def take(value: Any, rows: Tensor | slice, size: int) -> Any:
    """Some rows of each tensor that has one row per sample."""
    return apply_to_collection(value, Tensor, lambda t: t[rows] if t.ndim and len(t) == size else t)


def features_of(inputs: Any) -> list[Tensor]:
    """The tensors that attributions refer to: the float ones or else the token ids, never a mask."""
    if isinstance(inputs, Mapping):
        inputs = [inputs[key] for key in sorted(inputs, key="input_ids".__ne__) if not key.endswith("mask")]
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim]
    floats = [x for x in tensors if x.is_floating_point()]
    if floats and not tensors[0].is_floating_point():  # a mask without a name: 0/1, and shaped like the ids
        floats = [x for x in floats if x.shape != tensors[0].shape or (x != x.bool()).any()]
    return floats or tensors[:1]


def check_float(inputs: Any) -> None:
    if not any(x.is_floating_point() for x in features_of(inputs)):
        raise ValueError(
            "The inputs hold no float tensor to differentiate. Explain token ids or integer pixels at a layer's "
            "output, as in `layer='embeddings'`."
        )


def replace(inputs: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """``inputs`` with some of its tensors exchanged."""
    exchange = dict(zip(map(id, old), new, strict=True))
    return apply_to_collection(inputs, Tensor, lambda t: exchange.get(id(t), t))


def unwrap(model: Callable[..., Any]) -> Any:
    """The model inside Fabric's and DDP's wrappers, which expect a training step after each forward."""
    inner = getattr(model, "_original_module", model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else inner


def call(model: Callable[..., Any], inputs: Any, forward: Forward | None = None) -> Any:
    """``model(x)``, ``model(*xs)`` or ``model(**named)``, unless ``forward`` says how."""
    model = unwrap(model)
    if forward is not None:
        return forward(model, inputs)
    args, kwargs = (inputs,), {}
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)  # type: ignore[assignment]
    elif isinstance(inputs, tuple | list) and not is_bare(inputs):
        args = tuple(inputs)
    remedy = "Pass `forward=lambda model, inputs: ...` to say how to call it, or `unpack` to pick its inputs."
    try:
        return model(*args, **kwargs)
    except NotImplementedError as error:
        if 'missing the required "forward"' not in str(error):
            raise
        raise TypeError(f"{type(model).__name__} has no `forward` method. {remedy}") from error
    except TypeError as error:
        try:
            inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
        except TypeError:
            raise TypeError(f"The model does not take {describe(inputs)} ({error}). {remedy}") from error
        raise
