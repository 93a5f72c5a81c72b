"""Loading metric states saved by earlier releases. A state's keys identify its format."""

from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import Tensor

from explainmetrics.core.exact_sums import to_digits

State = Tensor | list[Tensor]

FORMAT_1_NAMES = ("totals", "curve_totals", "counts")


def from_format_1(name: str, packed: Tensor) -> Mapping[str, Tensor]:
    """Unpack one of format 1's packed tensors, and return the current states by name."""
    if name == "counts":
        return {"positives": packed[:, :-2], "num_scored": packed[:, -2], "num_nan": packed[:, -1]}
    wholes, fractions, scored, invalid = packed.reshape(4, -1)
    pairs = zip(wholes.tolist(), fractions.tolist(), strict=True)
    sums = torch.tensor([to_digits(whole + Fraction(fraction, 2**32)) for whole, fraction in pairs])
    if name == "totals":
        return {"total": sums[0], "num_scored": scored[0], "num_nan": invalid[0]}
    return {"curve_total": sums, "num_curves": scored[0], "num_nan_curves": invalid[0]}
