"""A shortcut to the gradient explainers for a small table and a plain model, where a probe would take the most time."""

import torch
from torch import Tensor

from explainmetrics.explainers.plain_head import blocks_of, if_row_wise
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import backward
from explainmetrics.model.execution.outputs import Output


def plain_attributions(model: BoundModel, inputs: object, target: object, *, times_input: bool) -> Tensor | None:
    """Return the ``(B, n)`` attributions, or None if anything about the call needs the general path.

    That includes every call that would raise or give NaN.
    """
    if not isinstance(inputs, Tensor) or inputs.ndim != 2 or not inputs.is_cpu or len(blocks_of(model, inputs)) != 1:
        return None

    def gradient(leaf: Tensor, output: Output) -> Tensor | None:
        table, classes = output.table, output.table.argmax(1) if isinstance(target, str) else target
        classes = torch.full((len(table),), classes) if type(classes) is int else classes
        if type(classes) is not Tensor or (classes.shape, classes.dtype) != (table.shape[:1], torch.long):
            return None
        lowest, highest = map(int, classes.aminmax())
        if table.shape[1] < 2 or lowest < 0 or highest >= table.shape[1] or not table.sum().isfinite():
            return None
        return backward(
            table, [leaf], torch.zeros_like(table).scatter_(1, classes.to(table.device)[:, None], 1), False
        )[0]

    if (found := if_row_wise(model, inputs, gradient)) is None:
        return None
    return (found * inputs.detach() if times_input else found.abs()).contiguous()
