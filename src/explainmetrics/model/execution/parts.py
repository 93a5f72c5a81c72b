"""A model's modules and weights, listed once for a pass. Torch's own walks take longer than a small model's pass."""

from collections.abc import Iterable
from types import UnionType
from typing import NamedTuple, cast

from torch import nn

from explainmetrics.core.torch_private import child_slots, parameter_slots


class Parts(NamedTuple):
    """Each module once, in no particular order, and the parameters, of which a tied one may come twice."""

    modules: list[nn.Module]
    weights: list[nn.Parameter]

    @classmethod
    def of(cls, root: nn.Module) -> "Parts":
        modules, seen = [root], {id(root), id(None)}
        for module in modules:  # which grows
            for child in child_slots(module).values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(cast(nn.Module, child))
        return cls(modules, [x for module in modules for x in parameter_slots(module).values() if x is not None])


def has_any(items: Iterable[object], kind: type | UnionType) -> bool:
    """By their few distinct types, since asking ``isinstance`` of each is slow for tensors and modules."""
    return any(issubclass(found, kind) for found in set(map(type, items)))


def has_lazy(tensors: Iterable[object]) -> bool:
    return has_any(tensors, nn.UninitializedParameter | nn.UninitializedBuffer)
