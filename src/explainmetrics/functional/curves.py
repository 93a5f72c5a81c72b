"""The target's value as features are removed or restored in the order of their attributions."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from numbers import Real

import torch
from torch import Tensor

from explainmetrics.core.checks import check_count
from explainmetrics.core.rows import row_sum
from explainmetrics.functional.experiment import Experiment

# A number of equal shares of the features, or the shares themselves.
Steps = int | Sequence[float]
ERASER_SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)


def shares_of(steps: Steps) -> list[Fraction]:
    """From 0 upwards, as fractions: in floats, 29% of 100 features would be 28."""
    if isinstance(steps, Real) or getattr(steps, "ndim", 1) == 0:
        count = check_count("steps", steps)
        return [Fraction(step, count) for step in range(count + 1)]
    shares = [Fraction(float(share)).limit_denominator(10**5) for share in steps]  # type: ignore[union-attr]
    shares = shares if shares[:1] == [0] else [Fraction(0), *shares]
    if len(shares) < 2 or shares[-1] > 1 or any(low >= high for low, high in pairwise(shares)):
        raise ValueError(f"`steps` must be a number of steps, or rising shares between 0 and 1; got {steps!r}.")
    return shares


def curve(experiment: Experiment, steps: Steps, *, insert: bool) -> Tensor:
    value_at = experiment.only_top if insert else experiment.without_top
    return torch.stack([value_at(_counts(experiment, share)) for share in shares_of(steps)], dim=1)


def area(curves: Tensor, steps: Steps) -> Tensor:
    """The trapezoid rule, over a width that is scaled to 1."""
    shares = shares_of(steps)
    widths = curves.new_tensor([float((high - low) / shares[-1] / 2) for low, high in pairwise(shares)])
    return row_sum((curves[:, 1:] + curves[:, :-1]) * widths)


def curve_area(experiment: Experiment, steps: Steps, *, insert: bool) -> Tensor:
    return area(curve(experiment, steps, insert=insert), steps)


def area_between_orders(experiment: Experiment, steps: Steps) -> Tensor:
    totals, least_first = experiment.features().counts, []
    for share in shares_of(steps):
        kept = [total - removed for total, removed in zip(totals, _counts(experiment, share), strict=True)]
        least_first.append(experiment.only_top(kept))
    return area(torch.stack(least_first, dim=1) - curve(experiment, steps, insert=False), steps)


def mean_fall(experiment: Experiment, steps: Steps, *, keep_top: bool) -> Tensor:
    """Each share is at least one feature, so that a short text is not scored on empty sets."""
    value_at = experiment.only_top if keep_top else experiment.without_top
    values = [value_at(_counts(experiment, share, least=1)) for share in shares_of(steps)[1:]]
    return experiment.before - row_sum(torch.stack(values, dim=1)) / len(values)


def _counts(experiment: Experiment, share: Fraction, least: int = 0) -> list[int]:
    top, bottom = share.as_integer_ratio()
    return [min(total, max(least, total * top // bottom)) for total in experiment.features().counts]
