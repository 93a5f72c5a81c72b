"""Deferred checks of tensor values, which avoid synchronizing with an accelerator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

# Maps each error message to a 0-d boolean tensor on the device, which is true if the check failed.
Faults = dict[str, Tensor]

_COLLECTED: ContextVar[Faults | None] = ContextVar("faults", default=None)


@contextmanager
def deferring_checks(faults: Faults) -> Iterator[None]:
    """Record the block's checks of accelerator tensors in ``faults``, for :func:`raise_first` to raise later."""
    token = _COLLECTED.set(faults)
    try:
        yield
    finally:
        _COLLECTED.reset(token)


def defer_check(wrong: Tensor, message: str) -> bool:
    """Defer the check that no element of ``wrong`` is true, and return whether it was deferred.

    Only accelerator tensors inside :func:`deferring_checks` are deferred. Otherwise the caller must check now.
    """
    faults = _COLLECTED.get()
    if faults is None or wrong.device.type == "cpu":
        return False
    faults[message] = wrong.any() | faults.get(message, False)
    return True


def refuse(wrong: Tensor, message: str) -> None:
    """Raise a ``ValueError`` if any element of ``wrong`` is true, unless :func:`defer_check` can defer the check.

    Since the error may come later, the calling code must not crash on the invalid values.
    """
    if not defer_check(wrong, message) and wrong.any():
        raise ValueError(message)


def raise_first(faults: Mapping[str, Tensor]) -> None:
    """Raise a ``ValueError`` for the first deferred check that failed, if any."""
    for message, has_failed in faults.items():
        if has_failed:
            raise ValueError(message)
