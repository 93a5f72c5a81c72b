"""Metrics of how concentrated maps are."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.core.types import Attributions, Flags
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional import complexity, lorenz_curve, sparseness
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.maps import plot_lorenz

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Concentration(SampleMetric):
    _function: Callable[..., Tensor]
    compares_across_models, tested_against_chance = True, False
    plot_lower_bound = 0.0

    @property
    def reads_sign(self) -> bool:
        return False

    def score(self, explained: ExplainedBatch) -> Tensor:
        return self._function(explained.maps, **self._keywords(explained))

    def detailed_evaluate(self, explanations: Attributions, mask: Flags | None = None) -> NDArray[np.float32]:
        """Return a ``(B,)`` NumPy array with each map's score, without updating the state (Xplique's interface)."""
        with torch.no_grad():
            return self._function(explanations, mask=mask, **self.options).float().numpy(force=True)

    def evaluate(self, explanations: Attributions, mask: Flags | None = None) -> float:
        """Return the mean score of these maps as a float, without updating the state (Xplique's interface)."""
        scores = torch.from_numpy(self.detailed_evaluate(explanations, mask)).double()
        return float(scores.nanmean() if self.nan_strategy == "ignore" else scores.mean())


class Sparseness(_Concentration):
    """The Gini index of attribution maps (Chalasani et al., 2020). Higher is sparser.

    For a map's n magnitudes x in ascending order, it is ``2 * sum(i * x_i) / (n * sum(x_i)) - (n + 1) / n``.
    Maps are ``(B, ...)``, and their channels are averaged first.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> metric = Sparseness()
        >>> metric.update(torch.tensor([[1.0, 2.0, 3.0, 4.0]]))
        >>> metric.update(torch.tensor([[0.0, 0.0, 0.0, 1.0]]))
        >>> metric.compute()
        tensor(0.5000)
    """

    is_differentiable = True
    asks = "How much of the map lies on a few features?"
    _function = staticmethod(sparseness)
    higher_is_better = True
    plot_upper_bound = 1.0

    def plot_lorenz(self, attributions: Attributions, mask: Flags | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot the maps' mean Lorenz curve, with a band that holds 80% of the curves. Return the figure and axes."""
        curves = lorenz_curve(attributions, mask=mask, channel_dim=self.channel_dim)
        return plot_lorenz(curves.numpy(force=True), self.detailed_evaluate(attributions, mask), ax)


class Complexity(_Concentration):
    """The entropy of attribution maps (Bhatt et al., 2020). Lower is simpler.

    With p as each feature's fraction of the total magnitude, it is ``-sum(p * log(p))``. Maps are ``(B, ...)``,
    and their channels are averaged first.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        batch_size: The maximum number of samples scored at once.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to detect it.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` to keep every score.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the result NaN.

    Example:
        >>> Complexity()(torch.tensor([[1.0, 1.0, 0.0, 0.0]]))
        tensor(0.6931)
    """

    is_differentiable = True
    asks = "Over how many features is the map spread?"
    _function = staticmethod(complexity)
    higher_is_better = False
