"""Undoing what a forward pass writes into its model, as some do even in eval mode."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from explainmetrics.core.nested import tensors_in
from explainmetrics.core.torch_private import TorchDispatchMode, buffer_slots, parameter_slots, written_arguments

_TORCHS, _CONTAINERS = set(vars(nn.Module())), (list, dict, deque)
_COPIED_UP_TO = 2**20  # elements; larger buffers are treated like weights, and copied only when they are written


class StateGuard:
    """Gives a model copies of its small buffers, and puts back any weight that it writes.

    Watching for writes costs a little on every operation, so it ends if a whole pass has made none.

    Attributes:
        keeps_state: Whether a pass has been seen to change the model.
    """

    def __init__(self, module: nn.Module, *, weights: bool) -> None:
        self._module, self._guards_weights = module, weights
        self._watches, self.keeps_state = weights, False
        self._rewinds: list[Callable[[], None]] = []

    def note_whole_pass(self) -> None:
        self._watches = self._watches and self.keeps_state

    def rewind(self) -> None:
        """Call before each pass of a block, so that all start from the same state."""
        if self.keeps_state and self._rewinds:
            self._rewinds[-1]()

    @contextmanager
    def undoing(self, spared: nn.Module | None = None) -> Iterator[None]:
        """``spared`` is a part of the model that is meant to change in the block."""
        self.rewind()
        copies: dict[Tensor, Tensor] = {}
        left_out = set() if spared is None else {id(part) for part in spared.modules()}  # a metric has no stable hash
        parts = [part for part in self._module.modules() if id(part) not in left_out and not _is_lazy(part)]
        modules = [_ModuleState(part, copies, with_weights=self._guards_weights) for part in parts]
        writes = _Writes([x for state in modules for x in state.tensors()] if self._watches else [])

        def rewind() -> None:
            # A flag such as `initialised`, in whichever module, must go back along with the tensors that it describes.
            if writes.undo() | any(state.has_other_tensors() for state in modules):
                self.keeps_state = True
                for state in modules:
                    state.rewind()

        self._rewinds.append(rewind)
        try:
            with writes if self._watches else nullcontext():
                yield
        finally:
            self._rewinds.pop()()
            for state in modules:
                state.give_back_originals()


class _ModuleState:
    """One module's own parameters, buffers and plain attributes. ``copies`` keeps a shared tensor's copy shared."""

    def __init__(self, module: nn.Module, copies: dict[Tensor, Tensor], *, with_weights: bool) -> None:
        self._originals: list[tuple[MutableMapping[str, Any], str, Tensor]] = []
        places: list[MutableMapping[str, Any]] = [vars(module), buffer_slots(module)]
        for slots in places:
            for name, x in list(slots.items()):
                if isinstance(x, Tensor) and _is_copied(x):
                    self._originals.append((slots, name, x))
                    slots[name] = copies[x] = copies[x] if x in copies else x.clone()
        self._starts = [(x, dict(x.items())) for x in (*places, *[parameter_slots(module)] * with_weights)]

    def tensors(self) -> list[Tensor]:
        """Those that it held at the start, also inside an attribute such as a recurrent layer's pair of states."""
        held = (x for _, start in self._starts for x in start.values())
        return tensors_in([x for x in held if isinstance(x, Tensor | tuple)])

    def has_other_tensors(self) -> bool:
        """Whether a tensor was assigned or dropped since the start."""
        return any(
            x is not (before := start.get(name)) and tensors_in([x, before])
            for slots, start in self._starts
            for name, x in slots.items()
        )

    def rewind(self) -> None:
        for slots, start in self._starts:
            for name in [name for name in slots.keys() if name not in start]:  # noqa: SIM118, TorchScript's are no dicts
                del slots[name]
            for name, value in start.items():
                slots[name] = value

    def give_back_originals(self) -> None:
        for slots, name, original in self._originals:
            slots[name] = original


def _is_copied(tensor: Tensor) -> bool:
    # A copy of a cache from inference mode can also pass gradients, which the original cannot.
    return not tensor.requires_grad and (tensor.numel() <= _COPIED_UP_TO or tensor.is_inference())


def _is_lazy(module: nn.Module) -> bool:
    """Such a module builds its tensors in its first pass, and must keep them."""
    return any(
        x is not None and nn.parameter.is_lazy(x)
        for x in (*parameter_slots(module).values(), *buffer_slots(module).values())
    )


class _Writes(TorchDispatchMode):
    """Copies a tensor just before the first operation that writes to its memory, through whatever view."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memories = [(x, x.data) for x in tensors if x.layout == torch.strided]
        self._in_storage: dict[int, list[Tensor]] = defaultdict(list)
        for _, memory in self._memories:
            self._in_storage[id(memory.untyped_storage())].append(memory)
        self._saved: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        for position, name in written_arguments(func):
            for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                storage = id(tensor.untyped_storage()) if tensor.layout == torch.strided else 0
                if storage in self._in_storage and storage not in self._saved:
                    self._saved[storage] = [(memory, memory.clone()) for memory in self._in_storage[storage]]
        return func(*args, **kwargs)

    def undo(self) -> bool:
        """Whether there was anything to undo. Assigning to ``data`` is no operation, and shows in the storage."""
        moved = [(x, memory) for x, memory in self._memories if x.untyped_storage() is not memory.untyped_storage()]
        for tensor, memory in moved:
            with torch.inference_mode(memory.is_inference()):
                tensor.data = memory
        written = [pair for pairs in self._saved.values() for pair in pairs]
        for memory, values in written:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(values)
        self._saved.clear()
        return bool(moved or written)


@contextmanager
def undoing_all_on_error(module: nn.Module) -> Iterator[None]:
    """For a refusal of state that the guard does not follow: plain numbers, and what lists and dicts hold."""
    attributes = [vars(part) for part in module.modules()]
    held = [x for own in attributes for name, x in own.items() if name not in _TORCHS and type(x) in _CONTAINERS]
    contents = [(container, copy(container)) for container in (*attributes, *held)]
    try:
        yield
    except Exception:
        for container, before in contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        raise
