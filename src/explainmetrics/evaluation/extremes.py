"""The most and the least sparse maps of a run, each with its input, for a figure."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.core.maps import Maps
from explainmetrics.core.nested import take, tensors_in
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Attributions, ChannelDim, Flags
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional import sparseness
from explainmetrics.plots.maps import ShownMap, plot_extremes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

T = TypeVar("T")

_SHOWN = 4


class Extremes:
    """Keeps only the maps that may end up in the figure."""

    def __init__(self) -> None:
        self._ranked: list[ShownMap] = []

    def update_explained(self, explained: ExplainedBatch) -> None:
        assert explained.counted is not None
        counted = explained.counted.cpu()
        whole = explained.maps, explained.mask, _first_input(explained)
        attributions, masks, inputs = take(whole, counted, len(counted))
        self.update(attributions, masks, explained.channel_dim, inputs)

    def update(
        self, attributions: Attributions, mask: Flags | None, channel_dim: ChannelDim, inputs: Tensor | None = None
    ) -> None:
        """``inputs`` are images and volumes with their channels first, or anything else as it is."""
        maps = Maps(attributions, mask, channel_dim)
        scores = sparseness(attributions, mask=mask, channel_dim=channel_dim, reduction="none")
        for row in _ends(scores.argsort()[: int(scores.isfinite().sum())].tolist()):
            block, positions = maps.block(slice(row, row + 1)), maps.parts[0].shape
            values, shown = block.values[0], None if inputs is None else inputs[row]
            if len(maps.parts) == 1 and len(positions) in (2, 3):
                values = _middle_slice(values.reshape(positions), 2)
            elif block.mask is not None:
                real = block.mask[0]
                values = values[real]
                shown = shown[real.to(shown.device)] if shown is not None and shown.shape == real.shape else shown
            picture = None if shown is None else _array(_middle_slice(shown, 3))
            self._ranked.append(ShownMap(float(scores[row]), _array(values), picture))
        self._ranked = _ends(sorted(self._ranked, key=lambda shown: shown.score))

    def figure(self, runtime: Runtime) -> "Figure | None":
        """Call on every rank. Rank 0 gets the figure, if any map had a score."""
        everyones = [shown for ranked in runtime.gather(self._ranked) for shown in ranked]
        if runtime.rank or not everyones:
            return None
        return plot_extremes(sorted(everyones, key=lambda shown: shown.score), _SHOWN)


def _first_input(explained: ExplainedBatch) -> Tensor | None:
    for role in explained.roles:
        values = tensors_in(explained.batch.inputs)[role.position]
        site = explained.facts.sites[role.position]
        if site.sample_axes != [0] or values.ndim > 5:
            return None
        if values.ndim < 4:
            return values
        smaller_end = 1 if values.shape[1] <= values.shape[-1] else -1  # only a picture hangs on this
        return values.movedim(site.channels or smaller_end, 1)
    return None


def _middle_slice(values: Tensor, ndim: int) -> Tensor:
    """A volume's middle slice, which has ``ndim`` axes."""
    return values.select(-3, values.shape[-3] // 2) if values.ndim > ndim else values


def _array(values: Tensor) -> NDArray[np.generic]:
    return (values.float() if values.is_floating_point() else values).numpy(force=True).copy()


def _ends(items: list[T]) -> list[T]:
    return items[:_SHOWN] + items[_SHOWN:][-_SHOWN:]
