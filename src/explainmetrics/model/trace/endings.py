"""Whether a model returns logits or probabilities, and exact gradients through a saturated last step."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import wide_device
from explainmetrics.core.rows import per_row
from explainmetrics.core.subclasses import as_plain
from explainmetrics.model.trace.graph import SQUASHING, Node, Step, Trace, reachable, sources
from explainmetrics.model.trace.links import CASTING, COPYING, PERMUTING, RESHAPING

Scale = Literal["logit", "probability", "log_probability"]

_SCALES: dict[str, Scale] = {
    **dict.fromkeys(("softmax", "sigmoid", "exp"), "probability"),
    **dict.fromkeys(("log_softmax", "log_sigmoid", "log"), "log_probability"),
}
_JOINING = ("cat", "stack", "hstack", "vstack", "column_stack", "chunk", "split", "unbind")
_PICKING = ("getitem", "select", "slice", "narrow", "gather", "index_select", "max", "amax", "nan_to_num")
_KEEPING = (*RESHAPING, *PERMUTING, *CASTING, *COPYING, *_JOINING, *_PICKING, "clamp", "clamp_min")
# An ensemble, a mixture or a pool of probabilities is one too.
_MIXING = (
    "add",
    "mul",
    "mean",
    "sum",
    "einsum",
    "matmul",
    *(f"{kind}_pool{n}d" for kind in ("avg", "max", "adaptive_avg") for n in (1, 2, 3)),
)
_LARGEST_GAP = 300  # between logits; float64 holds exp(-2 * gap) with room to spare


class Ending(NamedTuple):
    """The scale of a model's scores, and the softmax or sigmoid steps that they all come from."""

    scale: Scale = "logit"
    steps: tuple[Step, ...] = ()
    is_tapped: bool = False  # whether a layer that we differentiate at comes after those steps


def find_ending(scores: Node, module: nn.Module, constants: Mapping[Node, Tensor] | None = None) -> Ending:
    """With the trace's ``constants``, those that the probabilities are mixed with must be weights of a mixture."""
    scales: tuple[Scale, ...] = ("probability", "log_probability")
    for scale in scales:
        claims = list(reachable([(scores, scale)], lambda claim: _grounds(*claim) or ()))
        steps = [node.writer for node, _ in claims if node.writer]
        mixed_in = [node for step in steps if step.name in _MIXING for node in step.inputs]
        weights = [constants[node] for node in mixed_in if constants and node in constants]
        if all(_grounds(*claim) is not None for claim in claims) and all(map(_are_shares, weights)):
            squashing = tuple(step for step in steps if step.name in SQUASHING)
            return Ending(scale, squashing, is_tapped=any(step.name == "tap" for step in steps))
    *_, origin = reachable(
        [scores], lambda node: sources(node)[:1] if node.writer and node.writer.name in _KEEPING else ()
    )
    return Ending(_scripted_scale(module) if origin.writer is None else "logit")


def _are_shares(weights: Tensor) -> bool:
    """True for a mask and for shares of a whole, but not for the values that a soft argmax averages."""
    weights = torch.atleast_1d(weights.detach().cpu().double())
    is_within_one = any((weights.sum(axis) <= 1.01).all() for axis in range(weights.ndim) if weights.shape[axis] > 1)
    are_flags = ((weights == 0) | (weights == 1)).all()
    return bool(((weights >= 0) & (weights <= 1)).all() and (are_flags or is_within_one or weights.numel() == 1))


def _grounds(node: Node, scale: Scale) -> list[tuple[Node, Scale]] | None:
    """What its operands must be for ``node`` to be on ``scale``; None if it cannot be."""
    step = node.writer
    if step is None:
        return None
    if step.name in SQUASHING:
        return [] if _SCALES[step.name] == scale else None
    operands = [source for source in step.inputs if not source.is_discrete]
    if not operands:
        return None
    if step.name in ("exp", "log") and _SCALES[step.name] == scale:
        return [(operands[0], "probability" if step.name == "log" else "log_probability")]
    if step.name in _KEEPING or (scale == "probability" and _keeps_probabilities(step)):
        return [(operand, scale) for operand in operands]
    return None


def _keeps_probabilities(step: Step) -> bool:
    """True for ``(p + q) / 2``, ``1 - p`` and ``p / p.sum()``, but not for ``30 * p - 15`` or ``p / (1 - p)``."""
    number = next((x for x in step.args[:2] if isinstance(x, int | float)), None)
    if step.name == "sub":
        return number == 1
    if step.name == "div":
        divisor = step.inputs[-1].writer
        return number >= 1 if number is not None else divisor is not None and divisor.name == "sum"
    if step.name in ("add", "mul") and number is not None:
        return 0 <= number <= (1 if step.name == "mul" else 1e-3)
    return step.name in _MIXING


def _scripted_scale(module: nn.Module) -> Scale:
    """TorchScript hides its operations from a trace, but lists them in its graph."""
    scripted = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    inner = {child for part in scripted for child in part.children()}
    outermost = [part for part in scripted if part not in inner]
    if not outermost or not hasattr(outermost[-1], "forward"):
        return "logit"
    graph = outermost[-1].inlined_graph  # its nodes live only as long as it does
    operation = next(graph.outputs()).node()
    while (name := operation.kind().removeprefix("aten::").rstrip("_")) in _KEEPING:
        operation = next(operation.inputs()).node()
    return _SCALES[name] if name in SQUASHING else "logit"


class ExactSlope:
    """Replaces the backward pass of one softmax or sigmoid, which torch computes from its rounded result.

    A slope too small for the model's dtype is scaled up, per sample, so that the gradient keeps its direction.
    After :meth:`normalise`, all slopes are scaled up, and ``shrinkage`` holds the factors that undo it.
    """

    def __init__(self, step: Step, trace: Trace) -> None:
        self._name, self._logits = step.name, as_plain(trace.operands[step])
        axis = step.argument(1, "dim")
        self._axis = axis if isinstance(axis, int) else (0 if self._logits.ndim in (0, 1, 3) else 1)
        self._smallest = 1e-250 if self._logits.dtype == torch.float64 else 1e-25
        self._floor = self._smallest
        self.shrinkage: Tensor | None = None
        node = trace.values[step.outputs[0]].grad_fn
        while node is not None and node.name() == "AliasBackward0":  # a tensor subclass wraps each result in one
            node = node.next_functions[0][0]
        if node is not None:
            node.register_hook(self._backward)

    def normalise(self, size: int) -> None:
        """For the one ending of ``size`` samples' scores. This keeps even float16 from underflowing."""
        if self._logits.squeeze().ndim <= 2 and self._logits.shape[:1] == (size,):
            self._floor = 1

    def _backward(self, rounded: tuple[Tensor, ...], incoming: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
        if incoming[0] is None:
            return rounded
        device = wide_device(self._logits.device)
        logits, upstream = self._logits.to(device).double(), incoming[0].to(device).double()
        slope = _slope(self._name, logits, upstream, self._axis)
        rows = len(logits) if logits.ndim else 1
        with torch.no_grad():  # the slope itself stays differentiable, for second derivatives
            gain = slope.reshape(rows, -1).abs().amax(1) / upstream.reshape(rows, -1).abs().amax(1)
            gain = gain.where((gain > 0) & (gain < torch.inf), 1)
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
