"""Per-sample gradients from one backward pass over a batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import float_dtype

# float16 flushes small gradients to zero, so they are scaled up, and less for samples that overflow.
_FP16_SCALES = (2.0**15, 2.0**10, 2.0**5, 1.0, 2.0**-5)


def sample_gradients(
    table: Tensor, columns: Tensor, wrt: Mapping[str, Tensor], *, sharded: bool = False, again: bool = False
) -> dict[str, Tensor]:
    """The gradient of ``table[i, columns[i]]`` for each sample ``i``, in float32 or float64.

    ``wrt`` holds batch-first tensors under their names, for errors. ``again`` keeps the graph.
    """
    chosen = table.gather(1, columns.to(table.device)[:, None])[:, 0]
    for name, tensor in wrt.items():
        if len(tensor) != len(chosen):
            raise ValueError(
                f"The model has {len(chosen)} rows of output, but {name} has shape {tuple(tensor.shape)}. "
                "Both need one row per sample: choose a layer whose first axis is the batch."
            )
    device = table.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    half = torch.float16 in (autocast, table.dtype, *(t.dtype for t in wrt.values()))
    # A NaN output can have a finite gradient (through a linear layer, say), which would pass for a result.
    broken = ~chosen.detach().isfinite()
    pending = ~broken
    result: dict[str, Tensor] = {}
    for scale in _FP16_SCALES if half else (1.0,):
        divisor = torch.where(broken, torch.nan, scale).float()
        for name, gradient in _backward(chosen, scale, wrt, again or half).items():
            gradient = gradient.to(float_dtype(gradient)) / _per_row(divisor, gradient)
            result[name] = gradient.where(_per_row(pending, gradient), result[name]) if name in result else gradient
        if not half:
            break
        finite = [g.isfinite().reshape(len(g), -1).all(1).to(table.device) for g in result.values()]
        pending = ~torch.stack(finite).all(0) & ~broken
        if not _on_any_rank(pending.any(), sharded):
            break
    return result


def class_gradients(
    table: Tensor, members: Tensor, wrt: Mapping[str, Tensor], *, sharded: bool = False
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Differentiate each sample for each column that ``members`` marks; one pass if no row has several.

    Yields each pass's column per sample (-1 for a sample that sits it out) and its gradients.
    """
    left, again = members.to(table.device), True
    while again:
        active, columns = left.any(1), left.byte().argmax(1)
        left = left.scatter(1, columns[:, None], False)
        again = _on_any_rank(left.any(), sharded)
        yield columns.where(active, -1), sample_gradients(table, columns, wrt, sharded=sharded, again=again)


def _backward(chosen: Tensor, scale: float, wrt: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    gradients: Any = [None] * len(wrt)
    if chosen.requires_grad:
        with torch.autocast(chosen.device.type, enabled=False):
            seed = torch.full_like(chosen, scale)
            gradients = torch.autograd.grad(chosen, list(wrt.values()), seed, keep, allow_unused=True)
    for name, gradient in zip(wrt, gradients, strict=True):
        if gradient is None:
            raise ValueError(
                f"No gradient reaches {name}: the output does not use it, or `detach`, `torch.no_grad` or "
                "reentrant checkpointing lies between. Freeze weights with `requires_grad_(False)`, "
                "checkpoint with `use_reentrant=False`, choose a later `layer` (of a tuple, such as an RNN's, only "
                "the first tensor is tapped), or leave unused inputs out with `unpack`."
            )
    return dict(zip(wrt, gradients, strict=True))


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).reshape(-1, *[1] * (like.ndim - 1))


def _on_any_rank(flag: Tensor, sharded: bool) -> bool:
    """The ranks of a sharded model must all repeat a pass, or none."""
    count = flag.int()
    if sharded:
        torch.distributed.all_reduce(count)
    return bool(count)
