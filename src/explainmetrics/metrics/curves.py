"""The base of the metrics that keep a mean curve."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from explainmetrics.core.sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.types import Model
from explainmetrics.functional.curves import area, curve, shares_of
from explainmetrics.functional.experiment import Experiment, Settings, Subject, run_experiments
from explainmetrics.metrics.removal import SteppedMetric
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.curves import plot_perturbation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class CurveMetric(SteppedMetric):
    """Scores the area under a curve, and keeps the mean curve."""

    _insert: bool

    curve_total: Tensor
    num_curves: Tensor
    num_nan_curves: Tensor

    def __init__(self, model: Model | None = None, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.add_state("curve_total", torch.zeros(len(shares_of(self.steps)), DIGITS, dtype=torch.long), "sum")
        self.add_state("num_curves", torch.tensor(0), "sum")
        self.add_state("num_nan_curves", torch.tensor(0), "sum")

    def _measure(self, experiment: Experiment) -> Tensor:
        return curve(experiment, self.steps, insert=self._insert)

    def _add(self, subject: Subject, settings: Settings, keep: Tensor | None) -> None:
        curves = run_experiments(subject, replace(settings, is_curve=True), self._measure, len(self.curve_total))
        curves = self._here((curves if keep is None else curves[keep.to(curves.device)]).float())
        areas = area(curves, self.steps)
        self.record(areas)
        finite = areas.isfinite()
        self.curve_total = self.curve_total + exact_sum(curves.where(finite[:, None], 0))
        self.num_curves = self.num_curves + finite.sum()
        self.num_nan_curves = self.num_nan_curves + (~finite).sum()

    def curve(self) -> Tensor:
        """The mean curve from its start, over every rank: call it on all of them, like ``compute``."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            sums, count, invalid = self.curve_total.tolist(), int(self.num_curves), int(self.num_nan_curves)
        if not count or (invalid and self.nan_strategy == "propagate"):
            return self._result([math.nan] * len(sums))
        return self._result([float(from_digits(digits) / count) for digits in sums])

    def plot_curve(self, curve: Tensor | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot a mean curve, by default the current one. Pass one ``ax`` to two metrics to compare them."""
        curve = self.curve() if curve is None else curve
        label = f"{type(self).__name__}, area {float(area(curve[None], self.steps)):.3f}"
        shares = [float(share) for share in shares_of(self.steps)]
        return plot_perturbation(shares, curve.numpy(force=True), label, self.activation is not None, ax)
