"""The most and the least sparse maps of a run, for a figure."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from explainmetrics.core.maps import Maps
from explainmetrics.core.runtime import gather_objects
from explainmetrics.core.types import Attributions, ChannelDim, Flags
from explainmetrics.functional import sparseness
from explainmetrics.plots.curves import plot_extremes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")

_SHOWN = 4


class Extremes:
    def __init__(self) -> None:
        self._ranked: list[tuple[float, NDArray[np.floating]]] = []

    def update(self, attributions: Attributions, mask: Flags | None, channel_dim: ChannelDim) -> None:
        maps = Maps(attributions, mask, channel_dim)
        scores = sparseness(attributions, mask=mask, channel_dim=channel_dim, reduction="none")
        for row in _ends(scores.argsort()[: int(scores.isfinite().sum())].tolist()):
            block = maps.block(slice(row, row + 1))
            image = len(maps.parts) == 1 and len(maps.parts[0].shape) == 2
            values = block.values[0] if image or block.mask is None else block.values[block.mask]
            values = values.reshape(maps.parts[0].shape) if image else values
            self._ranked.append((float(scores[row]), values.numpy(force=True)))
        self._ranked = _ends(sorted(self._ranked, key=lambda pair: pair[0]))

    def figure(self, rank: int, world_size: int) -> "Figure | None":
        """Call on every rank. Rank 0 gets the figure, if any map had a score."""
        everyone = gather_objects(self._ranked, world_size)
        ranked = sorted((pair for pairs in everyone for pair in pairs), key=lambda pair: pair[0])
        return plot_extremes(ranked, _SHOWN)[0] if rank == 0 and ranked else None


def _ends(items: list[T]) -> list[T]:
    return items[:_SHOWN] + items[_SHOWN:][-_SHOWN:]
