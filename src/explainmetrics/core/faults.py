"""Checks of a tensor's values that need not wait for its device."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

# For each message, a flag on the device that says whether it applies.
Faults = dict[str, Tensor]

_COLLECTED: ContextVar[Faults | None] = ContextVar("faults", default=None)


@contextmanager
def deferring_checks(faults: Faults) -> Iterator[None]:
    """Put off the block's checks of device tensors, until :func:`raise_first` is called on ``faults``."""
    token = _COLLECTED.set(faults)
    try:
        yield
    finally:
        _COLLECTED.reset(token)


def defer_check(wrong: Tensor, message: str) -> bool:
    """Keep the check that nothing is ``wrong`` for later, if it is on a device and someone collects it."""
    faults = _COLLECTED.get()
    if faults is None or wrong.device.type == "cpu":
        return False
    faults[message] = wrong.any() | faults.get(message, False)
    return True


def refuse(wrong: Tensor, message: str) -> None:
    """Raise if anything is ``wrong``: now, or later for a device tensor. The caller must survive until then."""
    if not defer_check(wrong, message) and wrong.any():
        raise ValueError(message)


def raise_first(faults: Mapping[str, Tensor]) -> None:
    for message, applies in faults.items():
        if applies:
            raise ValueError(message)
