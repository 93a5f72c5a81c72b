"""Sanity checks that explanations depend on the model and the class. Noise passes, so they cannot rank explainers."""

from torch import Tensor

from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.randomisation import similarity_to_another_class, similarity_under_random_weights
from explainmetrics.metrics.reexplaining import ExplainerMetric


class _Randomisation(ExplainerMetric):
    higher_is_better, compares_across_models = False, True
    plot_lower_bound, plot_upper_bound = -1.0, 1.0


class ParameterRandomisation(_Randomisation):
    """How similar an explanation stays when the model's weights are randomised (Adebayo et al., 2018).

    It is Spearman's correlation of the map's magnitudes with those under random weights, so lower is better, and 1
    fails. Each parameter is replaced by zero-mean noise of the same scale. Buffers, such as BatchNorm's statistics, are
    kept. It raises if the model's output does not change, as when its weights are cached, quantised or offloaded.
    Features that are zero in the input and in both maps are left out.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module. Leave it and ``explainer`` out for :func:`~explainmetrics.evaluate`.
        explainer: An explainer's name, a Captum class or a function.
        kwargs: The options of :class:`ExplainerMetric`.

    Example:
        >>> import torch
        >>> ParameterRandomisation(torch.nn.Linear(5, 2), lambda model, x, target: x)(torch.rand(4, 5))
        tensor(1.)
    """

    asks = "How alike does the map stay when all that the model has learned is erased?"
    nan_causes = "NaN or inf attributions, or fewer than two features that are not zero"

    def score(self, explained: ExplainedBatch) -> Tensor:
        return similarity_under_random_weights(explained)


class TargetRandomisation(_Randomisation):
    """How similar an explanation stays when another class is explained (Sixt et al., 2020).

    It is Spearman's correlation of the map's magnitudes with those for a random other class, so lower is better, and 1
    fails. A model with a single output scores NaN. With two logits, one's gradient is often just the negative of the
    other's, and the check then says little. Features that are zero in the input and in both maps are left out.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it and ``explainer`` out for :func:`~explainmetrics.evaluate`.
        explainer: An explainer's name, a Captum class or a function.
        kwargs: The options of :class:`ExplainerMetric`.

    Example:
        >>> import torch
        >>> TargetRandomisation(torch.nn.Linear(5, 3), lambda model, x, target: x)(torch.rand(4, 5))
        tensor(1.)
    """

    asks = "How alike does the map stay when another class is explained?"
    nan_causes = (
        f"a model with one output or two probabilities, which has no other class; {ParameterRandomisation.nan_causes}"
    )

    def score(self, explained: ExplainedBatch) -> Tensor:
        return similarity_to_another_class(explained)
