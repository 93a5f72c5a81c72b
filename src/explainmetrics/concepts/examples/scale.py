"""Refusing examples that were not preprocessed like the evaluated inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import tensors_in
from explainmetrics.core.rows import row_peak
from explainmetrics.model.bound import BoundModel

_TOO_FAR = 20  # pixels from 0 to 255 reach about 100 times as far as normalised ones, and 255 times as far as 0 to 1

Peaks = list[Tensor]  # for each input that is a measurement, and not ids: the largest magnitude in each sample


def peaks(model: BoundModel, batch: Batch) -> Peaks:
    tensors = tensors_in(batch.inputs)
    roles = [role for role in model.facts(batch).roles if role.role == "feature" and not role.is_ids]
    measured = [tensors[role.position] for role in roles]
    return [row_peak(x.reshape(len(x), -1).float()) for x in measured if x.numel()]


def check_scale(what: str, batches: Sequence[Peaks], evaluated: Peaks) -> None:
    if any(len(batch) != len(evaluated) for batch in batches):  # other inputs, so there is nothing to pair
        return
    for examples, reference in zip(zip(*batches, strict=True), evaluated, strict=False):
        ours, theirs = _typical(torch.cat(examples)), _typical(reference)
        if ours > _TOO_FAR * theirs or theirs > _TOO_FAR * ours:
            raise ValueError(
                f"{what} has values up to about {ours:.3g} in size, and the evaluated inputs up to about {theirs:.3g}, "
                "so the study would find the scale and not the concept. Preprocess both alike, or pass "
                "`check_scale=False` if that difference is real."
            )


def _typical(sizes: Tensor) -> float:
    """The median, which one outlier cannot move; NaN if every sample is blank."""
    return float(sizes.where(sizes > 0, torch.nan).cpu().nanmedian())
