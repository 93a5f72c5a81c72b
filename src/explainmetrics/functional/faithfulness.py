"""Whether a map is true to the model: what happens to the output as the features that it names are changed."""

from functools import partial

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.types import Attributions, ChannelDim, FeatureNames, Flags, Forward, Inputs, Labels, Model
from explainmetrics.functional._running import RemovalKeywords, score
from explainmetrics.functional.agreement import check_draws, correlation_with_changes, unexplained_changes
from explainmetrics.functional.baselines import Baseline
from explainmetrics.functional.curves import (
    ERASER_SHARES,
    Steps,
    area_between_orders,
    curve,
    curve_area,
    mean_fall,
    shares_of,
)
from explainmetrics.functional.fading import has_risen, relative_drop, relative_gain
from explainmetrics.functional.segments import Segments
from explainmetrics.model.scores import Activation


def deletion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The area under the target's probability as features are removed, best first. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction for the intact input.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> deletion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 1, 0
        tensor(1.5000)
    """
    return score(
        partial(curve_area, steps=steps, insert=False), model, attributions, inputs, labels, options, is_curve=True
    )


def insertion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The area under the target's probability as features are restored, best first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction for the intact input.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> insertion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 0, 3, 4
        tensor(2.5000)
    """
    return score(
        partial(curve_area, steps=steps, insert=True), model, attributions, inputs, labels, options, is_curve=True
    )


def relevance_gain(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = 10,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The area between the curves of removing the weakest and the best features first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        steps: The number of equal shares in which the features are taken, or the shares themselves.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> relevance_gain(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 3, 0 and 4, 1, 0
        tensor(1.)
    """
    return score(partial(area_between_orders, steps=steps), model, attributions, inputs, labels, options)


def comprehensiveness(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = ERASER_SHARES,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The mean fall in the target's probability when the best features are removed. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        steps: The shares of the features to average over. Each is at least one feature.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> comprehensiveness(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(3.)
    """
    return score(partial(mean_fall, steps=steps, keep_top=False), model, attributions, inputs, labels, options)


def sufficiency(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    steps: Steps = ERASER_SHARES,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The mean fall in the target's probability when only the best features are kept. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        steps: The shares of the features to average over. Each is at least one feature.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> sufficiency(lambda x: x.sum(1), inputs, inputs, activation=None)
        tensor(1.)
    """
    return score(partial(mean_fall, steps=steps, keep_top=True), model, attributions, inputs, labels, options)


def faithfulness_correlation(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 30,
    share: float = 0.2,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The correlation of random subsets' attributions with the fall in the logit without them. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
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
    return score(measure, model, attributions, inputs, labels, options, follows_logits=True)


def infidelity(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 30,
    share: float = 0.2,
    noise: float | None = None,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The share of the logit's random changes that the attributions do not predict, from 0 to 1. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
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
    return score(measure, model, attributions, inputs, labels, options, follows_logits=True)


def average_drop(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The share of the target's probability that is lost when the inputs are faded by the map. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_drop(lambda x: x.sum(1), inputs, inputs, activation="probability")  # from 0.75 to 0.5
        tensor(0.3333)
    """
    return score(relative_drop, model, attributions, inputs, labels, options)


def average_increase(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """Whether the target's probability rises when the inputs are faded by the map. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_increase(lambda x: x[:, 1] - x[:, 0], inputs, inputs)
        tensor(1.)
    """
    return score(has_risen, model, attributions, inputs, labels, options)


def average_gain(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    **options: Unpack[RemovalKeywords],
) -> Tensor:
    """The share of the possible rise in probability that fading the inputs by the map gives. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs with or without their channels, or coarser.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The explained class of each sample. ``None`` follows the prediction, or a lone logit as it is.
        options: ``reduction``, and the keywords of :func:`perturbation_curves`, such as ``baseline`` and ``segments``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[0.25, 0.5]])
        >>> average_gain(lambda x: 0.8 - 0.8 * x[:, 0], inputs, inputs, activation="probability")  # 0.6 to 0.8
        tensor(0.5000)
    """
    return score(relative_gain, model, attributions, inputs, labels, options)


def perturbation_curves(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    insert: bool = False,
    steps: Steps = 10,
    baseline: Baseline = None,
    segments: Segments = None,
    activation: Activation = "auto",
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    forward: Forward | None = None,
    features: FeatureNames | None = None,
    seed: int = 0,
) -> Tensor:
    """Each sample's Deletion or Insertion curve, with a column for the start and for each step.

    Whole pixels or tokens are taken in order of their signed channel mean, highest first. Ties fall in
    a fixed shuffled order, so a flat map scores like a random one. Padding is never changed, nor are the
    tokens that a ``special_tokens_mask`` among the inputs marks.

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
        activation: ``"auto"`` applies a softmax unless the model ends in a softmax, a sigmoid or the logarithm
            of one. The others are ``"softmax"``, ``"sigmoid"`` for multi-label logits, ``"probability"`` to take
            the outputs as they are, and ``None`` for regression. A single output is class 1's against class 0,
            except with ``None``, where it is followed whatever the label.
        mask: True at real features, shaped like the maps after channel averaging. The default is the mask that
            the model uses.
        channel_dim: The axis to average over, ``None`` for none, or ``"auto"`` for the one that the model reads
            as an image's channels or a token's embedding.
        batch_size: The most samples in a forward pass, which never holds more than the given batch.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        features: The names or positions of the inputs that ``attributions`` belong to. The others stay fixed.
        seed: Fixes the random draws. A sample's draws follow from it and from that sample's values.
    """
    options = RemovalKeywords(
        baseline=baseline,
        segments=segments,
        activation=activation,
        mask=mask,
        channel_dim=channel_dim,
        batch_size=batch_size,
        forward=forward,
        features=features,
        seed=seed,
        reduction="none",
    )
    measure = partial(curve, steps=steps, insert=insert)
    return score(measure, model, attributions, inputs, labels, options, len(shares_of(steps)), is_curve=True)
