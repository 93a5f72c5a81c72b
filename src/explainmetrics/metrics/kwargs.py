"""The keyword arguments that metrics pass on to their base classes, so that editors and type checkers see them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from typing_extensions import TypedDict

from explainmetrics.core.types import ChannelDim, FeatureNames, Forward, Layer, NanStrategy, Reduction
from explainmetrics.functional.faithfulness import Steps
from explainmetrics.model.task import Activation, TaskOption
from explainmetrics.perturbation.baselines import Baseline
from explainmetrics.perturbation.units import Segments


class MetricKwargs(TypedDict, total=False):
    """The keyword arguments of ``torchmetrics.Metric``."""

    compute_on_cpu: bool
    compute_with_cache: bool
    dist_sync_fn: Callable[..., list[Tensor]] | None
    dist_sync_on_step: bool
    distributed_available_fn: Callable[[], bool] | None
    process_group: Any
    sync_on_compute: bool


class _ScoreKwargs(MetricKwargs, total=False):
    """The keyword arguments of every metric with a score per sample."""

    batch_size: int | None
    reduction: Reduction
    nan_strategy: NanStrategy


class SampleMetricKwargs(_ScoreKwargs, total=False):
    """The keyword arguments of ``SampleMetric``."""

    channel_dim: ChannelDim


class RankingMetricKwargs(SampleMetricKwargs, total=False):
    """The keyword arguments of ``RankingMetric``."""

    absolute: bool


class EditEffectKwargs(_ScoreKwargs, total=False):
    """The keyword arguments of ``EditEffect``, which reads no attributions."""

    forward: Forward | None
    task: TaskOption
    seed: int | None


class ModelMetricKwargs(EditEffectKwargs, SampleMetricKwargs, total=False):
    """The keyword arguments of ``ModelMetric``."""

    features: FeatureNames | None


class ExplainerMetricKwargs(ModelMetricKwargs, total=False):
    """The keyword arguments of ``ExplainerMetric``."""

    layer: Layer | None
    attribute_kwargs: Mapping[str, Any] | None


class RawOutputMetricKwargs(ModelMetricKwargs, total=False):
    """The keyword arguments of the removal metrics that set their own default for ``activation``."""

    baseline: Baseline
    segments: Segments


class RemovalMetricKwargs(RawOutputMetricKwargs, total=False):
    """The keyword arguments of ``RemovalMetric``."""

    activation: Activation


class SteppedMetricKwargs(RemovalMetricKwargs, total=False):
    """The keyword arguments of ``SteppedMetric``."""

    steps: Steps


class SampledMetricKwargs(RemovalMetricKwargs, total=False):
    """The keyword arguments of the metrics that remove random subsets."""

    num_draws: int
    share: float
