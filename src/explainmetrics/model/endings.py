"""Whether a model returns logits or probabilities, and exact gradients through a saturated last step."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import wide_device
from explainmetrics.core.rows import per_row, row_peak
from explainmetrics.model.links import CASTING, COPYING, PERMUTING, RESHAPING
from explainmetrics.model.trace import SQUASHING, Node, Step, Trace, reachable

Scale = Literal["logit", "probability", "log_probability"]

_SCALES: dict[str, Scale] = {
    **dict.fromkeys(("softmax", "sigmoid", "exp"), "probability"),
    **dict.fromkeys(("log_softmax", "log_sigmoid", "log"), "log_probability"),
}
_REARRANGING = (*RESHAPING, *PERMUTING, *CASTING, *COPYING, "getitem", "select", "slice", "cat", "stack", "gather")
# Probabilities that are clamped, complemented, or averaged over an ensemble are still no logits.
_ARITHMETIC = ("clamp", "clamp_min", "add", "sub", "mul", "div", "mean", "sum", "amax", "exp", "log")
_LARGEST_GAP = 300  # between logits; float64 holds exp(-2 * gap) with room to spare


class Ending(NamedTuple):
    """The scale of a model's scores, and the softmax or sigmoid steps that they all come from."""

    scale: Scale = "logit"
    steps: tuple[Step, ...] = ()
    is_tapped: bool = False  # whether a layer that we differentiate at comes after those steps


def find_ending(scores: Node, module: nn.Module) -> Ending:
    def operands(node: Node) -> Iterator[Node]:
        if node.writer is not None and node.writer.name in (*_REARRANGING, *_ARITHMETIC):
            yield from (source for source in node.writer.inputs if not source.is_discrete)

    steps = []
    for node in reachable([scores], operands):
        if node.writer is None:
            return Ending() if node.is_weight else Ending(_scripted_scale(module))
        if node.writer.name not in SQUASHING and not any(operands(node)):
            return Ending()
        steps.append(node.writer)
    scale = next(_SCALES[step.name] for step in steps if step.name in _SCALES)
    squashing = tuple(step for step in steps if step.name in SQUASHING)
    return Ending(scale, squashing, any(step.name == "tap" for step in steps))


def _scripted_scale(module: nn.Module) -> Scale:
    """TorchScript hides its operations from a trace, but lists them in its graph."""
    scripted = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    inner = {child for part in scripted for child in part.children()}
    outermost = [part for part in scripted if part not in inner]
    if not outermost or not hasattr(outermost[-1], "forward"):
        return "logit"
    graph = outermost[-1].inlined_graph  # its nodes live only as long as it does
    operation = next(graph.outputs()).node()
    while (name := operation.kind().removeprefix("aten::").rstrip("_")) in _REARRANGING:
        operation = next(operation.inputs()).node()
    return _SCALES[name] if name in SQUASHING else "logit"


class ExactSlope:
    """Replaces the backward pass of one softmax or sigmoid, which torch computes from its rounded result.

    A slope too small for the model's dtype is scaled up, per sample, so that the gradient keeps its direction.
    After :meth:`normalise`, all slopes are scaled up, and ``shrinkage`` holds the factors that undo it.
    """

    def __init__(self, step: Step, trace: Trace) -> None:
        self._name, self._logits = step.name, trace.operands[step].detach()
        axis = step.argument(1, "dim")
        self._axis = axis if isinstance(axis, int) else (0 if self._logits.ndim in (0, 1, 3) else 1)
        self._smallest = 1e-250 if self._logits.dtype == torch.float64 else 1e-25
        self._floor = self._smallest
        self.shrinkage: Tensor | None = None
        node = trace.values[step.outputs[0]].grad_fn
        if node is not None:
            node.register_hook(self._backward)

    def normalise(self, size: int) -> None:
        """For the one ending of ``size`` samples' scores. This keeps even float16 from underflowing."""
        if self._logits.squeeze().ndim <= 2 and self._logits.shape[:1] == (size,):
            self._floor = 1

    def _backward(self, rounded: tuple[Tensor, ...], incoming: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
        if incoming[0] is None:
            return rounded
        device = wide_device(self._logits)
        logits, upstream = self._logits.to(device).double(), incoming[0].to(device).double()
        slope = _slope(self._name, logits, upstream, self._axis)
        rows = len(logits) if logits.ndim else 1
        gain = (row_peak(slope.reshape(rows, -1)) / row_peak(upstream.reshape(rows, -1))).nan_to_num(1)
        gain = gain.where(gain > 0, 1)
        shrinkage = gain / gain.clamp(min=self._floor)
        if self._floor == 1:
            self.shrinkage = shrinkage.clamp(min=self._smallest)
        lifted = (slope / per_row(shrinkage, slope)).reshape(rounded[0].shape)
        return (lifted.to(rounded[0].dtype).to(rounded[0].device),)


def exact_slopes(ending: Ending, trace: Trace) -> list[ExactSlope]:
    return [ExactSlope(step, trace) for step in ending.steps if step in trace.operands]


def _slope(name: str, logits: Tensor, upstream: Tensor, axis: int) -> Tensor:
    """The gradient at the logits, written so that no probability is ever subtracted from 1."""
    if name in ("sigmoid", "log_sigmoid"):
        logits = logits.clamp(-_LARGEST_GAP, _LARGEST_GAP)
        slope = upstream * torch.sigmoid(-logits)
        return slope * torch.sigmoid(logits) if name == "sigmoid" else slope
    top = logits.argmax(axis, keepdim=True)
    gaps = (logits - logits.gather(axis, top)).scatter(axis, top, -torch.inf)
    # Moving all other classes up alike keeps their proportions, and with them the gradient's direction.
    excess = (-gaps.amax(axis, keepdim=True) - _LARGEST_GAP).clamp(min=0).nan_to_num(0, 0)
    gaps = (gaps + excess).clamp(min=-2 * _LARGEST_GAP)
    probabilities = gaps.scatter(axis, top, 0).softmax(axis)
    if name == "softmax":
        upstream = probabilities * (upstream - upstream.gather(axis, top))
    others = (upstream - probabilities * upstream.sum(axis, keepdim=True)).scatter(axis, top, 0)
    return others.scatter(axis, top, -others.sum(axis, keepdim=True))  # the slopes sum to zero
