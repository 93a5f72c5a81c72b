"""Fingerprints: four numbers per sample that identify what a model, an edit or an explainer gave for it.

Unlike a checksum, a fingerprint of floats barely moves with rounding.
"""

from zlib import crc32

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.maps import Maps
from explainmetrics.data.original_form import original_inputs, row_keys
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.edits import unedited_scores

_FREQUENCIES = (0.0, 0.7071, 1.6180, 2.6458)  # no two have a simple ratio, so no pattern hides from all of them
_TOLERANCE = 1e-3  # relative to the batch's typical fingerprint


def of_outputs(explained: ExplainedBatch) -> Tensor:
    """Return the ``(B, 4)`` fingerprints of the model's outputs."""
    scores = unedited_scores(explained)
    is_padded = scores.real is not None and scores.real.shape == scores.table.shape
    return _projected(scores.table, scores.real if is_padded else None)


def of_maps(explained: ExplainedBatch) -> Tensor:
    """Return the ``(B, 4)`` fingerprints of the attributions, whatever their scale."""
    maps = tuple(x[:, None] if x.ndim == 1 else x for x in explained.maps)
    block = Maps(maps, explained.mask, explained.channel_dim).block(slice(None), signed=True)
    return _projected(torch.nn.functional.normalize(block.values.detach(), dim=1), block.mask)


def of_inputs(batch: Batch) -> Tensor:
    """Return the ``(B, 4)`` fingerprints of an edit's result: the bytes of each row's checksum."""
    checksums = (crc32(key.encode(errors="surrogatepass")) for key in row_keys(original_inputs(batch)))
    return torch.tensor([list(x.to_bytes(4, "little")) for x in checksums], dtype=torch.float32, device="cpu")


def agree(saved: Tensor, current: Tensor) -> bool:
    """Check whether every sample's fingerprint is the same, up to rounding."""
    return bool(((saved - current).norm(dim=1) <= _TOLERANCE * saved.norm(dim=1).mean()).all())


def _projected(values: Tensor, mask: Tensor | None) -> Tensor:
    """Project ``(B, n)`` values onto four waves, which run along the positions that are not padding."""
    values = values.float().nan_to_num(0, 0, 0)
    places = torch.arange(1, values.shape[1] + 1, device=values.device)
    if mask is not None:
        values, places = values.where(mask.to(values.device), 0), mask.to(values.device).cumsum(1)
    return torch.stack([(values * (places * frequency).cos()).sum(1) for frequency in _FREQUENCIES], dim=1)
