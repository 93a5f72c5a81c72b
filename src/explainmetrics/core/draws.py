"""Random numbers that depend on a seed and on one sample's values or position, and on nothing else.

They are hashes of a counter. So they are the same on every device and in any batch, and no generator has to be saved.
"""

import math
from collections.abc import Sequence
from zlib import crc32

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B1 - 2**32  # steps of this size visit every int32 before they repeat
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1))  # MurmurHash3's finaliser


def seed_of(*parts: object) -> int:
    """A seed for one purpose, from numbers and names."""
    return crc32(repr(parts).encode()) >> 1


def fingerprints(values: Tensor, real: Tensor | None = None) -> Tensor:
    """An int32 for each sample, from its values at the ``real`` places."""
    flat = values.detach().reshape(len(values), -1)
    bits = flat.float().contiguous().view(torch.int32) if flat.is_floating_point() else flat.int()
    real = None if real is None else real.reshape(flat.shape).to(flat.device)
    terms = _mixed(bits + _mixed(_counters(flat.shape[1], real, flat.device)))
    return (terms if real is None else terms * real).sum(1).int()


def content_keys(inputs: Sequence[Tensor], real: Sequence[Tensor | None]) -> Tensor:
    """An int32 for each sample, from all its inputs. Unlike a position, a metric's ``update`` always has that."""
    return fingerprints(torch.stack([fingerprints(x, flags) for x, flags in zip(inputs, real, strict=True)], dim=1))


def position_keys(positions: Tensor) -> Tensor:
    """An int32 for each of some int64 positions."""
    return fingerprints(positions.contiguous().view(torch.int32).view(-1, 2))


def seeded(keys: Tensor, seeds: Sequence[int]) -> Tensor:
    """The keys once for each seed. With the seed 0 they then draw what each of these seeds would."""
    return (keys ^ keys.new_tensor(seeds)[:, None]).flatten()


def random_integers(keys: Tensor, width: int, real: Tensor | None, seed: int) -> Tensor:
    """``(B, width)`` integers from 0 to 2**31 - 1. The k-th real place gets the same wherever the padding is."""
    return _mixed(_counters(width, real, keys.device) + _mixed(keys[:, None] ^ seed)).bitwise_and_(2**31 - 1)


def uniform(keys: Tensor, shape: Sequence[int], real: Tensor | None, seed: int) -> Tensor:
    """Floats between 0 and 1, in a ``shape`` that starts with the samples."""
    width = math.prod(shape[1:])
    real = None if real is None else real.reshape(len(keys), width).to(keys.device)
    whole = random_integers(keys, width, real, seed).bitwise_right_shift_(8)
    return whole.float().add_(0.5).mul_(2**-23).view(*shape)


def normal(keys: Tensor, shape: Sequence[int], real: Tensor | None, seed: int) -> Tensor:
    """The same with a standard normal distribution."""
    return uniform(keys, shape, real, seed).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def random_halfwords(count: int, seed: int, device: torch.device) -> Tensor:
    """``(count,)`` int16 over their whole range, which take half as many hashes as any other draws."""
    counters = torch.arange((count + 1) // 2, dtype=torch.int32, device=device).mul_(_GOLDEN)
    return _mixed(counters.add_(seed)).view(torch.int16)[:count]


def _counters(width: int, real: Tensor | None, device: torch.device) -> Tensor:
    if real is None:
        return torch.arange(1, width + 1, dtype=torch.int32, device=device)[None].mul_(_GOLDEN)
    return real.cumsum(1, dtype=torch.int32).mul_(_GOLDEN)


def _mixed(values: Tensor) -> Tensor:
    """Scramble int32 values in place."""
    for shift, factor in _ROUNDS:
        values.bitwise_xor_((values >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return values
