"""Checksums that tell whether two runs had the same samples or weights. They catch mistakes, not forgery."""

from collections.abc import Iterable
from functools import lru_cache
from zlib import crc32

import torch
from torch import Tensor

from explainmetrics.core.draws import random_integers
from explainmetrics.data.nested import keyed_tensors
from explainmetrics.data.texts import texts_in

_CHUNK_SIZE = 2**22


def sample_checksums(inputs: object, size: int) -> Tensor:
    """Return ``(B,)`` int32 checksums, which ignore padding by zeros or under an ``attention_mask``."""
    tensors = [(key, x) for key, x in keyed_tensors(inputs) if x.shape[:1] == (size,) and key != "special_tokens_mask"]
    mask = next((x != 0 for key, x in tensors if key == "attention_mask" and x.ndim == 2), None)
    sums = [_row_checksums(_unpadded(x, mask)) for _, x in tensors]
    sums += [torch.tensor([_text_checksum(text) for text in texts], dtype=torch.int32) for texts in texts_in(inputs)]
    total = sums[0] if sums else torch.zeros(size, dtype=torch.int32)
    for more in sums[1:]:
        total = 31 * total + more.to(total.device)
    return total


def checksum(tensors: Iterable[Tensor]) -> int:
    """Return one checksum over the values of all the tensors."""
    pieces = (piece for x in tensors for piece in x.detach().reshape(1, -1).split(_CHUNK_SIZE, dim=1))
    return crc32(repr([int(_row_checksums(piece)) for piece in pieces]).encode())


def index_checksum(index: Iterable[object]) -> int:
    """Return a checksum of a pandas index's labels, in their order."""
    return _text_checksum(repr(list(index)))


def _text_checksum(text: str) -> int:
    return crc32(text.encode(errors="surrogatepass")) >> 1


def _unpadded(values: Tensor, mask: Tensor | None) -> Tensor:
    """Move each row's real positions to the front, and fill the rest with zeros."""
    if mask is None or values.shape != mask.shape:
        return values
    mask = mask.to(values.device)
    return (values * mask).gather(1, (~mask).byte().argsort(dim=1, stable=True))


def _row_checksums(values: Tensor) -> Tensor:
    flat = (values.detach() if values.layout == torch.strided else values.detach().to_dense()).reshape(len(values), -1)
    flat = torch.view_as_real(flat).flatten(1) if flat.is_complex() else flat
    bits = flat.float().contiguous().view(torch.int32) if flat.is_floating_point() else flat.int()
    # Round floats differ only in their upper bits, which the product would overflow, so fold those into the lower ones.
    weights = _weights(1 << flat.shape[1].bit_length(), flat.device)[:, : flat.shape[1]]
    return (bits >> 15).bitwise_xor_(bits).mul_(weights).sum(1, dtype=torch.int32)


@lru_cache(maxsize=4)
def _weights(width: int, device: torch.device) -> Tensor:
    """Return ``(1, width)`` fixed pseudo-random odd multipliers."""
    with torch.inference_mode(False):
        return random_integers(torch.zeros(1, dtype=torch.int32, device=device), width, None, 1) | 1
