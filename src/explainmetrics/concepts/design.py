"""Products with the examples' activations, in float64, without ever copying them whole."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_ROWS, _COLUMNS = 2048, 2048  # the tile that is widened at once

GramCache = dict[tuple[int, int], Tensor]


class Design:
    """The ``(n, d)`` matrix whose rows are those of ``blocks``, less an ``origin``.

    The origin is an example, so a large common offset costs no precision and a constant feature is
    exactly zero.
    """

    def __init__(self, blocks: Sequence[Tensor], origin: Tensor) -> None:
        self.blocks = list(blocks)
        self.device = torch.device("cpu") if origin.is_mps else origin.device  # MPS has no float64
        self.origin = origin.to(self.device).double()
        self.rows, self.columns = sum(map(len, blocks)), len(origin)

    def _widen(self, block: Tensor, columns: slice) -> Tensor:
        return block[:, columns].to(self.device).to(torch.float64, copy=True).sub_(self.origin[columns])

    def _tiles(self, width: int = _COLUMNS) -> Iterator[tuple[slice, slice, Tensor]]:
        start = 0
        for piece in (piece for block in self.blocks for piece in block.split(_ROWS)):
            for columns in _slices(self.columns, width):
                yield slice(start, start + len(piece)), columns, self._widen(piece, columns)
            start += len(piece)

    def combine(self, coefficients: Tensor) -> Tensor:
        """``(k, n) @ X``"""
        result = coefficients.new_zeros(len(coefficients), self.columns)
        for rows, columns, tile in self._tiles():
            result[:, columns] += coefficients[:, rows] @ tile
        return result

    def apply(self, vectors: Tensor) -> Tensor:
        """``(k, d) @ X.T``"""
        result = vectors.new_zeros(len(vectors), self.rows)
        for rows, columns, tile in self._tiles():
            result[:, rows] += vectors[:, columns] @ tile.T
        return result

    def moments(self, weights: Tensor) -> Tensor:
        """``Z.T @ diag(w) @ Z`` for each of ``(k, n)`` weights, where Z is X with a column of ones."""
        result = weights.new_zeros(len(weights), self.columns + 1, self.columns + 1)
        for rows, _, tile in self._tiles(self.columns):
            tile = torch.nn.functional.pad(tile, (0, 1), value=1)
            for total, row in zip(result, weights[:, rows], strict=True):
                total.addmm_(tile.T, tile * row[:, None])
        return result

    def gram(self, cache: GramCache) -> Tensor:
        """``X @ X.T``. Designs with one origin share ``cache``, so the negatives' part is computed once."""
        keys = list(map(id, self.blocks))
        pairs = [(i, j) for i, a in enumerate(keys) for j, b in enumerate(keys) if i <= j and (a, b) not in cache]
        totals = [self.origin.new_zeros(len(self.blocks[i]), len(self.blocks[j])) for i, j in pairs]
        for columns in _slices(self.columns, _COLUMNS) if pairs else ():
            wide = [self._widen(block, columns) for block in self.blocks]
            for total, (i, j) in zip(totals, pairs, strict=True):
                total.addmm_(wide[i], wide[j].T)
        for total, (i, j) in zip(totals, pairs, strict=True):
            cache[keys[j], keys[i]], cache[keys[i], keys[j]] = total.T, total
        return torch.cat([torch.cat([cache[a, b] for b in keys], dim=1) for a in keys])


def _slices(size: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, size, step))
