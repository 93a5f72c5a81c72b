"""Which axis of a tensor holds the samples, and whether they interact."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.model.execution.gradients import backward
from explainmetrics.model.trace.graph import Node, ancestors

_ROUNDING = 1e-4  # of a sample's own gradient; subtracting a batch's maximum before a softmax leaks this little
_PER_SAMPLE = ("conv2d", "conv3d", "max_pool2d", "avg_pool2d", "relu", "gelu", "silu", "dropout", "tap")


class SampleAxes(NamedTuple):
    """The axes that can hold the samples, and whether the samples reach into each other's slices along all of them."""

    axes: list[int]
    interact: bool = False


def axes_of_length(shape: Sequence[int], size: int) -> SampleAxes:
    return SampleAxes([axis for axis, length in enumerate(shape) if length == size])


def find_sample_axes(table: Tensor, tensors: Sequence[Tensor]) -> list[SampleAxes]:
    """Differentiate every other row of ``table``, then the rest, and see which slices each half reaches."""
    size = len(table)
    even = torch.arange(size, device=table.device) % 2 == 0
    # Unequal weights, since a row of probabilities has a constant sum.
    weights = torch.rand(table.shape[1], generator=torch.Generator().manual_seed(0)).add(0.5).to(table)
    candidates = [axes_of_length(tensor.shape, size).axes for tensor in tensors]
    confined = [list(axes) for axes in candidates]
    for half in (even, ~even):
        for number, gradient in enumerate(backward(table, tensors, half[:, None] * weights, True)):
            if gradient is not None and gradient.numel():
                confined[number] = [axis for axis in confined[number] if _stays_within(gradient, axis, half)]
    pairs = zip(confined, candidates, strict=True)
    return [SampleAxes(axes or others, interact=bool(others) and not axes) for axes, others in pairs]


def _stays_within(gradient: Tensor, axis: int, half: Tensor) -> bool:
    peaks = gradient.movedim(axis, 0).reshape(len(half), -1).float().nan_to_num(0, 0, 0).abs().amax(1)
    return bool(peaks.masked_fill(half.to(peaks.device), 0).max() <= _ROUNDING * peaks.max())


def is_plainly_per_sample(node: Node) -> bool:
    """Whether a tensor comes only from operations that cannot mix samples, which spares a backward pass."""
    for step in {other.writer for other in ancestors(node) if other.writer and not other.is_weight}:
        uses_running_statistics = step.name == "batch_norm" and not step.argument(5, "training")
        is_elementwise = (
            step.name in ("add", "mul") and len({len(x.shape) for x in step.inputs if not x.is_weight}) == 1
        )
        if not (step.name in _PER_SAMPLE or uses_running_statistics or is_elementwise):
            return False
    return True
