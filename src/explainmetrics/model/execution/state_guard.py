"""Undoing what a forward pass writes into its model, as some do even in eval mode."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from explainmetrics.core.nested import tensors_in
from explainmetrics.core.torch_private import buffer_slots, parameter_slots
from explainmetrics.model.trace.graph import plain_name
from explainmetrics.model.trace.links import PERMUTING, RESHAPING

_COPIED_UP_TO = 2**20  # elements; larger buffers are treated like weights, and copied only when they are written
_VIEWING = (*RESHAPING, *PERMUTING, "data", "detach", "getitem", "select", "narrow", "diagonal")
_ASSIGNING = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")


class StateGuard:
    """Gives a model copies of its small buffers, and puts back any weight that it writes.

    Watching for writes costs a little on every operation, so it ends if a whole pass has made none.
    """

    def __init__(self, module: nn.Module, *, weights: bool) -> None:
        self._module, self._guards_weights = module, weights
        self._watches, self._has_written = weights, False

    def note_whole_pass(self) -> None:
        self._watches = self._watches and self._has_written

    @contextmanager
    def undoing(self, spared: nn.Module | None = None) -> Iterator[None]:
        """``spared`` is a part of the model that is meant to change in the block."""
        copies: dict[Tensor, Tensor] = {}
        left_out = set() if spared is None else {id(part) for part in spared.modules()}  # a metric has no stable hash
        parts = [part for part in self._module.modules() if id(part) not in left_out and not _is_lazy(part)]
        modules = [_ModuleState(part, copies, with_weights=self._guards_weights) for part in parts]
        writes = _WeightWrites([x for state in modules for x in state.tensors.values()] if self._watches else [])
        try:
            with writes if self._watches else nullcontext():
                yield
        finally:
            self._has_written |= bool(writes.saved)
            writes.undo()
            # A flag such as `initialised`, in whichever module, must go back along with the tensors that it describes.
            changed = bool(writes.saved) or any(state.has_other_tensors() for state in modules)
            for state in modules:
                state.restore(attributes=changed)


class _ModuleState:
    """One module's own parameters, buffers and plain attributes. ``copies`` keeps a shared tensor's copy shared."""

    def __init__(self, module: nn.Module, copies: dict[Tensor, Tensor], *, with_weights: bool) -> None:
        self._module, self._attributes = module, dict(vars(module))
        plain = {name: x for name, x in self._attributes.items() if isinstance(x, Tensor)}
        self._originals: list[tuple[MutableMapping[str, Any], Mapping[str, Tensor | None]]] = [
            (buffer_slots(module), dict(buffer_slots(module).items())),
            (vars(module), plain),
        ]
        for slots, tensors in self._originals:
            for name, tensor in tensors.items():
                if tensor is not None and _is_copied(tensor):
                    slots[name] = copies[tensor] = copies[tensor] if tensor in copies else tensor.clone()
        if with_weights:
            self._originals.append((parameter_slots(module), dict(parameter_slots(module).items())))
        self.tensors = self._current()

    def has_other_tensors(self) -> bool:
        """Whether a tensor was assigned since the start."""
        current = self._current()
        if current.keys() != self.tensors.keys() or any(x is not self.tensors[name] for name, x in current.items()):
            return True
        attributes = vars(self._module).items()
        return any(tensors_in(x) for name, x in attributes if x is not None and self._attributes.get(name) is None)

    def restore(self, *, attributes: bool) -> None:
        for slots, tensors in self._originals:
            for name, tensor in tensors.items():
                if name in slots:
                    slots[name] = tensor
        if attributes:
            for name in vars(self._module).keys() - self._attributes.keys():
                del vars(self._module)[name]
            vars(self._module).update(self._attributes)

    def _current(self) -> dict[str, Tensor]:
        held = ((name, slots[name]) for slots, tensors in self._originals for name in tensors if name in slots)
        return {name: value for name, value in held if isinstance(value, Tensor)}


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
