"""The check that concept examples were preprocessed like the evaluated inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel

_TOO_FAR = 20  # pixels from 0 to 255 reach about 100 times as far as normalised ones, and 255 times as far as 0 to 1

_FEWEST_VALUES = 64  # per sample; a few columns may well lie between 0 and 1 by chance, or as the concept

Peaks = list[Tensor]  # the result of `_extremes` for each input that holds features, not ids


def peaks(model: BoundModel, batch: Batch) -> Peaks:
    """Return the range of each sample's values, for each input that holds features and not ids."""
    tensors = tensors_in(batch.inputs)
    roles = [role for role in model.facts(batch).roles if role.role == "feature" and not role.is_ids]
    measured = [tensors[role.position] for role in roles]
    return [_extremes(x.reshape(len(x), -1).float()) for x in measured if x.numel()]


def _extremes(rows: Tensor) -> Tensor:
    """Return each row's minimum, maximum and number of values, of shape ``(B, 3)``."""
    return torch.stack([rows.amin(1), rows.amax(1), rows.new_full((len(rows),), rows.shape[1])], 1)


def check_scale(what: str, batches: Sequence[Peaks], evaluated: Peaks) -> None:
    """Raise if the examples' ``batches`` are clearly scaled or normalised differently from the evaluated inputs."""
    if any(len(batch) != len(evaluated) for batch in batches):  # other inputs, so there is nothing to pair
        return
    for examples, reference in zip(zip(*batches, strict=True), evaluated, strict=False):
        extremes, reference = torch.cat(examples).cpu(), reference.cpu()
        size, input_size = _typical_magnitude(extremes), _typical_magnitude(reference)
        if _is_far_above(extremes, reference) or _is_far_above(reference, extremes):
            raise ValueError(
                f"{what} has values up to about {size:.3g} in size, and the evaluated inputs up to about "
                f"{input_size:.3g}, so the study would find the scale and not the concept. Preprocess both alike, or "
                "pass `check_scale=False` if that difference is real."
            )
        if (_are_in_unit_range(extremes) and _are_centred(reference)) or (
            _are_centred(extremes) and _are_in_unit_range(reference)
        ):
            sides = ("only values from 0 to 1", "negative values")[:: 1 if _are_in_unit_range(extremes) else -1]
            raise ValueError(
                f"{what} has {sides[0]}, and the evaluated inputs have {sides[1]}, so only one of them seems to be "
                "normalised. Preprocess both alike, or pass `check_scale=False` if that difference is real."
            )


def _is_far_above(larger: Tensor, smaller: Tensor) -> bool:
    """Check whether the magnitudes in ``larger`` far exceed those in ``smaller``.

    It compares the nearer quartiles, since a small batch of mixed sizes can have its median at either end.
    """
    return _typical_magnitude(larger, 0.25) > _TOO_FAR * _typical_magnitude(smaller, 0.75)


def _typical_magnitude(extremes: Tensor, share: float = 0.5) -> float:
    """Return a quantile of the samples' magnitudes, which one outlier cannot move; NaN if every sample is blank."""
    sizes = extremes[:, :2].abs().amax(1)
    return float(sizes.where(sizes > 0, torch.nan).nanquantile(share, interpolation="nearest"))


def _are_in_unit_range(extremes: Tensor) -> bool:
    """Check whether all values lie between 0 and 1, with enough values per sample to rule out chance."""
    lowest, highest, count = extremes.T
    return bool((lowest >= 0).all() and (highest <= 1).all() and highest.any() and count.min() >= _FEWEST_VALUES)


def _are_centred(extremes: Tensor) -> bool:
    """Check whether most samples reach clearly below 0.

    Noisy values from 0 to 1 do that too, but stay centred around 0.5, and do not count.
    """
    lowest, highest = extremes[:, :2].nanmedian(0).values
    is_noise = abs((lowest + highest) / 2 - 0.5) < 0.25 and highest - lowest < 2.5
    return not is_noise and bool((extremes[:, 0] < -0.1 * _typical_magnitude(extremes)).float().mean() >= 0.75)
