"""The bases of the metrics that change a model's inputs according to their attributions."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import as_tensor
from explainmetrics.core.exact_sums import DIGITS, exact_sum, from_digits
from explainmetrics.core.types import Attributions, Flags, Forward, Inputs, Labels, Model
from explainmetrics.explainers.base import ExplainedBatch
from explainmetrics.functional.faithfulness import Steps, area, curve, shares_of
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.model.task import Activation, Clues, check_activation
from explainmetrics.perturbation.baselines import Baseline
from explainmetrics.perturbation.experiment import Experiment, Settings, Subject, run_experiments
from explainmetrics.perturbation.segments import Segments
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.curves import plot_perturbation


class RemovalMetric(ModelMetric):
    """The options and the ``update`` that the faithfulness metrics share.

    :func:`~explainmetrics.functional.perturbation_curves` describes each option in full.

    Args:
        model: A module or function, which stays out of the metric's ``state_dict``.
        baseline: What a removed feature holds: a number, a tensor, a function of the inputs, or ``"impute"``. The
            default is 0, and for token ids their embedding's ``padding_idx``.
        segments: What is removed whole: a patch size, or an id per feature.
        activation: ``"auto"`` gives probabilities whether or not the model ends in a softmax or sigmoid.
        kwargs: ``forward``, ``features``, ``seed`` (by default the evaluator's, or 0), and the options of
            :class:`SampleMetric`.
    """

    _settings: tuple[str, ...] = (*ModelMetric._settings, "baseline", "segments", "activation")

    def __init__(
        self,
        model: Model | None = None,
        *,
        baseline: Baseline = None,
        segments: Segments = None,
        activation: Activation = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(model, **kwargs)
        check_activation(activation)
        is_values = not (baseline is None or callable(baseline) or isinstance(baseline, tuple | str))
        self.baseline = as_tensor(baseline, "baseline").detach() if is_values else baseline
        self.segments, self.activation = segments, activation

    def _clues(self) -> Clues:
        return Clues(self.task, is_classifier=self.activation not in ("auto", None))

    @abstractmethod
    def _measure(self, experiment: Experiment) -> Tensor:
        """A score per sample."""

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
        """Add a batch: attributions shaped like the ``inputs``, and the explained class of each sample.

        ``model`` and ``forward`` serve where the metric has none. ``keep`` marks the samples to count; the
        others still go through the model, so that the ranks of a sharded model stay in step.
        """
        bound, batch = self._bound(model, forward), Batch.following(inputs, labels)
        bound.note_labels(batch)
        self._add(Subject(bound, bound.hold(bound.prepare(batch)), attributions, mask), self._own_settings(), keep)

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Add a batch that an evaluator has explained, following the explained classes."""
        model, (attributions, _, classes) = self._bound_beside(explained), explained.explanation
        _check_has_positions(explained)
        model.note_labels(explained.batch)
        subject = Subject(
            model, model.prepare(explained.batch), attributions, explained.masks(self.channel_dim), classes
        )
        if model is explained.model:
            subject = replace(
                subject,
                of_batch=explained.cache.once("batch", dict),
                of_attributions=explained.cache.once(explained.explainer, dict),
            )
        settings = replace(
            self._own_settings(),
            channel_dim=explained.channel_axes(self.channel_dim),
            features=explained.features if self.features is None else self.features,
            seed=explained.seed if self.seed is None else self.seed,
        )
        with self.updating():
            self._add(subject, settings, explained.counted)

    def _add(self, subject: Subject, settings: Settings, keep: Tensor | None) -> None:
        scores = run_experiments(subject, settings, self._measure)
        self.record(scores if keep is None else scores[keep.to(scores.device)])

    def _own_settings(self) -> Settings:
        return Settings(
            baseline=self.baseline,
            segments=self.segments,
            activation=self.activation,
            channel_dim=self.channel_dim,
            features=self.features,
            batch_size=self.batch_size,
            seed=self.seed or 0,
        )


def _check_has_positions(explained: ExplainedBatch) -> None:
    """A hidden layer may be as wide as the input, without its units being the input's columns."""
    for name in explained.model.layers:
        site = explained.model.facts(explained.batch).sites[name]
        if site.ndim == 2 and explained.explanation.attributions[0].ndim == 2:
            raise ValueError(
                f"Features are removed from the inputs, and the units of {site.what} have no place among them. "
                "Leave `layer` out, or choose one with positions, such as a feature map or the embeddings."
            )


class SteppedMetric(RemovalMetric):
    """Takes the features in order, in ``steps``."""

    _settings = (*RemovalMetric._settings, "steps")

    def __init__(self, model: Model | None = None, *, steps: Steps = 10, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        shares_of(steps)
        self.steps = steps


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
        curves = run_experiments(subject, settings, self._measure, len(self.curve_total))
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
