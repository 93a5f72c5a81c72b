"""Metrics of how faithful maps are to the model. Each takes ``(B, ...)`` attributions and the inputs they explain."""

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_repeats
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Model
from explainmetrics.functional.faithfulness import (
    ERASER_SHARES,
    Steps,
    area_between_orders,
    check_draws,
    correlation_with_changes,
    correlation_with_single_drops,
    has_risen,
    mean_drop,
    relative_drop,
    relative_gain,
    unexplained_changes,
)
from explainmetrics.metrics.kwargs import RawOutputMetricKwargs, RemovalMetricKwargs, SampledMetricKwargs
from explainmetrics.metrics.removal import CurveMetric, RemovalMetric, SteppedMetric
from explainmetrics.model.task import Activation
from explainmetrics.perturbation.experiment import Experiment


class Deletion(CurveMetric):
    """The area under the target's probability as features are removed (Petsiuk et al., 2018). Lower is better.

    At the fraction s, the ``floor(n * s)`` features with the highest attributions are replaced by the baseline. The
    area is computed by the trapezoid rule, with the x range scaled to 1.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> metric = Deletion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(1.5000), tensor([4., 1., 0.]))
    """

    asks = "How much confidence is left while the features that the map ranks highest are removed?"
    _insert = False
    higher_is_better = False


class Insertion(CurveMetric):
    """The area under the target's probability as features are restored (Petsiuk et al., 2018). Higher is better.

    At the fraction s, all but the ``floor(n * s)`` features with the highest attributions are replaced by the baseline.
    The area is computed by the trapezoid rule, with the x range scaled to 1.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> metric = Insertion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(2.5000), tensor([0., 3., 4.]))
    """

    asks = "How quickly does confidence return while the features that the map ranks highest are put back?"
    _insert = True
    higher_is_better = True


class RelevanceGain(SteppedMetric):
    """How much better it is to remove the weakest features first (Blücher et al., 2024). Higher is better.

    It is the area under the target's probability as the lowest attributions are removed, minus that for the highest.
    A random map scores 0 in expectation, whatever the model and the baseline.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> RelevanceGain(lambda x: x.sum(1), steps=2, activation=None)(inputs, inputs)
        tensor(1.)
    """

    asks = "How much more does it harm the answer to remove the map's strongest features than its weakest?"
    higher_is_better = True

    def measure(self, experiment: Experiment) -> Tensor:
        return area_between_orders(experiment, self.steps)


class _Eraser(SteppedMetric):
    """Base class for the ERASER metrics, whose ``steps`` default to that benchmark's fractions."""

    @takes_options_of(RemovalMetric.__init__)
    def __init__(
        self, model: Model | None = None, *, steps: Steps = ERASER_SHARES, **kwargs: Unpack[RemovalMetricKwargs]
    ) -> None:
        super().__init__(model, steps=steps, **kwargs)


class Comprehensiveness(_Eraser):
    """The drop in probability when the top features are removed (DeYoung et al., 2020). Higher is better.

    It is the mean of ``p(x) - p(x without its top k)``, where k is 1, 5, 10, 20 and 50% of the features.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        steps: The fractions of the features to average over. Each covers at least one feature.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> Comprehensiveness(lambda x: x.sum(1), activation=None)(inputs, inputs)
        tensor(3.)
    """

    asks = "How much confidence is lost without the map's strongest features?"
    higher_is_better = True

    def measure(self, experiment: Experiment) -> Tensor:
        return mean_drop(experiment, self.steps, keep_top=False)


class Sufficiency(_Eraser):
    """The drop in probability when only the top features are kept (DeYoung et al., 2020). Lower is better.

    It is the mean of ``p(x) - p(only its top k)``, where k is 1, 5, 10, 20 and 50% of the features.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        steps: The fractions of the features to average over. Each covers at least one feature.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> Sufficiency(lambda x: x.sum(1), activation=None)(inputs, inputs)
        tensor(1.)
    """

    asks = "How much confidence is lost with nothing but the map's strongest features?"
    higher_is_better = False

    def measure(self, experiment: Experiment) -> Tensor:
        return mean_drop(experiment, self.steps, keep_top=True)


class _Sampled(RemovalMetric):
    """Base class for metrics that apply random perturbations."""

    _settings = (*RemovalMetric._settings, "num_draws", "share")
    compares_across_models = True

    @takes_options_of(RemovalMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        *,
        num_draws: int = 30,
        share: float = 0.2,
        activation: Activation = None,
        **kwargs: Unpack[RawOutputMetricKwargs],
    ) -> None:
        super().__init__(model, activation=activation, **kwargs)
        check_draws(num_draws, share)
        self.num_draws, self.share = num_draws, share


class FaithfulnessCorrelation(_Sampled):
    """How well summed attributions track the effect of removing features (Bhatt et al., 2020). Higher is better.

    Over random subsets S, it is Pearson's correlation of the sum of the attributions on S with ``f(x) - f(x without
    S)``, where f is the target's raw output. It is 0 if either does not vary.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        num_draws: The number of random perturbations, each of which takes a forward pass.
        share: The fraction of the features that each perturbation removes.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> FaithfulnessCorrelation(lambda x: x.sum(1))(inputs, inputs)
        tensor(1.)
    """

    asks = "Does the answer fall further when the features that are removed have more of the map?"
    higher_is_better = True
    plot_lower_bound, plot_upper_bound = -1.0, 1.0

    def measure(self, experiment: Experiment) -> Tensor:
        return correlation_with_changes(experiment, self.num_draws, self.share)


class Infidelity(_Sampled):
    """How badly attributions predict random changes of the output (Yeh et al., 2019). Lower is better.

    For each draw, d is the drop in the target's raw output when a random subset is removed, and s is the sum of its
    attributions. The score is ``mean((b * s - d)**2) / mean(d**2)`` at the best scale ``b >= 0``, from 0 to 1.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        num_draws: The number of random perturbations, each of which takes a forward pass.
        share: The fraction of the features that each perturbation removes.
        noise: For attributions that are gradients: subtract uniform noise I up to this size, with ``s = sum(I * a)``.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> Infidelity(lambda x: x.sum(1))(-inputs, inputs)
        tensor(1.)
    """

    asks = "How far off is the map in predicting what a random change of the input does?"
    _settings = (*_Sampled._settings, "noise")
    higher_is_better = False
    plot_lower_bound, plot_upper_bound = 0.0, 1.0

    @takes_options_of(_Sampled.__init__)
    def __init__(
        self, model: Model | None = None, *, noise: float | None = None, **kwargs: Unpack[SampledMetricKwargs]
    ) -> None:
        super().__init__(model, **kwargs)
        check_draws(self.num_draws, self.share, noise)
        self.noise = noise

    def measure(self, experiment: Experiment) -> Tensor:
        return unexplained_changes(experiment, self.num_draws, self.share, self.noise)


class SingleDeletion(RemovalMetric):
    """How well a map ranks units by the effect of removing each (after Hesse et al., 2024). Higher is better.

    It is Spearman's correlation of each unit's attribution with ``f(x) - f(x without that unit)``, where f is the
    target's raw output. It is 0 if either does not vary. Occlusion of the same units scores 1 by construction.
    A unit is a pixel, a token or one of the ``segments``.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        max_units: Raise if a sample has more units than this, since each takes a forward pass. Images need
            ``segments``.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> SingleDeletion(lambda x: x.sum(1))(inputs**2, inputs)
        tensor(1.)
    """

    asks = "Does the map rank the features by what removing each one alone does?"
    higher_is_better = compares_across_models = True
    plot_lower_bound, plot_upper_bound = -1.0, 1.0

    @takes_options_of(RemovalMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        *,
        max_units: int = 1024,
        activation: Activation = None,
        **kwargs: Unpack[RawOutputMetricKwargs],
    ) -> None:
        super().__init__(model, activation=activation, **kwargs)
        self.max_units = check_repeats("max_units", max_units)

    def measure(self, experiment: Experiment) -> Tensor:
        return correlation_with_single_drops(experiment, self.max_units)


class _Faded(RemovalMetric):
    """Base class for metrics that fade the inputs towards the baseline according to the map."""

    compares_across_models = False  # an unconfident model has no confidence to lose
    plot_lower_bound, plot_upper_bound = 0.0, 1.0


class AverageDrop(_Faded):
    """The relative drop in confidence on weighting the input by the map (Chattopadhay et al., 2018). Lower is better.

    The map's magnitudes are scaled to run from 0 to 1, and fade each feature towards the baseline. If the target's
    probability is p before and q after, the score is ``max(p - q, 0) / p``.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> AverageDrop(lambda x: x.sum(1), activation="probability")(inputs, inputs)
        tensor(0.3333)
    """

    asks = "What share of its confidence does the model lose if all outside the map is faded?"
    higher_is_better = False

    def measure(self, experiment: Experiment) -> Tensor:
        return relative_drop(experiment)


class AverageIncrease(_Faded):
    """How often weighting the input by the map raises the confidence (Chattopadhay et al., 2018). Higher is better.

    The map's magnitudes are scaled to run from 0 to 1, and fade each feature towards the baseline. If the target's
    probability is p before and q after, the score is 1 if ``q > p``, and else 0.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> AverageIncrease(lambda x: x[:, 1] - x[:, 0])(inputs, inputs, labels=[1])
        tensor(1.)
    """

    asks = "How often does confidence rise if all outside the map is faded?"
    higher_is_better = True

    def measure(self, experiment: Experiment) -> Tensor:
        return has_risen(experiment)


class AverageGain(_Faded):
    """The relative gain in confidence on weighting the input by the map (Zhang et al., 2024). Higher is better.

    The map's magnitudes are scaled to run from 0 to 1, and fade each feature towards the baseline. If the target's
    probability is p before and q after, the score is ``max(q - p, 0) / (1 - p)``.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it out for :func:`~explainmetrics.evaluate` and the callback.
        kwargs: ``baseline``, ``segments`` and the other options of :class:`RemovalMetric`.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> AverageGain(lambda x: 0.8 - 0.8 * x[:, 0], activation="probability")(inputs, inputs)
        tensor(0.5000)
    """

    asks = "How much confidence is gained if all outside the map is faded?"
    higher_is_better = True

    def measure(self, experiment: Experiment) -> Tensor:
        return relative_gain(experiment)
