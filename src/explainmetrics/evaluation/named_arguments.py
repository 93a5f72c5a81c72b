"""Support for metrics with a custom ``update``, which gets the attributions and the arguments that it names."""

import inspect
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor, nn
from torchmetrics import Metric

from explainmetrics.core.faults import refuse
from explainmetrics.data.nested import fresh, take, tensors_in
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.metrics.localisation import RegionMetric
from explainmetrics.metrics.model_metric import ModelMetric
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.execution.modes import override

OFFERED = ("inputs", "labels", "target", "regions", "mask", "model")


class NamedArguments:
    """Updates any torchmetrics metric, or a wrapper around a :class:`SampleMetric`, from explained batches."""

    def __init__(self, name: str, metric: Metric) -> None:
        if isinstance(metric, ModelMetric):
            raise ValueError(
                f"Metric {name!r} overrides `update`, which cannot be given the model and the explained classes. "
                "Override `score(self, explained)` in its place."
            )
        self._metric, self._names = metric, update_argument_names(name, metric)
        self._sample_metrics = [inner for inner in metric.modules() if isinstance(inner, SampleMetric)]
        self.reads_sign = not self._sample_metrics or any(inner.reads_sign for inner in self._sample_metrics)

    def update_explained(self, explained: ExplainedBatch) -> None:
        """Call the metric's ``update`` with the samples that count."""
        assert explained.counted is not None
        metric, names, counted = self._metric, self._names, explained.counted.cpu()
        if self._sample_metrics and self._sample_metrics[0].channel_dim != "auto":
            explained = replace(explained, axes=self._sample_metrics[0].channel_dim)
        if isinstance(metric, SampleMetric) and not names & {"mask", "inputs"}:
            _refuse_padding(metric, explained)
        if "target" in names:
            explained.task.require_task_if_single_output(explained.batch)
        attributions, arguments = explained.attributions, {x: getattr(explained, x) for x in names - {"model"}}
        if "regions" in names and not self._sample_metrics:
            arguments["regions"] = fresh(explained.batch.regions)
        if not counted.any():
            if "model" not in names:
                return
            metric = metric.clone()  # discard the result; a sharded model's other ranks expect the forward passes
        elif not counted.all():
            attributions, arguments = take((attributions, arguments), counted, len(counted))
        declared = inspect.signature(metric.update).parameters  # some wrappers take nothing but tensors
        arguments = {name: value for name, value in arguments.items() if value is not None or name in declared}
        if "model" in names:
            arguments["model"] = _LiveModel(explained, by_class="target" in names)
        with (
            override(self._sample_metrics, "model_axes", explained.channel_dim if self._sample_metrics else "auto"),
            replace(explained.model, precision=nullcontext).measuring(
                grad=False, spared=metric
            ),  # the metric may run the model
        ):
            metric.update(attributions, **arguments)


def _refuse_padding(metric: SampleMetric, explained: ExplainedBatch) -> None:
    """Raise if the maps have padding, which a metric that is not told of it would score."""
    for mask in tensors_in(explained.mask):
        refuse(
            ~mask.reshape(len(mask), -1).all(1),
            f"The batch is padded, and `{type(metric).__name__}.update` would score the padding too. Give it a "
            "parameter `mask` and pass that on, or override `score(self, explained)` in its place.",
        )


def updater_for(name: str, metric: Metric) -> SampleMetric | NamedArguments:
    """Return the object whose ``update_explained`` updates this metric: the metric itself, or a wrapper for it."""
    return metric if isinstance(metric, SampleMetric) and metric.takes_explained_batch else NamedArguments(name, metric)


def update_argument_names(name: str, metric: Metric) -> set[str]:
    """Return the names of the arguments that a metric's ``update`` takes after the attributions."""
    if not isinstance(metric, Metric):
        raise TypeError(f"Metric {name!r} must be an instance of torchmetrics.Metric, got {metric!r}.")
    names: set[str] = set()
    for parameter in list(inspect.signature(metric.update).parameters.values())[1:]:
        if parameter.name in OFFERED:
            names.add(parameter.name)
        elif parameter.kind is parameter.VAR_KEYWORD:  # it forwards them to its base class, or to the metrics inside
            if isinstance(metric, SampleMetric):
                names |= {"mask", "regions"} if isinstance(metric, RegionMetric) else {"mask"}
            for inner in metric.modules():
                if isinstance(inner, ModelMetric) and inner is not metric:
                    raise ValueError(f"Metric {name!r} wraps metrics that need the module. Pass them bare.")
                if isinstance(inner, SampleMetric) and inner is not metric:
                    names |= update_argument_names(name, inner)
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise ValueError(
                f"The `update` of metric {name!r} needs `{parameter.name}`. After the attributions, a callback "
                f"offers: {', '.join(OFFERED)}."
            )
    return names


class _LiveModel(nn.Module):
    """The ``model`` that a metric's ``update`` gets. It maps inputs to a table of scores, at the run's precision.

    ``by_class`` expands a binary task's single output to a column per class, so that ``target`` can index it.
    """

    def __init__(self, explained: ExplainedBatch, *, by_class: bool) -> None:
        super().__init__()
        self._model, self._like, self._scale = explained.model, explained.batch, explained.facts.scale
        self.module, self.training = self._model.module, False
        self._has_two_sides = by_class and explained.task.is_single_output_binary

    def forward(self, inputs: object) -> Tensor:
        with self._model.precision():
            scores = self._model.scores(self._like.attach_held(inputs), self._scale)
        return scores.per_class() if self._has_two_sides else scores.table
