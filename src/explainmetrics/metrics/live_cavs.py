"""A metric's reference to CAVs that it does not own, and that may be refitted at any time."""

import gc
from collections.abc import Callable
from typing import cast

from torch import Tensor, nn
from typing_extensions import TypeAliasType

from explainmetrics.core.torch_private import buffer_slots, parameter_slots
from explainmetrics.functional.tcav import CAVsLike
from explainmetrics.metrics.model_reference import ModelReference

CAVsSource = TypeAliasType("CAVsSource", CAVsLike | Callable[[], CAVsLike | None])


class LiveCAVs:
    """A reference to CAVs that may change: a function's result, a module's buffer or parameter, or a plain value."""

    def __init__(self, cavs: CAVsSource | None) -> None:
        self.is_function = callable(cavs)
        self._given = None if callable(cavs) else cavs
        # Moving or casting a module replaces its buffers, so a reference to the tensor itself would go stale.
        holder, self._buffer = (cavs, "") if callable(cavs) else _find_buffer(cavs)
        self._holder = ModelReference(holder)

    def get(self) -> CAVsLike | None:
        """Return the current CAVs, or ``None`` if there are none yet."""
        if (holder := self._holder.get()) is None:
            return self._given
        return cast("CAVsLike | None", holder() if self.is_function else getattr(holder, self._buffer))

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
    dict_ids = {id(x) for x in gc.get_referrers(cavs) if isinstance(x, dict) and all(map(_may_be_buffer, x.values()))}
    for module in [x for x in gc.get_objects() if issubclass(type(x), nn.Module)] if dict_ids else ():
        is_built = "training" in vars(module)  # false until its `super().__init__()` has run
        for tensors in (buffer_slots(module), parameter_slots(module)) if is_built else ():
            if id(tensors) in dict_ids:
                return module, next(name for name, tensor in tensors.items() if tensor is cavs)
    if gc.get_freeze_count() and not any(x is cavs for x in gc.get_objects()):
        raise ValueError(
            "After `gc.freeze()`, it is unknown whether `cavs` is a buffer, which moving its module would replace. "
            "Pass a function, such as `lambda: self.probe.cavs`, or a `clone()` of vectors that never change."
        )
    return None, ""


def _may_be_buffer(value: object) -> bool:
    return value is None or issubclass(type(value), Tensor)
