"""Whether an explanation depends on the model and on the class at all."""

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.explainers.choose import Method
from explainmetrics.functional._running import score_explainer
from explainmetrics.perturbation.reexplaining import (
    ExplainerKeywords,
    likeness_to_another_class,
    likeness_under_random_weights,
)


def parameter_randomisation(
    model: Model, explainer: Method, inputs: Inputs, labels: Labels | None = None, **options: Unpack[ExplainerKeywords]
) -> Tensor:
    """The rank correlation of each map's magnitudes with those under random weights. Lower is better.

    Args:
        model: A module, whose own weights are never written to.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the trained model's prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Example:
        >>> import torch
        >>> parameter_randomisation(torch.nn.Linear(5, 2), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(likeness_under_random_weights, model, explainer, inputs, labels, options)


def target_randomisation(
    model: Model, explainer: Method, inputs: Inputs, labels: Labels | None = None, **options: Unpack[ExplainerKeywords]
) -> Tensor:
    """The rank correlation of each map's magnitudes with those for a random other class. Lower is better.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction.
        options: The keywords of :func:`max_sensitivity`, such as ``layer`` and ``seed``.

    Example:
        >>> import torch
        >>> target_randomisation(torch.nn.Linear(5, 3), lambda model, x, target: x, torch.rand(4, 5))
        tensor(1.)
    """
    return score_explainer(likeness_to_another_class, model, explainer, inputs, labels, options)
