"""Metrics of how stable explanations are under small changes of the input."""

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Model
from explainmetrics.explainer_registry import Method
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.robustness import check_noise, largest_change
from explainmetrics.metrics.kwargs import ExplainerMetricKwargs
from explainmetrics.metrics.reexplaining import ExplainerMetric


class MaxSensitivity(ExplainerMetric):
    """The largest relative change of an explanation under small input noise (Yeh et al., 2019). Lower is better.

    It is the maximum over random draws d of ``norm(a(x + d) - a(x)) / norm(a(x))``, for the same class. A map that
    never changes scores a perfect 0, so use it together with a faithfulness metric.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        model: A module or function. Leave it and ``explainer`` out for :func:`~explainmetrics.evaluate`.
        explainer: An explainer's name, a Captum class or a function.
        num_draws: The number of noisy copies, each of which is explained.
        radius: The noise is uniform from ``-radius`` to ``radius``, in the inputs' units.
        kwargs: The options of :class:`ExplainerMetric`.

    Example:
        >>> import torch
        >>> MaxSensitivity(torch.nn.Linear(3, 2), "saliency")(torch.ones(4, 3))
        tensor(0.)
    """

    asks = "How much does the map change under a little noise in the input?"
    _settings = (*ExplainerMetric._settings, "num_draws", "radius")
    nan_causes = "NaN or inf attributions, no label, or an all-zero map that noise changes"
    higher_is_better, compares_across_models = False, True
    plot_lower_bound = 0.0

    @takes_options_of(ExplainerMetric.__init__)
    def __init__(
        self,
        model: Model | None = None,
        explainer: Method | None = None,
        *,
        num_draws: int = 10,
        radius: float = 0.02,
        **kwargs: Unpack[ExplainerMetricKwargs],
    ) -> None:
        super().__init__(model, explainer, **kwargs)
        check_noise(num_draws, radius)
        self.num_draws, self.radius = num_draws, radius

    def score(self, explained: ExplainedBatch) -> Tensor:
        return largest_change(explained, self.num_draws, self.radius)
