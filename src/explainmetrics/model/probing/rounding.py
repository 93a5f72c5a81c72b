"""Telling a change in a model's outputs from its rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

NOTICEABLE = 1e-3  # of the outputs' spread over the samples
_HALF = (torch.bfloat16, torch.float16)
_ULPS = 4
_BEHIND_A_SOFTMAX = 8  # a probability's relative error is its logit's absolute one, and logits are often this large


class Rounding(NamedTuple):
    """How far two passes over the same samples can be apart.

    Attributes:
        coarsest: The least precise dtype inside the model, whose outputs may well be float32.
        noise: The largest difference that two passes over the same input have shown, as unordered sums give.
        is_squashed: Whether the outputs are probabilities.
    """

    coarsest: torch.dtype = torch.float32
    noise: float = 0.0
    is_squashed: bool = False

    @property
    def is_half(self) -> bool:
        return self.coarsest in _HALF

    def relative(self, dtype: torch.dtype) -> float:
        """Return the rounding of outputs of this ``dtype``, as a share of the largest."""
        own = max(1e-5, _ULPS * torch.finfo(dtype).eps) if dtype.is_floating_point else 0
        inner = _ULPS * torch.finfo(self.coarsest).eps * (_BEHIND_A_SOFTMAX if self.is_squashed else 1)
        return max(own, inner) if self.is_half else own

    def differ(self, ours: Tensor, theirs: Tensor, share: float = NOTICEABLE, among: Tensor | None = None) -> bool:
        """Check for more than rounding, and than this ``share`` of the spread over the samples or ``among`` others."""
        if ours.shape != theirs.shape:
            return True
        a, b, table = map(_as_doubles, (ours, theirs, theirs if among is None else among))
        allowed = share * (table.amax(0) - table.amin(0)).max() + self.relative(theirs.dtype) * table.abs().max()
        return bool((a - b).abs().max() > allowed + 2 * self.noise)

    def with_noise_of(self, first: Tensor, second: Tensor) -> "Rounding | None":
        """Take in two passes over the same input. Return None if no rounding could explain their difference."""
        if first.shape != second.shape:
            return None
        gap, largest = float((_as_doubles(first) - _as_doubles(second)).abs().max()), _as_doubles(first).abs().max()
        is_noise = not self.differ(first, second) or (self.is_half and gap <= 4 * self.relative(first.dtype) * largest)
        return self._replace(noise=max(self.noise, gap)) if is_noise else None


def coarsest_of(dtypes: set[torch.dtype]) -> torch.dtype:
    """float16 comes first, since its small range needs care that bfloat16's does not."""
    return next((x for x in (torch.float16, torch.bfloat16) if x in dtypes), torch.float32)


def _as_doubles(values: Tensor) -> Tensor:
    return values.detach().cpu().double().nan_to_num(0, 0, 0)
