"""Finding a tensor's batch dimension, and whether samples interact, from gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.model.execution.gradients import backward, earlier_nodes, scaled_backward
from explainmetrics.model.execution.outputs import Output
from explainmetrics.model.probing.rounding import Rounding
from explainmetrics.model.trace.endings import attach_exact_gradients, find_ending
from explainmetrics.model.trace.graph import Trace, reachable

_ROUNDING = 1e-4  # of a sample's own gradient; subtracting a batch's maximum before a softmax leaks this little


class SampleAxes(NamedTuple):
    """A tensor's candidate batch dimensions, and whether gradients leak between samples along all of them."""

    axes: list[int]
    interact: bool = False
    has_gradient: bool = True
    dead_ends: Sequence[int] = ()  # the axes along which some sample's last slice has no gradient


def axes_of_length(shape: Sequence[int], size: int) -> SampleAxes:
    """Return the dimensions of length ``size`` as the candidate batch dimensions."""
    return SampleAxes([axis for axis, length in enumerate(shape) if length == size])


def find_sample_axes(
    table: Tensor, tensors: Sequence[Tensor], coarsest: torch.dtype, *, may_repeat: bool
) -> tuple[list[SampleAxes], bool]:
    """Find each tensor's batch dimension, by which slices get gradients from the even and the odd rows of ``table``.

    Also return whether the graph can be differentiated twice. If it cannot, only the even rows are used.
    """
    even = torch.arange(len(table), device=table.device) % 2 == 0
    seed = even[:, None] * mixing_weights(table)
    halves = [(even, [x if x is None else x.clone() for x in backward(table, tensors, seed, may_repeat)])]
    leak = max(_ROUNDING, Rounding(coarsest).relative(torch.float32))
    repeats = may_repeat and (not _has_custom_backward(table) or _repeats(table, tensors, *halves[0], leak))
    if repeats and coarsest == torch.float16:
        halves = [(even, list(scaled_backward(table, tensors, seed, coarsest, keep_graph=True)))]
    if repeats:
        halves.append((~even, list(scaled_backward(table, tensors, ~even[:, None] * mixing_weights(table), coarsest))))
    results = []
    for number, tensor in enumerate(tensors):
        candidates = axes_of_length(tensor.shape, len(table)).axes
        reached = [(x, half) for half, gradients in halves if (x := gradients[number]) is not None and x.numel()]
        confined = [axis for axis in candidates if all(_stays_within(x, axis, half, leak) for x, half in reached)]
        ends = [
            (axis, x.select(axis, -1)[half]) for x, half in reached if x.ndim == 3 and 0 in confined for axis in (1, 2)
        ]
        dead = [axis for axis, end in ends if (end == 0).all(1).any()]
        results.append(SampleAxes(confined or candidates, bool(candidates) and not confined, bool(reached), dead))
    return results, repeats


def avoid_saturation(trace: Trace, output: Output, module: nn.Module) -> None:
    """Keep a saturated final softmax or sigmoid from zeroing a gradient, where only its nonzero pattern matters."""
    ending = find_ending(trace.node(output.source), module)
    slopes = attach_exact_gradients(ending, trace)
    if len(ending.steps) == len(slopes) == 1 and not ending.is_tapped:
        slopes[0].normalise(len(output.table))


def mixing_weights(table: Tensor) -> Tensor:
    """Return a fixed weight for each output. They are unequal, since a row of probabilities has a constant sum."""
    return torch.rand(table.shape[1], generator=torch.Generator().manual_seed(0)).add(0.5).to(table)


def _has_custom_backward(table: Tensor) -> bool:
    nodes = reachable([table.grad_fn] if table.grad_fn else [], earlier_nodes)
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)


def _repeats(
    table: Tensor, tensors: Sequence[Tensor], half: Tensor, first: Sequence[Tensor | None], leak: float
) -> bool:
    """Check whether a second backward pass gives the same gradients. Fused kernels may overwrite saved tensors."""
    try:
        second = backward(table, tensors, half[:, None] * mixing_weights(table), True)
    except Exception as error:
        log_error("A second backward pass through one graph", error)
        return False
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None and a.numel()]
    return all((a - b).abs().max() <= leak * a.abs().max() for a, b in pairs)


def _stays_within(gradient: Tensor, axis: int, half: Tensor, leak: float) -> bool:
    """Check whether the gradient is zero, up to ``leak``, outside the slices along ``axis`` that ``half`` marks."""
    peaks = gradient.movedim(axis, 0).reshape(len(half), -1).float().nan_to_num(0, 0, 0).abs().amax(1)
    return bool(peaks.masked_fill(half.to(peaks.device), 0).max() <= leak * peaks.max())
