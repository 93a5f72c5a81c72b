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
from explainmetrics.model.trace.endings import ExactGradient

# float16 flushes small gradients to zero, so they are scaled up, and less for samples that overflow.
_FP16_SCALES = (2.0**15, 2.0**10, 2.0**5, 1.0, 2.0**-5)


class Selection(NamedTuple):
    """The ``(B, n_targets)`` outputs to differentiate, and a boolean mask of the samples that count for each."""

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
    """Computes per-sample gradients for one forward pass, with the batch dimension first and in float32 or float64.

    Attributes:
        table: The scores of that forward pass.
        coarsest: The least precise dtype that the scores were computed in.
        anew: Repeats the forward pass, for a model whose graph allows only one backward pass.
        trains: Whether to use ``create_graph=True``. Underflow is then left to the training loop's gradient scaler.
    """

    table: Tensor
    variables: Sequence[Variable]
    slopes: Sequence[ExactGradient]
    sharded: bool
    coarsest: torch.dtype
    anew: "Callable[[], AbstractContextManager[tuple[object, Differentiator]]] | None" = None
    trains: bool = False
    _is_used: bool = False

    def of_columns(self, table: Tensor, columns: Tensor, *, again: bool = False) -> list[Tensor]:
        """Return each variable's gradient of ``table[i, columns[i]]`` in row ``i``. ``again`` retains the graph."""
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
        """Differentiate each sample for every target that it counts for, one target per backward pass.

        For each backward pass, yield the ``(B,)`` targets (-1 for a sample that has none left) and the gradients. One
        pass is enough if no sample counts for several targets.
        """
        remaining, passes = selection.members, selection.passes
        if passes is None:
            passes = largest_on_any_rank(remaining.sum(1).max(), sharded=self.sharded)
        for number in reversed(range(max(1, passes))):
            active, columns = remaining.any(1), remaining.byte().argmax(1)
            remaining = remaining.scatter(1, columns[:, None], False)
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
        """Undo the scaling against underflow, and move the batch dimension first."""
        # A NaN output can have a finite gradient (through a linear layer, say), which would look like a valid result.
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
    """Return ``value`` as an int, or if ``sharded`` its maximum over all ranks, which must run the same passes."""
    count = value.int()
    if sharded:
        torch.distributed.all_reduce(count, torch.distributed.ReduceOp.MAX)
    return int(count)


def no_gradient(what: str) -> ValueError:
    """Return the error to raise when no gradient reaches ``what``."""
    return ValueError(
        f"No gradient reaches {what}: the output does not use it, or `detach`, `torch.no_grad` or reentrant "
        "checkpointing lies between. Freeze weights with `requires_grad_(False)`, checkpoint with "
        "`use_reentrant=False`, or choose a later `layer` (of a tuple, such as an RNN's, only the first is read)."
    )


def earlier_nodes(node: Node) -> list[Node]:
    """Return the autograd nodes that a backward pass visits right after ``node``."""
    return [other for other, _ in node.next_functions if other is not None]


def scaled_backward(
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
    """Return the gradient at each tensor, or None where there is none. ``seed`` is autograd's ``grad_outputs``."""
    if not outputs.requires_grad or not tensors:
        return [None] * len(tensors)
    with torch.autocast(outputs.device.type, enabled=False):
        keep_graph = keep_graph or create_graph or torch.are_deterministic_algorithms_enabled()  # in case of a retry
        return deterministic_if_possible(
            partial(torch.autograd.grad, outputs, tensors, seed, keep_graph, create_graph, allow_unused=True)
        )
