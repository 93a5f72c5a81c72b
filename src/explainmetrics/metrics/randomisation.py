"""Checks that explanations depend on the model and on the class. Noise passes them, so they cannot rank explainers."""

from torch import Tensor

from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.randomisation import likeness_to_another_class, likeness_under_random_weights
from explainmetrics.metrics.reexplaining import ExplainerMetric


class _Randomisation(ExplainerMetric):
    higher_is_better = False
    plot_lower_bound, plot_upper_bound = -1.0, 1.0


class ParameterRandomisation(_Randomisation):
    """Whether an explanation survives the loss of everything that the model learned (Adebayo et al., 2018).

    It is Spearman's correlation of the map's magnitudes with those under random weights, so lower is better, and 1
    fails. Each parameter is drawn anew with its mean and spread. Buffers, such as BatchNorm's statistics, stay.

    Args:
        model: A module. Leave it and ``explainer`` out for :func:`~explainmetrics.evaluate`.
        explainer: A name, a Captum class or a function.
        kwargs: The options of :class:`ExplainerMetric`.

    Example:
        >>> import torch
        >>> ParameterRandomisation(torch.nn.Linear(5, 2), lambda model, x, target: x)(torch.rand(4, 5))
        tensor(1.)
    """

    def score(self, explained: ExplainedBatch) -> Tensor:
        return likeness_under_random_weights(explained)


class TargetRandomisation(_Randomisation):
    """Whether an explanation is the same for any class (Sixt et al., 2020).

    It is Spearman's correlation of the map's magnitudes with those for a random other class, so lower is better, and 1
    fails. With two classes the other one's gradient is often just the opposite, and the check then says little.

    Args:
        model: A module or function. Leave it and ``explainer`` out for :func:`~explainmetrics.evaluate`.
        explainer: A name, a Captum class or a function.
        kwargs: The options of :class:`ExplainerMetric`.

    Example:
        >>> import torch
        >>> TargetRandomisation(torch.nn.Linear(5, 3), lambda model, x, target: x)(torch.rand(4, 5))
        tensor(1.)
    """

    def score(self, explained: ExplainedBatch) -> Tensor:
        return likeness_to_another_class(explained)
