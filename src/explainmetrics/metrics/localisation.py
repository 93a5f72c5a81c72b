"""Metrics of whether attribution maps point at the ground-truth region."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Attributions, Flags
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional import (
    pointing_game,
    region_auroc,
    region_average_precision,
    relevance_mass_accuracy,
    relevance_rank_accuracy,
)
from explainmetrics.functional.localisation import check_tolerance
from explainmetrics.metrics.kwargs import RankingMetricKwargs, SampleMetricKwargs
from explainmetrics.metrics.sample_metric import SampleMetric


class RegionMetric(SampleMetric):
    """Base class for metrics that compare maps with their ground-truth regions, ``explained.regions``."""

    nan_causes = "an empty region, NaN or inf attributions, or no real feature"
    _function: Callable[..., Tensor]
    higher_is_better = compares_across_models = tested_against_chance = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    @takes_options_of(SampleMetric.__init__)
    def __init__(self, **kwargs: Unpack[SampleMetricKwargs]) -> None:
        super().__init__(**kwargs)

    def score(self, explained: ExplainedBatch) -> Tensor:
        if explained.bound is not None and _regions_are_on_inputs(explained):
            explained = explained.on_inputs(signed=self.reads_sign)
        return self._function(explained.maps, explained.regions, **self._keywords(explained))

    def update(self, attributions: Attributions, regions: Flags, mask: Flags | None = None) -> None:  # type: ignore[override]
        """Add a batch of ``(B, ...)`` maps and their true ``regions``. ``mask`` is false at padding.

        Regions are 0/1 masks shaped like the maps without their channels, or ``(x1, y1, x2, y2)`` boxes in pixels, of
        shape ``(B, 4)`` or ``(B, K, 4)``.
        """
        batch = Batch(None, (), regions=regions)
        self._add(ExplainedBatch.of(attributions, batch, mask=mask, channel_dim=self.options["channel_dim"]))


def _regions_are_on_inputs(explained: ExplainedBatch) -> bool:
    """Return whether the regions mark positions in the input, as opposed to positions in the explained layer."""
    regions = explained.regions
    if not isinstance(regions, Tensor) or len(explained.roles) != 1:
        return False
    model_input = tensors_in(explained.batch.inputs)[explained.roles[0].position]
    return Counter(length for length in regions.shape[1:] if length > 1) <= Counter(model_input.shape[1:])


class RankingMetric(RegionMetric):
    """Base class for region metrics that depend only on the order of a map's values."""

    _settings: tuple[str, ...] = ("channel_dim", "absolute")

    @takes_options_of(RegionMetric.__init__)
    def __init__(self, *, absolute: bool = False, **kwargs: Unpack[SampleMetricKwargs]) -> None:
        super().__init__(**kwargs)
        self.absolute = absolute

    @property
    def reads_sign(self) -> bool:
        return not self.absolute

    def _keywords(self, explained: ExplainedBatch) -> dict[str, Any]:
        return {**super()._keywords(explained), "absolute": self.absolute}


class PointingGame(RankingMetric):
    """How often a map's maximum lies in the true region (Zhang et al., 2018).

    A sample scores 1 or 0. With tied maxima, it scores the fraction of them that lie inside.
    Maps are ``(B, ...)``, and regions are masks of their positions, or boxes.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        tolerance: A maximum within this distance of the region is a hit too. The paper allows 15 pixels.
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> PointingGame()([[0.0, 5.0, 1.0], [2.0, 0.0, 1.0]], [[0, 1, 1], [0, 1, 1]])
        tensor(0.5000)
    """

    asks = "How often does the map's peak lie in the marked region?"
    _function = staticmethod(pointing_game)
    _settings = (*RankingMetric._settings, "tolerance")

    @takes_options_of(RankingMetric.__init__)
    def __init__(self, *, tolerance: float = 0, **kwargs: Unpack[RankingMetricKwargs]) -> None:
        super().__init__(**kwargs)
        self.tolerance = float(check_tolerance(tolerance))

    def _keywords(self, explained: ExplainedBatch) -> dict[str, Any]:
        return {**super()._keywords(explained), "tolerance": self.tolerance}


class RelevanceMassAccuracy(RegionMetric):
    """The fraction of a map's magnitude that lies in the true region (Arras et al., 2022).

    It is ``sum(|x| in the region) / sum(|x|)``.
    Maps are ``(B, ...)``, and regions are masks of their positions, or boxes.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RelevanceMassAccuracy()([[1.0, -2.0, 1.0]], [[0, 1, 1]])
        tensor(0.7500)
    """

    asks = "What share of the map lies in the marked region?"
    is_differentiable = True
    _function = staticmethod(relevance_mass_accuracy)

    @property
    def reads_sign(self) -> bool:
        return False


class RelevanceRankAccuracy(RankingMetric):
    """The fraction of a map's top K features that lie in the true region of size K (Arras et al., 2022).

    Ties count by their expected value. Maps are ``(B, ...)``, and regions are masks of their positions, or boxes.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RelevanceRankAccuracy()([[3.0, 2.0, 1.0]], [[0, 1, 1]])
        tensor(0.5000)
    """

    asks = "What share of the map's strongest features lie in the marked region?"
    _function = staticmethod(relevance_rank_accuracy)


class RegionAUROC(RankingMetric):
    """The area under the ROC curve of a map as a detector of its true region (Fawcett, 2006).

    It is the probability that a feature inside outranks one outside. A tie counts half, so a constant map scores 0.5.
    Maps are ``(B, ...)``. A region that is empty or holds every feature scores NaN.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RegionAUROC()([[3.0, 2.0, 1.0]], [[0, 1, 1]])
        tensor(0.)
    """

    asks = "How often does a feature inside the marked region outrank one outside it?"
    _function = staticmethod(region_auroc)


class RegionAveragePrecision(RankingMetric):
    """The area under the precision-recall curve of a map as a detector of its region (Manning et al., 2008).

    It is ``sum((R[k] - R[k - 1]) * P[k])`` over the map's distinct values, as in scikit-learn, so a constant map scores
    the fraction of the features that are in the region. Maps are ``(B, ...)``.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        absolute: Rank features by magnitude, not by signed value.
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> RegionAveragePrecision()([[3.0, 2.0, 1.0]], [[0, 1, 1]])
        tensor(0.5833)
    """

    asks = "How much of the marked region does the map find before it strays outside?"
    _function = staticmethod(region_average_precision)
