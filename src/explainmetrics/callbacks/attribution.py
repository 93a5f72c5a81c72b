"""Attribution metrics at every validation run."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric

from explainmetrics.callbacks.base import EvaluationCallback
from explainmetrics.callbacks.extremes import Extremes
from explainmetrics.core.maps import ChannelDim, check_channel_dim
from explainmetrics.evaluation.feeding import Feed, LiveModel, scalars, wanted
from explainmetrics.explainers.captum import own_layer
from explainmetrics.explainers.explain import BUILT_IN, Explained, Explainer, Explanation, Method
from explainmetrics.metrics.base import NanStrategy
from explainmetrics.metrics.concentration import Sparseness
from explainmetrics.metrics.faithfulness import CurveMetric
from explainmetrics.model.inputs import Batch, Forward, MaskOf, Unpack, read_batch, to_model
from explainmetrics.model.layers import Layer, as_list, find_layers


class AttributionCallback(EvaluationCallback):
    """Explains each validation or test batch once, and logs every metric as ``val/{name}``.

    Args:
        metrics: Name to metric, yours included. ``update`` gets the attributions first, then whichever of
            ``inputs``, ``labels``, ``target``, ``regions``, ``mask`` and ``model`` it names. After a run,
            these objects hold the first loader's state.
        explainer: ``"saliency"`` (the gradient's magnitude), ``"input_x_gradient"``, a Captum attribution
            class or a ``functools.partial`` of one, or a function ``(model, inputs, target)``.
        target: The output to explain: ``"label"``, ``"prediction"`` or an index. A single output is always
            the one explained.
        layer: Attribute at this layer's output. Token models need it, and get one value per real token.
        channel_dim: For the metrics that leave theirs at ``"auto"``.
        max_batches: Score only this many batches of each loader, on each rank.
        forward: ``forward(pl_module, inputs)``, for a module that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)`` or ``(inputs, labels, regions)``. By default,
            regions are a batch's third item or its ``"regions"`` entry.
        mask: ``mask(inputs)`` marks the real positions. The default is ``attention_mask``.
        attribute_kwargs: Keywords for Captum's ``attribute``, or for your function.
        log_figures: Send the most and least sparse maps, and any Deletion or Insertion curve, to the loggers.
        prog_bar: Show the logged values in the progress bar.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        explainer: Method = "saliency",
        *,
        target: Explained = "label",
        layer: Layer | None = None,
        channel_dim: ChannelDim = "auto",
        max_batches: int | None = None,
        forward: Forward | None = None,
        unpack: Unpack | None = None,
        mask: MaskOf | None = None,
        attribute_kwargs: Mapping[str, Any] | None = None,
        log_figures: bool = False,
        prog_bar: bool = False,
    ) -> None:
        super().__init__([] if layer is None else as_list(layer), max_batches, log_figures, prog_bar)
        if len(self._layers) > 1:
            raise ValueError("`layer` must be one layer. Use a callback for each.")
        if not hasattr(metrics, "items") or not metrics:
            raise ValueError("`metrics` must map names to metrics, as in `{'sparseness': Sparseness()}`.")
        check_channel_dim(channel_dim)
        self.metrics, self.channel_dim = dict(metrics.items()), channel_dim
        self._wanted = {name: wanted(name, metric) for name, metric in self.metrics.items()}
        self._explainer = Explainer(explainer, target, forward, attribute_kwargs or {})
        self._unpack, self._mask = unpack, mask
        self._per_loader: list[dict[str, Metric]] = []
        self._extremes: list[Extremes] = []

    def _keys(self) -> list[str]:
        return [str(name) for name in self.metrics]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        used = [id(m) for c in trainer.callbacks if isinstance(c, AttributionCallback) for m in c.metrics.values()]
        if len(set(used)) < len(used):
            raise ValueError("One metric object is used under two names, and would count twice. Pass a `clone()`.")
        if trainer.precision == "16-true" and self._explainer.method not in BUILT_IN and stage != "predict":
            raise RuntimeError(
                'With `precision="16-true"`, this explainer\'s gradients can underflow to zero. '
                f'Use one of {BUILT_IN}, which scale them, or `precision="16-mixed"`.'
            )

    def _start(self, trainer: Any, pl_module: Any, loaders: int) -> None:
        self._explainer.reset()
        for metric in self.metrics.values():
            metric.to(pl_module.device).reset()
        copies = [{name: metric.clone() for name, metric in self.metrics.items()} for _ in range(loaders - 1)]
        self._per_loader, self._extremes = [self.metrics, *copies], [Extremes() for _ in range(loaders)]

    def _read(self, batch: Any) -> Batch:
        needed = [name for name, names in self._wanted.items() if "regions" in names]
        read = read_batch(batch, self._unpack, self._mask, regions=bool(needed))
        if needed and read.regions is None:
            raise ValueError(
                f"Metric {needed[0]!r} needs `regions`, and the batch has none. Add them as its third item or "
                "its 'regions' entry, or have `unpack` return `(inputs, labels, regions)`."
            )
        return read

    def _explain(self, trainer: Any, pl_module: Any, layers: dict[str, nn.Module], batch: Batch) -> Explanation:
        if trainer.precision == "16-mixed" and self._explainer.method not in BUILT_IN:
            # Their gradients cannot be scaled from outside, so they run on the float32 weights as they are.
            return self._explainer.explain(pl_module, layers, batch._replace(inputs=to_model(batch.inputs, pl_module)))
        with trainer.precision_plugin.forward_context():
            return self._explainer.explain(pl_module, layers, batch)

    def _update(self, trainer: Any, pl_module: Any, loader: int, batch: Batch, real: slice) -> None:
        layers = find_layers(pl_module, self._layers) if self._layers else {}
        explanation = self._explain(trainer, pl_module, layers, batch)
        model = LiveModel(pl_module, self._explainer.forward, trainer.precision_plugin.forward_context)
        feed = Feed(model, batch, explanation, real, next(iter(layers.values()), own_layer(self._explainer.method)))
        for name, metric in self._per_loader[loader].items():
            feed.give(metric, self._wanted[name], self.channel_dim)
        if self.log_figures and not trainer.sanity_checking:
            axes, mask = feed.layout(self.channel_dim)
            self._extremes[loader].update(feed.kept(explanation.attributions), feed.kept(mask), axes)

    def _results(self, trainer: Any, loader: int) -> Iterator[tuple[str, Any]]:
        for name, metric in self._per_loader[loader].items():
            yield from scalars(str(name), metric.compute())

    def _figures(self, trainer: Any, loader: int) -> Iterator[tuple[str, Any]]:
        if figure := self._extremes[loader].figure(trainer.global_rank, trainer.world_size):
            yield f"{self._keys()[0]}_maps", figure
        for name, metric in self._per_loader[loader].items():
            if isinstance(metric, CurveMetric):
                curve = metric.curve()
                if trainer.is_global_zero:
                    yield f"{name}_curve", metric.plot_curve(curve)[0]


class SparsenessCallback(AttributionCallback):
    """Logs the mean Gini index of the model's explanations as ``val/{name}``.

    ``nan_strategy`` is that of :class:`~explainmetrics.Sparseness`. The other arguments are those of
    :class:`AttributionCallback`.
    """

    def __init__(
        self,
        explainer: Method = "saliency",
        *,
        name: str = "sparseness",
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Any,
    ) -> None:
        super().__init__({name: Sparseness(nan_strategy=nan_strategy)}, explainer, **kwargs)
