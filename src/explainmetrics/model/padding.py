"""Finding an input's padding by experiment: candidate masks come from the batch, and the model's output decides."""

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

_SHORTEST_FILLER = 3  # the shortest run that counts as padding; two equal codes may end a table's row by chance
_MAX_EXPERIMENTS = 40  # masks per batch structure; in a small vocabulary, every token is a candidate filler
_MAX_STEPS_WITH_GRADIENT = 100  # in a longer sequence, a recurrent layer's gradient may vanish towards the start


class Finding(NamedTuple):
    """The result of a padding test: a confirmed ``mask``, or a ``doubt`` that says why there seems to be padding."""

    mask: InputMask | None = None
    doubt: str | None = None


def untested_masks(facts: ModelFacts, role: InputRole, inputs: Sequence[Tensor]) -> list[InputMask]:
    """Return the untested candidate masks that mark some padding of this feature in this batch.

    Only untested candidates are evaluated on the inputs.
    """
    if len(facts.settled) > _MAX_EXPERIMENTS:
        return []
    untested = [mask for mask in _proposals(facts, role, inputs) if mask not in facts.settled]
    return [mask for mask in untested if _marks_padding(mask, inputs)]


def _proposals(facts: ModelFacts, role: InputRole, inputs: Sequence[Tensor]) -> Iterator[InputMask]:
    """Yield the candidate masks of a feature: from lengths or 0/1 flags in other inputs, or from a filler value."""
    x, site, feature = inputs[role.position], facts.sites[role.position], role.position
    axes = [axis for axis in range(1, x.ndim) if axis != site.channels and x.shape[axis] > 1]
    layout = Layout(role.what, tuple(x.shape), None, site.channels)
    for other in facts.roles:
        source = inputs[other.position]
        if other is role or other.is_ids or HELD in other.names or source.shape[:1] != x.shape[:1] or not axes:
            continue
        # The number after the axis is an offset to add to a length, or the flag that marks real positions.
        if source.numel() == len(x):
            for axis in axes:
                yield InputMask(feature, other.position, "lengths", axis, 0, f"the lengths in {other.what}")
                yield InputMask(feature, other.position, "lengths", axis, 1, f"the last indices in {other.what}")
                if other.is_float:
                    yield InputMask(feature, other.position, "shares", axis, 0, f"the shares in {other.what}")
        elif (other.role == "structure" or not other.is_float) and layout.fits(source):
            for flag in (1, 0):
                yield InputMask(feature, other.position, "flags", axes[0], flag, f"the {flag}s of {other.what}")
    trusts = {source.trust for source in site.masks} - {Trust.PAIRWISE, Trust.ABSENT}  # a pairwise mask may be causal
    if len(axes) == 1 and (role.is_ids or x.ndim == 3):
        fillers = set() if trusts else set(role.compared_with)
        if role.is_ids and x.ndim == 2 and trusts <= {Trust.PADDING_INDEX}:  # the data may be padded with another id
            fillers |= {*x[:, -1][x[:, -1] == x[:, -2]].tolist(), *x[:, 0][x[:, 0] == x[:, 1]].tolist()}
        if trusts:  # `padding_idx` has its mask already
            fillers -= {role.padding_idx}
        for value in sorted(fillers):
            yield InputMask(feature, feature, "filler", axes[0], value, f"the filler {value:g} in {role.what}")


def evident_filler(role: InputRole, proposals: Sequence[InputMask], inputs: Sequence[Tensor]) -> InputMask | None:
    """Return the candidate whose id fills one end of the rows to different lengths, and stands nowhere else.

    Such an id is padding, as a ``padding_idx`` is, even if the model reads it.
    """
    for mask in (x for x in proposals if x.kind == "filler" and role.is_ids and inputs[role.position].ndim == 2):
        real = mask.real(inputs)
        steps, padded = real.to(torch.int8).diff(), (~real).sum(1)
        if ((steps <= 0).all() | (steps >= 0).all()) & (padded.max() >= _SHORTEST_FILLER) & (padded != padded[0]).any():
            return mask
    return None


def _marks_padding(mask: InputMask, inputs: Sequence[Tensor]) -> bool:
    """Check whether a candidate looks like a padding mask in this batch.

    Any per-sample number that varies counts too, since it may be a length in other units.
    """
    source, flags = inputs[mask.source], mask.real(inputs)
    real = flags.flatten(1)
    is_mask = real.any(1).all() & ~real.all()
    if mask.kind == "flags":
        steps = flags.squeeze(-1).to(torch.int8).diff()  # scattered flags mark missing values or a region
        return bool(is_mask & ((source == 0) | (source == 1)).all() & ((steps <= 0).all() | (steps >= 0).all()))
    if mask.kind == "filler":
        return bool(is_mask & ~(real[:, 0] & real[:, -1]).all())
    return bool(is_mask | (source != source[0]).any())


def most_informative_rows(proposals: Sequence[InputMask], inputs: Sequence[Tensor]) -> list[int]:
    """Return the indices of the most padded row under each candidate mask, and then of the least padded."""
    amounts = [(inputs[x.source] if x.kind == "lengths" else x.real(inputs)) for x in proposals]
    totals = [amount.reshape(len(amount), -1).float().sum(1) for amount in amounts]
    return list(dict.fromkeys(int(pick(total)) for pick in (torch.argmin, torch.argmax) for total in totals))


@dataclass(frozen=True)
class PaddingTrial:
    """A test of candidate padding masks for one feature, on a few rows.

    Attributes:
        features: The positions of all inputs that are features.
        layout: The feature's layout, with the masks that are known so far.
        live: True where the feature gets a nonzero gradient, in its shape. None if no gradient reaches it.
        moves: Checks whether the output changes when the feature gets noise where a given mask is true.
    """

    role: InputRole
    inputs: Sequence[Tensor]
    features: Collection[int]
    layout: Layout
    live: Tensor | None
    moves: Callable[[Tensor], bool]

    @property
    def has_known_padding(self) -> bool:
        return not all(mask.all() for mask in self.layout.padding)

    def judge(self, proposals: Sequence[InputMask]) -> Finding:
        """Return the candidate that marks the padding, or a doubt. Both are None if the known masks suffice."""
        known = self.layout.mask_if_it_fits()
        expanded = [(x, self.layout.with_padding(x.real(self.inputs)).mask_if_it_fits()) for x in proposals]
        masks = [
            (x, real) for x, real in expanded if real is not None and real.flatten(1).any(1).all() and not real.all()
        ]
        for mask, real in sorted(masks, key=lambda pair: int(pair[1].sum())):
            if self._is_ignored_outside(mask, real):
                return Finding(None if known is not None and torch.equal(real, known) else mask)
        # Convolutions and recurrent layers read padded positions, which still count as padding.
        if self.has_known_padding:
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
        """Check whether the model ignores the positions outside ``real``, but uses those at its edge."""
        live = self.live
        if live is None:
            return mask.kind != "filler" and not self.moves(~real) and self.moves(_edge(real))
        if (live & ~real).any() or not (live & _edge(real)).any():
            return False
        # An index that selects only a few positions is not a length.
        is_sparse = 2 * any_along(live, mask.axis).sum() <= any_along(real, mask.axis).sum()
        if mask.kind != "flags" and is_sparse and not self._is_filled_outside(real, mask.axis):
            return False
        # Noise would destroy a float filler. Elsewhere it reveals positions that max pooling reads without a gradient.
        return (mask.kind == "filler" and self.role.is_float) or not self.moves(~real)

    def _is_filled_outside(self, real: Tensor, axis: int) -> bool:
        """Check whether one value fills all the padding, and starts exactly where the padding does."""
        x = self.inputs[self.role.position]
        is_filler = x.isnan() if (filler := x[~real][0]).isnan() else x == filler
        last_is_filler = any_along(~is_filler, axis) < any_along(_edge(real), axis)
        is_long = (~real).sum() > 2 * len(x)  # one or two equal values a row may be chance
        return bool(is_filler[~real].all() and is_long and not last_is_filler.any())

    def _unexplained(self) -> str | None:
        """Return a message if the model ignores the end of some samples without a known mask, and otherwise None.

        Only ends that differ between samples count, since a stride may drop the same last positions of every sample.
        """
        if self.live is None:
            return None
        for axis in set(range(1, self.live.ndim)) - {self.layout.channels}:
            live = any_along(self.live, axis)
            reached = live.flip(1).cummax(1).values.flip(1)
            dead = reached.any(0) & ~reached & reached.any(1, keepdim=True)
            # A model that picks some positions, or some nodes of a graph, has gaps elsewhere too.
            has_gaps = live.shape[1] <= _MAX_STEPS_WITH_GRADIENT and (reached & ~live).any()
            flags = dead.reshape(len(dead), *[-1 if x == axis else 1 for x in range(1, self.live.ndim)])
            if dead.sum(1).max() > 1 and not has_gaps and not self.moves(flags.expand_as(self.live)):
                return f"The model ignores the end of some samples of {self.role.what}, and no mask explains that"
        return None


def _edge(real: Tensor) -> Tensor:
    """Return a mask of the real elements that lie next to padding."""
    edge = torch.zeros_like(real)
    for axis in range(1, real.ndim):
        edge_view, real_view = edge.movedim(axis, 0), real.movedim(axis, 0)
        edge_view[:-1] |= real_view[:-1] & ~real_view[1:]
        edge_view[1:] |= real_view[1:] & ~real_view[:-1]
    return edge
