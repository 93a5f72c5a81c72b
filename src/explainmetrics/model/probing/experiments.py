"""Small experiments, which confirm or overrule what a trace proposes. None needs a gradient."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.probing.rounding import Rounding

_INTERACTING = 0.1  # of the outputs' spread over the samples; quantisation with a scale per batch stays below this

# From some inputs to their scores. Each call starts from the same state, and draws by the seed that it is given.
ScoreFunction = Callable[..., Tensor]
Interaction = Literal["no", "hardly", "yes"]


def do_samples_interact(
    score_fn: ScoreFunction, batch: Batch, seen: Tensor, rounding: Rounding, *, rows_move: bool
) -> tuple[Interaction, Rounding]:
    """Check whether the first sample scores otherwise among copies of itself, and measure the model's noise.

    ``seen`` has the scores of an earlier pass. A model whose passes interact is refused. If all is well in full
    precision, one pass shows both. Unless ``rows_move``, a row may be treated by its place, as it is by a function
    that holds a tensor with a row for each.
    """
    size = len(seen)
    alike = batch.rows(torch.zeros(size, dtype=torch.long), size) if batch.size == size else batch
    copies, expected = score_fn(alike.inputs), seen if alike is batch else seen[:1].expand_as(seen)
    if not rounding.is_half and not rounding.differ(copies, expected, among=seen):
        return "no", rounding
    table = score_fn(batch.inputs)
    measured = rounding.with_noise_of(table, score_fn(batch.inputs))
    if measured is None:
        raise ValueError(
            "The model gives the same input another output at its next call, so it keeps state that cannot be put "
            "back, or draws from a generator of its own. Keep that state in buffers or tensor attributes, or reset "
            "it in `forward=lambda model, inputs: ...`."
        )
    if not measured.differ(copies, expected, among=seen):
        return "no", measured
    if alike is batch:
        return "hardly", measured
    # Rounding grows with the model's depth, and the gradients show most true interactions anyway.
    lenient = measured._replace(noise=max(measured.noise, _deep_rounding(measured, table)))
    if lenient.differ(copies[:1], table[:1], _INTERACTING, table):
        return "yes", measured
    # In half precision a row's place decides its rounding, which a deep model can amplify to any size.
    is_telling = rows_move and not measured.is_half
    by_place = is_telling and measured.differ(copies, copies[:1].expand_as(copies), _INTERACTING, table)
    # Random draws differ by place too.
    return "yes" if by_place and not measured.differ(score_fn(batch.inputs, seed=1), table) else "hardly", measured


def _deep_rounding(rounding: Rounding, table: Tensor) -> float:
    return rounding.relative(table.dtype) * float(table.float().nan_to_num(0, 0, 0).abs().max()) * rounding.is_half


def output_depends_on_batch(score_fn: ScoreFunction, batch: Batch) -> bool:
    """Whether the second sample scores otherwise without the first, as under a scale that the larger one sets."""
    size = batch.size or 1
    pair, twins = (score_fn(batch.rows(torch.tensor(rows) % size, size).inputs) for rows in ([0, 1], [1, 1]))
    return Rounding().differ(twins[1:], pair[1:], among=pair)


def moves_output(score_fn: ScoreFunction, batch: Batch, position: int, rounding: Rounding) -> bool:
    """Whether the output changes with one of the inputs."""
    x = tensors_in(batch.inputs)[position]
    changed = x + noise_like(x) if x.is_floating_point() else (x == 0).to(x.dtype)
    before = score_fn(batch.inputs)
    with suppress_model_errors("Changing an input that seems unused"):  # a model that minds the values has read them
        return rounding.differ(score_fn(with_tensors(batch.inputs, {position: changed})), before, 0)
    return True


def noise_like(x: Tensor, seed: int = 0) -> Tensor:
    """As large as the values of ``x``."""
    size = float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    return (size * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")).to(x)


def sum_to_one_by_value(table: Tensor, rounding: Rounding) -> bool:
    """Whether several outputs are probabilities, wherever they were computed."""
    if table.shape[1] < 2 or not table.is_floating_point():
        return False
    values, allowed = table.detach().cpu().double(), max(1e-4, rounding.relative(table.dtype))
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() <= allowed).all())


def is_sigmoid_of_any(table: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Whether the scores are the sigmoid of one of the submodules' ``outputs``, however that was written."""
    fitting = [x.detach().reshape(table.shape) for x in outputs if x.numel() == table.numel()]
    return bool(table.isfinite().any()) and any(not Rounding().differ(x.sigmoid(), table) for x in fitting)
