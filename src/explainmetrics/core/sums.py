"""Sums of float32 numbers without rounding, in int64 tensors that add up the same in any order.

Every float32 is a whole multiple of 2**-149. A sum is such a multiple, written in base 2**32 with the lowest digit
first. Digits are never carried, so each has room for 2**31 terms.
"""

from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

DIGITS = 9
_BITS = 32
_UNIT = Fraction(1, 2**149)


def exact_sum(values: Tensor) -> Tensor:
    """The ``(..., DIGITS)`` sums over the first axis of finite ``values``, without waiting for their device."""
    bits = values.float().contiguous().view(torch.int32).long()
    exponent = (bits >> 23) & 0xFF
    significand = (bits & 0x7FFFFF) | (exponent.clamp(max=1) << 23)
    shift = (exponent - 1).clamp(min=0)
    shifted = (significand * bits.sign()) << (shift % _BITS)
    # Each value spans two neighbouring digits. A comparison picks them, as MPS cannot scatter int64.
    lowest = (shift // _BITS)[..., None] == torch.arange(DIGITS, device=values.device)
    low = (lowest * (shifted & (2**_BITS - 1))[..., None]).sum(0)
    high = (lowest * (shifted >> _BITS)[..., None]).sum(0)
    return torch.add(low, high.roll(1, -1))


def from_digits(digits: Sequence[int]) -> Fraction:
    return sum(digit << (_BITS * place) for place, digit in enumerate(digits)) * _UNIT


def to_digits(total: Fraction) -> list[int]:
    rest, digits = int(total / _UNIT), []
    for _ in range(DIGITS - 1):
        rest, digit = divmod(rest, 2**_BITS)
        digits.append(digit)
    return [*digits, rest]
