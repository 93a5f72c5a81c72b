"""Exact sums of float32 numbers, stored as int64 tensors so that the order of addition does not matter.

Every float32 is an integer multiple of 2**-149. A sum is stored as that integer, in base 2**32 with the lowest digit
first. Digits are never carried, so each has room for 2**31 terms.
"""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from explainmetrics.core.checks import device_for_64_bit

DIGITS = 9
_BITS = 32
_UNIT = Fraction(1, 2**149)


def exact_sum(values: Tensor) -> Tensor:
    """Sum finite ``values`` over dimension 0 without rounding. Return the digits, as ``(..., DIGITS)`` int64."""
    bits = values.to(device_for_64_bit(values.device), torch.float32).view(torch.int32).long()
    shift = ((bits >> 23) & 0xFF).sub_(1).clamp_(min=0)
    significand = (bits & 0x7FFFFFFF).sub_(shift << 23).mul_(bits.sign())
    shifted, place = significand << (shift & (_BITS - 1)), shift >> 5
    # Each value spans two neighbouring digits.
    digits = bits.new_zeros(DIGITS, *values.shape[1:])
    digits.scatter_add_(0, place, shifted & (2**_BITS - 1)).scatter_add_(0, place + 1, shifted >> _BITS)
    return digits.movedim(0, -1).to(values.device)


def from_digits(digits: Sequence[int]) -> Fraction:
    """Return the exact number that the digits of a sum represent."""
    return sum(digit << (_BITS * place) for place, digit in enumerate(digits)) * _UNIT


def to_digits(total: Fraction) -> list[int]:
    """Return the ``DIGITS`` digits that represent ``total``. This is the inverse of :func:`from_digits`."""
    rest, digits = int(total / _UNIT), []
    for _ in range(DIGITS - 1):
        rest, digit = divmod(rest, 2**_BITS)
        digits.append(digit)
    return [*digits, rest]
