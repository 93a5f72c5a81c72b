"""Finding the samples that activate each concept most ("sightings"), ready for plotting."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from explainmetrics.concepts.discovery.positions import Amounts, LayerReader, TargetSamples
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.types import Data
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import membership
from explainmetrics.data.texts import is_texts
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import pick_features
from explainmetrics.plots.gallery import Sighting

_KEPT = 12  # more than are drawn, since words repeat


class Tokenizer(Protocol):
    """The part of a Hugging Face tokenizer that turns token ids into text."""

    def decode(self, token_ids: list[int]) -> str: ...


def find_sightings(
    reader: LayerReader,
    amounts: Amounts,
    data: Data,
    target: TargetClasses,
    tokenizer: Tokenizer | None,
    max_samples: int,
) -> list[list[Sighting]]:
    """Return each concept's strongest sightings among roughly the first ``max_samples`` samples of the target."""
    search = _Search(reader, target, amounts, tokenizer, max_samples)
    search.run_over_data(data, 0, progress=False)
    if not search.seen:
        raise ValueError("There is no sample to show. If the data was a stream that is used up, pass `data` again.")
    return list(search.best.values())


class _Search(TargetSamples):
    """Keeps each concept's strongest sightings while iterating over the data."""

    def __init__(
        self,
        reader: LayerReader,
        target: TargetClasses,
        amounts: Amounts,
        tokenizer: Tokenizer | None,
        max_samples: int,
    ) -> None:
        super().__init__(reader, target)
        self._amounts, self._tokenizer, self._max_samples, self.seen = amounts, tokenizer, max_samples, 0
        self.best: dict[int, list[Sighting]] = {}

    def takes(self, batch_number: int) -> bool:
        return not self.seen or self.seen < self._max_samples

    def process_batch(self, batch: Batch) -> None:
        forward_pass = self.model.activations(batch, masks=True, stop_early=True)
        maps, mask = (x.cpu() for x in self.reader.maps(forward_pass, self._amounts))
        is_counted = torch.zeros(len(maps), dtype=torch.bool)
        is_counted[batch.real] = mask.reshape(len(mask), -1).any(1)[batch.real]
        if isinstance(batch.labels, Tensor):
            is_counted &= membership(batch.labels, self.classes.classes or []).any(1).cpu()
        peaks = maps.where(mask[:, None], -torch.inf).reshape(*maps.shape[:2], -1).amax(2)
        for concept, column in enumerate(peaks.T):
            top = [row for row in column.argsort(descending=True).tolist() if is_counted[row]][:_KEPT]
            new = [_sighting(forward_pass, row, maps[row, concept], mask[row], self._tokenizer) for row in top]
            self.best[concept] = sorted([*self.best.get(concept, []), *new], key=lambda x: -x.strength)[:_KEPT]
        self.seen += int(is_counted.sum())


def _sighting(forward_pass: Pass, row: int, values: Tensor, mask: Tensor, tokenizer: Tokenizer | None) -> Sighting:
    """Pair one sample's concept map with its words, series or image. ``mask`` is false at padding."""
    roles, strength = pick_features(forward_pass.facts.roles, None), float(values[mask].max())
    if not roles:
        kind = "texts" if is_texts(forward_pass.batch.inputs) else "no tensor"
        raise ValueError(
            f"The inputs are {kind}, which cannot be lined up with the layer. Tokenize them in the loader."
        )
    is_text = any(site.is_tokens for key, site in forward_pass.facts.sites.items() if isinstance(key, str))
    role = next((role for role in roles if role.is_ids == is_text), roles[0])
    inputs, site = forward_pass.values(role.position)[row].cpu(), forward_pass.facts.sites[role.position]
    if role.is_ids and inputs.shape == values.shape:
        words = [str(i) if tokenizer is None else tokenizer.decode([i]).strip() for i in inputs[mask].tolist()]
        return Sighting(strength, values[mask].numpy(), words)
    inputs = (inputs if site.channels is None else inputs.movedim(site.channels - 1, 0)).float()
    if inputs.ndim < 3 or site.channels is None:
        return Sighting(strength, values[mask].numpy(), inputs.reshape(-1, inputs.shape[-1]).numpy().copy())
    if values.ndim < inputs.ndim - 1:
        values = values[mask].reshape(_grid(int(mask.sum()), inputs.shape[1:]))
    if inputs.ndim == 4:  # for a volume, take the slice through the peak
        depth = int(values.flatten(1).amax(1).argmax())
        inputs, values = inputs[:, int((depth + 0.5) * inputs.shape[1] / len(values))], values[depth]
    return Sighting(strength, values.numpy().copy(), inputs.numpy().copy())


def _grid(count: int, size: Sequence[int]) -> list[int]:
    """Return the shape of the grid in which ``count`` square patches cover an image of this ``size``."""
    side = (math.prod(size) / count) ** (1 / len(size))
    grid = [1] * len(size) if count == 1 else [round(length / side) for length in size]
    if math.prod(grid) != count:
        raise ValueError(
            f"The layer's {count} positions are no grid of patches on inputs of size {tuple(size)}. If some are class "
            "tokens, leave them out with `ignore_special_tokens=True` or `mask`."
        )
    return grid
