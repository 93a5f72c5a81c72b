"""Attribution metrics at every validation run."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from explainmetrics.callbacks.base import EvaluationCallback, callbacks_of
from explainmetrics.callbacks.extremes import Extremes
from explainmetrics.callbacks.keys import monitors_of, scalars
from explainmetrics.core.runtime import gather_objects
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Layer, NanStrategy
from explainmetrics.evaluation.attributions import AttributionEvaluator, AttributionOptions
from explainmetrics.evaluation.named_arguments import intake_of
from explainmetrics.explainers.choose import Method, make_explainer
from explainmetrics.metrics.concentration import Sparseness
from explainmetrics.metrics.removal import CurveMetric
from explainmetrics.model.layers import as_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AttributionCallback(EvaluationCallback[AttributionEvaluator]):
    """Explains each validation or test batch once, and logs every metric as ``val/{name}``.

    Args:
        metrics: Name to metric, yours included. An ``update`` of your own gets the attributions first, then
            whichever of ``inputs``, ``labels``, ``target``, ``regions``, ``mask`` and ``model`` it names. After a run,
            these objects hold the first loader's state.
        explainer: One of the names that :func:`~explainmetrics.explain` lists, a Captum attribution
            class or a ``functools.partial`` of one, or a function ``(model, inputs, target)``.
        target: The output to explain: ``"label"``, ``"prediction"`` or an index.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            takes it from each run's first labels, and asks where they do not show it.
        layer: Attribute at this layer's output. Token models need it, and get one value per real token.
        features: The names or positions of the inputs to explain. The default is every input that the model
            uses, masks aside.
        channel_dim: For the metrics that leave theirs at ``"auto"``. The default is the model's channel axis.
        ignore_special_tokens: Leave a ViT's class token, and what ``special_tokens_mask`` marks, out of the scores.
        every_n_epochs: In ``fit``, measure only in every n-th epoch. In the others, nothing goes to the loggers,
            and monitors see NaN.
        batch_size: The most samples in one of our passes, for a batch whose backward pass does not fit.
        max_samples: Score only a random subset of each loader, which is the same in every run and on any ranks.
        max_batches: Score only the first so many batches of each loader, on each rank.
        forward: ``forward(pl_module, inputs)``, for a module that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)`` or ``(inputs, labels, regions)``. By default,
            regions are a batch's third item or its ``"regions"`` entry.
        mask: ``mask(inputs)`` marks the real positions. The default is the mask that the model uses.
        attribute_kwargs: Keywords for Captum's ``attribute``, or for your function.
        seed: Fixes the draws of the explainer, and of the metrics that have no seed of their own.
        log_figures: Send the most and least sparse maps with their inputs,
            and any Deletion or Insertion curve, to the loggers.
        prog_bar: Show the logged values in the progress bar.
    """

    @takes_options_of(AttributionOptions, EvaluationCallback.__init__)
    def __init__(
        self,
        metrics: Mapping[str, Metric],
        explainer: Method = "saliency",
        *,
        layer: Layer | None = None,
        attribute_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._options = AttributionOptions.taken_from(options)
        super().__init__([] if layer is None else as_list(layer), **options)
        if len(self._layers) > 1:
            raise ValueError("`layer` must be one layer. Use a callback for each.")
        if not hasattr(metrics, "items") or not metrics:
            raise ValueError("`metrics` must map names to metrics, as in `{'sparseness': Sparseness()}`.")
        self.metrics = dict(metrics.items())
        for name, metric in self.metrics.items():
            intake_of(name, metric)
            if getattr(metric, "reduction", None) == "none":
                raise ValueError(
                    f"Metric {name!r} keeps a score per sample, which cannot be logged. Use `reduction='mean'`."
                )
        self._explainer = make_explainer(explainer, attribute_kwargs or {})
        self._extremes: list[Extremes] = []

    def log_keys(self, pl_module: LightningModule) -> list[str]:
        return [str(name) for name in self.metrics]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        others = [callback for callback in callbacks_of(trainer) if isinstance(callback, AttributionCallback)]
        used = [id(metric) for callback in others for metric in callback.metrics.values()]
        if len(set(used)) < len(used):
            raise ValueError("One metric object is used under two names, and would count twice. Pass a `clone()`.")
        if trainer.precision == "16-true" and not self._explainer.scales_gradients and stage != "predict":
            raise RuntimeError(
                'With `precision="16-true"`, this explainer\'s gradients can underflow to zero. '
                'Use "saliency" or "input_x_gradient", which scale them, or `precision="16-mixed"`.'
            )
        if stage == "fit" and trainer.is_global_zero:
            self._warn_of_monitors(trainer)

    def _warn_of_monitors(self, trainer: Trainer) -> None:
        for name, metric in self.metrics.items():
            if any(getattr(part, "compares_across_models", None) is False for part in metric.modules()):
                for watcher, key in monitors_of(trainer, [str(name)]):
                    warnings.warn(
                        f"{type(watcher).__name__} monitors {key!r}, which does not compare across models or "
                        "checkpoints: it moves with the model's confidence, so an untrained one can score best. "
                        "Monitor `SingleDeletion`, `FaithfulnessCorrelation` or `Infidelity` instead.",
                        stacklevel=2,
                    )

    def _new_evaluator(self, trainer: Trainer, loaders: int) -> AttributionEvaluator:
        evaluator = AttributionEvaluator(self.metrics, self._explainer, next(iter(self._layers), None), self._options)
        self._extremes = extremes = [Extremes() for _ in range(loaders)]
        if self.log_figures and not trainer.sanity_checking:
            evaluator.watch = lambda loader, explained: extremes[loader].update_explained(explained)
        return evaluator

    def _release(self, *, finished: bool) -> None:
        super()._release(finished=finished)
        self._extremes = []
        if not finished:
            for metric in self.metrics.values():
                metric.reset()

    def _results(self, trainer: Trainer, evaluator: AttributionEvaluator, loader: int) -> Iterator[tuple[str, Tensor]]:
        results = evaluator.compute(loader)
        if not trainer.sanity_checking and not any(gather_objects(evaluator.has_counted(loader), trainer.world_size)):
            warnings.warn(
                "The metrics are NaN, since no sample had a class to explain. Check the labels.", stacklevel=2
            )
        for name, result in results.items():
            yield from scalars(str(name), result)

    def _figures(
        self, trainer: Trainer, evaluator: AttributionEvaluator, loader: int
    ) -> Iterator[tuple[str, "Figure"]]:
        if figure := self._extremes[loader].figure(trainer.global_rank, trainer.world_size):
            yield f"{next(iter(self.metrics))}_maps", figure
        for name, metric in evaluator.metrics[loader].items():
            if isinstance(metric, CurveMetric):
                curve = metric.curve()
                if trainer.is_global_zero:
                    yield f"{name}_curve", metric.plot_curve(curve)[0]


class SparsenessCallback(AttributionCallback):
    """Logs the mean Gini index of the model's explanations as ``val/{name}``.

    Args:
        explainer: A name such as ``"saliency"``, a Captum class, or a function ``(model, inputs, target)``.
        name: The key's last part.
        nan_strategy: ``"ignore"`` leaves out the samples without a score, which otherwise make the mean NaN.
        kwargs: The options of :class:`AttributionCallback`, such as ``target``, ``layer`` and ``unpack``.
    """

    @takes_options_of(AttributionCallback.__init__)
    def __init__(
        self,
        explainer: Method = "saliency",
        *,
        name: str = "sparseness",
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Any,
    ) -> None:
        super().__init__({name: Sparseness(nan_strategy=nan_strategy)}, explainer, **kwargs)
