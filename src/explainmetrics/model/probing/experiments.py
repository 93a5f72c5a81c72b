"""Small experiments, which confirm or overrule what a trace proposes. None needs a gradient."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.probing.rounding import Rounding

_OUTLIER = 64  # times a sample's own size, which float16 still holds
_INTERACTING = 0.1  # of the outputs' spread over the samples; quantisation with a scale per batch stays below this

# Maps inputs to their scores. Each call starts from the same model state, and seeds the RNG with its `seed`.
ScoreFunction = Callable[..., Tensor]
Interaction = Literal["no", "hardly", "yes"]


def do_samples_interact(
    score_fn: ScoreFunction, batch: Batch, seen: Tensor, rounding: Rounding, *, rows_move: bool
) -> tuple[Interaction, Rounding]:
    """Check whether the first sample's scores change among copies of itself, and measure the model's noise.

    Return the verdict, and ``rounding`` with that noise. Raise if two passes over the same input differ by more than
    noise. ``seen`` has the scores of an earlier pass, so an independent model in full precision needs only one more.
    Unless ``rows_move``, a row's output may depend on its position, as in a function that holds a per-sample tensor.
    """
    size = len(seen)
    repeated_first = batch.rows(torch.zeros(size, dtype=torch.long), size) if batch.size == size else batch
    copies, expected = score_fn(repeated_first.inputs), seen if repeated_first is batch else seen[:1].expand_as(seen)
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
    if repeated_first is batch:
        return "hardly", measured
    # Rounding grows with the model's depth, and the gradients show most true interactions anyway.
    lenient = measured._replace(noise=max(measured.noise, _deep_rounding(measured, table)))
    if lenient.differ(copies[:1], table[:1], _INTERACTING, table):
        return "yes", measured
    # In half precision a row's position decides its rounding, which a deep model can amplify to any size.
    position_is_informative = rows_move and not measured.is_half
    differs_by_position = position_is_informative and measured.differ(
        copies, copies[:1].expand_as(copies), _INTERACTING, table
    )
    # Random numbers differ by position too, so rule them out with another seed.
    return "yes" if differs_by_position and not measured.differ(
        score_fn(batch.inputs, seed=1), table
    ) else "hardly", measured


def _deep_rounding(rounding: Rounding, table: Tensor) -> float:
    """Return the absolute error that half precision may cause in these outputs, or 0 in full precision."""
    return rounding.relative(table.dtype) * float(table.float().nan_to_num(0, 0, 0).abs().max()) * rounding.is_half


def output_depends_on_batch(score_fn: ScoreFunction, batch: Batch, floats: Sequence[int]) -> bool:
    """Check whether a sample's scores change with its neighbour, as under a per-batch quantisation scale.

    One neighbour is made an outlier in the inputs at the positions ``floats``. That shows a dependence which the first
    rows of the data would not, such as a clamp relative to the batch's maximum.
    """
    size = batch.size or 1
    pair, twins = (batch.rows(torch.tensor(rows) % size, size).inputs for rows in ([0, 1], [1, 1]))
    scores = score_fn(pair)
    if Rounding().differ(score_fn(twins)[1:], scores[1:], among=scores):
        return True
    tensors = tensors_in(pair)
    loud = {n: torch.cat([_OUTLIER * (tensors[n][:1] + noise_like(tensors[n])[:1]), tensors[n][1:]]) for n in floats}
    if loud:
        with suppress_model_errors("Running a sample beside an outlier"):
            return Rounding().differ(score_fn(with_tensors(pair, loud))[1:], scores[1:], among=scores)
    return False


def input_affects_output(score_fn: ScoreFunction, batch: Batch, position: int, rounding: Rounding) -> bool:
    """Check whether the output changes when the input at ``position`` does."""
    x = tensors_in(batch.inputs)[position]
    changed = x + noise_like(x) if x.is_floating_point() else (x == 0).to(x.dtype)
    before = score_fn(batch.inputs)
    with suppress_model_errors("Changing an input that seems unused"):  # if the model raises, it reads the input
        return rounding.differ(score_fn(with_tensors(batch.inputs, {position: changed})), before, 0)
    return True


def noise_like(x: Tensor, seed: int = 0) -> Tensor:
    """Return seeded Gaussian noise like ``x``, scaled to its root mean square."""
    size = float(x.detach().float().nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    return (size * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")).to(x)


def sum_to_one_by_value(table: Tensor, rounding: Rounding) -> bool:
    """Check whether there are several outputs, all non-negative and summing to 1 in each row."""
    if table.shape[1] < 2 or not table.is_floating_point():
        return False
    values, allowed = table.detach().cpu().double(), max(1e-4, rounding.relative(table.dtype))
    return bool((values >= 0).all() and ((values.sum(1) - 1).abs() <= allowed).all())


def is_sigmoid_of_any(table: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Check whether the scores equal the sigmoid of one of the submodules' ``outputs``, however it was computed."""
    fitting = [x.detach().reshape(table.shape) for x in outputs if x.numel() == table.numel()]
    return bool(table.isfinite().any()) and any(not Rounding().differ(x.sigmoid(), table) for x in fitting)
