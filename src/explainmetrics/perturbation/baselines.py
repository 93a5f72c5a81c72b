"""Baselines: the values that replace removed features."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.core.draws import normal, seed_of
from explainmetrics.core.types import ArrayLike
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.nested import fresh
from explainmetrics.perturbation.imputation import impute

Fill = float | ArrayLike | Literal["impute"] | Callable[[Tensor], Tensor] | None
Baseline = TypeAliasType("Baseline", Fill | tuple[Fill, ...])
_IMPUTATION_NOISE = 0.01


def fill_values(baseline: Fill, inputs: Tensor, batch: Batch, position: int) -> Tensor:
    """Return the baseline broadcast to ``inputs``, the batch's tensor at ``position``.

    A baseline with as many dimensions as ``inputs`` may have a row per sample.
    """
    if isinstance(baseline, str):
        raise ValueError(f"`baseline` must be a number, a tensor, a function or 'impute'; got {baseline!r}.")
    if batch.columns and (frame := batch.columns[position]) is not None and hasattr(baseline, "iloc"):
        baseline = frame.named_values(baseline, "baseline")
    fill = as_tensor(baseline(fresh(inputs)) if callable(baseline) else baseline, "baseline")
    if fill.ndim == inputs.ndim and not callable(baseline):
        fill = batch.own_rows(fill, "baseline")
    if fill.is_floating_point() and inputs.dtype in (torch.int32, torch.int64) and (fill != fill.round()).any():
        raise ValueError("`baseline` has fractions, and the inputs are integers. Round it, or give float inputs.")
    try:
        return fill.to(inputs.device, inputs.dtype).expand_as(inputs)
    except RuntimeError as error:
        raise ValueError(
            f"`baseline` of shape {tuple(fill.shape)} does not broadcast to `inputs` of shape {tuple(inputs.shape)}. "
            "A value per channel needs a shape such as (3, 1, 1), and a row per sample needs data of a known length."
        ) from error


class Imputer:
    """ROAD's baseline for a batch of images: the neighbours' mean, plus a little noise to hide the holes' outline."""

    def __init__(self, images: Tensor, map_shape: tuple[int, ...], keys: Tensor, seed: int) -> None:
        if images.ndim != 4 or 1 not in map_shape or not images.is_floating_point():
            raise ValueError(
                f"`baseline='impute'` fills whole pixels of float images, but got {images.dtype} inputs of shape "
                f"{tuple(images.shape)}, and maps of shape {map_shape}. Choose another, or set `channel_dim`."
            )
        self._images, self._channels = images, 1 + map_shape.index(1)
        self._noise = (_IMPUTATION_NOISE * normal(keys, images.shape, None, seed_of(seed, "impute"))).to(images)

    def __call__(self, removed: Tensor) -> Tensor:
        """Return ``(k, B, ...)`` imputed images for ``k`` masks of removed pixels, all solved at once."""
        images = self._images.movedim(self._channels, 1).expand(len(removed), -1, -1, -1, -1).flatten(0, 1)
        filled = impute(images, removed.flatten(0, 1).squeeze(self._channels))
        return filled.movedim(1, self._channels).view(-1, *self._images.shape) + self._noise
