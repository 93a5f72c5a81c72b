"""Concept activation vectors, and their file format."""

from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from explainmetrics.core.types import FilePath

FORMAT_VERSION = 1

File = FilePath | IO[bytes]


def check_version(stored: object, what: str, current: int) -> None:
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError(f"This is not {what} saved by explainmetrics.")
    if stored["version"] > current:
        raise ValueError(
            f"This is {what} in format {stored['version']}, and this release reads up to {current}. "
            "Upgrade explainmetrics."
        )


@dataclass(frozen=True, eq=False)
class CAVs:
    """A direction per concept in one layer's activations.

    Attributes:
        vectors: ``(n_concepts, d)``, of unit length, pointing at the concept.
        bias: ``(n_concepts,)``; ``activations @ vectors.T + bias`` is positive on the concept's side.
        accuracy: ``(n_concepts,)``, balanced, on examples that the fit did not see.
        names: The concepts' names.
    """

    vectors: Tensor
    bias: Tensor
    accuracy: Tensor
    names: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def to(self, device: torch.device | str) -> "CAVs":
        return CAVs(self.vectors.to(device), self.bias.to(device), self.accuracy.to(device), self.names)

    def save(self, file: File) -> None:
        """Write a file that ``torch.load(file, weights_only=True)`` opens on any device."""
        names = [str(name) for name in self.names]
        torch.save({"version": FORMAT_VERSION, **vars(self.to("cpu")), "names": names}, file)

    @classmethod
    def load(cls, file: File) -> "CAVs":
        """Read what :meth:`save` wrote, onto the CPU."""
        return cls.from_dict(torch.load(file, map_location="cpu", weights_only=True))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "CAVs":
        check_version(stored, "a CAV file", FORMAT_VERSION)
        return cls(stored["vectors"], stored["bias"], stored["accuracy"], stored["names"])
