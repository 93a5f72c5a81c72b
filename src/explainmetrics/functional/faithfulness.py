"""Whether a map is true to the model: its output as features are removed or restored."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor, check_choice, check_count
from explainmetrics.core.labels import check_labels, one_class_each, read_labels
from explainmetrics.core.maps import Block, ChannelDim, Maps, Part, ranked
from explainmetrics.core.rows import row_sum
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.functional._scoring import Reduction, reduce
from explainmetrics.model.inputs import Forward, attention_mask, call, features_of, fresh, replace, take, to_model
from explainmetrics.model.modes import probing
from explainmetrics.model.outputs import class_logits, logits

Activation = Literal["softmax", "sigmoid", "probability"] | None
Baseline = float | Tensor | Callable[[Tensor], Tensor]

ACTIVATIONS = ("softmax", "sigmoid", "probability", None)
_PASS_ELEMENTS = 2**23  # a forward pass holds at most this many attribution elements, or one sample


def deletion(
    model: Callable[..., Any],
    attributions: Any,
    inputs: Any,
    labels: Any = None,
    *,
    reduction: Reduction = "mean",
    **options: Any,
) -> Tensor:
    """The area under the target's probability as features are removed, best first. Lower is better.

    The arguments and ``options`` are those of :func:`perturbation_curves`.

    Example:
        >>> inputs = torch.tensor([[3.0, 1.0]])
        >>> deletion(lambda x: x.sum(1), inputs, inputs, steps=2, activation=None)  # 4, 1, 0
        tensor(1.5000)
    """
    curves = perturbation_curves(model, attributions, inputs, labels, insert=False, **options)
    return reduce(area(curves), reduction)


def insertion(
    model: Callable[..., Any],
    attributions: Any,
    inputs: Any,
    labels: Any = None,
    *,
    reduction: Reduction = "mean",
    **options: Any,
) -> Tensor:
    """The area under the target's probability as features are restored, best first. Higher is better.

    The arguments and ``options`` are those of :func:`perturbation_curves`.

    Example:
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
    model: Callable[..., Any],
    attributions: Any,
    inputs: Any,
    labels: Any = None,
    *,
    insert: bool = False,
    steps: int = 10,
    baseline: Baseline = 0.0,
    activation: Activation = "softmax",
    mask: Any = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    forward: Forward | None = None,
) -> Tensor:
    """Each sample's Deletion or Insertion curve, as ``(B, steps + 1)``.

    Whole pixels or tokens are taken in order of their signed channel mean, highest first. Ties fall in
    a fixed shuffled order, so a flat map scores like a random one.

    Args:
        model: A module or function that returns logits. A module is run in eval mode.
        attributions: As for :func:`sparseness`, shaped like the inputs, with or without their channels.
        inputs: A tensor, or a tuple or dict of the model's arguments. Its float tensors are perturbed,
            or the token ids if it has none.
        labels: The class to follow for each sample. ``None`` follows the prediction for the intact input.
        insert: Start from the baseline and restore features, instead of removing them.
        steps: The number of equal shares in which the features are taken.
        baseline: What a removed feature holds: a number (a token id for text), a tensor that broadcasts
            to the inputs, or a function of them, such as a blur.
        activation: ``"softmax"``, ``"sigmoid"`` for multi-label outputs, ``"probability"`` for outputs that
            are probabilities already, or ``None`` for raw outputs. A single output is class 1's against class 0,
            except with ``None`` (regression), where it is followed whatever the label.
        mask: True at real features, by default the inputs' ``attention_mask``. The others are never changed.
        channel_dim: As for :func:`sparseness`.
        batch_size: The most samples in a forward pass, which never holds more than the given batch.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
    """
    check_choice("activation", activation, ACTIVATIONS)
    steps = check_count("steps", steps)
    maps = Maps(attributions, mask, channel_dim)
    inputs = to_model(inputs, model)
    if (
        mask is None
        and (real := attention_mask(inputs)) is not None
        and [real.shape[1:]] == [p.shape for p in maps.parts]
    ):
        maps = Maps(attributions, real, channel_dim)
    features = features_of(inputs)
    if len(features) != len(maps.parts):
        raise ValueError(f"Got attributions for {len(maps.parts)} inputs, but there are {len(features)}.")
    shapes = [_line_up(part, x) for part, x in zip(maps.parts, features, strict=True)]
    if not maps.size * maps.elements:
        return maps.blank()[:, None].repeat(1, steps + 1)
    labels = None if labels is None else as_tensor(labels, "labels")
    if labels is not None and labels.shape[:1] != (maps.size,):
        raise ValueError(f"Expected a label for each of {maps.size} samples, got shape {tuple(labels.shape)}.")
    curves = []
    with probing(model, grad=False):
        for rows in maps.slices(batch_size, _PASS_ELEMENTS):
            block, intact = maps.block(rows, signed=True), take(inputs, rows, maps.size)
            originals, fills = features_of(intact), [_fill(baseline, x, rows) for x in features]
            turns = _turns(block, steps).split(maps.widths, dim=1)
            tables = []
            for step in range(steps + 1):
                changed = []
                for x, fill, turn, shape in zip(originals, fills, turns, shapes, strict=True):
                    gone = (turn > step) & (turn <= steps) if insert else turn <= step
                    changed.append(torch.where(gone.to(x.device).reshape(len(x), *shape), fill, x))
                table = logits(call(model, replace(intact, originals, changed), forward), len(block.valid))
                tables.append(table.to(maps.device, maps.dtype))
            wanted = None if labels is None else labels[rows]
            curve = _follow(torch.stack(tables, 2), wanted, activation, intact=-1 if insert else 0)
            curves.append(curve.where(block.valid[:, None], torch.nan))
    return torch.cat(curves)


def _line_up(part: Part, inputs: Tensor) -> tuple[int, ...]:
    """The shape in which one sample's map broadcasts over its input's channels."""
    shape, wanted = part.shape, tuple(inputs.shape[1:])
    places = (0, len(shape)) if part.axis is None else (part.axis - 1, 0, len(shape))
    fits = [(*shape[:i], 1, *shape[i:]) for i in places if wanted[:i] + wanted[i + 1 :] == shape]
    if len(inputs) == len(part.values):
        if wanted == shape:
            return shape
        if fits and (part.axis is not None or len(set(fits)) == 1):
            return fits[0]
    raise ValueError(
        f"Cannot line up maps of shape {(len(part.values), *shape)} (after channel averaging) with `inputs` of "
        f"shape {tuple(inputs.shape)}. Resize the attributions to the inputs' shape, and set `channel_dim`."
    )


def _fill(baseline: Baseline, inputs: Tensor, rows: slice) -> Tensor:
    given = baseline(fresh(inputs[rows])) if callable(baseline) else baseline
    fill = as_tensor(given, "baseline").to(inputs.device, inputs.dtype)
    try:
        return fill.expand_as(inputs[rows]) if callable(baseline) else fill.expand_as(inputs)[rows]
    except RuntimeError as error:
        raise ValueError(
            f"`baseline` of shape {tuple(fill.shape)} does not broadcast to `inputs` of shape "
            f"{tuple(inputs.shape)}. A value per channel needs a shape such as (3, 1, 1)."
        ) from error


def _turns(block: Block, steps: int) -> Tensor:
    """The step, from 1, at which each feature is taken; beyond the last step for padding."""
    values = ranked(block)
    # A longer draw starts with the shorter one, so trailing padding does not change how ties fall.
    shuffle = torch.from_numpy(np.random.default_rng(0).random(values.shape[1]).argsort()).to(values.device)
    order = shuffle[values[:, shuffle].argsort(dim=1, descending=True, stable=True)]
    # Step j has taken floor(n * j / steps) features.
    taken, count = (torch.arange(1, values.shape[1] + 1, device=values.device), block.count.clamp(min=1)[:, None])
    turns = ((taken * steps + count - 1) // count).clamp(max=steps + 1).int()
    return torch.empty_like(turns).scatter_(1, order, turns)


def _follow(tables: Tensor, labels: Tensor | None, activation: Activation, *, intact: int) -> Tensor:
    """The target's value at each step, from ``(b, n_outputs, steps + 1)`` outputs."""
    if tables.shape[1] == 1:
        if activation is None:
            return tables[:, 0]
        if activation == "probability":
            tables = torch.cat([1 - tables, tables], dim=1)
        else:
            tables, activation = class_logits(tables), "sigmoid"
    if labels is None:
        classes = tables[:, :, intact].argmax(1)
    else:
        labels = read_labels(labels)
        check_labels(labels, tables.shape[1])
        classes = one_class_each(labels, "Pass the explained class as `labels`.").to(tables.device)
    chosen = tables[torch.arange(len(tables), device=tables.device), classes.clamp(min=0)]
    # Spelled out, because the fused kernels' last bits depend on a row's place in the batch.
    if activation == "softmax":
        chosen = 1 / row_sum((tables - chosen[:, None]).exp())
    elif activation == "sigmoid":
        chosen = 1 / (1 + (-chosen).exp())
    return chosen.where(classes[:, None] >= 0, torch.nan)
