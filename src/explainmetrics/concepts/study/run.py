"""The whole TCAV method in one call."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Number
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from explainmetrics.concepts.examples.pooling import Pool
from explainmetrics.concepts.examples.sets import split
from explainmetrics.concepts.study.evaluator import Evaluation
from explainmetrics.concepts.study.options import Study, Test
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.core.checks import as_tensor
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Host
from explainmetrics.metrics.base import NanStrategy
from explainmetrics.model.inputs import Forward, MaskOf, Unpack, is_bare, read_batch, to_model
from explainmetrics.model.layers import Layers
from explainmetrics.model.modes import device_of


class _Piece(NamedTuple):
    """Rows of data that was given whole, and needs no unpacking."""

    inputs: Any
    labels: Any


def run_tcav(
    model: nn.Module,
    layer: Layers,
    concepts: Mapping[Any, Any] | None,
    negatives: Any,
    data: Any,
    *,
    targets: Any = None,
    solver: Any = "pattern",
    num_runs: int = 20,
    test: Test = "permutation",
    alpha: float = 0.05,
    pool: Pool = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    seed: int = 0,
    cavs: Any = None,
    mask: MaskOf | None = None,
    channel_dim: int | Literal["auto"] = "auto",
    batch_size: int = 32,
    nan_strategy: NanStrategy = "propagate",
    progress: bool = True,
) -> TCAVReport:
    """Fit CAVs, score them on ``data``, and test each score against chance, in this process alone.

    The model runs in eval mode. Its modes, gradients and hooks, and the global random state, are left
    as they were.

    Args:
        model: Any torch module.
        layer: A name, a module, or a list of them.
        concepts: Name to examples: a tensor of model inputs, a dict of tensors, a ``Dataset``, a
            ``DataLoader``, or the path of a saved tensor.
        negatives: Examples that differ from a concept's only by the concept. ``None`` sets each concept
            against the others (relative TCAV).
        data: The samples to score: a ``DataLoader``, a ``Dataset`` or an ``(inputs, labels)`` pair. A sample
            counts for its own class; without labels, for every target.
        targets: Class indices, or a mapping of name to index. ``None`` is for a single output.
        solver: As for :func:`fit_cavs`.
        num_runs: The number of CAVs per concept, each fitted on a bootstrap resample of both sets.
        test: ``"permutation"``, or ``"ttest"`` for the usual protocol, which rejects far too often.
        alpha: The chance of any false finding in the report.
        pool: ``"mean"`` averages positions or real tokens, ``"first"`` takes the first real token, and
            ``None`` flattens.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for batches of another structure.
        seed: Fixes the resamples, the folds and the permutations.
        cavs: Fixed vectors to score in place of ``concepts``, without a test: a :class:`CAVs`, a tensor or
            the path of either, or a mapping of layer to those.
        mask: ``mask(inputs)`` marks the real positions for ``pool``. The default is ``attention_mask``.
        channel_dim: The axis that ``pool`` keeps. ``"auto"`` goes by the widths of the model's layers.
        batch_size: For examples and data that are not in a ``DataLoader``.
        nan_strategy: ``"ignore"`` leaves out samples with a non-finite output or gradient.
        progress: Show progress bars.
    """
    study = Study(
        layer,
        concepts,
        negatives,
        cavs=cavs,
        targets=targets,
        solver=solver,
        num_runs=num_runs,
        test=test,
        alpha=alpha,
        pool=pool,
        channel_dim=channel_dim,
        mask=mask,
        forward=forward,
        unpack=unpack,
        batch_size=batch_size,
        nan_strategy=nan_strategy,
        seed=seed,
    )
    batches = _batches(data, study.batch_size)
    with keep_random_state(device_of(model)):  # iterating any DataLoader draws from it
        evaluation = Evaluation(study, model, Host(progress=progress))
        stream = evaluation.stream()
        for batch in tqdm(batches, desc="Gradients", disable=not progress, leave=False):
            read = read_batch(batch, None if isinstance(batch, _Piece) else unpack, mask)
            evaluation.update(stream, read._replace(inputs=to_model(read.inputs, model)))
    report = evaluation.report(stream)
    if report.notes:
        warnings.warn(" ".join(report.notes), stacklevel=2)
    return report


def _batches(data: Any, step: int) -> Iterable[Any]:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=step)
    if not (is_bare(data) or isinstance(data, Mapping) or _is_pair(data)):
        if not isinstance(data, Iterable):
            raise TypeError(f"`data` must be a DataLoader or an (inputs, labels) pair, got {type(data).__name__}.")
        return data
    inputs, labels, *_ = read_batch(data)
    pieces, size = split(inputs, step, "`data`")
    if labels is None:
        return [_Piece(piece, None) for piece in pieces]
    labels = as_tensor(labels, "labels")
    alike = isinstance(inputs, Tensor) and inputs.shape[1:] == labels.shape[1:] and inputs.shape[1:].numel() > 1
    if alike and (labels != labels.bool()).any():
        raise ValueError("`data` looks like two batches of inputs, not inputs and labels. Join them with `torch.cat`.")
    if labels.shape[:1] != (size,):
        raise ValueError(f"`data` has {size} inputs, and labels of shape {tuple(labels.shape)}: give one each.")
    return [_Piece(*pair) for pair in zip(pieces, labels.split(step), strict=False)]


def _is_pair(data: Any) -> bool:
    """``(inputs, labels)``, as opposed to a list of two batches."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    labels = data[1]
    numbers = isinstance(labels, list | tuple) and all(isinstance(label, Number) for label in labels)
    return labels is None or numbers or hasattr(labels, "__array__")
