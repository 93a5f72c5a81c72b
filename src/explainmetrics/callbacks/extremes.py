"""The most and the least sparse maps of a run, for a figure."""

from typing import Any

import torch.distributed as dist
from numpy.typing import NDArray

from explainmetrics.core.maps import ChannelDim, Maps
from explainmetrics.functional import sparseness
from explainmetrics.plots.curves import plot_extremes

_SHOWN = 4


class Extremes:
    def __init__(self) -> None:
        self._ranked: list[tuple[float, NDArray[Any]]] = []

    def update(self, attributions: Any, mask: Any, channel_dim: ChannelDim) -> None:
        maps = Maps(attributions, mask, channel_dim)
        scores = sparseness(attributions, mask=mask, channel_dim=channel_dim, reduction="none")
        for row in _ends(scores.argsort()[: int(scores.isfinite().sum())].tolist()):
            block = maps.block(slice(row, row + 1))
            image = len(maps.parts) == 1 and len(maps.parts[0].shape) == 2
            values = block.values[0] if image or block.mask is None else block.values[block.mask]
            values = values.reshape(maps.parts[0].shape) if image else values
            self._ranked.append((float(scores[row]), values.numpy(force=True)))
        self._ranked = _ends(sorted(self._ranked, key=lambda pair: pair[0]))

    def figure(self, rank: int, world_size: int) -> Any:
        """Call on every rank. Rank 0 gets the figure, if any map had a score."""
        everyone = [self._ranked] * world_size
        if world_size > 1:
            dist.all_gather_object(everyone, self._ranked)
        ranked = sorted((pair for pairs in everyone for pair in pairs), key=lambda pair: pair[0])
        return plot_extremes(ranked, _SHOWN)[0] if rank == 0 and ranked else None


def _ends(items: list[Any]) -> list[Any]:
    return items[:_SHOWN] + items[_SHOWN:][-_SHOWN:]
