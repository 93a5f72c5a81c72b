"""A metric's reference to CAVs that it does not own, and that their owner may fit again at any time."""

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
    """Gives the current CAVs: what a function returns, the buffer that a tensor was, or else what was given."""

    def __init__(self, cavs: CAVsSource | None) -> None:
        self.is_function = callable(cavs)
        self._given = None if callable(cavs) else cavs
        # Moving or casting a module replaces its buffers, after which the tensor itself would never change again.
        holder, self._buffer = (cavs, "") if callable(cavs) else _find_buffer(cavs)
        self._holder = ModelReference(holder)

    def get(self) -> CAVsLike | None:
        if (holder := self._holder.get()) is None:
            return self._given
        return cast("CAVsLike | None", holder() if self.is_function else getattr(holder, self._buffer))

    def __deepcopy__(self, memo: dict[int, object]) -> "LiveCAVs":
        """A clone of the metric follows the same CAVs, unless their module is copied along with it."""
        other = object.__new__(LiveCAVs)
        vars(other).update(vars(self), _holder=self._holder.__deepcopy__(memo))
        return other


def _find_buffer(cavs: object) -> tuple[nn.Module | None, str]:
    """Return the module that has ``cavs`` as a buffer or parameter and their name in it, or ``(None, "")``.

    A tensor does not know its module, so the garbage collector is asked. A weak reference cannot
    stand in: the old buffer outlives a move whenever anything else holds it, and then nothing shows that it is stale.
    """
    if not isinstance(cavs, Tensor):
        return None, ""
    slots = {id(x) for x in gc.get_referrers(cavs) if isinstance(x, dict) and all(map(_may_be_buffer, x.values()))}
    for module in [x for x in gc.get_objects() if issubclass(type(x), nn.Module)] if slots else ():
        is_built = "training" in vars(module)  # false until its `super().__init__()` has run
        for own in (buffer_slots(module), parameter_slots(module)) if is_built else ():
            if id(own) in slots:
                return module, next(name for name, held in own.items() if held is cavs)
    if gc.get_freeze_count() and not any(x is cavs for x in gc.get_objects()):
        raise ValueError(
            "After `gc.freeze()`, it cannot be seen whether `cavs` is a buffer, which moving its module would replace. "
            "Pass a function, such as `lambda: self.probe.cavs`, or a `clone()` of vectors that never change."
        )
    return None, ""


def _may_be_buffer(value: object) -> bool:
    return value is None or issubclass(type(value), Tensor)
