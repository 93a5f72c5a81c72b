"""Running NumPy kernels over cache-sized blocks of rows, on torch's number of threads."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from explainmetrics.core.maps import Maps

Array = NDArray[Any]
# From a block's (b, n) values, and its regions if there are any, to some statistics per row.
Kernel = Callable[[Array, Any], tuple[Array, ...]]

_BLOCK = 2**17  # elements
_FEW_CHANNELS = 4  # so few are added accurately in float32


def row_statistics(kernel: Kernel, maps: Maps, batch_size: int | None, *, signed: bool = False) -> list[Array]:
    """The kernel's statistics for all rows, followed by each row's number of real features.

    Magnitudes come with 0 as padding, and the kernel may overwrite them. Signed values are read-only, and
    come with -inf as padding; a row that is not finite is all NaN.
    """
    sources = [part.values.detach() for part in maps.parts]
    arrays = [x.numpy(force=True) if x.dtype == maps.dtype else x for x in sources]
    mask, regions = (None if flags is None else flags.numpy() for flags in (maps.mask, maps.regions))
    blocks = list(maps.slices(batch_size, _BLOCK))
    pending = enumerate(blocks)
    results: list[tuple[Array, ...]] = [()] * len(blocks)

    def work() -> None:
        with np.errstate(all="ignore"):
            for number, rows in pending:
                parts = [x[rows] if isinstance(x, np.ndarray) else x[rows].to(maps.dtype).numpy() for x in arrays]
                values, real = _pixels(parts, signed), None if mask is None else mask[rows]
                if signed:
                    values = _ranked(values, real)
                elif real is not None:
                    np.copyto(values, 0, where=~real)
                inside = None if regions is None else regions[rows] if real is None else regions[rows] & real
                results[number] = kernel(values, inside) + (() if real is None else (count(real),))

    helpers = min(torch.get_num_threads(), len(blocks), maps.size * maps.elements // _BLOCK) - 1
    if helpers < 1:
        work()
    else:
        with ThreadPoolExecutor(helpers) as pool:  # one per call: a lasting pool's threads do not survive a fork
            futures = [pool.submit(work) for _ in range(helpers)]
            work()
            for future in futures:
                future.result()
    statistics = [np.concatenate(column) for column in zip(*results, strict=True)]
    return statistics if mask is not None else [*statistics, np.array(sum(maps.widths))]


def count(flags: Array) -> Array:
    """The true entries in each row."""
    if flags.shape[1] < 2048:
        return np.asarray(np.count_nonzero(flags, axis=1))
    return np.array([np.count_nonzero(row) for row in flags])  # vectorised only without an axis


def _pixels(parts: list[Array], signed: bool) -> Array:
    """``(b, n)`` values, proportional to the channel means."""
    sums: list[Array] = []
    for x in parts:
        channels, shape = x.shape[1], (len(x), math.prod(x.shape[2:]))
        if not signed:
            x = np.abs(x, order="C" if channels == 1 else "K")
        if channels == 1:
            total = x
        elif 1 < channels <= _FEW_CHANNELS:
            total = np.add(x[:, 0], x[:, 1], order="C")
            for channel in range(2, channels):
                total += x[:, channel]
        else:  # a fixed layout fixes the order of summation
            total = x.astype(np.float64, order="C").sum(1)
        sums.append(total.reshape(shape))
    if len(sums) == 1:
        return sums[0]
    # Whole multiples give the means' proportions without rounding tiny values away.
    counts = [max(1, x.shape[1]) for x in parts]
    return np.concatenate([x * (math.lcm(*counts) // n) for x, n in zip(sums, counts, strict=True)], axis=1)


def _ranked(values: Array, real: Array | None) -> Array:
    finite = np.isfinite(np.einsum("ij->i", values if real is None else np.where(real, values, 0)))
    values = values if real is None else np.where(real, values, -np.inf)
    return values if finite.all() else np.where(finite[:, None], values, np.nan)
