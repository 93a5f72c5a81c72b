"""Whether attributions predict how the output changes under random perturbations."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.checks import check_count
from explainmetrics.core.draws import random_integers, seed_of, uniform
from explainmetrics.core.rows import row_cosine, row_sort, row_sum
from explainmetrics.functional.experiment import Experiment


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


def check_draws(num_draws: int, share: float, noise: float | None = None) -> None:
    check_count("num_draws", num_draws, 3)
    if not 0 < share < 1:
        raise ValueError(f"`share` must lie between 0 and 1, got {share!r}.")
    if noise is not None and not noise > 0:
        raise ValueError(f"`noise` must be positive or None, got {noise!r}.")


def _under_removal(experiment: Experiment, num_draws: int, share: float) -> Changes:
    """Subsets have one size. If it varied, any positive map would correlate with the change through the size alone."""
    features = experiment.features()
    totals, real = features.totals, features.units.mask
    last = (features.units.count * share).round().long().clamp(min=1)[:, None] - 1
    predicted, observed = [], []
    for draw in range(num_draws):
        seed = seed_of(experiment.settings.seed, "subset", draw)
        lots = random_integers(experiment.keys.to(totals.device), totals.shape[1], real, seed)
        lots = lots if real is None else lots.masked_fill_(~real, 2**31 - 1)
        subset = lots <= row_sort(lots).gather(1, last)
        predicted.append(row_sum(totals * subset))
        observed.append(experiment.after(("subset", share, draw), partial(experiment.removed, subset), any_map=True))
    return _changes(experiment, predicted, observed)


def _under_noise(experiment: Experiment, num_draws: int, radius: float) -> Changes:
    features, originals = experiment.features(), experiment.originals()
    for role, x, gradient in zip(features.roles, originals, experiment.attributions, strict=True):
        if not role.is_float or gradient.shape != x.shape:
            raise ValueError(
                f"`noise` needs float inputs and attributions of their shape, but {role.what} is {x.dtype} of shape "
                f"{tuple(x.shape)}, and its attributions have shape {tuple(gradient.shape)}. Leave `noise` out."
            )
    masks = experiment.removable()
    predicted, observed = [], []
    for draw in range(num_draws):
        shifts, terms = [], []
        for number, (mask, gradient) in enumerate(zip(masks, experiment.attributions, strict=True)):
            seed = seed_of(experiment.settings.seed, "noise", draw, number)
            shifts.append(uniform(experiment.keys, mask.shape, mask, seed).sub_(0.5).mul_(2 * radius).mul_(mask))
            terms.append((gradient.to(mask.device).where(mask, 0) * shifts[-1]).flatten(1))
        predicted.append(row_sum(torch.cat(terms, dim=1)))
        moved = [x - shift.to(x.dtype) for x, shift in zip(originals, shifts, strict=True)]
        observed.append(experiment.after(("noise", radius, draw), moved.copy, any_map=True))
    return _changes(experiment, predicted, observed)


def _changes(experiment: Experiment, predicted: list[Tensor], observed: list[Tensor]) -> Changes:
    falls = experiment.before[:, None] - torch.stack(observed, dim=1)
    return Changes(torch.stack(predicted, dim=1).to(falls.device).double(), falls)
