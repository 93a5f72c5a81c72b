"""Drawing a batch's samples and their maps, labelled with token, column and class names."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.frame_source import FrameSource
from explainmetrics.data.maps import Maps
from explainmetrics.data.nested import tensors_in
from explainmetrics.data.texts import texts_in
from explainmetrics.evaluation.map_sizes import at_input_size
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.no_maps import NoMaps
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.plots.pictures import Picture, PictureValues, of_columns, of_image, of_series, of_words

_MOST_COLUMNS = 256  # a longer row without names is a waveform or a flattened image


class Names(NamedTuple):
    """The tokenizer, column names and class names, where they are known."""

    tokenizer: Any = None
    columns: Sequence[str] | None = None
    classes: Sequence[str] | None = None

    def completed_by(self, model: BoundModel, width: int | None) -> "Names":
        """Fill in the tokenizer from ``forward``, and the classes from a Hugging Face config or an estimator."""
        tokenizer = model.tokenizer if self.tokenizer is None else self.tokenizer
        candidates = (getattr(vars(part).get("config"), "id2label", None) for part in model.module.modules())
        id2label = next((x for x in candidates if isinstance(x, dict) and x.keys() == set(range(width or 0))), None)
        classes = [id2label[number] for number in range(len(id2label))] if id2label and len(id2label) > 1 else None
        if model.estimator is not None and model.estimator.classes is not None:
            classes = [str(name) for name in model.estimator.classes]
        return Names(tokenizer, self.columns, classes if self.classes is None else self.classes)

    def for_batch(self, batch: Batch) -> "Names":
        """Fill in the column names, if the batch came from a DataFrame."""
        frame = next(iter(batch.columns), None)
        return self if frame is None or self.columns is not None else self._replace(columns=frame.names)

    def of_class(self, number: int, width: int | None) -> str:
        """Return a class's name, its decoded token for a language model, or else its index as a string."""
        if self.classes is not None and number < len(self.classes):
            return str(self.classes[number])
        is_token = self.tokenizer is not None and (width or 0) >= len(self.tokenizer) > 2
        return repr(self.tokenizer.decode([number])) if is_token else str(number)


def map_pictures(explained: ExplainedBatch, rows: Sequence[int], names: Names) -> list[Picture]:
    """Return a picture per row: the map over the first explained input, or alone if the two do not align."""
    if isinstance(explained.explainer, NoMaps):
        return sample_pictures(explained.model, explained.batch, rows, names) or [of_words([], None)] * len(rows)
    regions = _region_masks(explained)
    role, model, names = _underlying_input(explained), explained.model, names.for_batch(explained.batch)
    # Resizing may run the model, and the other ranks of a sharded one would not join those forward passes.
    if role is not None and role.is_float and not model.is_sharded:
        with suppress(ValueError):
            explained = at_input_size(explained, signed=True, per_channel=False)
    maps = Maps(explained.maps, None, explained.channel_dim)
    (mask, *_) = explained.mask if isinstance(explained.mask, tuple) else (explained.mask,)
    pictures = []
    for row in rows:
        values = maps.parts[0].values[row].detach().float().mean(0).cpu()
        real = None if mask is None else torch.as_tensor(mask)[row].cpu().reshape(values.shape)
        sample = None if role is None else drawable_sample(model, explained.batch, role, row)
        is_aligned = sample is not None and (
            values.shape in (sample.shape, sample.shape[1:]) or (values.ndim > 1 and sample.ndim > 1)
        )
        table_row = _row_picture(explained.batch, role, row, values, names) if is_aligned else None
        pictures.append(
            table_row
            or _picture(
                sample if is_aligned else None, values, real, names, region=None if regions is None else regions[row]
            )
        )
    return pictures


def _region_masks(explained: ExplainedBatch) -> Tensor | None:
    """Return the batch's regions as ``(B, *positions)`` floats, or None unless they are masks of images or volumes."""
    regions = explained.regions
    if not isinstance(regions, Tensor) or len(regions) != explained.size or regions.squeeze(1).ndim < 3:
        return None
    return (regions.squeeze(1) != 0).float().cpu()


def _underlying_input(explained: ExplainedBatch) -> InputRole | None:
    """Return the input to draw the first map over, or None.

    A layer's map needs spatial or token positions, and a single input that they can belong to.
    """
    if not explained.is_at_layer:
        return next(iter(explained.roles), None)
    sites = explained.facts.sites
    layer = sites[next(iter(explained.model.layers))]
    ids = [role for role in explained.roles if role.is_ids]
    grids = [role for role in explained.roles if role.is_float and sites[role.position].ndim > 2]
    candidates = ids[:1] if ids and layer.ndim == 3 else grids
    return candidates[0] if layer.has_positions and len(candidates) == 1 else None


def sample_pictures(
    model: BoundModel, batch: Batch, rows: Sequence[int], names: Names, role: InputRole | None = None
) -> list[Picture]:
    """Return a picture of each row of an input, by default the first. Samples that cannot be drawn are omitted."""
    if texts := texts_in(batch.model_inputs):
        return [of_words([f" {word}" for word in texts[0][row].split()], None) for row in rows]
    role = role or next((role for role in model.facts(batch).roles if role.role == "feature"), None)
    names = names.for_batch(batch)
    named = dict(zip(batch.names, tensors_in(batch.inputs), strict=True))
    mask, pictures = named.get("attention_mask", batch.attention_mask), []
    for row in rows:
        if role is not None and (sample := drawable_sample(model, batch, role, row)) is not None:
            fits = mask is not None and mask.shape[1:] == sample.shape
            real = mask[row].cpu() != 0 if mask is not None and fits else None
            pictures.append(_row_picture(batch, role, row, None, names) or _picture(sample, None, real, names))
    return pictures


def _row_picture(batch: Batch, role: InputRole | None, row: int, values: Tensor | None, names: Names) -> Picture | None:
    """Draw a DataFrame's row with its own values, such as a category's name. Return None for any other input."""
    columns = batch.columns[role.position] if role is not None and role.position < len(batch.columns) else None
    if role is None or columns is None or batch.frame_rows is None or (values is not None and values.ndim != 1):
        return None
    frame = batch.source.frame if isinstance(batch.source, FrameSource) else batch.frames[role.position]
    cells = cells_of(frame, int(batch.frame_rows[row]))
    order = list(cells) if batch.source is not None else columns.names
    shown = names.columns if names.columns is not None and len(names.columns) == len(order) else order
    return of_columns(list(shown), [cells[name] for name in order], _to_numpy(values))


def cells_of(frame: Any, row: int) -> dict[str, object]:
    """Return a DataFrame's row by column name, with each value in its own type."""
    return dict(zip(map(str, frame.columns), frame.iloc[row : row + 1].to_numpy(object)[0], strict=True))


def drawable_sample(model: BoundModel, batch: Batch, role: InputRole, row: int) -> Tensor | None:
    """Return one sample, channels first and as floats unless it holds token ids. None if it cannot be drawn."""
    values, site = tensors_in(batch.inputs)[role.position], model.facts(batch).sites[role.position]
    if site.sample_axes[:1] != [0] or len(values) != batch.size or not 1 < values.ndim <= 5 or not values.numel():
        return None
    sample = values[row].detach().cpu()
    if sample.ndim > 1 and (site.channels or sample.ndim > 2):
        smaller_end = 1 if sample.shape[0] <= sample.shape[-1] else sample.ndim  # a guess; it affects only the picture
        sample = sample.movedim((site.channels or smaller_end) - 1, 0)
    elif sample.ndim == 2:  # a grid without channels
        sample = sample[None]
    return sample if role.is_ids and sample.ndim == 1 else sample.float()


def _picture(
    sample: Tensor | None, values: Tensor | None, real: Tensor | None, names: Names, *, region: Tensor | None = None
) -> Picture:
    """Draw a sample and its attribution ``values`` as words, columns, a series or an image, depending on the shape."""
    if values is not None and real is not None:
        values = values.where(real, 0)
    if sample is not None and not sample.is_floating_point():
        kept = slice(None) if real is None else real
        return _token_picture(sample[kept].tolist(), _to_numpy(None if values is None else values[kept]), names)
    if sample is not None and sample.ndim == 1 and (values is None or values.ndim == 1):
        is_named = names.columns is not None and len(names.columns) == len(sample)
        if is_named or len(sample) <= _MOST_COLUMNS:
            columns = names.columns if is_named else None
            return of_columns(
                list(columns or (f"column {n}" for n in range(len(sample)))), sample.numpy(), _to_numpy(values)
            )
    if sample is not None and sample.ndim < 3:
        if values is not None and values.ndim > 1:  # sum over channels, which may come first or last
            values = values.sum(0) if values.shape == sample.shape else values.sum(-1)
        return of_series(np.atleast_2d(sample.numpy()), None if values is None else values.flatten().numpy())
    if values is not None and values.ndim < 2:
        return of_series(None, values.numpy())
    depth = peak_depth(values)
    image, values, region = slice_at(depth, sample, 3), slice_at(depth, values, 2), slice_at(depth, region, 2)
    return of_image(_to_numpy(image), _to_numpy(values), _to_numpy(region))


def _token_picture(ids: list[int], values: PictureValues | None, names: Names) -> Picture:
    """Draw token ids as text. Tokens are merged into words, each with the sum of their attributions."""
    if names.tokenizer is None and names.columns is not None and len(names.columns) == len(ids):
        return of_columns(list(names.columns), np.array(ids, float), values)
    if names.tokenizer is None:
        return of_words([f" {number}" for number in ids], values)
    decode, words, starts, first = names.tokenizer.decode, list[str](), list[int](), 0
    for stop in range(1, len(ids) + 1):
        context = starts[-1] if starts else 0  # a token's leading space depends on the tokens before it
        piece = decode(ids[context:stop])[len(decode(ids[context:first])) :]
        if piece.endswith("\ufffd") and stop < min(len(ids), first + 4):  # an incomplete multi-byte character
            continue
        if words and words[-1][-1:].isalnum() and piece[:1].isalnum() and len(words[-1]) < 30:
            words[-1] += piece
        else:
            words.append(piece)
            starts.append(first)
        first = stop
    return of_words(words, None if values is None or not starts else np.add.reduceat(values, starts))


def peak_depth(values: Tensor | None) -> float:
    """Return how deep a volume's map peaks, from 0 to 1. It is the middle if there is no map, or a blank one."""
    if values is None or values.ndim < 3 or not values.nan_to_num(0).any():
        return 0.5
    peaks = values.nan_to_num(0).abs().movedim(-3, 0).flatten(1).amax(1)
    tied = (peaks == peaks.max()).nonzero()[:, 0]
    return (int(tied[len(tied) // 2]) + 0.5) / len(peaks)


def slice_at(depth: float, values: Tensor | None, ndim: int) -> Tensor | None:
    """Return a volume's slice at a ``depth`` from 0 to 1, with ``ndim`` dimensions."""
    while values is not None and values.ndim > ndim:
        values = values.select(-3, int(depth * values.shape[-3]))
    return values


def _to_numpy(values: Tensor | None) -> PictureValues | None:
    return None if values is None else values.numpy()
