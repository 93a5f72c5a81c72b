"""Faithfulness functions: how the model's output changes when the features that a map highlights are perturbed.

A unit is what is removed as a whole: a pixel, a token or a segment. The baseline is the value that replaces it.
"""

from collections.abc import Sequence, Sized
from fractions import Fraction
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_repeats
from explainmetrics.core.draws import random_integers, seed_of, seeded, uniform
from explainmetrics.core.rows import row_cosine, row_sort, row_sum
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Attributions, Inputs, Labels, Model
from explainmetrics.data.maps import centred_ranks, ranked
from explainmetrics.data.nested import repeated
from explainmetrics.functional.kwargs import CurveFunctionKwargs, RawOutputFunctionKwargs, RemovalFunctionKwargs
from explainmetrics.model.task import Activation
from explainmetrics.perturbation.baselines import Imputer
from explainmetrics.perturbation.experiment import Change, Experiment, score_removal
from explainmetrics.perturbation.units import Counts

# The number of equal steps, or an increasing sequence of fractions of the features.
Steps = int | Sequence[float]
ERASER_SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)


@takes_options_of(score_removal)
def deletion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the area under the target's probability curve as features are removed. Lower is better.

    Features are removed in order of attribution, highest first.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> deletion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 1, 0
        tensor(1.5000)
    """
    return score_removal(
        partial(curve_area, steps=steps, insert=False), (), model, attributions, inputs, labels, **options
    )


@takes_options_of(score_removal)
def insertion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the area under the target's probability curve as features are restored. Higher is better.

    Features are restored in order of attribution, highest first.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> insertion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 0, 3, 4
        tensor(2.5000)
    """
    return score_removal(
        partial(curve_area, steps=steps, insert=True), (), model, attributions, inputs, labels, **options
    )


@takes_options_of(score_removal)
def relevance_gain(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the area between the deletion curves for lowest and for highest attributions first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> relevance_gain(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 3, 0 and 4, 1, 0
        tensor(1.)
    """
    return score_removal(partial(area_between_orders, steps=steps), (), model, attributions, inputs, labels, **options)


@takes_options_of(score_removal)
def comprehensiveness(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = ERASER_SHARES,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the mean drop in the target's probability when the top features are removed. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        steps: The fractions of the features to average over. Each covers at least one feature.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> comprehensiveness(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(3.)
    """
    return score_removal(
        partial(mean_drop, steps=steps, keep_top=False), (), model, attributions, inputs, labels, **options
    )


@takes_options_of(score_removal)
def sufficiency(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = ERASER_SHARES,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the mean drop in the target's probability when only the top features are kept. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        steps: The fractions of the features to average over. Each covers at least one feature.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> sufficiency(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(1.)
    """
    return score_removal(
        partial(mean_drop, steps=steps, keep_top=True), (), model, attributions, inputs, labels, **options
    )


@takes_options_of(score_removal)
def faithfulness_correlation(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 30,
    share: float = 0.2,
    activation: Activation = None,
    **options: Unpack[RawOutputFunctionKwargs],
) -> Tensor:
    """Correlate the attributions of random feature subsets with the logit's drop on removing them. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        num_draws: The number of random perturbations, each of which takes a forward pass.
        share: The fraction of the features that each perturbation removes.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> faithfulness_correlation(lambda x: x.sum(1), -inputs, inputs)
        tensor(-1.)
    """
    check_draws(num_draws, share)
    measure = partial(correlation_with_changes, num_draws=num_draws, share=share)
    return score_removal(measure, (), model, attributions, inputs, labels, activation=activation, **options)


@takes_options_of(score_removal)
def infidelity(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 30,
    share: float = 0.2,
    noise: float | None = None,
    activation: Activation = None,
    **options: Unpack[RawOutputFunctionKwargs],
) -> Tensor:
    """Compute how poorly the attributions predict the logit's change under random perturbations. Lower is better.

    The score is the fraction of the squared changes that is left unexplained, from 0 to 1.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        num_draws: The number of random perturbations, each of which takes a forward pass.
        share: The fraction of the features that each perturbation removes.
        noise: For attributions that are gradients: add uniform noise up to this size, and remove nothing.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> infidelity(lambda x: x.sum(1), -inputs, inputs)
        tensor(1.)
    """
    check_draws(num_draws, share, noise)
    measure = partial(unexplained_changes, num_draws=num_draws, share=share, noise=noise)
    return score_removal(measure, (), model, attributions, inputs, labels, activation=activation, **options)


@takes_options_of(score_removal)
def single_deletion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    max_units: int = 1024,
    activation: Activation = None,
    **options: Unpack[RawOutputFunctionKwargs],
) -> Tensor:
    """Compute the rank correlation of each unit's attribution with the logit's drop on removing it. Higher is better.

    A unit is a pixel, a token or one of the ``segments``.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        max_units: Raise if a sample has more units than this, since each takes a forward pass.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> single_deletion(lambda x: x.sum(1), inputs**2, inputs)
        tensor(1.)
    """
    measure = partial(correlation_with_single_drops, max_units=check_repeats("max_units", max_units))
    return score_removal(measure, (), model, attributions, inputs, labels, activation=activation, **options)


@takes_options_of(score_removal)
def average_drop(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the relative drop in the target's probability when the inputs are weighted by the map. Lower is better.

    The smaller a feature's attribution is in magnitude, the further it is faded towards the baseline.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_drop(lambda x: x.sum(1), inputs, inputs, activation="probability")  # from 0.75 to 0.5
        tensor(0.3333)
    """
    return score_removal(relative_drop, (), model, attributions, inputs, labels, **options)


@takes_options_of(score_removal)
def average_increase(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute how often the target's probability rises when the inputs are weighted by the map. Higher is better.

    The inputs are weighted as in :func:`average_drop`. Each sample scores 1 or 0.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_increase(lambda x: x[:, 1] - x[:, 0], inputs, inputs, labels=[1])
        tensor(1.)
    """
    return score_removal(has_risen, (), model, attributions, inputs, labels, **options)


@takes_options_of(score_removal)
def average_gain(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """Compute the relative gain in the target's probability when the inputs are weighted by the map. Higher is better.

    The inputs are weighted as in :func:`average_drop`. The gain is a fraction of the largest possible one, ``1 - p``.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` uses the predicted class.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_gain(lambda x: 0.8 - 0.8 * x[:, 0], inputs, inputs, activation="probability")  # 0.6 to 0.8
        tensor(0.5000)
    """
    return score_removal(relative_gain, (), model, attributions, inputs, labels, **options)


@takes_options_of(score_removal, without=["reduction"])
def perturbation_curves(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    insert: bool = False,
    steps: Steps = 10,
    **options: Unpack[CurveFunctionKwargs],
) -> Tensor:
    """Compute each sample's Deletion or Insertion curve.

    Whole pixels or tokens are taken in order of their signed channel mean, highest first. Ties are broken in
    a fixed shuffled order, so a constant map scores like a random one. Padding is never changed, nor are
    special tokens.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs, with or without their channels. Coarser maps of images are
            resized. For several inputs, pass a tuple with an entry for each input that the model uses, except masks.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to measure for each sample. ``None`` uses the prediction for the original input. Required for
            signed maps of a model with one logit.
        insert: Start from the baseline and restore features, instead of removing them.
        steps: The number of equal steps, or an increasing sequence of fractions of the features.
        baseline: The value that replaces a removed feature: a number, a tensor that broadcasts to the inputs, a
            function of them such as a blur, ``"impute"`` to fill pixels from their neighbours, or a tuple with one of
            these per input. The default is 0. Token ids take their padding id, or else the tokenizer's blank.
        segments: Groups of features that are removed together, ranked by the sum of their attributions: a patch size,
            or an integer id per feature (negative for features that are never removed). The ids may be a tensor, the
            key of an input that holds them, or a function of the inputs. A tuple has one of these per input.
        activation: ``"auto"`` measures the class's probability, or a regression's output. ``None`` measures the raw
            output. ``"softmax"`` and ``"sigmoid"`` apply that function, and ``"probability"`` treats the outputs as
            probabilities already.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            infers it from the labels, where class indices mean a multiclass task.
        mask: True at real features and false at padding, shaped like the maps after channel averaging. The default is
            the mask that the model uses.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` for the one that the model reads
            as an image's channels or a token's embedding.
        batch_size: The maximum number of samples per forward pass. By default, perturbed copies of a small batch are
            stacked into one pass.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        features: The names or positions of the inputs that ``attributions`` belong to. The others stay fixed.
        seed: The random seed. A sample's random numbers depend on it and on that sample's values.

    Returns:
        A ``(B, n_steps + 1)`` tensor, with a column for the start and one for each step.
    """
    measure = partial(curve, steps=steps, insert=insert)
    return score_removal(
        measure, (len(step_fractions(steps)),), model, attributions, inputs, labels, reduction="none", **options
    )


def step_fractions(steps: Steps) -> list[Fraction]:
    """Return the fraction of the features at each step, starting with 0.

    They are exact fractions, because in floating point 29% of 100 features would round down to 28.
    """
    if isinstance(steps, Real) or getattr(steps, "ndim", 1) == 0:
        count = check_repeats("steps", steps)
        return [Fraction(step, count) for step in range(count + 1)]
    check_repeats("steps", len(steps) if isinstance(steps, Sized) else 1, 0)
    shares = [Fraction(float(share)).limit_denominator(10**5) for share in steps]  # type: ignore[union-attr]
    shares = shares if shares[:1] == [0] else [Fraction(0), *shares]
    if len(shares) < 2 or shares[-1] > 1 or any(low >= high for low, high in pairwise(shares)):
        raise ValueError(f"`steps` must be a number of steps, or rising shares between 0 and 1; got {steps!r}.")
    return shares


def curve(experiment: Experiment, steps: Steps, *, insert: bool) -> Tensor:
    """Return the ``(B, n_steps + 1)`` Insertion or Deletion curves."""
    return experiment.by_counts(_counts(experiment, step_fractions(steps)), keep=insert)


def area(curves: Tensor, steps: Steps) -> Tensor:
    """Return the ``(B,)`` areas under the curves by the trapezoid rule, with the x range scaled to 1."""
    shares = step_fractions(steps)
    widths = curves.new_tensor([float((high - low) / shares[-1] / 2) for low, high in pairwise(shares)])
    return row_sum((curves[:, 1:] + curves[:, :-1]) * widths)


def curve_area(experiment: Experiment, steps: Steps, *, insert: bool) -> Tensor:
    return area(curve(experiment, steps, insert=insert), steps)


def area_between_orders(experiment: Experiment, steps: Steps) -> Tensor:
    """Return the ``(B,)`` areas between the deletion curves for lowest and for highest attributions first."""
    kept = experiment.features().counts - _counts(experiment, step_fractions(steps))
    return area(experiment.by_counts(kept, keep=True) - curve(experiment, steps, insert=False), steps)


def mean_drop(experiment: Experiment, steps: Steps, *, keep_top: bool) -> Tensor:
    """Return the ``(B,)`` mean drops in the output when the top features are removed, or are the only ones kept.

    Each step covers at least one feature, so that a short text is not scored on empty sets.
    """
    values = experiment.by_counts(_counts(experiment, step_fractions(steps)[1:]).clip(min=1), keep=keep_top)
    return experiment.before - row_sum(values) / values.shape[1]


def _counts(experiment: Experiment, shares: Sequence[Fraction]) -> Counts:
    """Return the ``(len(shares), B)`` numbers of units that each fraction covers, rounded down."""
    numerators, denominators = np.array([share.as_integer_ratio() for share in shares]).T[..., None]
    counts: Counts = experiment.features().counts * numerators // denominators
    return counts


class Changes(NamedTuple):
    """The drops in the output that the attributions predict, and the observed drops, each ``(B, num_draws)``."""

    predicted: Tensor
    observed: Tensor


def correlation_with_changes(experiment: Experiment, num_draws: int, share: float) -> Tensor:
    """Return the ``(B,)`` Pearson correlations of predicted and observed drops over random subsets."""
    return row_cosine(*_under_removal(experiment, num_draws, share), centred=True)


def unexplained_changes(experiment: Experiment, num_draws: int, share: float, noise: float | None) -> Tensor:
    """Return the ``(B,)`` infidelity: squared error at the best positive scale, over the squared changes."""
    changes = (
        _under_removal(experiment, num_draws, share) if noise is None else _under_noise(experiment, num_draws, noise)
    )
    return 1 - row_cosine(*changes).clamp(min=0).square()


def correlation_with_single_drops(experiment: Experiment, max_units: int) -> Tensor:
    """Return the ``(B,)`` rank correlations of the units' attributions with the drop on removing each alone."""
    if max(experiment.counts) > max_units:
        raise ValueError(
            f"A sample has {max(experiment.counts):,} units, and each takes a forward pass. Remove patches or words "
            "with `segments`, as in `segments=56` for a 4 x 4 grid on 224 pixels, or raise `max_units`."
        )
    units, drops = experiment.units, -experiment.without_each() + experiment.before[:, None]
    observed = centred_ranks(units._replace(values=drops.to(units.values)))
    return row_cosine(centred_ranks(units), observed).where(drops.isfinite().all(1).to(observed.device), torch.nan)


def check_draws(num_draws: int, share: float, noise: float | None = None) -> None:
    check_repeats("num_draws", num_draws, 3)
    if not 0 < share < 1:
        raise ValueError(f"`share` must lie between 0 and 1, got {share!r}.")
    if noise is not None and not noise > 0:
        raise ValueError(f"`noise` must be positive or None, got {noise!r}.")


def _under_removal(experiment: Experiment, num_draws: int, share: float) -> Changes:
    """Remove random subsets of units, and return the predicted and observed drops.

    All of a sample's subsets have the same size. If it varied, any positive map would correlate with the drop through
    the size alone.
    """
    totals, real, count, *_ = experiment.units
    last_index = (count * share).round().long().clamp(min=1)[:, None] - 1
    predicted, observed = [], []
    for draws in experiment.chunk_ranges(num_draws):
        keys = seeded(experiment.keys.to(totals.device), [seed_of(experiment.seed, "subset", draw) for draw in draws])
        priorities = random_integers(keys, totals.shape[1], repeated(real, len(draws)), 0).unflatten(
            0, (len(draws), -1)
        )
        priorities = priorities if real is None else priorities.masked_fill_(~real, 2**31 - 1)
        subsets = priorities <= row_sort(priorities).gather(2, last_index.expand(len(draws), -1, -1))
        predicted.append(row_sum((totals * subsets).flatten(0, 1)).view(len(draws), -1).T)
        changes = [Change(("subset", share, draw), any_map=True) for draw in draws]
        observed.append(experiment.after(changes, partial(_remove_subsets, experiment, subsets)))
    return _changes(experiment, predicted, observed)


def _under_noise(experiment: Experiment, num_draws: int, radius: float) -> Changes:
    """Subtract uniform noise from the inputs, and return the predicted and observed drops."""
    features, originals = experiment.features(), experiment.originals()
    for role, x, gradient in zip(features.roles, originals, experiment.maps, strict=True):
        if not role.is_float or gradient.shape not in (x.shape, (*x.shape, 1) if x.ndim == 1 else x.shape):
            raise ValueError(
                f"`noise` needs float inputs and attributions of their shape, but {role.what} is {x.dtype} of shape "
                f"{tuple(x.shape)}, and its attributions have shape {tuple(gradient.shape)}. Leave `noise` out."
            )
    masks = experiment.removable()
    predicted, observed = [], []
    for draws in experiment.chunk_ranges(num_draws):
        noisy_inputs, terms = [], []
        for index, (mask, gradient, x) in enumerate(zip(masks, experiment.maps, originals, strict=True)):
            keys = seeded(experiment.keys, [seed_of(experiment.seed, "noise", draw, index) for draw in draws])
            real = repeated(mask, len(draws))
            shifts = uniform(keys, real.shape, real, 0).sub_(0.5).mul_(2 * radius).mul_(real).view(-1, *mask.shape)
            terms.append((gradient.to(mask.device).reshape(mask.shape).where(mask, 0) * shifts).reshape(len(real), -1))
            noisy_inputs.append(x - shifts.to(x.dtype))
        predicted.append(row_sum(torch.cat(terms, dim=1)).view(len(draws), -1).T)
        changes = [Change(("noise", radius, draw), any_map=True) for draw in draws]
        observed.append(experiment.after(changes, partial(_select_draws, noisy_inputs)))
    return _changes(experiment, predicted, observed)


def _remove_subsets(experiment: Experiment, subsets: Tensor, indices: list[int]) -> list[Tensor]:
    """Return the inputs with the subsets at ``indices`` removed."""
    return experiment.removed(*_select_draws([subsets], indices))


def _select_draws(stacks: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    """Return the draws at ``indices`` from each stack, without a copy if all are selected."""
    return [x if len(indices) == len(x) else x[indices] for x in stacks]


def _changes(experiment: Experiment, predicted: list[Tensor], observed: list[Tensor]) -> Changes:
    """Concatenate the draws, and convert the observed outputs to drops from the original output."""
    drops = experiment.before[:, None] - torch.cat(observed, dim=1)
    return Changes(torch.cat(predicted, dim=1).to(drops.device).double(), drops)


def relative_drop(experiment: Experiment) -> Tensor:
    """Return ``max(p - q, 0) / p`` per sample, for the probability p before fading the inputs and q after."""
    after, before = _faded_probability(experiment), experiment.before
    return (before - after).clamp(min=0) / before.where(before > 0, 1)


def has_risen(experiment: Experiment) -> Tensor:
    """Return 1 for each sample whose probability rises when its inputs are faded, and 0 for the others."""
    return (_faded_probability(experiment) - experiment.before).clamp(min=0).ceil()


def relative_gain(experiment: Experiment) -> Tensor:
    """Return ``max(q - p, 0) / (1 - p)`` per sample, for the probability p before fading and q after."""
    after, before = _faded_probability(experiment), experiment.before
    return (after - before).clamp(min=0) / (1 - before).where(before < 1, 1)


def _faded_probability(experiment: Experiment) -> Tensor:
    """Return the target's ``(B,)`` probabilities for the faded inputs."""
    if experiment.activation is None:
        raise ValueError("Average drop, increase and gain compare probabilities, so they are not for a regression.")
    return experiment.after([Change("faded")], lambda _: _faded_inputs(experiment))[:, 0]


def _faded_inputs(experiment: Experiment) -> list[Tensor]:
    """Return the inputs interpolated towards the baseline according to the map's magnitudes.

    The weakest feature becomes the baseline and the strongest is unchanged. A constant map highlights nothing, so all
    its features become the baseline.
    """
    features = experiment.features(signed=False)
    highest = ranked(features.units._replace(values=features.means)).amax(1, keepdim=True)
    lowest = -ranked(features.units._replace(values=-features.means)).amax(1, keepdim=True)
    fading = ((highest - features.means) / (highest - lowest)).where(highest > lowest, 1)
    changed = []
    for weights, x, fill in zip(features.spread(fading), experiment.originals(), experiment.fills, strict=True):
        if isinstance(fill, Imputer) or not x.is_floating_point():
            raise ValueError(
                "Average drop, increase and gain fade float inputs towards a `baseline` of values, so they take "
                "neither token ids nor 'impute'. Use `Sufficiency`, which removes whole features."
            )
        changed.append(torch.lerp(x, fill, weights.to(x))[None])
    return changed
