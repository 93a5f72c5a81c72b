"""Whether a map is true to the model: what happens to the output as the features that it names are changed."""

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

# A number of equal shares of the features, or the shares themselves.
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
    """The area under the target's probability as features are removed, best first. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The area under the target's probability as features are restored, best first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The area between the curves of removing the weakest and the best features first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The mean fall in the target's probability when the best features are removed. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        steps: The shares of the features to average over. Each is at least one feature.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> comprehensiveness(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(3.)
    """
    return score_removal(
        partial(mean_fall, steps=steps, keep_top=False), (), model, attributions, inputs, labels, **options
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
    """The mean fall in the target's probability when only the best features are kept. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        steps: The shares of the features to average over. Each is at least one feature.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> sufficiency(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(1.)
    """
    return score_removal(
        partial(mean_fall, steps=steps, keep_top=True), (), model, attributions, inputs, labels, **options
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
    """The correlation of random subsets' attributions with the fall in the logit without them. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        num_draws: The number of random perturbations, each of which takes a pass.
        share: The share of the features that each one removes.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The share of the logit's random changes that the attributions do not predict, from 0 to 1. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        num_draws: The number of random perturbations, each of which takes a pass.
        share: The share of the features that each one removes.
        noise: For attributions that are gradients: add uniform noise up to this size, and remove nothing.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The rank correlation of each unit's attribution with the fall in the logit without it. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        max_units: Refuse samples with more units than this, since each takes a pass.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.arange(10.0)[None]
        >>> single_deletion(lambda x: x.sum(1), inputs**2, inputs)
        tensor(1.)
    """
    measure = partial(correlation_with_single_falls, max_units=check_repeats("max_units", max_units))
    return score_removal(measure, (), model, attributions, inputs, labels, activation=activation, **options)


@takes_options_of(score_removal)
def average_drop(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalFunctionKwargs],
) -> Tensor:
    """The share of the target's probability that is lost when the inputs are faded by the map. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """Whether the target's probability rises when the inputs are faded by the map. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """The share of the possible rise in probability that fading the inputs by the map gives. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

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
    """Each sample's Deletion or Insertion curve, with a column for the start and for each step.

    Whole pixels or tokens are taken in order of their signed channel mean, highest first. Ties fall in
    a fixed shuffled order, so a flat map scores like a random one. Padding is never changed, nor are
    special tokens.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs, with or without their channels. Coarser maps of
            images are resized. For several inputs, give a tuple with an entry for each that is used, masks aside.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to follow for each sample. ``None`` follows the prediction for the intact input. Signed maps
            of a model with one logit need them.
        insert: Start from the baseline and restore features, instead of removing them.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        baseline: What a removed feature holds: a number, a tensor that broadcasts to the inputs, a function
            of them such as a blur, ``"impute"`` to fill pixels from their neighbours, or a tuple with one of these
            per input. The default is 0. Token ids take their embedding's ``padding_idx``, or need an id here.
        segments: What is removed whole, by the sum of its attributions: a patch size, or an integer id per feature
            (negative for those that stay). The ids may be a tensor, the key of an input that holds them, or a
            function of the inputs. A tuple has one of these per input.
        activation: ``"auto"`` follows the class's probability, or a regression's output. ``None`` follows the raw
            output. ``"softmax"`` and ``"sigmoid"`` apply those, and ``"probability"`` takes the outputs for such.
        task: What the outputs mean: ``"binary"``, ``"multiclass"``, ``"multilabel"`` or ``"regression"``. ``"auto"``
            takes it from the labels, and class indices show a multiclass task.
        mask: True at real features, shaped like the maps after channel averaging. The default is the mask that
            the model uses.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` for the one that the model reads
            as an image's channels or a token's embedding.
        batch_size: The most samples in a forward pass. By default, changed copies of a small batch share one.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        features: The names or positions of the inputs that ``attributions`` belong to. The others stay fixed.
        seed: Fixes the random draws. A sample's draws follow from it and from that sample's values.
    """
    measure = partial(curve, steps=steps, insert=insert)
    return score_removal(
        measure, (len(shares_of(steps)),), model, attributions, inputs, labels, reduction="none", **options
    )


def shares_of(steps: Steps) -> list[Fraction]:
    """From 0 upwards, as fractions: in floats, 29% of 100 features would be 28."""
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
    return experiment.by_counts(_counts(experiment, shares_of(steps)), keep=insert)


def area(curves: Tensor, steps: Steps) -> Tensor:
    """The trapezoid rule, over a width that is scaled to 1."""
    shares = shares_of(steps)
    widths = curves.new_tensor([float((high - low) / shares[-1] / 2) for low, high in pairwise(shares)])
    return row_sum((curves[:, 1:] + curves[:, :-1]) * widths)


def curve_area(experiment: Experiment, steps: Steps, *, insert: bool) -> Tensor:
    return area(curve(experiment, steps, insert=insert), steps)


def area_between_orders(experiment: Experiment, steps: Steps) -> Tensor:
    kept = experiment.features().counts - _counts(experiment, shares_of(steps))
    return area(experiment.by_counts(kept, keep=True) - curve(experiment, steps, insert=False), steps)


def mean_fall(experiment: Experiment, steps: Steps, *, keep_top: bool) -> Tensor:
    """Each share is at least one feature, so that a short text is not scored on empty sets."""
    values = experiment.by_counts(_counts(experiment, shares_of(steps)[1:]).clip(min=1), keep=keep_top)
    return experiment.before - row_sum(values) / values.shape[1]


def _counts(experiment: Experiment, shares: Sequence[Fraction]) -> Counts:
    tops, bottoms = np.array([share.as_integer_ratio() for share in shares]).T[..., None]
    counts: Counts = experiment.features().counts * tops // bottoms
    return counts


class Changes(NamedTuple):
    """For each sample and draw, the fall in the output that the attributions predict, and the real one."""

    predicted: Tensor
    observed: Tensor


def correlation_with_changes(experiment: Experiment, num_draws: int, share: float) -> Tensor:
    return row_cosine(*_under_removal(experiment, num_draws, share), centred=True)


def unexplained_changes(experiment: Experiment, num_draws: int, share: float, noise: float | None) -> Tensor:
    """The squared error at the best positive scale, as a share of the changes' squares."""
    changes = (
        _under_removal(experiment, num_draws, share) if noise is None else _under_noise(experiment, num_draws, noise)
    )
    return 1 - row_cosine(*changes).clamp(min=0).square()


def correlation_with_single_falls(experiment: Experiment, max_units: int) -> Tensor:
    if max(experiment.counts) > max_units:
        raise ValueError(
            f"A sample has {max(experiment.counts):,} units, and each takes a pass. Remove patches or words with "
            "`segments`, as in `segments=56` for a 4 x 4 grid on 224 pixels, or raise `max_units`."
        )
    units, falls = experiment.units, -experiment.without_each() + experiment.before[:, None]
    observed = centred_ranks(units._replace(values=falls.to(units.values)))
    return row_cosine(centred_ranks(units), observed).where(falls.isfinite().all(1).to(observed.device), torch.nan)


def check_draws(num_draws: int, share: float, noise: float | None = None) -> None:
    check_repeats("num_draws", num_draws, 3)
    if not 0 < share < 1:
        raise ValueError(f"`share` must lie between 0 and 1, got {share!r}.")
    if noise is not None and not noise > 0:
        raise ValueError(f"`noise` must be positive or None, got {noise!r}.")


def _under_removal(experiment: Experiment, num_draws: int, share: float) -> Changes:
    """Subsets have one size. If it varied, any positive map would correlate with the change through the size alone."""
    totals, real, count, *_ = experiment.units
    last = (count * share).round().long().clamp(min=1)[:, None] - 1
    predicted, observed = [], []
    for draws in experiment.in_runs(num_draws):
        keys = seeded(experiment.keys.to(totals.device), [seed_of(experiment.seed, "subset", draw) for draw in draws])
        lots = random_integers(keys, totals.shape[1], repeated(real, len(draws)), 0).unflatten(0, (len(draws), -1))
        lots = lots if real is None else lots.masked_fill_(~real, 2**31 - 1)
        subsets = lots <= row_sort(lots).gather(2, last.expand(len(draws), -1, -1))
        predicted.append(row_sum((totals * subsets).flatten(0, 1)).view(len(draws), -1).T)
        changes = [Change(("subset", share, draw), any_map=True) for draw in draws]
        observed.append(experiment.after(changes, partial(_without_some, experiment, subsets)))
    return _changes(experiment, predicted, observed)


def _under_noise(experiment: Experiment, num_draws: int, radius: float) -> Changes:
    features, originals = experiment.features(), experiment.originals()
    for role, x, gradient in zip(features.roles, originals, experiment.maps, strict=True):
        if not role.is_float or gradient.shape != x.shape:
            raise ValueError(
                f"`noise` needs float inputs and attributions of their shape, but {role.what} is {x.dtype} of shape "
                f"{tuple(x.shape)}, and its attributions have shape {tuple(gradient.shape)}. Leave `noise` out."
            )
    masks = experiment.removable()
    predicted, observed = [], []
    for draws in experiment.in_runs(num_draws):
        moved, terms = [], []
        for number, (mask, gradient, x) in enumerate(zip(masks, experiment.maps, originals, strict=True)):
            keys = seeded(experiment.keys, [seed_of(experiment.seed, "noise", draw, number) for draw in draws])
            real = repeated(mask, len(draws))
            shifts = uniform(keys, real.shape, real, 0).sub_(0.5).mul_(2 * radius).mul_(real).view(-1, *mask.shape)
            terms.append((gradient.to(mask.device).where(mask, 0) * shifts).reshape(len(real), -1))
            moved.append(x - shifts.to(x.dtype))
        predicted.append(row_sum(torch.cat(terms, dim=1)).view(len(draws), -1).T)
        changes = [Change(("noise", radius, draw), any_map=True) for draw in draws]
        observed.append(experiment.after(changes, partial(_some_of, moved)))
    return _changes(experiment, predicted, observed)


def _without_some(experiment: Experiment, subsets: Tensor, numbers: list[int]) -> list[Tensor]:
    return experiment.removed(*_some_of([subsets], numbers))


def _some_of(stacks: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
    return [x if len(numbers) == len(x) else x[numbers] for x in stacks]


def _changes(experiment: Experiment, predicted: list[Tensor], observed: list[Tensor]) -> Changes:
    falls = experiment.before[:, None] - torch.cat(observed, dim=1)
    return Changes(torch.cat(predicted, dim=1).to(falls.device).double(), falls)


def relative_drop(experiment: Experiment) -> Tensor:
    after, before = _faded(experiment), experiment.before
    return (before - after).clamp(min=0) / before.where(before > 0, 1)


def has_risen(experiment: Experiment) -> Tensor:
    return (_faded(experiment) - experiment.before).clamp(min=0).ceil()


def relative_gain(experiment: Experiment) -> Tensor:
    after, before = _faded(experiment), experiment.before
    return (after - before).clamp(min=0) / (1 - before).where(before < 1, 1)


def _faded(experiment: Experiment) -> Tensor:
    if experiment.activation is None:
        raise ValueError("Average drop, increase and gain compare probabilities, so they are not for a regression.")
    return experiment.after([Change("faded")], lambda _: _faded_inputs(experiment))[:, 0]


def _faded_inputs(experiment: Experiment) -> list[Tensor]:
    """The weakest feature becomes the baseline and the strongest stays. A flat map singles out nothing, so all go."""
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
