"""Concept activation vectors (CAVs), and their file format."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from explainmetrics.core import files
from explainmetrics.core.checks import float_dtype
from explainmetrics.core.documents import Document, from_array, to_array
from explainmetrics.core.files import check_version

FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class CAVs:
    """Concept activation vectors: one direction per concept in a layer's activation space.

    Attributes:
        vectors: ``(n_concepts, d)``, of unit length, pointing at the concept.
        bias: ``(n_concepts,)``; ``activations @ vectors.T + bias`` is positive on the concept's side.
        accuracy: ``(n_concepts,)``, the balanced accuracy on held-out examples.
        names: The concepts' names.
        layer: The layer that a study fitted them at. ``None`` if they were fitted on bare activations.
        pool: That study's ``pool``.
        sinks: The positions that the study left out of mean pooling. ``None`` if unknown.
    """

    vectors: Tensor
    bias: Tensor
    accuracy: Tensor
    names: list[str]
    layer: str | None = None
    pool: str | None = None
    sinks: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def to(self, device: torch.device | str) -> "CAVs":
        """Return these CAVs with their tensors on ``device``."""
        return replace(
            self, vectors=self.vectors.to(device), bias=self.bias.to(device), accuracy=self.accuracy.to(device)
        )

    def save(self, file: files.File) -> None:
        """Write a file that ``torch.load(file, weights_only=True)`` opens on any device.

        If writing fails, a file that was at that path stays as it was.
        """
        names = [str(name) for name in self.names]
        files.save({"version": FORMAT_VERSION, **vars(self.to("cpu")), "names": names}, file)

    @classmethod
    def load(cls, file: files.File) -> "CAVs":
        """Return the CAVs that :meth:`save` wrote, in this or any earlier release, with their tensors on the CPU."""
        return cls.from_dict(files.load(file, "a CAV file"))

    def to_document(self) -> Document:
        """Return the CAVs in the form that a saved report stores them in."""
        tensors = {name: x.to(float_dtype(x)) for name, x in vars(self).items() if isinstance(x, Tensor)}
        arrays = {name: from_array(x.numpy(force=True)) for name, x in tensors.items()}
        return {**vars(self), **arrays, "names": [str(name) for name in self.names]}

    @classmethod
    def from_document(cls, stored: Document) -> "CAVs":
        """Return the CAVs that :meth:`to_document` stored."""
        tensors: Document = {name: torch.from_numpy(to_array(x)) for name, x in stored.items() if isinstance(x, dict)}
        sinks = None if stored["sinks"] is None else tuple(stored["sinks"])
        return replace(cls(**stored | tensors), sinks=sinks)

    @classmethod
    def from_dict(cls, stored: object) -> "CAVs":
        """Return the CAVs in a loaded CAV file's dict, after checking its version and keys."""
        check_version(stored, "a CAV file", FORMAT_VERSION)
        if not isinstance(stored, dict) or not stored.keys() >= {"vectors", "bias", "accuracy", "names"}:
            raise ValueError("This is not a CAV file saved by explainmetrics.")
        return cls(**{field.name: stored.get(field.name) for field in fields(cls)})  # type: ignore[arg-type]
