"""Telling a real change in a model's outputs from rounding error."""

from typing import NamedTuple

import torch
from torch import Tensor

NOTICEABLE = 1e-3  # of the outputs' spread over the samples
_HALF = (torch.bfloat16, torch.float16)
_ULPS = 4
_SOFTMAX_ERROR_FACTOR = 8  # a probability's relative error is its logit's absolute error; logits often reach 8


class Rounding(NamedTuple):
    """The tolerance for comparing the outputs of two passes over the same samples.

    Attributes:
        coarsest: The least precise dtype inside the model, whose outputs may well be float32.
        noise: The largest difference that two passes over the same input have shown, as from nondeterministic sums.
        is_squashed: Whether the outputs are probabilities.
    """

    coarsest: torch.dtype = torch.float32
    noise: float = 0.0
    is_squashed: bool = False

    @property
    def is_half(self) -> bool:
        return self.coarsest in _HALF

    def relative(self, dtype: torch.dtype) -> float:
        """Return the rounding error of outputs of this ``dtype``, relative to the largest output."""
        output_error = max(1e-5, _ULPS * torch.finfo(dtype).eps) if dtype.is_floating_point else 0
        inner_error = _ULPS * torch.finfo(self.coarsest).eps * (_SOFTMAX_ERROR_FACTOR if self.is_squashed else 1)
        return max(output_error, inner_error) if self.is_half else output_error

    def differ(self, ours: Tensor, theirs: Tensor, share: float = NOTICEABLE, among: Tensor | None = None) -> bool:
        """Check whether two outputs differ by more than rounding plus a ``share`` of the spread over the samples.

        The spread is measured in ``among``, or else in ``theirs``.
        """
        if ours.shape != theirs.shape:
            return True
        a, b, table = map(_as_doubles, (ours, theirs, theirs if among is None else among))
        allowed = share * (table.amax(0) - table.amin(0)).max() + self.relative(theirs.dtype) * table.abs().max()
        return bool((a - b).abs().max() > allowed + 2 * self.noise)

    def with_noise_of(self, first: Tensor, second: Tensor) -> "Rounding | None":
        """Return this tolerance widened by the gap between two passes over one input, or None if that is too large."""
        if first.shape != second.shape:
            return None
        gap, largest = float((_as_doubles(first) - _as_doubles(second)).abs().max()), _as_doubles(first).abs().max()
        is_noise = not self.differ(first, second) or (self.is_half and gap <= 4 * self.relative(first.dtype) * largest)
        return self._replace(noise=max(self.noise, gap)) if is_noise else None


def coarsest_of(dtypes: set[torch.dtype]) -> torch.dtype:
    """Return the half-precision dtype among ``dtypes``, or else float32.

    float16 takes precedence, since its small range needs care that bfloat16's does not.
    """
    return next((x for x in (torch.float16, torch.bfloat16) if x in dtypes), torch.float32)


def _as_doubles(values: Tensor) -> Tensor:
    return values.detach().cpu().double().nan_to_num(0, 0, 0)
