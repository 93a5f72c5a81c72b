"""The formulas once more in NumPy, whose vectorised sort and light calls make them several times faster on CPU.

Nothing is rescaled here. A row that overflows comes out NaN, and the torch formula then scores it.
Sums use ``einsum`` and ``sum``, never BLAS, whose order varies with the threads and the number of rows.
"""

from typing import Any

import numpy as np

from explainmetrics.core.maps import Maps
from explainmetrics.functional._cpu_blocks import Array, count, row_statistics

_COLUMNS = 2**16  # widened to float64 at once
_RANKS = np.arange(1, _COLUMNS + 1, dtype=np.float64)


def gini(maps: Maps, batch_size: int | None, signed: bool) -> Any:
    def kernel(values: Array, _: None) -> tuple[Array, ...]:
        values.sort()
        total: Any = 0
        ranked: Any = 0
        for start in range(0, values.shape[1], _COLUMNS):
            piece = values[:, start : start + _COLUMNS].astype(np.float64, copy=False)
            mass, moment = np.einsum("ij->i", piece), np.einsum("ij,j->i", piece, _RANKS[: piece.shape[1]])
            total, ranked = (total + mass, ranked + moment + start * mass) if start else (mass, moment)
        return total, ranked

    total, ranked, real = row_statistics(kernel, maps, batch_size)
    # Padding sorts to the front, which shifts the real features' ranks.
    scores = (2 * (ranked / total - sum(maps.widths)) + real - 1) / real
    scores[(scores < 1e-11) | (total == 0)] = 0  # a uniform map, but for rounding
    return np.where(np.isfinite(ranked) & (real > 0), scores, np.nan)


def entropy(maps: Maps, batch_size: int | None, signed: bool) -> Any:
    def kernel(values: Array, _: None) -> tuple[Array, ...]:
        total = values.sum(1)
        values /= total[:, None]
        terms = values + np.finfo(values.dtype).tiny  # so that a share of 0 adds 0
        return total, np.multiply(np.log(terms, out=terms), values, out=terms).sum(1)

    total, negative, real = row_statistics(kernel, maps, batch_size)
    return np.where(np.isfinite(total) & (real > 0), np.where(total > 0, np.abs(negative), np.log(real)), np.nan)


def mass(maps: Maps, batch_size: int | None, signed: bool) -> Any:
    def kernel(values: Array, regions: Array) -> tuple[Array, ...]:
        return values.sum(1), np.multiply(values, regions, out=values).sum(1), count(regions)

    total, inside, size, real = row_statistics(kernel, maps, batch_size)
    return np.where(np.isfinite(total) & (size > 0), np.where(total > 0, inside / total, size / real), np.nan)


def pointing(maps: Maps, batch_size: int | None, signed: bool) -> Any:
    def kernel(values: Array, regions: Array) -> tuple[Array, ...]:
        peak = values.max(1)
        tied = values == peak[:, None]
        return peak, count(tied), count(tied & regions), count(regions)

    peak, tied, hits, size, real = row_statistics(kernel, maps, batch_size, signed=signed)
    # Among magnitudes, padding is 0 and ties with a real 0.
    return np.where(np.isfinite(peak) & (size > 0), hits / np.minimum(tied, real), np.nan)


def rank(maps: Maps, batch_size: int | None, signed: bool) -> Any:
    def kernel(values: Array, regions: Array) -> tuple[Array, ...]:
        size, ordered = count(regions), np.sort(values)
        last = ordered[np.arange(len(values)), -size, None]
        above, tied = values > last, values == last
        return ordered[:, -1].copy(), size, count(above), count(above & regions), count(tied), count(tied & regions)

    peak, size, above, hits, tied, tied_hits, real = row_statistics(kernel, maps, batch_size, signed=signed)
    expected = hits + (size - above) * tied_hits / np.minimum(tied, real - above)
    return np.where(np.isfinite(peak), expected / size, np.nan)
