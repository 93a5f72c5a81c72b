"""A metric's reference to CAVs that it does not own, and that their owner may fit again at any time."""

import gc

from torch import Tensor, nn

from explainmetrics.functional.tcav import CAVsLike, cav_names, cav_tensor
from explainmetrics.metrics.model_reference import ModelReference


class LiveCAVs:
    """Gives the current vectors: those of the user's tensor, or of the buffer that it was when it was given."""

    def __init__(self, cavs: CAVsLike) -> None:
        self._tensor = cav_tensor(cavs)
        self.names = cav_names(cavs)
        # Moving or casting a module replaces its buffers, after which the tensor itself would never change again.
        module, self._name = _find_owner(self._tensor)
        self._owner = ModelReference(module)

    def get(self) -> Tensor:
        owner = self._owner.get()
        return self._tensor if owner is None else cav_tensor(getattr(owner, self._name))

    def __deepcopy__(self, memo: dict[int, object]) -> "LiveCAVs":
        """A clone of the metric follows the same CAVs, unless their module is copied along with it."""
        other = object.__new__(LiveCAVs)
        vars(other).update(vars(self), _owner=self._owner.__deepcopy__(memo))
        return other

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_tensor": self.get().detach()}


def _find_owner(tensor: Tensor) -> tuple[nn.Module | None, str]:
    """The module that holds ``tensor`` as a buffer or a parameter, and its name there.

    A tensor does not know its module, but the garbage collector knows what refers to it: the module's dict of
    buffers, to which the module refers directly or through its ``__dict__``.
    """
    holders: list[object] = [tensor]
    for _ in range(3):
        referrers = gc.get_referrers(*holders)
        for module in (item for item in referrers if issubclass(type(item), nn.Module)):
            for name, held in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
                if held is tensor:
                    return module, name
        holders = [item for item in referrers if issubclass(type(item), dict)]
        if not holders:
            break
    return None, ""
