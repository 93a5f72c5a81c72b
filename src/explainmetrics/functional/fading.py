"""The target's probability when each feature is faded in proportion to its attribution."""

import torch
from torch import Tensor

from explainmetrics.core.maps import ranked
from explainmetrics.functional.baselines import Imputer
from explainmetrics.functional.experiment import Experiment


def relative_drop(experiment: Experiment) -> Tensor:
    before, after = experiment.before, _faded(experiment)
    return (before - after).clamp(min=0) / before.where(before > 0, 1)


def has_risen(experiment: Experiment) -> Tensor:
    return (_faded(experiment) - experiment.before).clamp(min=0).ceil()


def relative_gain(experiment: Experiment) -> Tensor:
    before, after = experiment.before, _faded(experiment)
    return (after - before).clamp(min=0) / (1 - before).where(before < 1, 1)


def _faded(experiment: Experiment) -> Tensor:
    if experiment.settings.activation is None:
        raise ValueError("Average drop, increase and gain compare probabilities, so they are not for a regression.")
    return experiment.after("faded", lambda: _faded_inputs(experiment))


def _faded_inputs(experiment: Experiment) -> list[Tensor]:
    """The weakest feature becomes the baseline and the strongest stays. A flat map singles out nothing, so all go."""
    features = experiment.features(signed=False)
    highest = ranked(features.units._replace(values=features.means)).amax(1, keepdim=True)
    lowest = -ranked(features.units._replace(values=-features.means)).amax(1, keepdim=True)
    fading = ((highest - features.means) / (highest - lowest)).where(highest > lowest, 1)
    changed = []
    for weights, x, fill in zip(features.spread(fading), experiment.originals(), experiment.fills(), strict=True):
        if isinstance(fill, Imputer) or not x.is_floating_point():
            raise ValueError(
                "Average drop, increase and gain fade float inputs towards a `baseline` of values, so they take "
                "neither token ids nor 'impute'. Use `Sufficiency`, which removes whole features."
            )
        changed.append(torch.lerp(x, fill, weights.to(x)))
    return changed
