"""Where a layer's cells lie in the input. Noise at one end of an input's axis shows in the cells at that end."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.data.regions import interpolated
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.recording import Hooks
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.experiments import noise_like
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.model_facts import Site

_CONVINCING = 0.6  # the correlation of the cells' responses with their places
_RISE = 0.2  # in the responses, from one end of an axis to the other, where it is at most 2
_OVERRULING_RISE = 0.8


class Placement(NamedTuple):
    """How the cells of a layer, without class tokens and the like, lie on an input.

    Attributes:
        grid: Their shape, if the layer lists some of its axes flat.
        axes: The input's axis for each of theirs that is longer than 1.
        flipped: Those of the input's axes that they run against.
        is_confirmed: False if the experiment was not clear, and they lie as proposed.
    """

    grid: tuple[int, ...] | None
    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()
    is_confirmed: bool = True

    @property
    def is_plain(self) -> bool:
        return self.grid is None and not self.flipped and list(self.axes) == sorted(self.axes)

    @property
    def words(self) -> str:
        """For users."""
        grid = "" if self.grid is None else f"as {' x '.join(map(str, self.grid))} "
        turned = f", against {list(self.flipped)}" if self.flipped else ""
        return f"{grid}on the input's axes {list(self.axes)}{turned}{'' if self.is_confirmed else ' (by the trace)'}"

    def lay(self, cells: Tensor, on: Layout) -> Tensor:
        """``(B, *cells)`` values in the input's shape, with one channel."""
        grid = self.grid or [length for length in cells.shape[1:] if length > 1]
        axes = sorted(self.axes)
        arranged = cells.reshape(len(cells), 1, *grid).permute(0, 1, *(2 + self.axes.index(axis) for axis in axes))
        resized = interpolated(arranged, [on.shape[axis] for axis in axes])
        spread = resized.reshape([length if axis in (0, *axes) else 1 for axis, length in enumerate(on.shape)])
        full = [1 if axis == on.channels else length for axis, length in enumerate(on.shape)]
        return spread.flip(self.flipped).expand(full).contiguous()


def cells_of(values: Tensor, site: Site) -> Tensor:
    """``(B, *positions, ...)`` without the positions that are no part of the input."""
    first, last = site.learned
    return values[:, first : values.shape[1] - last]


def find_placement(model: BoundModel, batch: Batch, role: InputRole, cells: Sequence[int]) -> Placement | None:
    """For a model that is bound to one layer, whose ``cells`` have this shape. None if they have no place."""
    shape = tensors_in(batch.inputs)[role.position].shape[1:]

    def cached(key: object) -> tuple[torch.Size, Placement | None]:
        found = model.once(
            batch,
            ("placement", role.position, key),
            lambda: (shape, _by_experiment(model, batch, role, tuple(cells))),
            on_all_ranks=True,
        )
        assert found is not None
        return found

    first_shape, first = cached(("any size", *(length > 1 for length in cells)))
    holds_for_any_size = first is not None and first.grid is None
    placement = first if holds_for_any_size or first_shape == shape else cached(shape)[1]
    known_placement(model, batch, placement)
    return placement


def known_placement(model: BoundModel, batch: Batch, found: Placement | None = None) -> Placement | None:
    """Return the first placement that was ``found`` for the hooked layer, without running an experiment."""
    return model.once(batch, "first placement", lambda: found, on_all_ranks=True)


def _by_experiment(model: BoundModel, batch: Batch, role: InputRole, cells: tuple[int, ...]) -> Placement | None:
    facts, x = model.facts(batch), tensors_in(batch.inputs)[role.position]
    site, layer = facts.sites[role.position], facts.sites[next(iter(model.layers))]
    axes = [axis for axis in range(1, x.ndim) if axis != site.channels]
    long_axes, long_cells = [axis for axis in axes if x.shape[axis] > 1], tuple(n for n in cells if n > 1)
    if not long_cells or len(long_cells) > 3 or 0 not in site.sample_axes:
        return None
    proposed = _proposed(layer, role.position, cells, axes)
    if role.is_float and batch.size:
        # Cells that all see the whole input respond by chance, so it takes much to overrule a proposal.
        least_rise = _RISE if proposed is None or layer.may_be_flipped else _OVERRULING_RISE
        responses = _responses(model, batch, role.position, long_axes)
        grids = [
            (grid, order) for grid in _grids(long_cells, len(long_axes)) for order in permutations(long_axes, len(grid))
        ]
        score, best = max(
            (_fit(responses, *grid, least_rise) for grid in grids), key=lambda fit: fit[0], default=(0, None)
        )
        if best is not None and score > 0:
            return best._replace(grid=None) if best.grid == long_cells else best
    return proposed


def _proposed(layer: Site, position: int, cells: tuple[int, ...], axes: list[int]) -> Placement | None:
    """By the trace. Where that loses the axes, a grid or a sequence with a mask is taken to lie as the input does."""
    traced = layer.from_inputs.get(position, [])
    candidates: list[Sequence[int | None]] = [traced, axes] if len(cells) > 1 or layer.masks else [traced]
    for candidate in (x for x in candidates if len(x) == len(cells)):
        found = [axis for axis, length in zip(candidate, cells, strict=True) if length > 1]
        if len({axis for axis in found if axis in axes}) == len(found):
            return Placement(None, tuple(axis for axis in found if axis is not None), is_confirmed=False)
    return None


def _responses(model: BoundModel, batch: Batch, position: int, axes: Sequence[int]) -> dict[int, Tensor]:
    """For each axis and cell, how much more noise in the axis' last third moves it than noise in its first: -1 to 1."""
    assert batch.size is not None
    facts, probe, (name,) = model.facts(batch), model.probe(batch), model.layers
    rows = batch.rows(torch.zeros(facts.size, dtype=torch.long, device="cpu"), batch.size)
    x = tensors_in(rows.inputs)[position][0]
    variants, noisy = [x], x + noise_like(x) / 10  # more would saturate a deep model everywhere
    for axis in axes:
        length = x.shape[axis - 1]
        for start in (0, length - math.ceil(length / 3)):
            variants.append(x.clone())
            third = axis - 1, start, math.ceil(length / 3)
            variants[-1].narrow(*third).copy_(noisy.narrow(*third))
    seen = []
    for piece in torch.stack(variants).split(facts.size):
        inputs = with_tensors(rows.inputs, {position: piece[torch.arange(facts.size, device=x.device) % len(piece)]})
        hooks = Hooks(keep=True, may_stop=None if model.is_sharded else lambda uses, shapes: True)
        with probe.recorded(inputs, hooks, facts.depth) as recording:
            found = Pass(rows, facts, recording, 0)
            seen.append(found.values(name).movedim(found.layouts([name])[0].channels or -1, -1)[: len(piece)])
    values = cells_of(torch.cat(seen), facts.sites[name]).cpu().double()
    changes = (values[1:] - values[0]).norm(dim=-1).flatten(1)
    pairs = zip(axes, changes[::2], changes[1::2], strict=True)
    return {axis: ((last - first) / (last + first)).nan_to_num(0) for axis, first, last in pairs}


def _grids(cells: tuple[int, ...], most_axes: int) -> Iterator[tuple[int, ...]]:
    """The shape itself, and each way to unfold its axes."""
    if len(cells) <= min(3, most_axes):
        yield cells
        for axis, length in enumerate(cells):
            for rows in (rows for rows in range(2, length // 2 + 1) if length % rows == 0):
                yield from _grids((*cells[:axis], rows, length // rows, *cells[axis + 1 :]), most_axes)


def _fit(
    responses: dict[int, Tensor], grid: tuple[int, ...], axes: tuple[int, ...], least_rise: float
) -> tuple[float, Placement]:
    """The summed correlations of the responses with the places on this grid; 0 unless every axis convinces."""
    count = math.prod(grid)
    least_correlation = max(_CONVINCING, 3 / math.sqrt(count + 7))  # where Student's t is 3
    if len(grid) < len(responses):  # a list of patches also runs along their rows
        least_rise = max(least_rise, 2 * _RISE)
    fits = {}
    for axis, place in zip(axes, torch.unravel_index(torch.arange(count, device="cpu"), grid), strict=True):
        response = responses[axis]
        rise = response[place == place.max()].mean() - response[place == 0].mean()
        correlation = float(torch.corrcoef(torch.stack([response, place.double()]))[0, 1])
        if rise.abs() > least_rise and abs(correlation) > least_correlation:
            fits[axis] = correlation
    score = sum(map(abs, fits.values())) if len(fits) == len(axes) else 0
    return score, Placement(grid, axes, tuple(axis for axis, fit in fits.items() if fit < 0))
