"""Saving a model's buffers and attributes, so that later forward passes can start from that state."""

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy
from operator import is_
from typing import Any, TypeGuard, cast

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric

from explainmetrics.core.torch_private import CALL_METHODS, MODULE_INTERNALS, buffer_slots, version_of
from explainmetrics.model.execution.modes import are_sharded
from explainmetrics.model.execution.parts import Parts, has_any
from explainmetrics.model.execution.state_guard import CONTAINERS, is_copied, is_lazy

_NO_STATE = frozenset((*MODULE_INTERNALS, *CALL_METHODS, "validation_step", "test_step"))
_IMMUTABLE = frozenset((bool, int, float, str, tuple, type(None)))


class Snapshot:
    """A copy of what a forward pass may change even in eval mode, such as a recurrent state or an observer's range.

    Parameters are left out. So are torchmetrics metrics, which must keep their updates.

    Attributes:
        in_train_mode: The modules that were in train mode.
    """

    def __init__(self, model: nn.Module) -> None:
        parts = Parts.of(model)
        self.in_train_mode = [part for part in parts.modules if part.training]
        modules = parts.modules
        if has_any(modules, Metric):
            modules = [part for part in modules if not isinstance(part, Metric)]
        if has_any(modules, LazyModuleMixin):  # lazy modules must keep the tensors that their first pass builds
            modules = [part for part in modules if not is_lazy(part)]
        # Skip plain attributes under FSDP: FSDP1 keeps the weights there, and swaps them itself.
        places = [*map(buffer_slots, modules), *([] if are_sharded(parts) else map(vars, modules))]
        self._states = [(place, _state(place)) for place in places]
        self._values: list[object] = [*self.in_train_mode, *parts.weights]
        self._versions = [version_of(x) for x in parts.weights]
        for _, state in self._states:
            self._values += state.values()
            if not _IMMUTABLE.issuperset(map(type, state.values())):
                self._note_contents(state.values())
                state.update({name: _copied(x) for name, x in state.items()})

    def _note_contents(self, values: Iterable[object]) -> None:
        for value in values:
            if _is_tensor(value):
                self._versions.append(version_of(value))
            elif type(value) in CONTAINERS:
                self._values += value.values() if isinstance(value, dict) else cast(Iterable[object], value)

    def matches(self, other: "Snapshot") -> bool:
        """Check whether the model held the same objects at both times, and none of its tensors was written to."""
        are_same = len(self._values) == len(other._values) and all(map(is_, self._values, other._values))
        return are_same and self._versions == other._versions and None not in self._versions

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the model into the saved state inside the block, and return it to its current state on exit."""
        current = [(place, _state(place)) for place, _ in self._states]
        try:
            _assign(self._states)
            yield
        finally:
            _assign(current)


def _state(place: MutableMapping[str, Any]) -> dict[str, Any]:
    if type(place) is not dict:  # TorchScript's
        return {name: value for name, value in place.items() if name not in _NO_STATE}
    return {name: place[name] for name in place.keys() - _NO_STATE} if "training" in place else place.copy()


def _is_tensor(value: object) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor)  # `isinstance` raises for a proxy without a target


def _copied(value: object) -> object:
    if type(value) in CONTAINERS:
        return copy(value)
    return value.clone() if _is_tensor(value) and is_copied(value) else value


def _assign(states: list[tuple[MutableMapping[str, Any], dict[str, Any]]]) -> None:
    for place, state in states:
        for name in set(place.keys()).difference(state, _NO_STATE):
            del place[name]
        if type(place) is dict:
            place.update(state)
        else:
            for name, value in state.items():
                place[name] = value
