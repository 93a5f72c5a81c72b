"""Whether a map is true to the model: its output as features are removed or restored."""

from typing import TypedDict

from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.batch import Batch
from explainmetrics.core.rows import row_sum
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import (
    Attributions,
    ChannelDim,
    FeatureNames,
    Flags,
    Forward,
    Inputs,
    Labels,
    Model,
    Reduction,
)
from explainmetrics.functional._scoring import reduce
from explainmetrics.functional.perturbation import Baseline, CurveOptions, run_curves
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.targets import Activation


class CurveKeywords(TypedDict, total=False):
    """What :func:`deletion` and :func:`insertion` pass on to :func:`perturbation_curves`."""

    steps: int
    baseline: Baseline
    activation: Activation
    mask: Flags | None
    channel_dim: ChannelDim
    batch_size: int | None
    forward: Forward | None
    features: FeatureNames | None


def deletion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    reduction: Reduction = "mean",
    **options: Unpack[CurveKeywords],
) -> Tensor:
    """The area under the target's probability as features are removed, best first. Lower is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs, with or without their channels.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to follow for each sample. ``None`` follows the prediction for the intact input.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``steps`` and ``baseline``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> deletion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 1, 0
        tensor(1.5000)
    """
    curves = perturbation_curves(model, attributions, inputs, labels, insert=False, **options)
    return reduce(area(curves), reduction)


def insertion(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    reduction: Reduction = "mean",
    **options: Unpack[CurveKeywords],
) -> Tensor:
    """The area under the target's probability as features are restored, best first. Higher is better.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs, with or without their channels.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to follow for each sample. ``None`` follows the prediction for the intact input.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`perturbation_curves`, such as ``steps`` and ``baseline``.

    Example:
        >>> import torch
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> insertion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 0, 3, 4
        tensor(2.5000)
    """
    curves = perturbation_curves(model, attributions, inputs, labels, insert=True, **options)
    return reduce(area(curves), reduction)


def area(curves: Tensor) -> Tensor:
    """The trapezoid rule over unit width."""
    return row_sum(curves[:, 1:] + curves[:, :-1]) / (2 * (curves.shape[1] - 1))


@uncompiled
def perturbation_curves(
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    insert: bool = False,
    steps: int = 10,
    baseline: Baseline = None,
    activation: Activation = "auto",
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    forward: Forward | None = None,
    features: FeatureNames | None = None,
) -> Tensor:
    """Each sample's Deletion or Insertion curve, as ``(B, steps + 1)``.

    Whole pixels or tokens are taken in order of their signed channel mean, highest first. Ties fall in
    a fixed shuffled order, so a flat map scores like a random one. Padding is never changed, nor are the
    tokens that a ``special_tokens_mask`` among the inputs marks.

    Args:
        model: A module or function that returns logits or probabilities. A module is run in eval mode.
        attributions: ``(B, ...)``, shaped like the inputs, with or without their channels. For a model with
            several inputs, a tuple with an entry for each input that it uses, masks aside.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to follow for each sample. ``None`` follows the prediction for the intact input.
        insert: Start from the baseline and restore features, instead of removing them.
        steps: The number of equal shares in which the features are taken.
        baseline: What a removed feature holds: a number, a tensor that broadcasts to the inputs, a function
            of them such as a blur, or a tuple with one of these per input. The default is 0, except for token
            ids, which take their embedding's ``padding_idx`` and otherwise need an id here.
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
    """
    options = CurveOptions(insert, steps, baseline, activation, channel_dim, batch_size, features)
    bound = BoundModel(model, forward=forward)
    return run_curves(bound, bound.prepare(Batch.of(inputs, labels)), attributions, mask, options)
