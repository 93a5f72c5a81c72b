"""How much of a target's probability hangs on a concept: what is lost when it is subtracted at a layer."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from explainmetrics.concepts.pooling import Pooling
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.scores import class_values
from explainmetrics.model.task import Activation


def drops(
    model: BoundModel, intact: Pass, layer: str, differences: Tensor, pooling: Pooling, activation: Activation
) -> Iterator[Tensor]:
    """For each concept's difference of means, the ``(B, n_classes)`` fall in the outputs' values. Each takes a pass."""
    (layout,) = intact.layouts([layer])
    scale = intact.scores.scale
    unlabelled = replace(intact.batch, labels=None)  # the study has checked the labels, and numbered them anew
    transform = model.task(intact.facts, unlabelled).activation(activation, scale, unlabelled)
    before = class_values(intact.scores.table.float(), scale, transform)
    for difference in differences:
        shift = _spread(difference.nan_to_num(0, 0, 0), layout, pooling).movedim(0, intact.sample_axis(layer))
        after = model.shifted(intact.batch, {layer: -shift}).table
        yield before - class_values(after.float(), scale, transform)


def _spread(difference: Tensor, layout: Layout, pooling: Pooling) -> Tensor:
    """A CAV's features in a shape that broadcasts over the layer's output: if pooled, to every real position."""
    if pooling.pool is None or len(layout.shape) <= 2:
        return difference.reshape(1, *layout.shape[1:])
    axis = layout.channel_axis(pooling.channel_dim)
    assert axis is not None
    shift = difference.reshape([-1 if other == axis else 1 for other in range(len(layout.shape))])
    mask = layout.mask(pooling.channel_dim, keep_special=not pooling.ignore_special_tokens)
    return shift if mask is None else torch.where(mask.unsqueeze(axis).to(shift.device), shift, 0)
