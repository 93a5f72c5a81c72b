"""A fast listing of a model's modules and parameters. Torch's iterators take longer than a small model's pass."""

from collections.abc import Iterable
from types import UnionType
from typing import NamedTuple, cast

from torch import nn

from explainmetrics.core.torch_private import child_slots, parameter_slots


class Parts(NamedTuple):
    """A model's modules, each once and in no particular order, and its parameters, where a tied one may repeat."""

    modules: list[nn.Module]
    weights: list[nn.Parameter]

    @classmethod
    def of(cls, root: nn.Module) -> "Parts":
        modules, seen = [root], {id(root), id(None)}
        for module in modules:  # the list grows during the loop
            for child in child_slots(module).values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(cast(nn.Module, child))
        return cls(modules, [x for module in modules for x in parameter_slots(module).values() if x is not None])


def has_any(items: Iterable[object], kind: type | UnionType) -> bool:
    """Check whether any item is a ``kind``. Only distinct types are tested: ``isinstance`` is slow on torch objects."""
    return any(issubclass(item_type, kind) for item_type in set(map(type, items)))


def has_lazy(tensors: Iterable[object]) -> bool:
    return has_any(tensors, nn.UninitializedParameter | nn.UninitializedBuffer)
