"""Metrics of whether maps are true to the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor, check_choice, check_count
from explainmetrics.functional.faithfulness import ACTIVATIONS, Activation, Baseline, area, perturbation_curves
from explainmetrics.metrics.per_sample import ONE, SampleMetric, fixed_sums
from explainmetrics.model.handle import Handle
from explainmetrics.model.inputs import Forward
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.curves import plot_perturbation


class CurveMetric(SampleMetric):
    """The base of :class:`Deletion` and :class:`Insertion`, which keeps the mean curve."""

    _insert: bool
    _settings = ("channel_dim", "steps", "baseline", "activation")
    _nan_causes = "NaN or inf in the attributions or the model's output, no label, or no real feature"
    curve_totals: Tensor

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        *,
        steps: int = 10,
        baseline: Baseline = 0.0,
        activation: Activation = "softmax",
        forward: Forward | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("activation", activation, ACTIVATIONS)
        self.steps, self.activation = check_count("steps", steps), activation
        self.baseline = baseline if callable(baseline) else as_tensor(baseline, "baseline").detach()
        self._model, self._forward = Handle(model), Handle(forward)
        self.add_state("curve_totals", torch.zeros(4, steps + 1, dtype=torch.long), "sum")

    @property
    def model(self) -> Callable[..., Any] | None:
        return self._model.get()

    def update(
        self,
        attributions: Any,
        inputs: Any,
        labels: Any = None,
        mask: Any = None,
        *,
        model: Callable[..., Any] | None = None,
        forward: Forward | None = None,
        keep: Tensor | None = None,
    ) -> None:
        """Add a batch; see :func:`~explainmetrics.functional.perturbation_curves`.

        ``model`` and ``forward`` serve where the metric has none. ``keep`` marks the samples to count; the
        others still go through the model, so that the ranks of a sharded model stay in step.
        """
        model = model if self.model is None else self.model
        if model is None:
            raise ValueError(f"Outside a callback, a model is needed: `{type(self).__name__}(model)`.")
        curves = perturbation_curves(
            model,
            attributions,
            inputs,
            labels,
            insert=self._insert,
            steps=self.steps,
            baseline=self.baseline,
            activation=self.activation,
            mask=mask,
            channel_dim=self.channel_dim,
            batch_size=self.batch_size,
            forward=self._forward.get() or forward,
        )
        curves = (curves if keep is None else curves[keep]).float().to(self.device)
        areas = area(curves)
        self.record(areas)
        self.curve_totals = self.curve_totals + fixed_sums(curves.where(areas.isfinite()[:, None], torch.nan))

    def curve(self) -> Tensor:
        """The mean curve, ``(steps + 1,)``, over every rank: call it on all of them, like ``compute``."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            whole, fraction, count, invalid = self.curve_totals.cpu().double()
        mean = (whole + fraction / ONE) / count
        return self._result((mean if self.nan_strategy == "ignore" else mean.where(invalid == 0, torch.nan)).tolist())

    def plot_curve(self, curve: Tensor | None = None, ax: Any = None) -> Plot:
        """Plot a mean curve, by default the current one. Pass one ``ax`` to two metrics to compare them."""
        curve = self.curve() if curve is None else curve
        label = f"{type(self).__name__}, area {float(area(curve[None])):.3f}"
        return plot_perturbation(curve.numpy(force=True), label, self.activation is not None, ax)


class Deletion(CurveMetric):
    """The area under the target's probability as features are removed, best first. Lower is better.

    ``model`` stays out of the metric's ``state_dict``; leave it out in a callback, which supplies the
    live module. The options are those of :func:`~explainmetrics.functional.perturbation_curves` and
    :class:`SampleMetric`.

    Example:
        >>> metric = Deletion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(1.5000), tensor([4., 1., 0.]))
    """

    _insert = False
    higher_is_better = False


class Insertion(CurveMetric):
    """The area under the target's probability as features are restored, best first. Higher is better.

    The arguments are those of :class:`Deletion`.

    Example:
        >>> metric = Insertion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(2.5000), tensor([0., 3., 4.]))
    """

    _insert = True
    higher_is_better = True
