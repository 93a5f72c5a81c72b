"""Finding and testing an input's padding by experiment: the batch proposes masks, and the model's output decides."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.rows import any_along
from explainmetrics.data.batch import HELD
from explainmetrics.model.layout import Layout
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.trace.masks import InputMask, Trust

_MOST_EXPERIMENTS = 40  # masks per kind of batch; a small vocabulary proposes a filler for each of its tokens
_REMEMBERED = 100  # steps; in a longer sequence, a recurrent layer's gradient may vanish towards the start


class Finding(NamedTuple):
    """A mask that the model has confirmed, or else why there seems to be padding."""

    mask: InputMask | None = None
    doubt: str | None = None


def open_proposals(facts: ModelFacts, role: InputRole, inputs: Sequence[Tensor]) -> list[InputMask]:
    """The untested masks that would mark padding of this feature in this batch. With none, it reads no tensor."""
    if len(facts.settled) > _MOST_EXPERIMENTS:
        return []
    untested = [mask for mask in _proposals(facts, role, inputs) if mask not in facts.settled]
    return [mask for mask in untested if _marks_padding(mask, inputs)]


def _proposals(facts: ModelFacts, role: InputRole, inputs: Sequence[Tensor]) -> Iterator[InputMask]:
    x, site, feature = inputs[role.position], facts.sites[role.position], role.position
    axes = [axis for axis in range(1, x.ndim) if axis != site.channels and x.shape[axis] > 1]
    layout = Layout(role.what, tuple(x.shape), None, site.channels)
    for other in facts.roles:
        source = inputs[other.position]
        if other is role or other.is_ids or HELD in other.names or source.shape[:1] != x.shape[:1] or not axes:
            continue
        if source.numel() == len(x):
            for axis in axes:
                yield InputMask(feature, other.position, "lengths", axis, 0, f"the lengths in {other.what}")
                yield InputMask(feature, other.position, "lengths", axis, 1, f"the last indices in {other.what}")
                if other.is_float:
                    yield InputMask(feature, other.position, "shares", axis, 0, f"the shares in {other.what}")
        elif (other.role == "structure" or not other.is_float) and layout.fits(source):
            for flag in (1, 0):
                yield InputMask(feature, other.position, "flags", axes[0], flag, f"the {flag}s of {other.what}")
    has_mask = any(source.trust not in (Trust.PAIRWISE, Trust.ABSENT) for source in site.masks)  # those may be causal
    if len(axes) == 1 and not has_mask and (role.is_ids or x.ndim == 3):
        fillers = set(role.compared_with)
        if role.is_ids and x.ndim == 2:
            fillers |= set(x[:, -1][x[:, -1] == x[:, -2]].tolist())
        for value in sorted(fillers):
            yield InputMask(feature, feature, "filler", axes[0], value, f"the filler {value:g} in {role.what}")


def _marks_padding(mask: InputMask, inputs: Sequence[Tensor]) -> bool:
    """A number per sample that only varies counts too, since it may be a length in other units."""
    source, flags = inputs[mask.source], mask.real(inputs)
    real = flags.flatten(1)
    is_mask = real.any(1).all() & ~real.all()
    if mask.kind == "flags":
        steps = flags.squeeze(-1).to(torch.int8).diff()  # scattered flags mark missing values or a region
        return bool(is_mask & ((source == 0) | (source == 1)).all() & ((steps <= 0).all() | (steps >= 0).all()))
    if mask.kind == "filler":
        return bool(is_mask & ~(real[:, 0] & real[:, -1]).all())
    return bool(is_mask | (source != source[0]).any())


def telling_rows(proposals: Sequence[InputMask], inputs: Sequence[Tensor]) -> list[int]:
    """The most padded row by each proposal, and then the least padded."""
    amounts = [(inputs[x.source] if x.kind == "lengths" else x.real(inputs)) for x in proposals]
    totals = [amount.reshape(len(amount), -1).float().sum(1) for amount in amounts]
    return list(dict.fromkeys(int(pick(total)) for pick in (torch.argmin, torch.argmax) for total in totals))


@dataclass(frozen=True)
class PaddingTrial:
    """One feature of a few rows.

    Attributes:
        features: The positions of all inputs that are features.
        layout: The feature's, with the masks that are known so far.
        live: Where the output has a gradient to it, in its shape; None if no gradient gets there.
        moves: Whether the output moves when noise is added where some flags are true.
    """

    role: InputRole
    inputs: Sequence[Tensor]
    features: Collection[int]
    layout: Layout
    live: Tensor | None
    moves: Callable[[Tensor], bool]

    def judge(self, proposals: Sequence[InputMask]) -> Finding:
        known = self.layout.mask_if_it_fits()
        spread = [(x, self.layout.with_padding(x.real(self.inputs)).mask_if_it_fits()) for x in proposals]
        masks = [
            (x, real) for x, real in spread if real is not None and real.flatten(1).any(1).all() and not real.all()
        ]
        for mask, real in sorted(masks, key=lambda pair: int(pair[1].sum())):
            if self._is_ignored_outside(mask, real):
                return Finding(None if known is not None and torch.equal(real, known) else mask)
        # Convolutions and recurrent layers let a mask's padding through, and it is padding all the same.
        if not all(mask.all() for mask in self.layout.padding):
            return Finding()
        for mask, real in masks:
            if (
                mask.kind in ("lengths", "shares")
                and mask.source not in self.features
                and self._is_filled_outside(real, mask.axis)
            ):
                return Finding(mask)
        return Finding(doubt=self._unexplained())

    def _is_ignored_outside(self, mask: InputMask, real: Tensor) -> bool:
        live = self.live
        if live is None:
            return mask.kind != "filler" and not self.moves(~real) and self.moves(_edge(real))
        if (live & ~real).any() or not (live & _edge(real)).any():
            return False
        # An index that picks a few positions is no length.
        is_sparse = 2 * any_along(live, mask.axis).sum() <= any_along(real, mask.axis).sum()
        if mask.kind != "flags" and is_sparse and not self._is_filled_outside(real, mask.axis):
            return False
        # Noise in place of a float filler would be no filler. Elsewhere it exposes a maximum that has not won yet.
        return (mask.kind == "filler" and self.role.is_float) or not self.moves(~real)

    def _is_filled_outside(self, real: Tensor, axis: int) -> bool:
        """Whether one value fills the padding, and starts just there."""
        x = self.inputs[self.role.position]
        is_filler = x.isnan() if (filler := x[~real][0]).isnan() else x == filler
        last_is_filler = any_along(~is_filler, axis) < any_along(_edge(real), axis)
        return bool(is_filler[~real].all() and (~real).sum() > 2 * len(x) and not last_is_filler.any())

    def _unexplained(self) -> str | None:
        """A stride may drop the same last positions of every sample. Padding differs between samples."""
        if self.live is None:
            return None
        for axis in set(range(1, self.live.ndim)) - {self.layout.channels}:
            live = any_along(self.live, axis)
            reached = live.flip(1).cummax(1).values.flip(1)
            dead = reached.any(0) & ~reached & reached.any(1, keepdim=True)
            # A model that picks some positions, or some nodes of a graph, has gaps elsewhere too.
            has_gaps = live.shape[1] <= _REMEMBERED and (reached & ~live).any()
            flags = dead.reshape(len(dead), *[-1 if x == axis else 1 for x in range(1, self.live.ndim)])
            if dead.sum(1).max() > 1 and not has_gaps and not self.moves(flags.expand_as(self.live)):
                return f"The model ignores the end of some samples of {self.role.what}, and no mask explains that"
        return None


def _edge(real: Tensor) -> Tensor:
    """The real elements that lie next to padding."""
    edge = torch.zeros_like(real)
    for axis in range(1, real.ndim):
        ours, theirs = edge.movedim(axis, 0), real.movedim(axis, 0)
        ours[:-1] |= theirs[:-1] & ~theirs[1:]
        ours[1:] |= theirs[1:] & ~theirs[:-1]
    return edge
