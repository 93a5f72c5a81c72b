"""A key for each sample's random draws, which follows from its inputs alone."""

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.draws import fingerprints, seed_of
from explainmetrics.core.nested import is_texts
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.facts.input_roles import pick_features
from explainmetrics.model.passes import Pass


def sample_keys(found: Pass) -> Tensor:
    """``(B,)`` int32. Padding is left out, for which the pass must have noted the inputs' masks."""
    positions = [role.position for role in pick_features(found.facts.roles, None)]
    if not positions:
        inputs = found.batch.inputs
        items = inputs if is_texts(inputs) else [(inputs, row) for row in range(found.size)]
        return torch.tensor([seed_of(item) for item in items], dtype=torch.int32, device=found.scores.table.device)
    masks = [layout.mask(None) for layout in found.layouts(positions)]
    parts = [fingerprints(found.values(position), mask) for position, mask in zip(positions, masks, strict=True)]
    return fingerprints(torch.stack(parts, dim=1))


def keys_beside(model: BoundModel, batch: Batch, *, mask_is_for_inputs: bool) -> Tensor:
    """:func:`sample_keys` without a pass at hand. The user's mask may be for a layer, or for only some inputs."""
    positions = [role.position for role in pick_features(model.facts(batch).roles, None)]
    return sample_keys(model.outline(batch if mask_is_for_inputs else batch.masked(None), positions, scores=False))
