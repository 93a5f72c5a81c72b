"""Giving each metric what it takes from an explained batch."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import fresh, take, tensors_in
from explainmetrics.core.regions import are_boxes, filled_boxes
from explainmetrics.core.types import ChannelDim
from explainmetrics.explainers.base import ExplainedBatch, explained_inputs
from explainmetrics.metrics.sample_metric import BatchNotes, SampleMetric, noting
from explainmetrics.model.bound import BoundModel

OFFERED = ("inputs", "labels", "target", "regions", "mask", "model")


@runtime_checkable
class ReadsExplainedBatch(Protocol):
    """A metric that takes the whole explained batch. Any other gets the arguments that its ``update`` names."""

    def update_explained(self, explained: ExplainedBatch) -> None: ...


def wanted(name: str, metric: Metric) -> set[str]:
    """The arguments, after the attributions, that a metric's ``update`` takes by name."""
    if not isinstance(metric, Metric):
        raise TypeError(f"Metric {name!r} must be an instance of torchmetrics.Metric, got {metric!r}.")
    names: set[str] = set()
    for parameter in list(inspect.signature(metric.update).parameters.values())[1:]:
        if parameter.name in OFFERED:
            names.add(parameter.name)
        elif parameter.kind is parameter.VAR_KEYWORD:  # a wrapper, which hands them on
            for inner in _ours(metric):
                if inner is not metric and isinstance(inner, ReadsExplainedBatch):
                    raise ValueError(f"Metric {name!r} wraps metrics that need the module. Pass them bare.")
                names |= set() if inner is metric else wanted(name, inner)
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            raise ValueError(
                f"The `update` of metric {name!r} needs `{parameter.name}`. After the attributions, a callback "
                f"offers: {', '.join(OFFERED)}."
            )
    return names


def reads_sign(metric: Metric) -> bool:
    ours = _ours(metric)
    return not ours or any(inner.reads_sign for inner in ours)


def feed(metric: Metric, names: set[str], explained: ExplainedBatch) -> None:
    """Update ``metric`` with the samples that count. ``names`` are those that it wants."""
    if isinstance(metric, ReadsExplainedBatch):
        metric.update_explained(explained)
        return
    ours = _ours(metric)
    own = ours[0].channel_dim if ours else "auto"
    attributions, arguments = (
        _single_or_tuple(explained.explanation.attributions),
        _arguments(explained, names, own, bool(ours)),
    )
    channel_dim: ChannelDim = explained.channel_axes(own) if ours else "auto"
    if type(metric).__module__.startswith("explainmetrics."):
        with noting(BatchNotes(channel_dim, explained.counted)):
            metric.update(attributions, **arguments)
        return
    counted = explained.counted.cpu()
    if not counted.any():
        if "model" not in names:
            return
        metric = metric.clone()  # nothing counts, but a sharded model's other ranks expect the passes
    elif not counted.all():
        attributions, arguments = take((attributions, arguments), counted, len(counted))
    declared = inspect.signature(metric.update).parameters  # some wrappers take nothing but tensors
    arguments = {name: value for name, value in arguments.items() if value is not None or name in declared}
    # The user's metric may write to what it gets, draw random numbers or run the model.
    model = {"model": _LiveModel(explained.model, explained.batch)} if "model" in names else {}
    with (
        noting(BatchNotes(channel_dim)),
        explained.model.at_precision(nullcontext).measuring(grad=False, spared=metric),
    ):
        metric.update(fresh(attributions), **fresh(arguments), **model)


def scalars(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """A metric's result as single values: a dict's entries and a vector's elements go under its name."""
    if isinstance(value, Tensor) and value.ndim:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from scalars(f"{name}/{key}", item)
    else:
        yield name, torch.as_tensor(value)


class _LiveModel(nn.Module):
    """The model as a function from a batch's inputs to its table of scores, at the run's precision."""

    def __init__(self, model: BoundModel, like: Batch) -> None:
        super().__init__()
        self.module, self.training = model.module, False
        self._model, self._like, self._scale = model, like, model.facts(like).scale

    def forward(self, inputs: object) -> Tensor:
        with self._model.precision():
            return self._model.scores(self._like.like_inputs(inputs), self._scale).table


def _ours(metric: Metric) -> list[SampleMetric]:
    """The metric itself, or those inside a wrapper."""
    return [inner for inner in metric.modules() if isinstance(inner, SampleMetric)]


def _arguments(explained: ExplainedBatch, names: set[str], channel_dim: ChannelDim, is_ours: bool) -> dict[str, object]:
    batch, classes = explained.batch, explained.explanation.classes
    is_single = explained.model.facts(batch).width == 1
    offered = {
        "inputs": batch.users_inputs,
        "labels": batch.labels,
        "regions": batch.regions,
        "target": torch.zeros_like(classes) if is_single else classes,
    }
    if "regions" in names and is_ours:
        offered["regions"] = _on_the_image(explained)
    if "mask" in names:
        masks = explained.masks(channel_dim)
        offered["mask"] = masks and _single_or_tuple(masks)
    return {name: value for name, value in offered.items() if name in names}


def _on_the_image(explained: ExplainedBatch) -> object:
    """Boxes are in the input's pixels, which a layer's maps do not show."""
    regions, roles = explained.batch.regions, explained_inputs(explained.model, explained.batch, explained.features)
    if not isinstance(regions, Tensor) or len(roles) != 1:
        return regions
    shape = tensors_in(explained.batch.inputs)[roles[0].position].shape
    channels = explained.model.facts(explained.batch).sites[roles[0].position].channels
    size = [length for axis, length in enumerate(shape) if axis not in (0, channels)]
    is_coarse_mask = regions.shape[1:] == explained.explanation.attributions[0].shape[-2:]
    return filled_boxes(regions, size) if are_boxes(regions, size) and not is_coarse_mask else regions


def _single_or_tuple(items: tuple[Tensor | None, ...]) -> object:
    return items[0] if len(items) == 1 else items
