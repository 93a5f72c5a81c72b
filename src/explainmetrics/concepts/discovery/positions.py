"""A layer's output as a vector per position, and a sample of those that fits in memory."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.model.layout import Layout


@dataclass(frozen=True)
class Positions:
    """How to tell a layer's positions from its channels, and which of them count."""

    channel_dim: int | Literal["auto"]
    ignore_special_tokens: bool

    def vectors(self, values: Tensor, layout: Layout) -> Tensor:
        """``(B, *positions, channels)``."""
        values = values.detach().to(float_dtype(values))
        if values.ndim <= 2:
            return values.reshape(len(values), -1)
        axis = layout.channel_axis(self.channel_dim)
        assert axis is not None
        return values.movedim(axis, -1)

    def real(self, vectors: Tensor, layout: Layout) -> Tensor:
        """``(B, *positions)`` flags."""
        mask = layout.mask(self.channel_dim, keep_special=not self.ignore_special_tokens) if vectors.ndim > 2 else None
        return torch.ones_like(vectors[..., 0], dtype=torch.bool) if mask is None else mask.to(vectors.device)


class Reservoir:
    """An equal-chance sample of all the positions seen so far, which does not depend on how they were batched.

    Attributes:
        samples: The number of samples seen, and ``positions`` that of their real positions.
    """

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity, self._seed, self._generator = capacity, seed, np.random.default_rng(seed)
        self._activations = self._gradients = torch.empty(0)
        self._sample_of = np.zeros(0, np.intp)
        self.samples = self.positions = 0

    def add(self, activations: Tensor, gradients: Tensor, real: Tensor) -> None:
        """``(B, *positions, channels)`` of each, and the flags of the positions."""
        if not self.samples:
            needed = 4 * self._capacity * activations.shape[-1] * activations.element_size()  # with working copies
            check_fits(needed, free_bytes(activations.device), "The sample of positions", "Lower `max_positions`.")
            self._activations, self._gradients = activations.new_empty(2, self._capacity, activations.shape[-1])
            self._sample_of = np.zeros(self._capacity, np.intp)
        places = real.cpu().nonzero().numpy()
        numbers = self.positions + np.arange(len(places))
        drawn = (self._generator.random(len(places)) * (numbers + 1)).astype(np.intp)
        slots = np.where(numbers < self._capacity, numbers, drawn)
        # Of the positions that draw one slot, the last stays.
        slots, from_end = np.unique(slots[::-1], return_index=True)
        kept = places[len(places) - 1 - from_end[slots < self._capacity]]
        slots = slots[slots < self._capacity]
        index, targets = tuple(torch.from_numpy(kept.T)), torch.from_numpy(slots)
        self._activations[targets], self._gradients[targets] = activations[index], gradients[index]
        self._sample_of[slots] = self.samples + kept[:, 0]
        self.samples, self.positions = self.samples + len(real), self.positions + len(places)

    @property
    def activations(self) -> Tensor:
        return self._activations[: self.positions]

    @property
    def gradients(self) -> Tensor:
        return self._gradients[: self.positions]

    def halves(self) -> list[Tensor]:
        """The rows of a random half of the samples, and the rest. No sample has rows in both."""
        samples, sample_of = np.unique(self._sample_of[: self.positions], return_inverse=True)
        halves = np.random.default_rng(self._seed).permutation(len(samples))[sample_of] % 2
        return [torch.from_numpy(np.flatnonzero(halves == half)) for half in (0, 1)]
