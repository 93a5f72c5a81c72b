"""Random numbers that depend only on a seed and on one sample's values or position.

Each sample gets an int32 key, and its random numbers are hashes of that key and a counter. So they are the same on
every device and in any batch, and there is no generator state to save. ``real`` is a padding mask throughout: true at
real elements, or None if there is no padding.
"""

import math
from collections.abc import Sequence
from zlib import crc32

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B1 - 2**32  # steps of this size visit every int32 before they repeat
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1))  # MurmurHash3's finaliser


def seed_of(*parts: object) -> int:
    """Derive a non-negative 31-bit seed from numbers and names, so that each purpose gets its own."""
    return crc32(repr(parts).encode()) >> 1


def fingerprints(values: Tensor, real: Tensor | None = None) -> Tensor:
    """Hash each sample's values, ignoring padding. Return ``(B,)`` int32."""
    flat = values.detach().reshape(len(values), -1)
    bits = flat.float().contiguous().view(torch.int32) if flat.is_floating_point() else flat.int()
    real = None if real is None else real.reshape(flat.shape).to(flat.device)
    terms = _scramble_(bits + _scramble_(_counters(flat.shape[1], real, flat.device)))
    return (terms if real is None else terms * real).sum(1).int()


def content_keys(inputs: Sequence[Tensor], real: Sequence[Tensor | None]) -> Tensor:
    """Return ``(B,)`` int32 keys that hash all of each sample's inputs.

    A metric's ``update`` always has the inputs, whereas it is not told the samples' positions in the dataset.
    """
    return fingerprints(torch.stack([fingerprints(x, mask) for x, mask in zip(inputs, real, strict=True)], dim=1))


def position_keys(positions: Tensor) -> Tensor:
    """Return ``(B,)`` int32 keys that hash the samples' int64 positions in the dataset."""
    return fingerprints(positions.contiguous().view(torch.int32).view(-1, 2))


def seeded(keys: Tensor, seeds: Sequence[int]) -> Tensor:
    """Combine the keys with each seed, and return ``(len(seeds) * B,)`` keys, ordered by seed.

    Drawing from the result with seed 0 gives the same numbers as drawing from ``keys`` with each of the seeds.
    """
    return (keys ^ keys.new_tensor(seeds)[:, None]).flatten()


def random_integers(keys: Tensor, width: int, real: Tensor | None, seed: int) -> Tensor:
    """Return ``(B, width)`` random integers from 0 to 2**31 - 1.

    A sample's k-th real element gets the same number wherever the padding is.
    """
    return _scramble_(_counters(width, real, keys.device) + _scramble_(keys[:, None] ^ seed)).bitwise_and_(2**31 - 1)


def uniform(keys: Tensor, shape: Sequence[int], real: Tensor | None, seed: int) -> Tensor:
    """Return uniform random floats between 0 and 1. The first dimension of ``shape`` is the batch dimension."""
    width = math.prod(shape[1:])
    real = None if real is None else real.reshape(len(keys), width).to(keys.device)
    integers = random_integers(keys, width, real, seed).bitwise_right_shift_(8)
    return integers.float().add_(0.5).mul_(2**-23).view(*shape)


def normal(keys: Tensor, shape: Sequence[int], real: Tensor | None, seed: int) -> Tensor:
    """Return standard normal random floats. The first dimension of ``shape`` is the batch dimension."""
    return uniform(keys, shape, real, seed).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def random_halfwords(count: int, seed: int, device: torch.device) -> Tensor:
    """Return ``(count,)`` random int16 values over their full range. Each hash gives two, which halves the cost."""
    counters = torch.arange((count + 1) // 2, dtype=torch.int32, device=device).mul_(_GOLDEN)
    return _scramble_(counters.add_(seed)).view(torch.int16)[:count]


def _counters(width: int, real: Tensor | None, device: torch.device) -> Tensor:
    """Number each row's real elements from 1, and spread those numbers over the int32 range."""
    if real is None:
        return torch.arange(1, width + 1, dtype=torch.int32, device=device)[None].mul_(_GOLDEN)
    return real.cumsum(1, dtype=torch.int32).mul_(_GOLDEN)


def _scramble_(values: Tensor) -> Tensor:
    """Scramble int32 values in place."""
    for shift, factor in _ROUNDS:
        values.bitwise_xor_((values >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    return values
