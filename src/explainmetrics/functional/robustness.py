"""Whether an explanation stays the same when its input hardly changes."""

from functools import partial

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.explainers.choose import Method
from explainmetrics.functional._running import score_explainer
from explainmetrics.perturbation.reexplaining import ExplainerKeywords, check_noise, largest_change


def max_sensitivity(
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 10,
    radius: float = 0.02,
    **options: Unpack[ExplainerKeywords],
) -> Tensor:
    """The largest relative change of each explanation under a little noise. Lower is better.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction for the intact input.
        num_draws: The number of noisy copies, each of which is explained.
        radius: The noise is uniform from ``-radius`` to ``radius``, in the inputs' units.
        options: ``layer``, ``attribute_kwargs``, ``forward``, ``features`` and ``seed``, as for ``explain``; ``mask``,
            which is true at real features; ``channel_dim``; ``batch_size``, by default 32; and ``reduction``.

    Example:
        >>> import torch
        >>> max_sensitivity(torch.nn.Linear(3, 2), "saliency", torch.ones(4, 3))  # the gradient is constant
        tensor(0.)
    """
    check_noise(num_draws, radius)
    return score_explainer(
        partial(largest_change, num_draws=num_draws, radius=radius), model, explainer, inputs, labels, options
    )
