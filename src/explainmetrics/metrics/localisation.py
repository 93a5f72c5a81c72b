"""Metrics of whether maps point at the right place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from explainmetrics.core.types import Attributions, Flags
from explainmetrics.functional import pointing_game, relevance_mass_accuracy, relevance_rank_accuracy
from explainmetrics.metrics.per_sample import SampleMetric


class _Localisation(SampleMetric):
    _nan_causes = "an empty region, NaN or inf attributions, or no real feature"
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0


class _Ranking(_Localisation):
    _function: Callable[..., Tensor]
    _settings = ("channel_dim", "absolute")

    def __init__(self, batch_size: int | None = None, *, absolute: bool = False, **kwargs: Any) -> None:
        super().__init__(batch_size, **kwargs)
        self.absolute = absolute

    @property
    def reads_sign(self) -> bool:
        return not self.absolute

    def update(self, attributions: Attributions, regions: Flags, mask: Flags | None = None) -> None:
        """Add a batch of maps and their true ``regions``. ``mask`` is true at real features."""
        self.record(self._function(attributions, regions, mask=mask, absolute=self.absolute, **self.options))


class PointingGame(_Ranking):
    """How often a map's maximum lies in the true region (Zhang et al., 2018).

    A sample scores 1 or 0, and with tied maxima the share of them that lie inside.
    Maps are ``(B, ...)``, and regions have their shape after channel averaging.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        batch_size: The most rows scored at once.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> PointingGame()([[0.0, 5.0, 1.0], [2.0, 0.0, 1.0]], [[0, 1, 1], [0, 1, 1]])
        tensor(0.5000)
    """

    _function = staticmethod(pointing_game)


class RelevanceMassAccuracy(_Localisation):
    """The share of a map's magnitude that lies in the true region (Arras et al., 2022).

    It is ``sum(|x| in the region) / sum(|x|)``.
    Maps are ``(B, ...)``, and regions have their shape after channel averaging.

    Args:
        batch_size: The most rows scored at once.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RelevanceMassAccuracy()([[1.0, -2.0, 1.0]], [[0, 1, 1]])
        tensor(0.7500)
    """

    @property
    def reads_sign(self) -> bool:
        return False

    def update(self, attributions: Attributions, regions: Flags, mask: Flags | None = None) -> None:
        """Add a batch of maps and their true ``regions``. ``mask`` is true at real features."""
        self.record(relevance_mass_accuracy(attributions, regions, mask=mask, **self.options))


class RelevanceRankAccuracy(_Ranking):
    """The share of a map's top K features that lie in the true region of size K (Arras et al., 2022).

    Ties count by their expected value. Maps are ``(B, ...)``, and regions have their shape after channel averaging.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        batch_size: The most rows scored at once.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` to find it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RelevanceRankAccuracy()([[3.0, 2.0, 1.0]], [[0, 1, 1]])
        tensor(0.5000)
    """

    _function = staticmethod(relevance_rank_accuracy)
