"""Drawing a sample without and with an edit, on one scale."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.checksums import checksum
from explainmetrics.data.frame_source import FrameSource
from explainmetrics.data.nested import tensors_in
from explainmetrics.evaluation.pictures import Names, cells_of, drawable_sample, peak_depth, sample_pictures, slice_at
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.plots.pictures import Picture, of_columns, of_image, of_series, of_words

_BLANK = of_words([], None)


def edit_pictures(model: BoundModel, before: Batch, after: Batch, rows: Sequence[int], names: Names) -> list[Picture]:
    """Return a picture of each row of ``before``, with the same row of ``after`` as its ``edited`` sample."""
    names, pictures, role = names.for_batch(before), [], _edited_input(model, before, after)
    for row in rows:
        first, second = ([*sample_pictures(model, x, [row], names, role), _BLANK][0] for x in (before, after))
        old, new = (None if role is None else drawable_sample(model, x, role, row) for x in (before, after))
        if first.kind == second.kind == "columns":
            first, second = _changed_columns_first(_cells(before, row, old, names), _cells(after, row, new, names))
        elif first.kind == second.kind != "words" and old is not None and new is not None:
            first, second = _on_one_scale(old, new, is_image=first.kind == "image")
        pictures.append(first._replace(edited=second.sample) if first.kind == second.kind else first)
    return pictures


def _edited_input(model: BoundModel, before: Batch, after: Batch) -> InputRole | None:
    """Return the first explained input that the edit has changed, or else the first one."""
    roles = [role for role in model.facts(before).roles if role.role == "feature"]
    old, new = (dict(enumerate(checksum([x]) for x in tensors_in(batch.inputs))) for batch in (before, after))
    return next(iter([x for x in roles if old.get(x.position) != new.get(x.position)] or roles), None)


def _cells(batch: Batch, row: int, sample: Tensor | None, names: Names) -> dict[str, object]:
    """Return a table row's values by column name."""
    frame = batch.source.frame if isinstance(batch.source, FrameSource) else next(iter(batch.frames), None)
    if frame is not None and batch.frame_rows is not None:
        return cells_of(frame, int(batch.frame_rows[row]))
    values = [] if sample is None else sample.tolist()
    is_named = names.columns is not None and len(names.columns) == len(values)
    return {names.columns[n] if names.columns and is_named else f"column {n}": x for n, x in enumerate(values)}


def _changed_columns_first(before: dict[str, object], after: dict[str, object]) -> tuple[Picture, Picture]:
    order = sorted(before, key=lambda name: str(before[name]) == str(after.get(name)))
    first, second = (of_columns(order, [cells.get(name) for name in order], None) for cells in (before, after))
    return first, second


def _on_one_scale(before: Tensor, after: Tensor, *, is_image: bool) -> tuple[Picture, Picture]:
    """Draw two images or series between the same limits. Of a volume, take the slice that has changed most."""
    both = torch.cat([before.flatten(), after.flatten()]).nan_to_num(0, 0, 0)
    limits = float(both.min()), float(both.max())
    depth = peak_depth((after - before).abs().sum(0) if before.shape == after.shape else None)
    first, second = (np.atleast_2d(np.asarray(slice_at(depth, x, 3))) for x in (before, after))
    if is_image:
        return of_image(first, None, None, limits), of_image(second, None, None, limits)
    return of_series(first, None, limits), of_series(second, None, limits)
