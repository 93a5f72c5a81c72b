"""A concept's impact: how far a target's probability drops when the concept is subtracted at a layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.data.labels import indices_on
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import Selection
from explainmetrics.model.passes import Pass
from explainmetrics.model.pooling import Pooling
from explainmetrics.model.scores import class_values
from explainmetrics.model.task import Activation


class Falls(NamedTuple):
    """Per sample: its target or -1, the drop in that target's output, and the drop's gradient (``slopes``).

    The gradient is with respect to the subtracted difference of means.
    """

    targets: Tensor
    values: Tensor
    slopes: Tensor


class Subtraction:
    """Reruns one batch with a concept's difference of means subtracted from a layer's output."""

    def __init__(self, model: BoundModel, intact: Pass, layer: str, pooling: Pooling, activation: Activation) -> None:
        self._model, self._intact, self._layer, self._pooling = model, intact, layer, pooling
        (self._layout,) = intact.layouts([layer])
        self._padded = intact.scores
        if (position := intact.facts.scored_input) is not None:  # the softmax over positions leaves the padding out
            self._padded = model.at_layer(None).outline(intact.batch, [position], scores=True).class_scores
        unlabelled = replace(intact.batch, labels=None)  # the study has checked the labels, and renumbered them
        self._transform = model.task(intact.facts, unlabelled).activation(activation, intact.scores.scale, unlabelled)

    def falls(self, difference: Tensor, classes: Sequence[int], selection: Selection) -> list[Falls]:
        """Subtract ``difference``, and return the drops in the targets' outputs, one ``Falls`` per backward pass.

        It takes one forward pass, and a backward pass for each target that a sample counts for.
        """
        layer, intact, results = self._layer, self._intact, []
        shifts = {layer: -self._broadcastable(difference.nan_to_num(0, 0, 0)).movedim(0, intact.sample_axis(layer))}
        with self._model.differentiate(intact.batch, [layer], shifts=shifts) as (shifted, differentiator):
            after = self._values(shifted, classes)
            falls = self._values(intact, classes) - after.detach()
            for targets, (slopes,) in differentiator.of_selection(selection._replace(table=after)):
                # With any pooling, the difference is subtracted at every position, so their gradients are summed.
                layout = self._pooling.pool and self._layout
                slopes = replace(self._pooling, pool="mean").gradients(slopes, layout, intact.facts.coarsest)
                results.append(Falls(targets, falls.gather(1, targets.clamp(min=0)[:, None])[:, 0], slopes))
        return results

    def _values(self, forward_pass: Pass, classes: Sequence[int]) -> Tensor:
        """Return the ``(B, len(classes))`` outputs of a forward pass, after the activation function."""
        table = forward_pass.scores.table.float()
        table = self._padded.without_padding(table) if self._transform == "softmax" else table
        table = class_values(table, forward_pass.scores.scale, self._transform)
        return table[:, indices_on(table.device, tuple(classes))]

    def _broadcastable(self, difference: Tensor) -> Tensor:
        """Reshape ``difference`` to broadcast over the layer's output. With pooling, it covers the pooled positions."""
        layout, pooling = self._layout, self._pooling
        if pooling.pool is None or len(layout.shape) <= 2:
            return difference.reshape(1, *layout.shape[1:])
        axis = layout.channel_axis(pooling.channel_dim)
        assert axis is not None
        shift = difference.reshape([-1 if other == axis else 1 for other in range(len(layout.shape))])
        mask = pooling.mask(layout, shift.device)
        return shift if mask is None else torch.where(mask.unsqueeze(axis), shift, 0)
