"""Going through the samples of one class, at one layer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from explainmetrics.concepts.discovery.positions import Positions
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.batch import Batch, read_batch
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Data, Forward, Inputs, Layer, MaskOf, Unpack
from explainmetrics.evaluation.data import batches_of, read_item, with_progress
from explainmetrics.evaluation.loaders import unshuffled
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
    forward: Forward | None
    unpack: Unpack | None
    mask: MaskOf | None
    batch_size: int

    def bind(self) -> BoundModel:
        """Anew for each call, since the model may have moved or trained since the last."""
        if not isinstance(self.layer, Layer):
            raise TypeError(f"`layer` must be one layer's name or module, got {self.layer!r}.")
        return BoundModel(self.model, self.layer, forward=self.forward)

    def batches(
        self, model: BoundModel, data: Data, target: TargetClasses, *, progress: bool
    ) -> Iterator[tuple[Batch, slice]]:
        """Batches whose leading ``real`` rows may be the target's. The caller keeps the random state."""
        runtime = Runtime.of_group(device_of(self.model), None, progress=progress)
        source = unshuffled(batches_of(data, self.batch_size, unpacks=self.unpack is not None))
        for item in with_progress(source, "Activations", runtime):
            batch = model.prepare(read_item(item, self.unpack, self.mask))
            if batch.size != 0:
                batch = batch if target.classes is None else model.adapt(batch)
                batch, real = target.without_others(target.with_read_labels(batch, model), slice(None), model)
                if real != slice(0):
                    yield from model.fitted_pieces(batch, real)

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
        model, pieces = self.bind(), []
        whole = model.prepare(read_batch(inputs if isinstance(inputs, Mapping) else (inputs,), None, self.mask))
        for piece, real in model.pieces(whole, limit=self.batch_size):
            pieces.append(self.maps(model.activations(piece, masks=True, stop_early=True), amounts)[0][real])
        return torch.cat(pieces)
