"""The Gini index once more in NumPy, whose vectorised sort makes it several times faster on a CPU.

It is the one formula with a second kernel, because Quantus's would otherwise beat ours. Nothing is rescaled here, so
a row can overflow; it is then marked for the torch formula. Sums use ``einsum`` and ``sum``, never BLAS, whose order
varies with the threads and the number of rows.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from explainmetrics.data.maps import Maps

FloatArray = NDArray[np.floating]

_BLOCK = 2**17  # elements that one thread takes at a time, which stay in its cache
_FEW_CHANNELS = 4  # so few are added accurately in float32
_COLUMNS = 2**16  # widened to float64 at once
_RANKS = np.arange(1, _COLUMNS + 1, dtype=np.float64)


def gini_on_cpu(maps: Maps, batch_size: int | None) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each row's score, and whether its sums were finite. Where they were not, the score means nothing."""
    sources = [part.values.detach() for part in maps.parts]
    arrays = [x.numpy(force=True) if x.dtype == maps.dtype else x for x in sources]
    mask = None if maps.mask is None else maps.mask.numpy()
    total, ranked = np.empty((2, maps.size))

    def sum_block(rows: slice) -> None:
        parts = [x[rows] if isinstance(x, np.ndarray) else x[rows].to(maps.dtype).numpy() for x in arrays]
        values = _magnitudes(parts)
        if mask is not None:
            np.copyto(values, 0, where=~mask[rows])
        values.sort()
        total[rows], ranked[rows] = _sum_and_ranked_sum(values)

    _on_threads(sum_block, list(maps.slices(batch_size, _BLOCK)), maps.size * maps.elements // _BLOCK)
    width = sum(maps.widths)
    real = width if mask is None else np.count_nonzero(mask, axis=1)
    with np.errstate(all="ignore"):
        # Padding sorts to the front, which shifts the real features' ranks.
        scores = (2 * (ranked / total - width) + real - 1) / real
    scores[(scores < 1e-11) | (total == 0)] = 0  # a uniform map, but for rounding
    return np.where(real > 0, scores, np.nan), np.isfinite(ranked)


def _on_threads(function: Callable[[slice], None], blocks: list[slice], worth_it: int) -> None:
    """Work through the blocks on torch's number of threads, or on ``worth_it`` if that is fewer."""
    pending = iter(blocks)

    def work() -> None:
        with np.errstate(all="ignore"):
            for rows in pending:
                function(rows)

    helpers = min(torch.get_num_threads(), len(blocks), worth_it) - 1
    if helpers < 1:
        work()
        return
    with ThreadPoolExecutor(helpers) as pool:  # one per call: a lasting pool's threads do not survive a fork
        futures = [pool.submit(work) for _ in range(helpers)]
        work()
        for future in futures:
            future.result()


def _magnitudes(parts: list[FloatArray]) -> FloatArray:
    """New ``(b, n)`` values, proportional to the channel means of the magnitudes."""
    sums: list[FloatArray] = []
    for part in parts:
        channels = part.shape[1]
        values = np.abs(part, order="C" if channels == 1 else "K")
        if channels == 1:
            total = values
        elif 1 < channels <= _FEW_CHANNELS:
            total = np.add(values[:, 0], values[:, 1], order="C")
            for channel in range(2, channels):
                total += values[:, channel]
        else:  # a fixed layout fixes the order of summation
            total = values.astype(np.float64, order="C").sum(1)
        sums.append(total.reshape(len(part), math.prod(part.shape[2:])))
    if len(sums) == 1:
        return sums[0]
    # Whole multiples give the means' proportions without rounding tiny values away.
    counts = [max(1, part.shape[1]) for part in parts]
    return np.concatenate([x * (math.lcm(*counts) // n) for x, n in zip(sums, counts, strict=True)], axis=1)


def _sum_and_ranked_sum(ordered: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each row's ``sum(x_i)`` and ``sum(i * x_i)``, for i from 1."""
    total, ranked = np.zeros((2, len(ordered)))
    for start in range(0, ordered.shape[1], _COLUMNS):
        piece = ordered[:, start : start + _COLUMNS].astype(np.float64, copy=False)
        mass = np.einsum("ij->i", piece)
        total += mass
        ranked += np.einsum("ij,j->i", piece, _RANKS[: piece.shape[1]]) + start * mass
    return total, ranked
