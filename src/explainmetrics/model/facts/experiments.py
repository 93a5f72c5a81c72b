"""Small experiments, which confirm or overrule what a trace proposes. None needs a gradient."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import tensors_in, with_tensors

_NOTICEABLE = 1e-3  # of the outputs' spread over the samples
_INTERACTING = 0.1  # quantisation with a scale per batch stays below this


# From some inputs to their scores. Each call starts from the same state, and draws by the seed that it is given.
Bench = Callable[..., Tensor]


def differs(ours: Tensor, theirs: Tensor, share: float = _NOTICEABLE, among: Tensor | None = None) -> bool:
    """By more than rounding, and than this ``share`` of the spread over the samples, or ``among`` other ones."""
    if ours.shape != theirs.shape:
        return True
    rounding = max(1e-5, 4 * torch.finfo(theirs.dtype).eps) if theirs.is_floating_point() else 0
    a, b, table = (
        x.detach().cpu().double().nan_to_num(0, 0, 0) for x in (ours, theirs, theirs if among is None else among)
    )
    return bool((a - b).abs().max() > share * (table.amax(0) - table.amin(0)).max() + rounding * table.abs().max())


def do_samples_interact(bench: Bench, batch: Batch, seen: Tensor, *, rows_move: bool) -> Literal["no", "hardly", "yes"]:
    """Whether the first sample scores otherwise among copies of itself. ``seen`` has the scores of an earlier pass.

    It also refuses a model whose passes interact. If all is well, one pass shows both. Unless ``rows_move``,
    a row may be treated by its place, as it is by a function that holds a tensor with a row for each.
    """
    size = len(seen)
    alike = batch.rows(torch.zeros(size, dtype=torch.long), size) if batch.size == size else batch
    copies, expected = bench(alike.inputs), seen if alike is batch else seen[:1].expand_as(seen)
    if not differs(copies, expected, among=seen):
        return "no"
    table = bench(batch.inputs)
    if differs(bench(batch.inputs), table):
        raise ValueError(
            "The model gives the same input another output at its next call, so it keeps state that cannot be put "
            "back, or draws from a generator of its own. Keep that state in buffers or tensor attributes, or reset "
            "it in `forward=lambda model, inputs: ...`."
        )
    if alike is batch:
        return "hardly"
    if differs(copies[:1], table[:1], _INTERACTING, table):
        return "yes"
    by_place = rows_move and differs(copies, copies[:1].expand_as(copies), _INTERACTING, table)
    # Random draws differ by place too.
    return "yes" if by_place and not differs(bench(batch.inputs, seed=1), table) else "hardly"


def minds_company(bench: Bench, batch: Batch) -> bool:
    """Whether the second sample scores otherwise without the first, as under a scale that the larger one sets."""
    size = batch.size or 1
    pair, twins = (bench(batch.rows(torch.tensor(rows) % size, size).inputs) for rows in ([0, 1], [1, 1]))
    return differs(twins[1:], pair[1:], among=pair)


def moves_output(bench: Bench, batch: Batch, position: int) -> bool:
    """Whether the output changes with one of the inputs."""
    x = tensors_in(batch.inputs)[position]
    changed = x + noise_like(x) if x.is_floating_point() else (x == 0).to(x.dtype)
    before = bench(batch.inputs)
    with suppress(Exception):  # a model that minds the values has read them
        return differs(bench(with_tensors(batch.inputs, {position: changed})), before, 0)
    return True


def noise_like(x: Tensor, seed: int = 0) -> Tensor:
    """As large as the values of ``x``."""
    size = float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    return (size * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")).to(x)


def sum_to_one_by_value(table: Tensor) -> bool:
    """Whether several outputs are probabilities, wherever they were computed."""
    if table.shape[1] < 2 or not table.is_floating_point():
        return False
    values, rounding = table.detach().cpu().double(), max(1e-4, 4 * torch.finfo(table.dtype).eps)
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() <= rounding).all())


def is_sigmoid_of_any(table: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Whether the scores are the sigmoid of one of the submodules' ``outputs``, however that was written."""
    fitting = [x.detach().reshape(table.shape) for x in outputs if x.numel() == table.numel()]
    return bool(table.isfinite().any()) and any(not differs(x.sigmoid(), table) for x in fitting)
