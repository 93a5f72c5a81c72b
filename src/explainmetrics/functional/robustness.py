"""Functions that measure how stable an explanation is under small changes of the input."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_repeats, device_for_64_bit, float_dtype
from explainmetrics.core.draws import seed_of, seeded, uniform
from explainmetrics.core.faults import refuse
from explainmetrics.core.rows import row_sum
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.data.maps import chunk_ranges
from explainmetrics.data.nested import repeated, with_tensors
from explainmetrics.explainer_registry import Method
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.kwargs import ExplainerFunctionKwargs
from explainmetrics.functional.reexplaining import copies_at_once, explain_again, score_explainer
from explainmetrics.model.layout import Layout
from explainmetrics.model.lookups import find_lookups


@takes_options_of(score_explainer)
def max_sensitivity(
    model: Model,
    explainer: Method,
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    num_draws: int = 10,
    radius: float = 0.02,
    **options: Unpack[ExplainerFunctionKwargs],
) -> Tensor:
    """Compute the largest relative change of each explanation under small input noise. Lower is better.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: An explainer's name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction for the original input.
        num_draws: The number of noisy copies, each of which is explained.
        radius: The noise is uniform from ``-radius`` to ``radius``, in the inputs' units.
        mask: True at real features and false at padding. The default is the mask that the model uses.
        channel_dim: The dimension to average over, ``None`` for none, or ``"auto"`` to take it from the model.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for a score per sample.
        options: The keywords of :func:`~explainmetrics.explain`, such as ``layer``, ``forward`` and ``seed``.

    Returns:
        A scalar tensor, or ``(B,)`` scores with ``reduction="none"``.

    Example:
        >>> import torch
        >>> max_sensitivity(torch.nn.Linear(3, 2), "saliency", torch.ones(4, 3))  # the gradient is constant
        tensor(0.)
    """
    check_noise(num_draws, radius)
    return score_explainer(
        partial(largest_change, num_draws=num_draws, radius=radius), model, explainer, inputs, labels, **options
    )


def check_noise(num_draws: int, radius: float) -> None:
    check_repeats("num_draws", num_draws)
    if not radius > 0:
        raise ValueError(f"`radius` must be positive, got {radius!r}.")


def largest_change(explained: ExplainedBatch, num_draws: int, radius: float) -> Tensor:
    """Return the ``(B,)`` max-sensitivity: the maximum over noisy copies of ``norm(change in map) / norm(map)``."""
    model, batch = explained.model, explained.batch
    positions = [role.position for role in explained.roles if role.is_float]
    if not positions:
        raise ValueError(
            "MaxSensitivity adds noise to float inputs, and the model has none. For text, give it `inputs_embeds`."
        )
    if any(x.position in positions for x in find_lookups(model.at_layer(None), batch, explained.roles)):
        raise ValueError("Noise would change the codes of the embedded columns. Pass them as an input of their own.")
    sites = [role.position for role in explained.roles]
    outline = model.outline(batch.masked(None) if model.layers else batch, sites, scores=False)
    keys, layouts = explained.sample_keys, dict(zip(sites, outline.layouts(sites), strict=True))
    original, changes = _flatten_maps(explained.maps, explained.layouts or ()), []
    copies_per_pass, size = copies_at_once(explained), explained.size
    for draws in chunk_ranges(num_draws, copies_per_pass):
        noisy, copies = {}, batch if len(draws) == 1 else batch.resized(len(draws) * size, size)
        for position in positions:
            values, real = outline.values(position), repeated(layouts[position].mask(None), len(draws))
            draw_keys = seeded(keys, [seed_of(explained.seed, "sensitivity", draw, position) for draw in draws])
            noise = uniform(draw_keys, (len(draw_keys), *values.shape[1:]), real, 0).sub_(0.5).mul_(2 * radius)
            noise = (noise if real is None else noise * real).to(values).view(-1, *values.shape)
            noisy[position] = (values + noise).flatten(0, 1)
        if not draws[0]:
            _check_noise_applied([(outline.values(x), noisy[x][:size]) for x in positions], radius)
        inputs = with_tensors(copies.inputs, {x: noisy[x].movedim(0, outline.sample_axis(x)) for x in positions})
        noisy_explanation = explain_again(explained, ("noise", radius, *draws), replace(copies, inputs=inputs))
        differences = (
            _flatten_maps(noisy_explanation.attributions, noisy_explanation.layouts).view(len(draws), size, -1)
            - original
        )
        changes.append(_row_norms(differences.flatten(0, 1)).view(len(draws), size))
    largest = torch.cat(changes).amax(0)
    ratio = (largest / _row_norms(original)).where(largest != 0, 0)
    return ratio.where(ratio.isfinite(), torch.nan).to(float_dtype(*explained.maps))


def _check_noise_applied(pairs: Sequence[tuple[Tensor, Tensor]], radius: float) -> None:
    """Raise if rounding has erased the noise, so that every ``(original, noisy)`` pair is equal."""
    refuse(
        torch.stack([(before == after).all() for before, after in pairs]).all(),
        f"Noise of {radius} is lost in the rounding of these {pairs[0][0].dtype} inputs, so any explanation would seem "
        "stable. Raise `radius`, or evaluate in float32.",
    )


def _flatten_maps(maps: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
    """Flatten the maps to ``(B, n)`` with padding zeroed, in float64 so that squares do not underflow or overflow."""
    rows = []
    for values, layout in zip(maps, layouts, strict=True):
        real = layout.mask(None)
        rows.append((values if real is None else values.where(real.to(values.device), 0)).reshape(len(values), -1))
    return torch.cat([row.to(device_for_64_bit(row.device)).double() for row in rows], dim=1)


def _row_norms(rows: Tensor) -> Tensor:
    return row_sum(rows.square()).sqrt()
