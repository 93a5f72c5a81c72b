"""A metric's reference to CAVs that it does not own, and that may be refitted at any time."""

import gc
from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor, nn
from typing_extensions import TypeAliasType

from explainmetrics.core.torch_private import buffer_slots, parameter_slots, view_base
from explainmetrics.functional.tcav import CAVsLike
from explainmetrics.metrics.model_reference import ModelReference

CAVsSource = TypeAliasType("CAVsSource", CAVsLike | Callable[[], CAVsLike | None])

_REMEDY = "Pass a function, such as `lambda: self.probe.cavs`, or a `clone()` of vectors that never change."


class LiveCAVs:
    """A reference to CAVs that may change: a function's result, a module's buffer or parameter, or a plain value."""

    def __init__(self, cavs: CAVsSource | None) -> None:
        self.is_function = callable(cavs)
        self._given = None if callable(cavs) else cavs
        # Moving or casting a module replaces its buffers, so a reference to the tensor itself would go stale.
        holder, self._buffer = (cavs, "") if callable(cavs) else _find_buffer(cavs)
        self._view: tuple[Sequence[int], Sequence[int], int] | None = None  # the shape, strides and offset of a slice
        if holder is None and isinstance(cavs, Tensor) and (base := view_base(cavs)) is not None:
            holder, self._buffer = _find_buffer(base)
            self._view = cavs.shape, cavs.stride(), int(cavs.storage_offset() - base.storage_offset())
        self._holder = ModelReference(holder)

    def get(self) -> CAVsLike | None:
        """Return the current CAVs, or ``None`` if there are none yet."""
        if (holder := self._holder.get()) is None:
            return self._given
        if self.is_function:
            return cast("CAVsLike | None", holder())
        buffer: Tensor = getattr(holder, self._buffer)
        if self._view is None:
            return buffer
        shape, strides, offset = self._view
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)

    def __deepcopy__(self, memo: dict[int, object]) -> "LiveCAVs":
        """Return a reference to the same CAVs, or to their copy if their module is copied too."""
        other = object.__new__(LiveCAVs)
        vars(other).update(vars(self), _holder=self._holder.__deepcopy__(memo))
        return other


def _find_buffer(cavs: object) -> tuple[nn.Module | None, str]:
    """Return the module that has ``cavs`` as a buffer or parameter and their name in it, or ``(None, "")``.

    A tensor does not know its module, so this searches through the garbage collector. A weak reference would not work:
    the old buffer outlives a move whenever anything else refers to it, and then looks up to date.
    """
    if not isinstance(cavs, Tensor):
        return None, ""
    holders = _holders(cavs)
    if len(names := {name for _, name in holders}) > 1:
        raise ValueError(f"`cavs` is registered as {sorted(names)}, and could mean either. {_REMEDY}")
    if holders:
        return holders[0]
    if gc.get_freeze_count() and not any(x is cavs for x in gc.get_objects()):
        raise ValueError(f"`gc.freeze()` hides whether `cavs` is a buffer, which a move would replace. {_REMEDY}")
    return None, ""


def _holders(tensor: Tensor) -> list[tuple[nn.Module, str]]:
    """Return each live module that has the tensor as a buffer or parameter, with its name there."""
    slots = {id(x) for x in gc.get_referrers(tensor) if isinstance(x, dict) and all(map(_may_be_buffer, x.values()))}
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)] if slots else []
    return [
        (module, name)
        for module in modules
        if "training" in vars(module)  # false until its `super().__init__()` has run
        for name, held in (*buffer_slots(module).items(), *parameter_slots(module).items())
        if held is tensor
    ]


def _may_be_buffer(value: object) -> bool:
    return value is None or issubclass(type(value), Tensor)
