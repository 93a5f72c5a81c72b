"""Undoing what a forward pass writes into its model, as some do even in eval mode."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from explainmetrics.core.nested import tensors_in
from explainmetrics.core.torch_private import buffer_slots, parameter_slots
from explainmetrics.model.links import PERMUTING, RESHAPING
from explainmetrics.model.trace import plain_name

_COPIED_UP_TO = 2**20  # elements; larger buffers are treated like weights, and copied only when they are written
_VIEWING = (*RESHAPING, *PERMUTING, "data", "detach", "getitem", "select", "narrow", "diagonal")
_ASSIGNING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")


class StateGuard:
    """Gives a model copies of its small buffers, and puts back any weight that it writes.

    Watching for such writes costs a little on every operation, so it stops once a pass has made none.
    """

    def __init__(self, module: nn.Module, *, watch_weights: bool) -> None:
        self._module, self._watches = module, watch_weights

    @contextmanager
    def undoing(self, spared: nn.Module | None = None) -> Iterator[None]:
        """``spared`` is a part of the model that is meant to change in the block."""
        copies: dict[Tensor, Tensor] = {}
        left_out = set() if spared is None else {id(part) for part in spared.modules()}  # a metric has no stable hash
        parts = [part for part in self._module.modules() if id(part) not in left_out and not _is_lazy(part)]
        modules = [_ModuleState(part, copies) for part in parts]
        writes = _WeightWrites([x for state in modules for x in state.weights()] if self._watches else [])
        try:
            with writes if self._watches else nullcontext():
                yield
            self._watches = bool(writes.saved)
        finally:
            writes.undo()
            for state in modules:
                # A flag such as `initialised` must go back along with the tensors that it describes.
                if writes.saved or state.holds_tensors():
                    state.restore()


class _ModuleState:
    """One module's own parameters, buffers and plain attributes. ``copies`` keeps a shared tensor's copy shared."""

    def __init__(self, module: nn.Module, copies: dict[Tensor, Tensor]) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._parameters, self._buffers = dict(parameter_slots(module).items()), dict(buffer_slots(module).items())
        self._plain = {name: value for name, value in self._attributes.items() if isinstance(value, Tensor)}
        for slots, tensors in ((buffer_slots(module), self._buffers), (vars(module), self._plain)):
            for name, tensor in tensors.items():
                if tensor is not None and _is_copied(tensor):
                    slots[name] = copies[tensor] = copies[tensor] if tensor in copies else tensor.clone()

    def weights(self) -> list[Tensor]:
        return [x for x in (*self._parameters.values(), *self._buffers.values()) if x is not None]

    def holds_tensors(self) -> bool:
        """Whether it had a tensor that is no parameter, or has gained one, or has swapped a parameter."""
        if self._plain or self._buffers or self._swapped_parameters():
            return True
        attributes = vars(self._module).items()
        return any(tensors_in(x) for name, x in attributes if x is not None and self._attributes.get(name) is None)

    def restore(self) -> None:
        attributes = vars(self._module)
        for name in [name for name, value in attributes.items() if name not in self._attributes and tensors_in(value)]:
            del attributes[name]
        attributes.update(self._attributes)
        for name, buffer in self._buffers.items():
            buffer_slots(self._module)[name] = buffer
        for name in self._swapped_parameters():
            parameter_slots(self._module)[name] = self._parameters[name]

    def _swapped_parameters(self) -> list[str]:
        slots = parameter_slots(self._module)
        # FSDP swaps its shards, which are no plain Parameters, for whole weights and back.
        plain = [name for name, weight in self._parameters.items() if type(weight) is nn.Parameter and name in slots]
        return [
            name for name in plain if slots[name] is not self._parameters[name] and type(slots[name]) is nn.Parameter
        ]


def _is_copied(tensor: Tensor) -> bool:
    # A copy of a cache from inference mode can also pass gradients, which the original cannot.
    return not tensor.requires_grad and (tensor.numel() <= _COPIED_UP_TO or tensor.is_inference())


def _is_lazy(module: nn.Module) -> bool:
    """Such a module builds its tensors in its first pass, and must keep them."""
    return any(
        x is not None and nn.parameter.is_lazy(x)
        for x in (*parameter_slots(module).values(), *buffer_slots(module).values())
    )


class _WeightWrites(TorchFunctionMode):
    """Copies a weight just before the first operation that writes to it, or to a view of it."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.saved: list[tuple[Tensor, Tensor, Tensor]] = []  # each weight, its memory, and the values in that
        # By id, with each weight or view beside it to keep that id taken. A weak dictionary is several times slower.
        self._weight_of = {id(weight): (weight, weight) for weight in weights}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not any(id(x) in self._weight_of for x in (*args[:2], *kwargs.values())):
            return func(*args, **kwargs)
        weight = self._weight_behind(_written_operand(func, args, kwargs))
        if weight is not None and not any(weight is saved for saved, _, _ in self.saved):
            self.saved.append((weight, weight.data, weight.data.clone()))
        result = func(*args, **kwargs)
        weight = self._weight_behind(args[0]) if args else None
        if weight is not None and isinstance(result, Tensor) and plain_name(func) in _VIEWING:
            self._weight_of[id(result)] = weight, result
        return result

    def undo(self) -> None:
        for weight, memory, values in self.saved:
            with torch.inference_mode(memory.is_inference()):
                weight.data = memory.copy_(values)

    def _weight_behind(self, value: object) -> Tensor | None:
        return self._weight_of[id(value)][0] if id(value) in self._weight_of else None


def _written_operand(func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    name = getattr(func, "__name__", "")
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return args[1]
    sets_data = name == "__set__" and plain_name(func) == "data"
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if sets_data or in_place or name in _ASSIGNING or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")
    return kwargs.get("out")
