"""Metrics of whether maps point at the right place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from explainmetrics.functional import pointing_game, relevance_mass_accuracy, relevance_rank_accuracy
from explainmetrics.metrics.per_sample import SampleMetric


class _Localisation(SampleMetric):
    _function: Callable[..., Tensor]
    _nan_causes = "an empty region, NaN or inf attributions, or no real feature"
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def update(self, attributions: Any, regions: Any, mask: Any = None) -> None:
        """Add a batch of maps and their true ``regions``, shaped like the maps after channel averaging."""
        self.record(self._function(attributions, regions, mask=mask, **self.options))


class _Ranking(_Localisation):
    _settings = ("channel_dim", "absolute")

    def __init__(self, batch_size: int | None = None, *, absolute: bool = False, **kwargs: Any) -> None:
        super().__init__(batch_size, **kwargs)
        self.absolute = absolute

    @property
    def options(self) -> dict[str, Any]:
        return {**super().options, "absolute": self.absolute}


class PointingGame(_Ranking):
    """How often the maximum lies in the true region; see :func:`~explainmetrics.functional.pointing_game`.

    ``absolute=True`` ranks by magnitude. The other options are those of :class:`SampleMetric`.

    Example:
        >>> PointingGame()([[0.0, 5.0, 1.0], [2.0, 0.0, 1.0]], [[0, 1, 1], [0, 1, 1]])
        tensor(0.5000)
    """

    _function = staticmethod(pointing_game)


class RelevanceMassAccuracy(_Localisation):
    """The magnitude's share in the region; see :func:`~explainmetrics.functional.relevance_mass_accuracy`.

    The options are those of :class:`SampleMetric`.

    Example:
        >>> RelevanceMassAccuracy()([[1.0, -2.0, 1.0]], [[0, 1, 1]])
        tensor(0.7500)
    """

    _function = staticmethod(relevance_mass_accuracy)


class RelevanceRankAccuracy(_Ranking):
    """The top features' share in the region; see :func:`~explainmetrics.functional.relevance_rank_accuracy`.

    ``absolute=True`` ranks by magnitude. The other options are those of :class:`SampleMetric`.

    Example:
        >>> RelevanceRankAccuracy()([[3.0, 2.0, 1.0]], [[0, 1, 1]])
        tensor(0.5000)
    """

    _function = staticmethod(relevance_rank_accuracy)
