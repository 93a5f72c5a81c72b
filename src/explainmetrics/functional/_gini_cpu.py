"""The Gini index on CPU: NumPy's vectorised sort over cache-sized blocks of rows, on several threads."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from explainmetrics.functional._maps import Maps

_BLOCK = 2**17  # elements in a block of rows
_COLUMNS = 2**16  # columns widened to float64 at once
_RANKS = np.arange(1, _COLUMNS + 1, dtype=np.float64)
_FEW_CHANNELS = 4  # so few are added accurately in float32


def gini_cpu(maps: Maps, batch_size: int | None) -> NDArray[np.float64]:
    """A score per sample. Values are not rescaled, so a row that overflows is NaN like an invalid one."""
    blocks = list(maps.slices(batch_size, _BLOCK))
    threads = min(torch.get_num_threads(), maps.size * maps.elements // _BLOCK)
    if threads < 2:
        return np.concatenate([_score(maps, rows) for rows in blocks])
    with ThreadPoolExecutor(threads) as pool:  # one per call: a lasting pool's threads do not survive a fork
        return np.concatenate(list(pool.map(partial(_score, maps), blocks)))


def _score(maps: Maps, rows: slice) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        values = _magnitudes(maps, rows)
        size, width = values.shape
        count: Any = width
        if maps.mask is not None:
            mask = maps.mask[rows].numpy()
            np.copyto(values, 0, where=~mask)  # sorts to the front, and shifts the real features' ranks
            count = mask.sum(1)
        values.sort()
        total, ranked = np.zeros(size), np.zeros(size)
        for start in range(0, width, _COLUMNS):
            # einsum, not BLAS, whose order of summation varies with threads and rows.
            piece = values[:, start : start + _COLUMNS].astype(np.float64, copy=False)
            mass = np.einsum("ij->i", piece)
            total += mass
            ranked += np.einsum("ij,j->i", piece, _RANKS[: piece.shape[1]]) + start * mass
        scores = (2 * (ranked / total - (width - count)) - count - 1) / count
        smallest = values[:, 0] if maps.mask is None else values[np.arange(size), -count]
        scores = np.where(smallest == values[:, -1], 0.0, np.maximum(scores, 0))
        return np.where(np.isfinite(ranked) & (count > 0), scores, np.nan)


def _magnitudes(maps: Maps, rows: slice) -> NDArray[Any]:
    """A new ``(b, n)`` array, proportional to the channel means of the magnitudes."""
    sums: list[NDArray[Any]] = []
    for part, width in zip(maps.parts, maps.widths, strict=True):
        x = part.values[rows].to(maps.dtype).numpy(force=True)
        channels = x.shape[1]
        if channels == 1:
            total = np.abs(x, order="C")
        elif 1 < channels <= _FEW_CHANNELS:
            x = np.abs(x)
            total = np.add(x[:, 0], x[:, 1], order="C")
            for channel in range(2, channels):
                total += x[:, channel]
        else:
            total = np.abs(x, dtype=np.float64, order="C").sum(1)
        sums.append(total.reshape(len(x), width))
    if len(sums) == 1:
        return sums[0]
    # Whole multiples give the means' proportions without rounding tiny values away.
    counts = [max(1, part.values.shape[1]) for part in maps.parts]
    return np.concatenate([x * (math.lcm(*counts) // n) for x, n in zip(sums, counts, strict=True)], axis=1)
