"""Per-sample gradients from one backward pass over a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.rows import per_row
from explainmetrics.model.execution.modes import deterministic_if_possible
from explainmetrics.model.trace.endings import ExactSlope

# float16 flushes small gradients to zero, so they are scaled up, and less for samples that overflow.
_FP16_SCALES = (2.0**15, 2.0**10, 2.0**5, 1.0, 2.0**-5)


class Selection(NamedTuple):
    """The ``(B, n_targets)`` outputs to differentiate, and for each of them the samples that count."""

    table: Tensor
    members: Tensor
    passes: int | None = None  # the most targets that any sample counts for, if that is known


class Variable(NamedTuple):
    """A tensor to differentiate with respect to."""

    what: str
    tensor: Tensor
    sample_axis: int
    gradient_error: Exception | None = None  # why the probe could not differentiate the model


@dataclass
class Differentiator:
    """Takes gradients at the variables of one forward pass. They come samples first, in float32 or float64.

    Attributes:
        table: That pass's scores.
        coarsest: The least precise dtype on the way to them.
        anew: Makes the pass again, for a graph that serves only one backward pass.
        trains: Whether the gradients get a graph of their own. A loss scaler then guards against underflow, and not we.
    """

    table: Tensor
    variables: Sequence[Variable]
    slopes: Sequence[ExactSlope]
    sharded: bool
    coarsest: torch.dtype
    anew: "Callable[[], AbstractContextManager[tuple[object, Differentiator]]] | None" = None
    trains: bool = False
    _is_used: bool = False

    def of_columns(self, table: Tensor, columns: Tensor, *, again: bool = False) -> list[Tensor]:
        """The gradient of ``table[i, columns[i]]`` for each sample ``i``. ``again`` keeps the graph."""
        chosen = table.gather(1, columns.to(table.device)[:, None])[:, 0]
        if self.trains or not self._uses_float16(chosen):
            return self._backward(chosen, 1.0, again)
        gradients = self._backward(chosen, _FP16_SCALES[0], True)
        for scale in _FP16_SCALES[1:]:
            finite = torch.stack([g.isfinite().reshape(len(g), -1).all(1).to(chosen.device) for g in gradients])
            overflowed = ~finite.all(0) & chosen.detach().isfinite()
            if not largest_on_any_rank(overflowed.any(), sharded=self.sharded):
                break
            pairs = zip(self._backward(chosen, scale, True), gradients, strict=True)
            gradients = [new.where(per_row(overflowed, new), old) for new, old in pairs]
        return gradients

    def of_selection(self, selection: Selection) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Differentiate each sample for each target that it counts for; in one pass if none counts for several.

        Yields each pass's target per sample (-1 for a sample that sits it out) and its gradients.
        """
        left, passes = selection.members, selection.passes
        if passes is None:
            passes = largest_on_any_rank(left.sum(1).max(), sharded=self.sharded)
        for number in reversed(range(max(1, passes))):
            active, columns = left.any(1), left.byte().argmax(1)
            left = left.scatter(1, columns[:, None], False)
            yield columns.where(active, -1), self.of_columns(selection.table, columns, again=number > 0)

    def _backward(self, chosen: Tensor, scale: float, keep_graph: bool) -> list[Tensor]:
        seed = torch.full_like(chosen, scale)
        if self.anew is None or not self._is_used:
            self._is_used = True
            gradients = backward(chosen, [v.tensor for v in self.variables], seed, keep_graph, self.trains)
            return self._scaled_back(gradients, chosen, scale)
        (seed,) = torch.autograd.grad(chosen, self.table, seed, retain_graph=True)
        with self.anew() as (_, other):
            gradients = backward(other.table, [v.tensor for v in other.variables], seed, False)
            return other._scaled_back(gradients, chosen, scale)

    def _scaled_back(self, gradients: Sequence[Tensor | None], chosen: Tensor, scale: float) -> list[Tensor]:
        # A NaN output can have a finite gradient (through a linear layer, say), which would pass for a result.
        factor = torch.where(chosen.detach().isfinite(), 1 / scale, torch.nan).to(float_dtype(chosen))
        for slope in self.slopes:
            if slope.shrinkage is not None:
                factor = factor * slope.shrinkage.to(factor.dtype).to(factor.device)
        scaled = []
        for variable, gradient in zip(self.variables, gradients, strict=True):
            if gradient is None:
                raise no_gradient(variable.what) from variable.gradient_error
            gradient = gradient.movedim(variable.sample_axis, 0).to(float_dtype(gradient))
            scaled.append(gradient * per_row(factor, gradient).to(gradient.dtype))
        return scaled

    def _uses_float16(self, chosen: Tensor) -> bool:
        device = chosen.device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return torch.float16 in (autocast, self.coarsest, chosen.dtype, *(x.tensor.dtype for x in self.variables))


def largest_on_any_rank(value: Tensor, *, sharded: bool) -> int:
    """The ranks of a sharded model must all repeat a pass, or none."""
    count = value.int()
    if sharded:
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX)
    return int(count)


def no_gradient(what: str) -> ValueError:
    return ValueError(
        f"No gradient reaches {what}: the output does not use it, or `detach`, `torch.no_grad` or reentrant "
        "checkpointing lies between. Freeze weights with `requires_grad_(False)`, checkpoint with "
        "`use_reentrant=False`, or choose a later `layer` (of a tuple, such as an RNN's, only the first is read)."
    )


def earlier_nodes(node: Node) -> list[Node]:
    """The nodes of autograd's graph that a backward pass goes to next."""
    return [other for other, _ in node.next_functions if other is not None]


def without_underflow(
    outputs: Tensor,
    tensors: Sequence[Tensor | GradientEdge],
    seed: Tensor,
    coarsest: torch.dtype,
    *,
    keep_graph: bool = False,
) -> Sequence[Tensor | None]:
    """Return the gradients times an unknown factor, which in float16 is the largest that does not overflow."""
    for scale in _FP16_SCALES[:-1] if coarsest == torch.float16 else ():
        gradients = backward(outputs, tensors, seed * scale, True)
        if all(x is None or x.isfinite().all() for x in gradients):
            return gradients
    return backward(outputs, tensors, seed, keep_graph)


def backward(
    outputs: Tensor,
    tensors: Sequence[Tensor | GradientEdge],
    seed: Tensor,
    keep_graph: bool,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """The gradient at each tensor, or None where none arrives."""
    if not outputs.requires_grad or not tensors:
        return [None] * len(tensors)
    with torch.autocast(outputs.device.type, enabled=False):
        keep_graph = keep_graph or create_graph or torch.are_deterministic_algorithms_enabled()  # for a second try
        return deterministic_if_possible(
            partial(torch.autograd.grad, outputs, tensors, seed, keep_graph, create_graph, allow_unused=True)
        )
