"""Finding where a layer's cells (its spatial or sequence positions) lie in the input.

Noise at one end of an input dimension changes the cells at that end the most.
"""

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

_MIN_CORRELATION = 0.6  # between the cells' responses and their coordinates
_MIN_RISE = 0.2  # of the responses from one end of a dimension to the other; the largest possible is 2
_MIN_RISE_TO_OVERRULE = 0.8


class Placement(NamedTuple):
    """How the cells of a layer, without class tokens and the like, map onto an input.

    Attributes:
        grid: The shape to unflatten the cells to, if the layer has flattened some dimensions.
        axes: The input dimension for each dimension of the cells that is longer than 1.
        flipped: The input dimensions along which the cells run in reverse.
        is_confirmed: False if no experiment has confirmed it, so that it is only what the trace proposes.
    """

    grid: tuple[int, ...] | None
    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()
    is_confirmed: bool = True

    @property
    def is_plain(self) -> bool:
        """Whether the cells need no reshaping, flipping or transposing to line up with the input."""
        return self.grid is None and not self.flipped and list(self.axes) == sorted(self.axes)

    @property
    def words(self) -> str:
        """A description of the placement for users."""
        grid = "" if self.grid is None else f"as {' x '.join(map(str, self.grid))} "
        turned = f", against {list(self.flipped)}" if self.flipped else ""
        return f"{grid}on the input's axes {list(self.axes)}{turned}{'' if self.is_confirmed else ' (by the trace)'}"

    def lay(self, cells: Tensor, on: Layout) -> Tensor:
        """Resize ``(B, *cells)`` values to the shape of the input that ``on`` describes, with one channel."""
        grid = self.grid or [length for length in cells.shape[1:] if length > 1]
        axes = sorted(self.axes)
        arranged = cells.reshape(len(cells), 1, *grid).permute(0, 1, *(2 + self.axes.index(axis) for axis in axes))
        resized = interpolated(arranged, [on.shape[axis] for axis in axes])
        spread = resized.reshape([length if axis in (0, *axes) else 1 for axis, length in enumerate(on.shape)])
        full = [1 if axis == on.channels and axis not in axes else length for axis, length in enumerate(on.shape)]
        return spread.flip(self.flipped).expand(full).contiguous()


def without_learned_positions(values: Tensor, site: Site) -> Tensor:
    """Return ``(B, *positions, ...)`` values without learned positions, such as class tokens."""
    first, last = site.learned
    return values[:, first : values.shape[1] - last]


def find_placement(model: BoundModel, batch: Batch, role: InputRole, cells: Sequence[int]) -> Placement | None:
    """Return how the hooked layer's cells map onto an input, or None if they do not.

    ``model`` must hook exactly one layer, and ``cells`` is the shape of that layer's positions.
    """
    shape = tensors_in(batch.inputs)[role.position].shape[1:]

    def cached(key: object) -> tuple[torch.Size, Placement | None]:
        result = model.once(
            batch,
            ("placement", role.position, key),
            lambda: (shape, _by_experiment(model, batch, role, tuple(cells))),
            on_all_ranks=True,
        )
        assert result is not None
        return result

    first_shape, first = cached(("any size", *(length > 1 for length in cells)))
    holds_for_any_size = first is not None and first.grid is None
    placement = first if holds_for_any_size or first_shape == shape else cached(shape)[1]
    known_placement(model, batch, placement)
    return placement


def known_placement(model: BoundModel, batch: Batch, found: Placement | None = None) -> Placement | None:
    """Return the first placement that was ``found`` for the hooked layer, without running an experiment."""
    return model.once(batch, "first placement", lambda: found, on_all_ranks=True)


def _by_experiment(model: BoundModel, batch: Batch, role: InputRole, cells: tuple[int, ...]) -> Placement | None:
    """Return the placement that best fits the cells' responses to noise, or else the one that the trace proposes."""
    facts, x = model.facts(batch), tensors_in(batch.inputs)[role.position]
    site, layer = facts.sites[role.position], facts.sites[next(iter(model.layers))]
    # Another branch may take for channels what this layer runs along.
    axes = [x for x in range(1, site.ndim) if x != site.channels or x in layer.from_inputs.get(role.position, ())]
    long_axes, long_cells = [axis for axis in axes if x.shape[axis] > 1], tuple(n for n in cells if n > 1)
    if not long_cells or len(long_cells) > 3 or 0 not in site.sample_axes:
        return None
    proposed = _proposed(layer, role.position, cells, axes)
    if role.is_float and batch.size:
        # Cells that all see the whole input respond by chance, so overruling the trace takes strong evidence.
        least_rise = _MIN_RISE if proposed is None or layer.may_be_flipped else _MIN_RISE_TO_OVERRULE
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
    """Return the unconfirmed placement that the trace proposes, or None.

    Where the trace loses the dimensions, a grid or a masked sequence is assumed to have them in the input's order.
    """
    traced = layer.from_inputs.get(position, [])
    candidates: list[Sequence[int | None]] = [traced, axes] if len(cells) > 1 or layer.masks else [traced]
    for candidate in (x for x in candidates if len(x) == len(cells)):
        input_axes = [axis for axis, length in zip(candidate, cells, strict=True) if length > 1]
        if len({axis for axis in input_axes if axis in axes}) == len(input_axes):
            return Placement(None, tuple(axis for axis in input_axes if axis is not None), is_confirmed=False)
    return None


def _responses(model: BoundModel, batch: Batch, position: int, axes: Sequence[int]) -> dict[int, Tensor]:
    """Return, for each input dimension, each cell's response to noise along it.

    A response runs from -1 (only noise in the first third changes the cell) to 1 (only noise in the last third does).
    """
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
    activations = []
    for piece in torch.stack(variants).split(facts.size):
        inputs = with_tensors(rows.inputs, {position: piece[torch.arange(facts.size, device=x.device) % len(piece)]})
        hooks = Hooks(keep=True, may_stop=None if model.is_sharded else lambda uses, shapes: True)
        with probe.recorded(inputs, hooks, facts.depth) as recording:
            forward_pass = Pass(rows, facts, recording, 0)
            activations.append(
                forward_pass.values(name).movedim(forward_pass.layouts([name])[0].channels or -1, -1)[: len(piece)]
            )
    values = without_learned_positions(torch.cat(activations), facts.sites[name]).cpu().double()
    changes = (values[1:] - values[0]).norm(dim=-1).flatten(1)
    pairs = zip(axes, changes[::2], changes[1::2], strict=True)
    return {axis: ((last - first) / (last + first)).nan_to_num(0) for axis, first, last in pairs}


def _grids(cells: tuple[int, ...], most_axes: int) -> Iterator[tuple[int, ...]]:
    """Yield the shape ``cells``, and each way to unflatten its dimensions."""
    if len(cells) <= min(3, most_axes):
        yield cells
        for axis, length in enumerate(cells):
            for rows in (rows for rows in range(2, length // 2 + 1) if length % rows == 0):
                yield from _grids((*cells[:axis], rows, length // rows, *cells[axis + 1 :]), most_axes)


def _fit(
    responses: dict[int, Tensor], grid: tuple[int, ...], axes: tuple[int, ...], least_rise: float
) -> tuple[float, Placement]:
    """Return a score for laying the cells on this grid, and the placement.

    The score sums the absolute correlations between the cells' responses and their coordinates. It is 0 unless every
    dimension passes the thresholds.
    """
    count = math.prod(grid)
    least_correlation = max(_MIN_CORRELATION, 3 / math.sqrt(count + 7))  # where Student's t is 3
    if len(grid) < len(responses):  # flattened patches also correlate with their row, so demand more
        least_rise = max(least_rise, 2 * _MIN_RISE)
    fits = {}
    for axis, coordinate in zip(axes, torch.unravel_index(torch.arange(count, device="cpu"), grid), strict=True):
        response = responses[axis]
        rise = response[coordinate == coordinate.max()].mean() - response[coordinate == 0].mean()
        correlation = float(torch.corrcoef(torch.stack([response, coordinate.double()]))[0, 1])
        if rise.abs() > least_rise and abs(correlation) > least_correlation:
            fits[axis] = correlation
    score = sum(map(abs, fits.values())) if len(fits) == len(axes) else 0
    return score, Placement(grid, axes, tuple(axis for axis, fit in fits.items() if fit < 0))
