"""Whether an explanation stays the same when its input hardly changes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_repeats, float_dtype, wide_device
from explainmetrics.core.draws import seed_of, seeded, uniform
from explainmetrics.core.faults import refuse
from explainmetrics.core.rows import row_sum
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Inputs, Labels, Model
from explainmetrics.data.maps import in_runs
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
    """The largest relative change of each explanation under a little noise. Lower is better.

    Args:
        model: A module or function. A module is run in eval mode.
        explainer: A name, a Captum class or a function, as for :func:`~explainmetrics.explain`.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: The class to explain for each sample. ``None`` explains the prediction for the intact input.
        num_draws: The number of noisy copies, each of which is explained.
        radius: The noise is uniform from ``-radius`` to ``radius``, in the inputs' units.
        options: ``layer``, ``attribute_kwargs``, ``task``, ``forward``, ``features`` and ``seed``, as for ``explain``;
            ``mask``, true at real features; ``channel_dim``; ``batch_size``; and ``reduction``.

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
    model, batch = explained.model, explained.batch
    positions = [role.position for role in explained.roles if role.is_float]
    if not positions:
        raise ValueError(
            "MaxSensitivity adds noise to float inputs, and the model has none. For text, give it `inputs_embeds`."
        )
    if any(x.position in positions for x in find_lookups(model.at_layer(None), batch, explained.roles)):
        raise ValueError("Noise would change the codes of the embedded columns. Give those as an input of their own.")
    sites = [role.position for role in explained.roles]
    found = model.outline(batch.masked(None) if model.layers else batch, sites, scores=False)
    keys, layouts = explained.sample_keys, dict(zip(sites, found.layouts(sites), strict=True))
    original, changes = _elements(explained.maps, explained.layouts or ()), []
    step, size = copies_at_once(explained), explained.size
    for draws in in_runs(num_draws, step):
        noisy, copies = {}, batch if len(draws) == 1 else batch.resized(len(draws) * size, size)
        for position in positions:
            values, real = found.values(position), repeated(layouts[position].mask(None), len(draws))
            own = seeded(keys, [seed_of(explained.seed, "sensitivity", draw, position) for draw in draws])
            noise = uniform(own, (len(own), *values.shape[1:]), real, 0).sub_(0.5).mul_(2 * radius)
            noise = (noise if real is None else noise * real).to(values).view(-1, *values.shape)
            noisy[position] = (values + noise).flatten(0, 1)
        if not draws[0]:
            _check_moved([(found.values(x), noisy[x][:size]) for x in positions], radius)
        inputs = with_tensors(copies.inputs, {x: noisy[x].movedim(0, found.sample_axis(x)) for x in positions})
        again = explain_again(explained, ("noise", radius, *draws), replace(copies, inputs=inputs))
        moves = _elements(again.attributions, again.layouts).view(len(draws), size, -1) - original
        changes.append(_length(moves.flatten(0, 1)).view(len(draws), size))
    largest = torch.cat(changes).amax(0)
    ratio = (largest / _length(original)).where(largest != 0, 0)
    return ratio.where(ratio.isfinite(), torch.nan).to(float_dtype(*explained.maps))


def _check_moved(pairs: Sequence[tuple[Tensor, Tensor]], radius: float) -> None:
    refuse(
        torch.stack([(before == after).all() for before, after in pairs]).all(),
        f"Noise of {radius} is lost in the rounding of these {pairs[0][0].dtype} inputs, so any explanation would seem "
        "stable. Raise `radius`, or evaluate in float32.",
    )


def _elements(maps: Sequence[Tensor], layouts: Sequence[Layout]) -> Tensor:
    """Each sample's attributions in a row, in float64 so that their squares neither vanish nor overflow."""
    rows = []
    for values, layout in zip(maps, layouts, strict=True):
        real = layout.mask(None)
        rows.append((values if real is None else values.where(real.to(values.device), 0)).reshape(len(values), -1))
    return torch.cat([row.to(wide_device(row.device)).double() for row in rows], dim=1)


def _length(rows: Tensor) -> Tensor:
    return row_sum(rows.square()).sqrt()
