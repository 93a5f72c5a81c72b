"""Undoing what a forward pass writes to its model. Some models update their state even in eval mode."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from explainmetrics.core.torch_private import (
    MODULE_INTERNALS,
    TorchDispatchMode,
    buffer_slots,
    copy_each,
    parameter_slots,
    written_arguments,
)
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.execution.parts import Parts, has_any, has_lazy

CONTAINERS = (list, dict, defaultdict, deque)  # the attributes whose contents are saved too
_COPIED_UP_TO = 2**20  # elements; larger buffers are treated like weights, and copied only when they are written
_keys = methodcaller("keys")
_dtype_and_shape = attrgetter("dtype", "shape")

Slots = MutableMapping[str, Any]


class StateGuard:
    """Swaps a model's small buffers for copies during a pass, and restores any weight that the pass writes to.

    Watching for writes slows every operation a little, so it stops once a full forward pass has made none.

    Attributes:
        keeps_state: Whether a pass has been seen to change the model.
    """

    def __init__(self, *, weights: bool) -> None:
        self._guards_weights = weights
        self._watches, self.keeps_state = weights, False
        self._rewinds: list[Callable[[], None]] = []
        self._copies: dict[int, _Copies] = defaultdict(_Copies)  # for each depth of nested blocks

    def note_whole_pass(self) -> None:
        """Note that a full forward pass has run, and stop watching for writes if it made none."""
        self._watches = self._watches and self.keeps_state

    def rewind(self) -> None:
        """Restore the state from the start of the innermost :meth:`undoing` block. Call it before each forward pass."""
        if self.keeps_state and self._rewinds:
            self._rewinds[-1]()

    @contextmanager
    def undoing(self, spared: nn.Module | None, parts: Parts, *, lasting: bool = False) -> Iterator[None]:
        """Undo all writes to the model when the block exits, except for those to the submodule ``spared``.

        Set ``lasting`` if the autograd graph outlives the block. It then gets its own copies of the buffers, since the
        reused ones are overwritten by the next block.
        """
        self.rewind()
        modules = parts.modules
        if spared is not None:
            left_out = {id(part) for part in spared.modules()}  # a metric has no stable hash
            modules = [part for part in modules if id(part) not in left_out]
        buffers = list(map(buffer_slots, modules))
        if has_lazy(parts.weights) or has_lazy(_values(buffers)):
            modules = [part for part in modules if not is_lazy(part)]
            buffers = list(map(buffer_slots, modules))
        # Skip both under FSDP, which swaps the weights itself. FSDP1 keeps them in plain attributes.
        attributes = list(map(vars, modules)) if self._guards_weights else []
        weights = list(map(parameter_slots, modules)) if self._guards_weights else []
        holders = [*attributes, *buffers] if has_any(_values(attributes), Tensor) else buffers
        with (_Copies() if lasting else self._copies[len(self._rewinds)]).swapped_into(holders):
            start = _Snapshot([*attributes, *buffers, *weights])
            writes = _WriteTracker(start.tensors()) if self._watches else None

            def rewind() -> None:
                # A flag such as `initialised`, in any module, must be restored along with the tensors it describes.
                if (writes is not None and writes.undo()) | start.has_other_tensors():
                    self.keeps_state = True
                    start.restore()

            self._rewinds.append(rewind)
            try:
                with writes or nullcontext():
                    yield
            finally:
                self._rewinds.pop()()


class _Copies:
    """Reusable copies of a model's small tensors. Refilling them for each block is cheaper than allocating new ones."""

    def __init__(self) -> None:
        self._originals: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._by_dtype: list[tuple[list[Tensor], list[Tensor]]] = []

    @contextmanager
    def swapped_into(self, holders: Sequence[Slots]) -> Iterator[None]:
        """Replace the small tensors in these dicts by their copies inside the block."""
        held = [(slots, name, x) for slots in holders for name, x in slots.items() if is_copied(x)]
        originals = {id(x): x for _, _, x in held}  # a shared tensor's copy stays shared
        copies = dict(zip(originals, self._filled(list(originals.values())), strict=True))
        try:
            for slots, name, x in held:
                slots[name] = copies[id(x)]
            yield
        finally:
            for slots, name, x in held:
                slots[name] = x

    def _filled(self, originals: list[Tensor]) -> list[Tensor]:
        """Return up-to-date copies of the tensors, and reuse the previous copies if they still match."""
        if not originals:
            return []
        are_same = len(originals) == len(self._originals) and all(map(is_, originals, self._originals))
        if are_same and list(map(_dtype_and_shape, originals)) == list(map(_dtype_and_shape, self._copies)):
            for copies, sources in self._by_dtype:
                copy_each(copies, sources)
            return self._copies
        self._copies = [x.clone() for x in originals]
        is_plain = all(type(x) is Tensor and x.layout == torch.strided for x in originals)
        self._originals, by_dtype = originals if is_plain else [], defaultdict(list)
        for copied, original in zip(self._copies, self._originals, strict=False):
            by_dtype[original.dtype].append((copied, original))
        self._by_dtype = [([x for x, _ in pairs], [x for _, x in pairs]) for pairs in by_dtype.values()]
        return self._copies


class _Snapshot:
    """References to some modules' parameters, buffers and plain attributes at one moment. No tensor is copied."""

    def __init__(self, places: Sequence[Slots]) -> None:
        self._places, self._values = places, _values(places)
        self._names, self._sizes = list(chain.from_iterable(map(_keys, places))), list(map(len, places))

    @cached_property
    def _saved_dicts(self) -> list[dict[str, Any]]:
        """The saved entries of each dict. Built lazily: few passes need them, and they load the garbage collector."""
        entries = zip(self._names, self._values, strict=True)
        return [dict(islice(entries, size)) for size in self._sizes]

    def tensors(self) -> list[Tensor]:
        """Return the saved tensors, including those inside a tuple, such as an LSTM's pair of states."""
        return tensors_in([x for x in self._values if issubclass(type(x), Tensor | tuple)])

    def has_other_tensors(self) -> bool:
        """Check whether a tensor has been assigned or dropped since the snapshot."""
        values = _values(self._places)
        if len(values) == len(self._values) and all(map(is_, values, self._values)):
            return False
        return any(
            x is not (before := start.get(name)) and tensors_in([x, before])
            for slots, start in zip(self._places, self._saved_dicts, strict=True)
            for name, x in slots.items()
        )

    def restore(self) -> None:
        for slots, start in zip(self._places, self._saved_dicts, strict=True):
            for name in [name for name in slots.keys() if name not in start]:  # noqa: SIM118, TorchScript's are no dicts
                del slots[name]
            for name, value in start.items():
                slots[name] = value


def _values(places: Iterable[Slots]) -> list[Any]:
    values: list[Any] = []
    for slots in places:
        values += slots.values()
    return values


def is_copied(tensor: object) -> bool:
    """Check whether a value is a tensor that is protected by copying it before the pass."""
    if not isinstance(tensor, Tensor):
        return False
    # Inference tensors of any size are copied, since only the copy can take part in a backward pass.
    return not tensor.requires_grad and (tensor.numel() <= _COPIED_UP_TO or tensor.is_inference())


def is_lazy(module: nn.Module) -> bool:
    """Check for uninitialized parameters or buffers. The module builds them in its first pass, and must keep them."""
    return any(
        x is not None and nn.parameter.is_lazy(x)
        for x in (*parameter_slots(module).values(), *buffer_slots(module).values())
    )


class _WriteTracker(TorchDispatchMode):
    """Backs up a tensor just before the first operation that writes to its storage, through any view."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memories = [(x, x.data) for x in tensors if x.layout == torch.strided]
        self._storages = [x.untyped_storage() for x, _ in self._memories]  # for a wrapper subclass, not that of `data`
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
        """Restore the tensors, and return whether any had changed.

        An assignment to ``tensor.data`` is not dispatched as an operation, so it is detected by the changed storage.
        """
        pairs = zip(self._memories, self._storages, strict=True)
        moved = [(x, memory) for (x, memory), storage in pairs if x.untyped_storage() is not storage]
        for tensor, memory in moved:
            with torch.inference_mode(memory.is_inference()):
                tensor.data = memory
        written = list(chain.from_iterable(self._saved.values()))
        for memory, values in written:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(values)
        self._saved.clear()
        return bool(moved or written)


@contextmanager
def undoing_writes(tensor: Tensor) -> Iterator[None]:
    """Restore a tensor's values on exit if the block has written to them. It is copied only then."""
    writes = _WriteTracker([tensor])
    try:
        with writes:
            yield
    finally:
        writes.undo()


def save_attributes(objects: Iterable[object]) -> Callable[[], None]:
    """Save the state that :class:`StateGuard` does not track: plain numbers, and the contents of lists and dicts.

    Return a function that restores it.
    """
    attributes = list(map(vars, objects))
    containers = [
        x
        for namespace in attributes
        for name, x in namespace.items()
        if name not in MODULE_INTERNALS and type(x) in CONTAINERS
    ]
    contents = [(container, copy(container)) for container in (*attributes, *containers)]

    def restore() -> None:
        for container, before in contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)

    return restore


@contextmanager
def undoing_all_on_error(module: nn.Module) -> Iterator[None]:
    """Restore the attributes of the module and its submodules if the block raises."""
    restore = save_attributes(module.modules())
    try:
        yield
    except Exception:
        restore()
        raise
