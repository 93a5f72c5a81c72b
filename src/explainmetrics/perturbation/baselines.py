"""Baselines: the values that replace removed features."""

from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor
from typing_extensions import TypeAliasType

from explainmetrics.core.draws import normal, seed_of
from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.core.types import ArrayLike
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.frame_source import FrameSource
from explainmetrics.data.frames import Columns, aligned, is_frame
from explainmetrics.data.nested import fresh
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.probing.rounding import Rounding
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
    if (columns := _columns_of(batch, position)) is not None and hasattr(baseline, "iloc"):
        if is_frame(baseline) and len(cast(Sized, baseline)) > 1:
            baseline = aligned(baseline, batch.frames[position], "baseline")
        baseline = columns.named_values(baseline, "baseline")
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


def default_row(batch: Batch, position: int) -> Fill:
    """Return the default baseline of the input at ``position``: a value for each column of a DataFrame, or else 0."""
    return 0 if (columns := _columns_of(batch, position)) is None else columns.default_row


def _columns_of(batch: Batch, position: int) -> FrameSource | Columns | None:
    if isinstance(batch.source, FrameSource):
        return batch.source
    return batch.columns[position] if position < len(batch.columns) else None


def check_model_takes(fill: Tensor, model: BoundModel, batch: Batch) -> None:
    """Raise if a model that gets a DataFrame rejects a removed cell's value, or would misread the cells around it."""
    if not isinstance(source := batch.source, FrameSource):
        return
    table, rows, scale = cast(Tensor, batch.model_inputs), cast(Tensor, batch.held), model.facts(batch).scale

    def scores(source: FrameSource, table: Tensor) -> Tensor:
        return model.scores(batch.standing_for(source, table, rows).inputs, scale).table

    def takes_blank(column: int) -> bool:
        with suppress_model_errors("Removing a column") as errors:
            scores(source, table.index_fill(1, torch.tensor(column), 0))
        if errors:
            raise ValueError(
                f"The model rejects an empty value in the column {source.names[column]!r}, whose categories it does "
                "not show. Pass a `baseline` with a value for it, such as one typical row: `baseline=frame.iloc[0]`."
            ) from errors[0]
        return True

    def takes_floats(columns: Sequence[int]) -> bool:
        if Rounding().differ(scores(source.with_floats(columns), table), scores(source, table)):
            raise ValueError(
                f"`baseline` has fractions in the integer columns {[source.names[x] for x in columns]}, and the model "
                "reads 2.0 otherwise than 2 in one of them. Round it."
            )
        return True

    for column in source.guessed_columns:
        if (fill[:, column] == 0).any():
            model.once(batch, ("takes a blank", column), partial(takes_blank, column))
    if fractional := tuple(x for x in source.integer_columns if (fill[:, x] != fill[:, x].round()).any()):
        model.once(batch, ("takes floats", fractional), partial(takes_floats, fractional))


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
