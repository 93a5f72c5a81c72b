"""A metric's reference to CAVs that it does not own, and that their owner may fit again at any time."""

import inspect
from collections.abc import Callable, Iterator
from typing import cast

from torch import Tensor, nn

from explainmetrics.functional.tcav import CAVsLike
from explainmetrics.metrics.model_reference import ModelReference

CAVsSource = CAVsLike | Callable[[], CAVsLike | None]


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
    """The caller's module that holds ``cavs``, and their name there. A tensor does not know its module."""
    if isinstance(cavs, Tensor):
        for root in dict.fromkeys(_callers_modules()):
            for module in root.modules():
                for name, held in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
                    if held is cavs:
                        return module, name
    return None, ""


def _callers_modules() -> Iterator[nn.Module]:
    """The modules in the calling functions' variables, and in the attributes of their ``self``."""
    frame = inspect.currentframe()
    while frame is not None:
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        for value in (*frame.f_locals.values(), *attributes.values(), *frame.f_globals.values()):
            if issubclass(type(value), nn.Module):
                yield value
        frame = frame.f_back
