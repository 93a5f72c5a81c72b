"""Detecting a model's final softmax or sigmoid, and computing exact gradients through it when it saturates."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import device_for_64_bit
from explainmetrics.core.rows import per_row
from explainmetrics.core.subclasses import as_plain
from explainmetrics.model.trace.graph import OUTPUT_ACTIVATIONS, Node, Step, Trace, reachable, sources
from explainmetrics.model.trace.links import CASTING, COPYING, PERMUTING, RESHAPING

Scale = Literal["logit", "probability", "log_probability"]

_SCALES: dict[str, Scale] = {
    **dict.fromkeys(("softmax", "sigmoid", "exp"), "probability"),
    **dict.fromkeys(("log_softmax", "log_sigmoid", "log"), "log_probability"),
}
_JOINING = ("cat", "stack", "hstack", "vstack", "column_stack", "chunk", "split", "unbind")
_PICKING = ("getitem", "select", "slice", "narrow", "gather", "index_select", "max", "amax", "nan_to_num")
_SCALE_PRESERVING = (*RESHAPING, *PERMUTING, *CASTING, *COPYING, *_JOINING, *_PICKING, "clamp", "clamp_min")
# These combine probabilities into a probability, as in an ensemble, a mixture or a pooling layer.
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
    """How a model ends: the scale of its scores, and the softmax or sigmoid steps that they all come from."""

    scale: Scale = "logit"
    steps: tuple[Step, ...] = ()
    is_tapped: bool = False  # whether a layer that we differentiate at comes after those steps


def find_ending(scores: Node, module: nn.Module, constants: Mapping[Node, Tensor] | None = None) -> Ending:
    """Work out from the graph whether ``scores`` are logits, probabilities or log-probabilities.

    If the trace's ``constants`` are given, any constant that the probabilities are combined with must be a valid set of
    mixture weights.
    """
    scales: tuple[Scale, ...] = ("probability", "log_probability")
    for scale in scales:
        requirements = list(
            reachable([(scores, scale)], lambda requirement: _required_operand_scales(*requirement) or ())
        )
        steps = [node.writer for node, _ in requirements if node.writer]
        mixed_in = [node for step in steps if step.name in _MIXING for node in step.inputs]
        weights = [constants[node] for node in mixed_in if constants and node in constants]
        if all(_required_operand_scales(*requirement) is not None for requirement in requirements) and all(
            map(_are_mixture_weights, weights)
        ):
            squashing = tuple(step for step in steps if step.name in OUTPUT_ACTIVATIONS)
            return Ending(scale, squashing, is_tapped=any(step.name == "tap" for step in steps))
    *_, origin = reachable(
        [scores], lambda node: sources(node)[:1] if node.writer and node.writer.name in _SCALE_PRESERVING else ()
    )
    return Ending(_scripted_scale(module) if origin.writer is None else "logit")


def _are_mixture_weights(weights: Tensor) -> bool:
    """Check for a 0/1 mask or for fractions that sum to at most 1, unlike the values that a soft argmax averages."""
    weights = torch.atleast_1d(weights.detach().cpu().double())
    is_within_one = any((weights.sum(axis) <= 1.01).all() for axis in range(weights.ndim) if weights.shape[axis] > 1)
    is_binary = ((weights == 0) | (weights == 1)).all()
    return bool(((weights >= 0) & (weights <= 1)).all() and (is_binary or is_within_one or weights.numel() == 1))


def _required_operand_scales(node: Node, scale: Scale) -> list[tuple[Node, Scale]] | None:
    """Return the scales that its operands must have for ``node`` to be on ``scale``, or None if it cannot be."""
    step = node.writer
    if step is None:
        return None
    if step.name in OUTPUT_ACTIVATIONS:
        return [] if _SCALES[step.name] == scale else None
    operands = [source for source in step.inputs if not source.is_discrete]
    if not operands:
        return None
    if step.name in ("exp", "log") and _SCALES[step.name] == scale:
        return [(operands[0], "probability" if step.name == "log" else "log_probability")]
    if step.name in _SCALE_PRESERVING or (scale == "probability" and _keeps_probabilities(step)):
        return [(operand, scale) for operand in operands]
    return None


def _keeps_probabilities(step: Step) -> bool:
    """Check whether a step maps probabilities to probabilities.

    ``(p + q) / 2``, ``1 - p`` and ``p / p.sum()`` do. ``30 * p - 15`` and ``p / (1 - p)`` do not.
    """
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
    """Read the scale from the graph of a TorchScript module, whose operations a trace cannot see."""
    scripted = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    inner = {child for part in scripted for child in part.children()}
    outermost = [part for part in scripted if part not in inner]
    if not outermost or not hasattr(outermost[-1], "forward"):
        return "logit"
    graph = outermost[-1].inlined_graph  # its nodes live only as long as it does
    operation = next(graph.outputs()).node()
    while (name := operation.kind().removeprefix("aten::").rstrip("_")) in _SCALE_PRESERVING:
        operation = next(operation.inputs()).node()
    return _SCALES[name] if name in OUTPUT_ACTIVATIONS else "logit"


class ExactGradient:
    """A float64 backward pass for one softmax or sigmoid, in place of torch's, which uses the rounded output.

    A gradient that is too small for the model's dtype is scaled up, per sample, so that it keeps its direction. After
    :meth:`normalise`, all gradients are scaled up, and ``shrinkage`` holds the factors that undo the scaling.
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
        """Scale up every sample's gradient, so that not even float16 underflows.

        Call it only for a model's sole final activation. It takes effect if the logits have one row for each of the
        ``size`` samples.
        """
        if self._logits.squeeze().ndim <= 2 and self._logits.shape[:1] == (size,):
            self._floor = 1

    def _backward(self, rounded: tuple[Tensor, ...], incoming: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
        if incoming[0] is None:
            return rounded
        device = device_for_64_bit(self._logits.device)
        logits, upstream = self._logits.to(device).double(), incoming[0].to(device).double()
        slope = _logit_gradient(self._name, logits, upstream, self._axis)
        rows = len(logits) if logits.ndim else 1
        with torch.no_grad():  # the slope itself stays differentiable, for second derivatives
            gain = slope.reshape(rows, -1).abs().amax(1) / upstream.reshape(rows, -1).abs().amax(1)
            gain = gain.where((gain > 0) & (gain < torch.inf), 1)
        shrinkage = gain / gain.clamp(min=self._floor)
        if self._floor == 1:
            self.shrinkage = shrinkage.clamp(min=self._smallest)
        scaled_up = (slope / per_row(shrinkage, slope)).reshape(rounded[0].shape)
        return (scaled_up.to(rounded[0].dtype).to(rounded[0].device),)


def attach_exact_gradients(ending: Ending, trace: Trace) -> list[ExactGradient]:
    """Attach an :class:`ExactGradient` to each step of the ending that requires a gradient, and return them."""
    return [ExactGradient(step, trace) for step in ending.steps if step in trace.operands]


def _logit_gradient(name: str, logits: Tensor, upstream: Tensor, axis: int) -> Tensor:
    """Return the gradient at the logits, computed without ever subtracting a probability from 1."""
    if name in ("sigmoid", "log_sigmoid"):
        logits = logits.clamp(-_LARGEST_GAP, _LARGEST_GAP)
        slope = upstream * torch.sigmoid(-logits)
        return slope * torch.sigmoid(logits) if name == "sigmoid" else slope
    top = logits.argmax(axis, keepdim=True)
    gaps = (logits - logits.gather(axis, top)).scatter(axis, top, -torch.inf)
    # Raising all other logits equally keeps the ratios of their probabilities, and so the gradient's direction.
    excess = (-gaps.amax(axis, keepdim=True) - _LARGEST_GAP).clamp(min=0).nan_to_num(0, 0)
    gaps = (gaps + excess).clamp(min=-2 * _LARGEST_GAP)
    probabilities = gaps.scatter(axis, top, 0).softmax(axis)
    if name == "softmax":
        upstream = probabilities * (upstream - upstream.gather(axis, top))
    others = (upstream - probabilities * upstream.sum(axis, keepdim=True)).scatter(axis, top, 0)
    return others.scatter(axis, top, -others.sum(axis, keepdim=True))  # the slopes sum to zero
