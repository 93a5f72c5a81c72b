"""A NumPy kernel for the Gini index. NumPy's vectorised sort makes it several times faster than torch on a CPU.

This is the only formula with a second kernel, because Quantus would otherwise be faster. Nothing is rescaled here, so a
row can overflow; it is then flagged for the torch kernel. Sums use ``einsum`` and ``sum``, never BLAS, whose summation
order varies with the number of threads and rows.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from explainmetrics.data.maps import Maps

FloatArray = NDArray[np.floating]

_BLOCK = 2**17  # elements that one thread takes at a time, few enough to stay in its CPU cache
_FEW_CHANNELS = 4  # up to this many channels can be summed accurately in float32
_COLUMNS = 2**16  # columns converted to float64 at a time
_RANKS = np.arange(1, _COLUMNS + 1, dtype=np.float64)


def gini_on_cpu(maps: Maps, batch_size: int | None) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the ``(B,)`` Gini indices, and a ``(B,)`` mask of the valid ones: those whose sums were finite."""
    sources = [part.values.detach() for part in maps.parts]
    arrays = [x.numpy(force=True) if x.dtype == maps.dtype else x for x in sources]
    mask = None if maps.mask is None else maps.mask.numpy()
    total, ranked_sum = np.empty((2, maps.size))

    def sum_block(rows: slice) -> None:
        parts = [x[rows] if isinstance(x, np.ndarray) else x[rows].to(maps.dtype).numpy() for x in arrays]
        values = _magnitudes(parts)
        if mask is not None:
            np.copyto(values, 0, where=~mask[rows])
        values.sort()
        total[rows], ranked_sum[rows] = _sum_and_ranked_sum(values)

    _on_threads(sum_block, list(maps.slices(batch_size, _BLOCK)), maps.size * maps.elements // _BLOCK)
    width = sum(maps.widths)
    num_real = width if mask is None else np.count_nonzero(mask, axis=1)
    with np.errstate(all="ignore"):
        # Padding sorts to the front, which shifts the real features' ranks.
        scores = (2 * (ranked_sum / total - width) + num_real - 1) / num_real
    scores[(scores < 1e-11) | (total == 0)] = 0  # a uniform map, up to rounding error
    return np.where(num_real > 0, scores, np.nan), np.isfinite(ranked_sum)


def _on_threads(function: Callable[[slice], None], blocks: list[slice], max_threads: int) -> None:
    """Call ``function`` on each block, using torch's number of threads but at most ``max_threads``."""
    pending = iter(blocks)

    def work() -> None:
        with np.errstate(all="ignore"):
            for rows in pending:
                function(rows)

    extra_threads = min(torch.get_num_threads(), len(blocks), max_threads) - 1
    if extra_threads < 1:
        work()
        return
    with ThreadPoolExecutor(extra_threads) as pool:  # one per call: a persistent pool would not survive a fork
        futures = [pool.submit(work) for _ in range(extra_threads)]
        work()
        for future in futures:
            future.result()


def _magnitudes(parts: list[FloatArray]) -> FloatArray:
    """Return a new ``(b, n)`` array that is proportional to the channel means of the magnitudes."""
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
    # Multiplying by integers gives the same proportions as dividing by the channel counts, without underflow.
    counts = [max(1, part.shape[1]) for part in parts]
    return np.concatenate([x * (math.lcm(*counts) // n) for x, n in zip(sums, counts, strict=True)], axis=1)


def _sum_and_ranked_sum(ordered: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each row's ``sum(x_i)`` and ``sum(i * x_i)``, with i starting at 1."""
    total, ranked = np.zeros((2, len(ordered)))
    for start in range(0, ordered.shape[1], _COLUMNS):
        piece = ordered[:, start : start + _COLUMNS].astype(np.float64, copy=False)
        mass = np.einsum("ij->i", piece)
        total += mass
        ranked += np.einsum("ij,j->i", piece, _RANKS[: piece.shape[1]]) + start * mass
    return total, ranked
