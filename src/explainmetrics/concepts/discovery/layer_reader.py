"""Going through the samples of one class, at one layer."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from explainmetrics.concepts.discovery.positions import Positions
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.batch import Batch, read_batch
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data, Inputs, Layer
from explainmetrics.evaluation.runner import Bind, Evaluator, ReadingOptions, run
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.passes import Pass

# From ``(n, channels)`` activations to how much of each concept they hold, ``(n, n_concepts)``.
Amounts = Callable[[Tensor], Tensor]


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
            BoundModel(self.model, self.layer, forward=self.options.forward, batch_size=self.options.step),
            [],
        )
        whole = model.prepare(read_batch(inputs if isinstance(inputs, Mapping) else (inputs,), None, self.options.mask))
        for piece in model.pieces(whole):
            pieces.append(self.maps(model.activations(piece, masks=True, stop_early=True), amounts)[0][piece.real])
        return torch.cat(pieces)


class TargetSamples(Evaluator):
    """Goes through the samples of one class, at a reader's layer."""

    def __init__(self, reader: LayerReader, target: TargetClasses) -> None:
        self.reader, self.classes, self.options = reader, target, reader.options
        self.follows_outputs = target.classes is not None

    @abstractmethod
    def take_in(self, batch: Batch) -> None:
        """The batch's real rows may be the target's."""

    def start(self, bind: Bind, runtime: Runtime, sources: int, first: Batch | None) -> None:
        self.model = bind([self.reader.layer])

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        batch = self.classes.without_others(self.classes.with_read_labels(batch, self.model), self.model)
        if batch.real != slice(0):
            for piece in self.model.fitted_pieces(batch):
                self.take_in(piece)

    def run_through(self, data: Data, seed: int, *, progress: bool) -> None:
        """``seed`` also fixes the data's augmentations."""
        runtime = Runtime.of_group(device_of(self.reader.model), None, progress=progress)
        with keep_random_state(runtime.device, seed % 2**32):
            run(self.reader.model, data, self, runtime, seed, "Activations")
