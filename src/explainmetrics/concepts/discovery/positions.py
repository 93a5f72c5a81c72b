"""Reading one class's samples at a layer, as a vector per position."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.checks import float_dtype
from explainmetrics.core.memory import check_fits, free_bytes
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data, Inputs, Layer
from explainmetrics.data.batch import Batch, read_batch
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator, ReadingOptions
from explainmetrics.evaluation.loop.own_loop import run
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.model.bound import bind_model
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.sizing import split_by_batch_size, split_to_fixed_size

# From ``(n, channels)`` activations to how much of each concept they hold, ``(n, n_concepts)``.
Amounts = Callable[[Tensor], Tensor]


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

    def join_ranks(self, runtime: Runtime, *, is_discarded: bool) -> None:
        """Become the same sample of all ranks' positions on each. A rank sends only its part of that."""
        samples, positions = np.array(runtime.gather((0, 0) if is_discarded else (self.samples, self.positions))).T
        generator, rank = np.random.default_rng(self._seed), runtime.rank
        parts = generator.multivariate_hypergeometric(positions, min(self._capacity, int(positions.sum())))
        rows = np.sort(np.random.default_rng([self._seed, rank]).permutation(len(self.activations))[: parts[rank]])
        own = [x[torch.from_numpy(rows)].cpu() for x in (self.activations, self.gradients)]
        everyones = [x for x in runtime.gather((*own, self._sample_of[rows] + samples[:rank].sum())) if len(x[2])]
        if everyones:
            activations, gradients, sample_of = zip(*everyones, strict=True)
            self._activations, self._gradients = (torch.cat(x).to(runtime.device) for x in (activations, gradients))
            self._sample_of = np.concatenate(sample_of)
        self.samples, self.positions = int(samples.sum()), int(positions.sum())

    def halves(self) -> list[Tensor]:
        """The rows of a random half of the samples, and the rest. No sample has rows in both."""
        samples, sample_of = np.unique(self._sample_of[: self.positions], return_inverse=True)
        halves = np.random.default_rng(self._seed).permutation(len(samples))[sample_of] % 2
        return [torch.from_numpy(np.flatnonzero(halves == half)) for half in (0, 1)]


@dataclass(frozen=True)
class LayerReader:
    """A model's layer, with the user's options for reading it and their data."""

    model: nn.Module
    layer: Layer
    positions: Positions
    options: ReadingOptions

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(f"`layer` must be one layer's name or module, got {self.layer!r}.")

    def vectors(self, found: Pass, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The layer's output, or ``values`` of its shape, as ``(B, *positions, channels)``, and the real positions."""
        (name,) = (key for key in found.facts.sites if isinstance(key, str))
        (layout,) = found.layouts([name])
        vectors = self.positions.vectors(found.values(name) if values is None else values, layout)
        return vectors, self.positions.real(vectors, layout)

    def maps(self, found: Pass, amounts: Amounts) -> tuple[Tensor, Tensor]:
        """``(B, n_concepts, *positions)``, which is 0 where a position does not count, and those that do."""
        vectors, real = self.vectors(found)
        with torch.autocast(vectors.device.type, enabled=False):
            flat = amounts(vectors.flatten(0, -2))
        return flat.reshape(*real.shape, -1).where(real[..., None], 0).movedim(-1, 1), real

    def maps_of_inputs(self, inputs: Inputs, amounts: Amounts) -> Tensor:
        """The model is bound anew for each call, since it may have moved or trained since the last."""
        model, pieces = (
            bind_model(self.model, self.layer, forward=self.options.forward, batch_size=self.options.step),
            [],
        )
        whole = model.prepare(read_batch(inputs if isinstance(inputs, Mapping) else (inputs,), None, self.options.mask))
        for piece in split_by_batch_size(model, whole):
            pieces.append(self.maps(model.activations(piece, masks=True, stop_early=True), amounts)[0][piece.real])
        return torch.cat(pieces)


class TargetSamples(Evaluator):
    """Goes through the samples of one class, at a reader's layer."""

    is_discarded = False

    def __init__(self, reader: LayerReader, target: TargetClasses) -> None:
        self.reader, self.classes, self.options = reader, target, reader.options
        self.follows_outputs = target.classes is not None

    @abstractmethod
    def take_in(self, batch: Batch) -> None:
        """The batch's real rows may be the target's."""

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        self.model = bind([self.reader.layer])

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        batch = self.classes.without_others(self.classes.with_read_labels(batch, self.model), self.model)
        if batch.real != slice(0):
            for piece in split_to_fixed_size(self.model, batch):
                self.take_in(piece)

    def discard(self, source: int) -> None:
        self.is_discarded = True

    def run_through(self, data: Data, seed: int, *, progress: bool, group: ProcessGroup | None = None) -> None:
        """``seed`` also fixes the data's augmentations."""
        runtime = Runtime.of_group(device_of(self.reader.model), group, progress=progress)
        self.options = replace(self.options, seed=seed)
        with keep_random_state(runtime.device, seed % 2**32):
            run(self.reader.model, data, [self], runtime, "Activations")
