"""Tensor subclasses, such as MONAI's ``MetaTensor``. The model receives them, but the package uses plain tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.torch_private import has_own_dispatch, without_subclass_overrides


class Subclass(NamedTuple):
    """The type and the attributes that a tensor loses in :func:`as_plain`."""

    kind: type[Tensor]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, tensor: Tensor) -> "Subclass | None":
        """Return the tensor's subclass, or None if it has none that can be removed."""
        return cls(type(tensor), dict(vars(tensor))) if is_subclassed(tensor) else None

    def apply(self, tensor: Tensor) -> Tensor:
        """Return a view of ``tensor`` with this type and these attributes."""
        view = _plain_view(tensor)
        view.__class__ = self.kind
        vars(view).update(self.attributes)
        return view


def is_subclassed(tensor: Tensor) -> bool:
    """Check for a subclass that only adds metadata to a dense tensor, unlike a parameter or a sharded tensor."""
    if type(tensor) is Tensor or isinstance(tensor, nn.Parameter) or has_own_dispatch(tensor):
        return False
    return tensor.layout == torch.strided


def as_plain(tensor: Tensor) -> Tensor:
    """Return a plain view of a subclass's values, and any other tensor as it is."""
    return _plain_view(tensor) if is_subclassed(tensor) else tensor


def _plain_view(tensor: Tensor) -> Tensor:
    # Unlike `as_subclass`, this is an operation that a trace can follow.
    with without_subclass_overrides():
        return tensor.view_as(tensor)
