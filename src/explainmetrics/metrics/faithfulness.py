"""Metrics of whether maps are true to the model."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import as_tensor
from explainmetrics.core.sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.types import Attributions, FeatureNames, Flags, Forward, Inputs, Labels, Model
from explainmetrics.explainers.base import ExplainedBatch
from explainmetrics.functional.faithfulness import area
from explainmetrics.functional.perturbation import Baseline, CurveOptions, run_curves
from explainmetrics.metrics.per_sample import SampleMetric
from explainmetrics.model.calling import unwrap
from explainmetrics.model.handle import Handle
from explainmetrics.model.targets import Activation
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.curves import plot_perturbation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class CurveMetric(SampleMetric):
    """The base of :class:`Deletion` and :class:`Insertion`, which keeps the mean curve."""

    _insert: bool
    _settings = ("channel_dim", "steps", "baseline", "activation", "features")
    _nan_causes = "NaN or inf in the attributions or the model's output, no label, or no real feature"
    curve_total: Tensor
    num_curves: Tensor
    num_nan_curves: Tensor

    def __init__(
        self,
        model: Model | None = None,
        *,
        steps: int = 10,
        baseline: Baseline = None,
        activation: Activation = "auto",
        forward: Forward | None = None,
        features: FeatureNames | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.steps, self.activation, self.features = steps, activation, features
        is_values = not (baseline is None or callable(baseline) or isinstance(baseline, tuple))
        self.baseline = as_tensor(baseline, "baseline").detach() if is_values else baseline
        self._model, self._forward = Handle(model), Handle(forward)
        self.add_state("curve_total", torch.zeros(self._curve_options.steps + 1, DIGITS, dtype=torch.long), "sum")
        self.add_state("num_curves", torch.tensor(0), "sum")
        self.add_state("num_nan_curves", torch.tensor(0), "sum")

    @property
    def model(self) -> Model | None:
        return self._model.get()

    @property
    def expects_regression(self) -> bool:
        return self.activation is None

    @property
    def _curve_options(self) -> CurveOptions:
        return CurveOptions(
            self._insert, self.steps, self.baseline, self.activation, self.channel_dim, self.batch_size, self.features
        )

    def update(
        self,
        attributions: Attributions,
        inputs: Inputs,
        labels: Labels | None = None,
        mask: Flags | None = None,
        *,
        model: Model | None = None,
        forward: Forward | None = None,
        keep: Tensor | None = None,
    ) -> None:
        """Add a batch: attributions shaped like the ``inputs``, and the class to follow for each sample.

        ``model`` and ``forward`` serve where the metric has none. ``keep`` marks the samples to count; the
        others still go through the model, so that the ranks of a sharded model stay in step.
        """
        model = model if self.model is None else self.model
        if model is None:
            raise ValueError(f"Outside a callback, a model is needed: `{type(self).__name__}(model)`.")
        bound = self._model.bind(model, self._forward.get() or forward)
        curves = run_curves(bound, bound.prepare(Batch.of(inputs, labels)), attributions, mask, self._curve_options)
        self._record_curves(curves if keep is None else curves[keep.to(curves.device)])

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Add a batch that an evaluator has explained, following the explained classes."""
        model, own_forward = explained.model, self._forward.get()
        if self.model is not None and unwrap(self.model) is not model.model:
            model = self._model.bind(self.model, own_forward).at_precision(model.precision)
        elif own_forward is not None:
            model = self._model.bind(model.model, own_forward).at_precision(model.precision)
        options = replace(
            self._curve_options,
            channel_dim=explained.channel_axes(self.channel_dim),
            features=explained.features if self.features is None else self.features,
        )
        attributions, _, classes, _ = explained.explanation
        with self.updating():
            mask = explained.masks(self.channel_dim)
            curves = run_curves(model, model.prepare(explained.batch), attributions, mask, options, classes)
            self._record_curves(curves[explained.counted.to(curves.device)])

    def _record_curves(self, curves: Tensor) -> None:
        curves = self._here(curves.float())
        areas = area(curves)
        self.record(areas)
        finite = areas.isfinite()
        self.curve_total = self.curve_total + exact_sum(curves.where(finite[:, None], 0))
        self.num_curves = self.num_curves + finite.sum()
        self.num_nan_curves = self.num_nan_curves + (~finite).sum()

    def curve(self) -> Tensor:
        """The mean curve, ``(steps + 1,)``, over every rank: call it on all of them, like ``compute``."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            sums, count, invalid = self.curve_total.tolist(), int(self.num_curves), int(self.num_nan_curves)
        if not count or (invalid and self.nan_strategy == "propagate"):
            return self._result([math.nan] * len(sums))
        return self._result([float(from_digits(digits) / count) for digits in sums])

    def plot_curve(self, curve: Tensor | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot a mean curve, by default the current one. Pass one ``ax`` to two metrics to compare them."""
        curve = self.curve() if curve is None else curve
        label = f"{type(self).__name__}, area {float(area(curve[None])):.3f}"
        return plot_perturbation(curve.numpy(force=True), label, self.activation is not None, ax)


class Deletion(CurveMetric):
    """The area under the target's probability as features are removed (Petsiuk et al., 2018). Lower is better.

    After step j, the ``floor(n * j / steps)`` pixels or tokens with the highest attributions hold the baseline.
    The area is the trapezoid rule's, over a width of 1.

    Args:
        model: A module or function, which stays out of the metric's ``state_dict``. Leave it out in a
            callback, which supplies the live module.
        steps: The number of equal shares in which the features are taken.
        baseline: What a removed feature holds: a number, a tensor, or a function of the inputs. The default is 0,
            and for token ids their embedding's ``padding_idx``.
        activation: ``"auto"`` gives probabilities whether or not the model ends in a softmax or sigmoid.
            :func:`~explainmetrics.functional.perturbation_curves` lists the other choices.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        features: The names or positions of the inputs that the attributions belong to.
        kwargs: ``batch_size``, ``channel_dim``, ``reduction`` and ``nan_strategy``, for :class:`SampleMetric`.

    Example:
        >>> metric = Deletion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(1.5000), tensor([4., 1., 0.]))
    """

    _insert = False
    higher_is_better = False


class Insertion(CurveMetric):
    """The area under the target's probability as features are restored (Petsiuk et al., 2018). Higher is better.

    After step j, all but the ``floor(n * j / steps)`` pixels or tokens with the highest attributions hold the
    baseline. The area is the trapezoid rule's, over a width of 1.

    Args:
        model: A module or function, which stays out of the metric's ``state_dict``. Leave it out in a
            callback, which supplies the live module.
        steps: The number of equal shares in which the features are taken.
        baseline: What a removed feature holds: a number, a tensor, or a function of the inputs. The default is 0,
            and for token ids their embedding's ``padding_idx``.
        activation: ``"auto"`` gives probabilities whether or not the model ends in a softmax or sigmoid.
            :func:`~explainmetrics.functional.perturbation_curves` lists the other choices.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        features: The names or positions of the inputs that the attributions belong to.
        kwargs: ``batch_size``, ``channel_dim``, ``reduction`` and ``nan_strategy``, for :class:`SampleMetric`.

    Example:
        >>> metric = Insertion(lambda x: x.sum(1), steps=2, activation=None)
        >>> metric(torch.tensor([[0.9, 0.1]]), torch.tensor([[3.0, 1.0]])), metric.curve()
        (tensor(2.5000), tensor([0., 3., 4.]))
    """

    _insert = True
    higher_is_better = True
