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
    """Options for separating a layer's positions from its channels, and for masking positions."""

    channel_dim: int | Literal["auto"]
    ignore_special_tokens: bool

    def vectors(self, values: Tensor, layout: Layout) -> Tensor:
        """Return a layer's values as ``(B, *positions, channels)`` floats."""
        values = values.detach().to(float_dtype(values))
        if values.ndim <= 2:
            return values.reshape(len(values), -1)
        axis = layout.channel_axis(self.channel_dim)
        assert axis is not None
        return values.movedim(axis, -1)

    def real(self, vectors: Tensor, layout: Layout) -> Tensor:
        """Return a ``(B, *positions)`` mask that is false at padding and at ignored special tokens."""
        mask = layout.mask(self.channel_dim, keep_special=not self.ignore_special_tokens) if vectors.ndim > 2 else None
        return torch.ones_like(vectors[..., 0], dtype=torch.bool) if mask is None else mask.to(vectors.device)


class Reservoir:
    """A uniform reservoir sample of all the positions seen so far, independent of how they were batched.

    Attributes:
        samples: The number of samples seen.
        positions: The number of their non-padding positions.
    """

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity, self._seed, self._generator = capacity, seed, np.random.default_rng(seed)
        self._activations = self._gradients = torch.empty(0)
        self._sample_of = np.zeros(0, np.intp)
        self.samples = self.positions = 0

    def add(self, activations: Tensor, gradients: Tensor, real: Tensor) -> None:
        """Sample from ``(B, *positions, channels)`` activations and gradients, where the mask ``real`` is true."""
        if not self.samples:
            needed = 4 * self._capacity * activations.shape[-1] * activations.element_size()  # with working copies
            check_fits(needed, free_bytes(activations.device), "The sample of positions", "Lower `max_positions`.")
            self._activations, self._gradients = activations.new_empty(2, self._capacity, activations.shape[-1])
            self._sample_of = np.zeros(self._capacity, np.intp)
        coordinates = real.cpu().nonzero().numpy()
        numbers = self.positions + np.arange(len(coordinates))
        drawn = (self._generator.random(len(coordinates)) * (numbers + 1)).astype(np.intp)
        slots = np.where(numbers < self._capacity, numbers, drawn)
        # If several positions draw the same slot, the last one wins.
        slots, from_end = np.unique(slots[::-1], return_index=True)
        kept = coordinates[len(coordinates) - 1 - from_end[slots < self._capacity]]
        slots = slots[slots < self._capacity]
        index, targets = tuple(torch.from_numpy(kept.T)), torch.from_numpy(slots)
        self._activations[targets], self._gradients[targets] = activations[index], gradients[index]
        self._sample_of[slots] = self.samples + kept[:, 0]
        self.samples, self.positions = self.samples + len(real), self.positions + len(coordinates)

    @property
    def activations(self) -> Tensor:
        return self._activations[: self.positions]

    @property
    def gradients(self) -> Tensor:
        return self._gradients[: self.positions]

    def join_ranks(self, runtime: Runtime, *, is_discarded: bool) -> None:
        """Merge the ranks' reservoirs into one sample, identical on every rank. Each rank sends only its part of it."""
        samples, positions = np.array(runtime.gather((0, 0) if is_discarded else (self.samples, self.positions))).T
        generator, rank = np.random.default_rng(self._seed), runtime.rank
        parts = generator.multivariate_hypergeometric(positions, min(self._capacity, int(positions.sum())))
        rows = np.sort(np.random.default_rng([self._seed, rank]).permutation(len(self.activations))[: parts[rank]])
        local = [x[torch.from_numpy(rows)].cpu() for x in (self.activations, self.gradients)]
        gathered = [x for x in runtime.gather((*local, self._sample_of[rows] + samples[:rank].sum())) if len(x[2])]
        if gathered:
            activations, gradients, sample_of = zip(*gathered, strict=True)
            self._activations, self._gradients = (torch.cat(x).to(runtime.device) for x in (activations, gradients))
            self._sample_of = np.concatenate(sample_of)
        self.samples, self.positions = int(samples.sum()), int(positions.sum())

    def halves(self) -> list[Tensor]:
        """Split the samples into two random halves, and return each half's row indices. No sample is in both."""
        samples, sample_of = np.unique(self._sample_of[: self.positions], return_inverse=True)
        halves = np.random.default_rng(self._seed).permutation(len(samples))[sample_of] % 2
        return [torch.from_numpy(np.flatnonzero(halves == half)) for half in (0, 1)]


@dataclass(frozen=True)
class LayerReader:
    """A model and one of its layers, with the user's options for reading activations and batches."""

    model: nn.Module
    layer: Layer
    positions: Positions
    options: ReadingOptions

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(f"`layer` must be one layer's name or module, got {self.layer!r}.")

    def vectors(self, found: Pass, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the layer's output as ``(B, *positions, channels)``, and the mask of the positions that count.

        If given, ``values`` of the output's shape, such as its gradients, are rearranged instead.
        """
        (name,) = (key for key in found.facts.sites if isinstance(key, str))
        (layout,) = found.layouts([name])
        vectors = self.positions.vectors(found.values(name) if values is None else values, layout)
        return vectors, self.positions.real(vectors, layout)

    def maps(self, found: Pass, amounts: Amounts) -> tuple[Tensor, Tensor]:
        """Return ``(B, n_concepts, *positions)`` maps, 0 at masked positions, and the ``(B, *positions)`` mask."""
        vectors, real = self.vectors(found)
        with torch.autocast(vectors.device.type, enabled=False):
            flat = amounts(vectors.flatten(0, -2))
        return flat.reshape(*real.shape, -1).where(real[..., None], 0).movedim(-1, 1), real

    def maps_of_inputs(self, inputs: Inputs, amounts: Amounts) -> Tensor:
        """Run the model on ``inputs``, and return ``(B, n_concepts, *positions)`` maps.

        The model is bound again on each call, since it may have been moved or trained since the last.
        """
        model, pieces = (
            bind_model(self.model, self.layer, forward=self.options.forward, batch_size=self.options.step),
            [],
        )
        whole = model.prepare(read_batch(inputs if isinstance(inputs, Mapping) else (inputs,), None, self.options.mask))
        for piece in split_by_batch_size(model, whole):
            pieces.append(self.maps(model.activations(piece, masks=True, stop_early=True), amounts)[0][piece.real])
        return torch.cat(pieces)


class TargetSamples(Evaluator):
    """An evaluator that passes the samples of one class to :meth:`process_batch`, with the reader's layer bound."""

    is_discarded = False

    def __init__(self, reader: LayerReader, target: TargetClasses) -> None:
        self.reader, self.classes, self.options = reader, target, reader.options
        self.follows_outputs = target.classes is not None

    @abstractmethod
    def process_batch(self, batch: Batch) -> None:
        """Process one batch. It may still hold rows of other classes, or filler rows outside ``batch.real``."""

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        self.model = bind([self.reader.layer])

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        batch = self.classes.drop_other_classes(self.classes.with_parsed_labels(batch, self.model), self.model)
        if batch.real != slice(0):
            for piece in split_to_fixed_size(self.model, batch):
                self.process_batch(piece)

    def discard(self, source: int) -> None:
        self.is_discarded = True

    def run_over_data(self, data: Data, seed: int, *, progress: bool, group: ProcessGroup | None = None) -> None:
        """Iterate over ``data``. ``seed`` also fixes the data's random augmentations."""
        runtime = Runtime.of_group(device_of(self.reader.model), group, progress=progress)
        self.options = replace(self.options, seed=seed)
        with keep_random_state(runtime.device, seed % 2**32):
            run(self.reader.model, data, [self], runtime, "Activations")
