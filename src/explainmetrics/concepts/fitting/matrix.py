"""Matrix products with the examples' activations, in float64 and tile by tile to avoid a full copy."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product

import torch
from torch import Tensor

from explainmetrics.core.checks import device_for_64_bit

_ROWS, _COLUMNS = 2048, 2048  # the tile that is cast to float64 at a time

GramCache = dict[tuple[int, int], Tensor]  # the products of two blocks, by their numbers


class ExampleMatrix:
    """The ``(n, d)`` matrix ``X`` of the concatenated ``blocks``, with ``origin`` subtracted from each row.

    The origin is an example, so a large common offset costs no precision and a constant feature is
    exactly zero. Matrices that share a block give it the same entry in ``numbers``.
    """

    def __init__(self, blocks: Sequence[Tensor], numbers: Sequence[int], origin: Tensor) -> None:
        self.blocks, self.numbers = list(blocks), list(numbers)
        self.device = device_for_64_bit(origin.device)
        self.origin = origin.to(self.device).double()
        self.rows, self.columns = sum(map(len, blocks)), len(origin)

    def _tiles(self, height: int, width: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each tile's rows, columns and values.

        A tile is only valid until the next: they share one buffer, which stays in the CPU cache.
        """
        height, width = min(height, self.rows), min(width, self.columns)
        buffer = self.origin.new_empty(height * width)
        starts = list(accumulate(map(len, self.blocks), initial=0))
        for top, left in product(range(0, self.rows, height), range(0, self.columns, width)):
            bottom, columns = min(top + height, self.rows), slice(left, left + width)
            origin = self.origin[columns]
            tile = buffer[: (bottom - top) * len(origin)].view(bottom - top, -1)
            for block, start in zip(self.blocks, starts, strict=False):
                if (first := max(top, start)) < (last := min(bottom, start + len(block))):
                    tile[first - top : last - top] = block[first - start : last - start, columns].to(self.device)
            yield slice(top, bottom), columns, tile.sub_(origin)

    def combine(self, coefficients: Tensor) -> Tensor:
        """Return ``coefficients @ X``, from ``(k, n)`` to ``(k, d)``."""
        result = coefficients.new_zeros(len(coefficients), self.columns)
        for rows, columns, tile in self._tiles(_ROWS, _COLUMNS):
            result[:, columns] += coefficients[:, rows] @ tile
        return result

    def blend(self, coefficients: Tensor) -> Tensor:
        """Return ``coefficients @ X``, from ``(n,)`` to ``(d,)``.

        It is computed in the activations' own precision, so the terms must not nearly cancel.
        """
        pieces = [piece for block in self.blocks for piece in block.split(max(1, 2**20 // self.columns))]
        origin, parts = self.origin.to(pieces[0]), coefficients.to(pieces[0]).split(list(map(len, pieces)))
        total = torch.zeros_like(origin)
        for piece, part in zip(pieces, parts, strict=True):
            total += (piece - origin).mul_(part[:, None]).sum(0)
        return total.to(self.device).double()

    def apply(self, vectors: Tensor) -> Tensor:
        """Return ``vectors @ X.T``, from ``(k, d)`` to ``(k, n)``."""
        result = vectors.new_zeros(len(vectors), self.rows)
        for rows, columns, tile in self._tiles(_ROWS, _COLUMNS):
            result[:, rows] += vectors[:, columns] @ tile.T
        return result

    def moments(self, weights: Tensor) -> Tensor:
        """Return ``Z.T @ diag(w) @ Z`` for each row of ``(k, n)`` weights, where Z is X with a column of ones."""
        result = weights.new_zeros(len(weights), self.columns + 1, self.columns + 1)
        for rows, _, tile in self._tiles(_ROWS, self.columns):
            tile = torch.nn.functional.pad(tile, (0, 1), value=1)
            for total, row in zip(result, weights[:, rows], strict=True):
                total.addmm_(tile.T, tile * row[:, None])
        return result

    def sampled_moments(self, weights: Tensor, size: int) -> Tensor:
        """Estimate :meth:`moments` from ``size`` rows, evenly spaced by cumulative weight."""
        result = weights.new_empty(len(weights), self.columns + 1, self.columns + 1)
        starts = list(accumulate(map(len, self.blocks), initial=0))
        sample = weights.new_ones(size, self.columns + 1)
        for total, running in zip(result, weights.cumsum(1), strict=True):
            share = running[-1] / size
            rows = torch.searchsorted(running, (torch.arange(size, device=self.device) + 0.5) * share)
            spans = zip(self.blocks, starts, starts[1:], strict=False)
            picked = [block[(rows[(rows >= a) & (rows < b)] - a).to(block.device)] for block, a, b in spans]
            torch.sub(torch.cat(picked).to(self.device), self.origin, out=sample[:, :-1])
            half = self.columns // 2  # the result is symmetric, which spares a quarter of the products
            total[:half], total[half:, half:] = sample[:, :half].T @ sample, sample[:, half:].T @ sample[:, half:]
            total[half:, :half] = total[:half, half:].T
            total *= share
        return result

    def gram(self, cache: GramCache) -> Tensor:
        """Return ``X @ X.T``. Matrices with one origin share ``cache``, so the negatives' part is computed once."""
        keys, sizes = self.numbers, list(map(len, self.blocks))
        # New blocks come first, and their rows hold every product that is not known yet.
        new = max((i + 1 for i, a in enumerate(keys) if any((a, b) not in cache for b in keys[i:])), default=0)
        if new:
            total = self.origin.new_zeros(self.rows, sum(sizes[:new]))
            for _, _, tile in self._tiles(self.rows, _COLUMNS):
                total.addmm_(tile, tile[: total.shape[1]].T)
            for a, stripe in zip(keys, total.split(sizes), strict=True):
                for b, part in zip(keys[:new], stripe.split(sizes[:new], dim=1), strict=True):
                    cache[b, a], cache[a, b] = part.T, part
        return torch.cat([torch.cat([cache[a, b] for b in keys], dim=1) for a in keys])
