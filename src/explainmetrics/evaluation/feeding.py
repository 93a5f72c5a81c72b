"""Giving each metric what its ``update`` takes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from explainmetrics.core.maps import Axis, ChannelDim, per_input
from explainmetrics.explainers.explain import Explanation
from explainmetrics.metrics.faithfulness import CurveMetric
from explainmetrics.metrics.per_sample import SampleMetric
from explainmetrics.model.axes import channel_axis
from explainmetrics.model.inputs import Batch, Forward, batch_size, call, fresh, take
from explainmetrics.model.modes import override, probing
from explainmetrics.model.outputs import logits

OFFERED = ("inputs", "labels", "target", "regions", "mask", "model")


def wanted(name: str, metric: Metric) -> set[str]:
    """The arguments, after the attributions, that a metric's ``update`` takes by name."""
    if not isinstance(metric, Metric):
        raise TypeError(f"Metric {name!r} must be an instance of torchmetrics.Metric, got {metric!r}.")
    if getattr(metric, "reduction", None) == "none":
        raise ValueError(f"Metric {name!r} keeps a score per sample, which cannot be logged. Use `reduction='mean'`.")
    names: set[str] = set()
    for parameter in list(inspect.signature(metric.update).parameters.values())[1:]:
        if parameter.name in OFFERED:
            names.add(parameter.name)
        elif parameter.default is parameter.empty and "VAR" not in parameter.kind.name:
            raise ValueError(
                f"The `update` of metric {name!r} needs `{parameter.name}`. After the attributions, a callback "
                f"offers: {', '.join(OFFERED)}."
            )
        elif parameter.kind is parameter.VAR_KEYWORD:  # a wrapper, which hands them on
            inner = [m for m in metric.modules() if m is not metric and isinstance(m, SampleMetric)]
            if any(isinstance(m, CurveMetric) for m in inner):
                raise ValueError(f"Metric {name!r} wraps Deletion or Insertion, which need the module. Pass them bare.")
            names.update(*(wanted(name, m) for m in inner))
    return names


class LiveModel(nn.Module):
    """The LightningModule as a function from a batch's inputs to logits, at the Trainer's precision."""

    def __init__(self, module: nn.Module, forward: Forward | None, precision: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.how, self.precision = module, forward, precision

    def forward(self, inputs: Any) -> Tensor:
        with self.precision():
            return logits(call(self.module, inputs, self.how), batch_size(inputs))


class Feed:
    """One explained batch, less the sampler's padding and the samples without a label."""

    def __init__(
        self, model: LiveModel, batch: Batch, explanation: Explanation, real: slice, layer: nn.Module | None
    ) -> None:
        self._model, self._batch, self._explanation = model, batch, explanation
        self._layer = layer
        self._keep = torch.zeros_like(explanation.columns, dtype=torch.bool)
        self._keep[real] = explanation.columns[real] >= 0
        self._count = int(self._keep.sum())

    def kept(self, value: Any) -> Any:
        return value if self._count == len(self._keep) else take(value, self._keep.cpu(), len(self._keep))

    def give(self, metric: Metric, names: set[str], channel_dim: ChannelDim) -> None:
        ours = [m for m in metric.modules() if isinstance(m, SampleMetric)]  # perhaps inside a wrapper
        axes, mask = self.layout(ours[0].channel_dim if ours and ours[0].channel_dim != "auto" else channel_dim)
        with override(ours, "channel_dim", axes):
            if isinstance(metric, CurveMetric):
                self._give_curve(metric, mask)
                return
            offered = {**self._batch._asdict(), "target": self._explanation.columns, "mask": mask}
            attributions, given = (self._explanation.attributions, {name: offered[name] for name in names - {"model"}})
            if self._count:
                attributions, given = self.kept((attributions, given))
            elif "model" in names:  # nothing counts, but a sharded model's other ranks expect the passes
                metric = metric.clone()
            else:
                return
            if type(metric).__module__.startswith("explainmetrics."):
                metric.update(attributions, **given)
                return
            # The user's metric may write to what it gets, draw random numbers or run the model.
            with probing(self._model, grad=False):
                metric.update(
                    fresh(attributions), **fresh(given), **({"model": self._model} if "model" in names else {})
                )

    def _give_curve(self, metric: CurveMetric, mask: Any) -> None:
        attributions, columns, single = self._explanation
        classes = torch.ones_like(columns) if single else columns  # the logit that was explained is class 1's
        live: dict[str, Any] = {}
        if metric.model is None or metric.model is self._model.module:
            live = {"model": self._model.module, "forward": self._model.how}
        with self._model.precision():
            metric.update(attributions, self._batch.inputs, classes, mask, keep=self._keep, **live)

    def layout(self, channel_dim: ChannelDim) -> tuple[ChannelDim, Any]:
        """The attributions' channel axes, and the padding mask in the shape of their maps."""
        attributions, mask = self._explanation.attributions, self._batch.mask
        items = attributions if isinstance(attributions, tuple) else (attributions,)
        axes = per_input(channel_dim, len(items))
        found = [_layout(self._model, x, mask, axis, self._layer) for x, axis in zip(items, axes, strict=True)]
        axes, masks = zip(*found, strict=True)
        if mask is not None and all(m is None for m in masks) and items[0].ndim == 3 and not mask.all():
            raise ValueError(
                f"The padding mask has shape {tuple(mask.shape)}, which does not fit attributions of shape "
                f"{tuple(items[0].shape)}. Pass `mask=lambda inputs: ...` to mark their real positions."
            )
        if isinstance(attributions, tuple):
            return axes, None if mask is None else masks
        return axes[0], masks[0]


def _layout(
    model: nn.Module, item: Tensor, mask: Tensor | None, axis: Axis, layer: nn.Module | None
) -> tuple[Axis, Any]:
    tokens = mask is not None and item.ndim == 3 and mask.shape == item.shape[:2]
    if axis == "auto" and layer is not None and item.ndim > 2:
        axis = 1 if item.shape[1] == 1 < item.ndim - 2 else channel_axis(model, layer, item)  # Grad-CAM keeps one
    elif axis == "auto" and tokens:
        axis = -1
    if mask is not None and axis is None and item.shape[:-1] == mask.shape:
        return axis, mask[..., None].expand_as(item)
    shapes = [item.shape] + [item.shape[:i] + item.shape[i + 1 :] for i in {1, item.ndim - 1}]
    return axis, mask if mask is not None and mask.shape in shapes else None


def scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A metric's result as values to log: a dict's entries and a vector's elements go under its name."""
    if isinstance(value, Tensor) and value.ndim:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from scalars(f"{name}/{key}", item)
    else:
        yield name, value
