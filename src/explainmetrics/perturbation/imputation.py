"""Filling removed pixels from their neighbours, as ROAD does (Rong et al., 2022).

Each removed pixel is the weighted mean of its neighbours, which is one linear system per image and channel. Conjugate
gradients solve them all at once. Alone they would need an iteration for each pixel across a hole, so a multigrid cycle
preconditions them: it corrects each scale of the error on a grid of that scale.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_TOLERANCE = 2e-4  # of a channel's range
_MAX_ITERATIONS = 200
_DAMPING = 0.95
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**19, 2**24  # chunk sizes: one fits the CPU cache, one keeps a GPU busy


def impute(images: Tensor, removed: Tensor) -> Tensor:
    """Return ``(B, C, H, W)`` images with the ``removed`` pixels smoothly interpolated from the others.

    Each becomes the mean of its neighbours inside the image, with the weight 2 for an edge and 1 for a corner. An image
    without any pixel left becomes 0.

    Args:
        images: ``(B, C, H, W)`` floats.
        removed: ``(B, H, W)`` booleans.

    Example:
        >>> impute(torch.tensor([[[[1.0, 9.0, 9.0, 4.0]]]]), torch.tensor([[[False, True, True, False]]])).round()
        tensor([[[[1., 2., 3., 4.]]]])
    """
    if images.ndim != 4 or removed.shape != images[:, 0].shape:
        raise ValueError(
            f"Expected `images` of shape (B, C, H, W) and `removed` of shape (B, H, W), got {tuple(images.shape)} "
            f"and {tuple(removed.shape)}."
        )
    step = max(1, (_CPU_ELEMENTS if images.device.type == "cpu" else _DEVICE_ELEMENTS) // images.shape[1:].numel())
    with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        pairs = zip(images.split(step), removed[:, None].bool().split(step), strict=True)
        return torch.cat([torch.where(holes, _solve(x.float(), holes).to(x.dtype), x) for x, holes in pairs])


def _solve(images: Tensor, holes: Tensor) -> Tensor:
    """Solve for the pixels in ``holes`` by preconditioned conjugate gradients."""
    known = (~holes).float()
    pixels = images.masked_fill(holes, 0)
    mean = pixels.sum((2, 3), keepdim=True) / known.sum((2, 3), keepdim=True).clamp(min=1)
    pixels = (pixels - mean) * known
    tolerance = _TOLERANCE * pixels.abs().amax((2, 3), keepdim=True)
    unknown = holes.float() * known.amax((2, 3), keepdim=True)  # with no known pixel, there is nothing to solve
    grid = _Grid(unknown, _blur(known) * unknown)

    residual = _blur(pixels) * unknown
    solution, direction = torch.zeros_like(images), torch.zeros_like(images)
    previous, active = torch.ones_like(mean), torch.ones_like(mean, dtype=torch.bool)
    for _ in range(_MAX_ITERATIONS):
        correction = grid.cycle(residual)  # close to the error that is left
        # Each channel stops on its own, so that none depends on the rest of the batch.
        active &= correction.abs().amax((2, 3), keepdim=True) > tolerance
        if not active.any():
            break
        energy = _dot(residual, correction)
        direction = correction.addcmul_(direction, (energy / previous).where(active, 0))
        response = grid.apply(direction)
        length = (energy / _dot(direction, response)).where(active, 0)
        solution.addcmul_(direction, length)
        residual.addcmul_(response, -length)
        previous = energy
    return solution + mean


class _Grid:
    """The linear system at one resolution, with a cell for each ``unknown`` pixel.

    ``boundary_weight`` is each cell's total weight on known pixels.
    """

    def __init__(self, unknown: Tensor, boundary_weight: Tensor) -> None:
        self._unknown, self._total = unknown, _blur(unknown) * unknown + boundary_weight
        self._step = _DAMPING * unknown / (self._total - 4).clamp(min=1e-3)  # a cell's own weight in the blur is 4
        self._coarser = None
        if max(unknown.shape[2:]) > 1:
            # A coarse cell's centre is twice as far from the known pixels, which halves their weight on it.
            self._coarser = _Grid((_pooled(unknown) > 0).float(), _pooled(boundary_weight) / 2)

    def apply(self, values: Tensor) -> Tensor:
        """Multiply by the system matrix: each cell's weighted excess over its neighbours.

        ``values`` must be 0 outside the unknown cells.
        """
        return (values * self._total).addcmul_(_blur(values), self._unknown, value=-1)

    def cycle(self, residual: Tensor) -> Tensor:
        """Solve approximately with one V-cycle: smooth the error, correct it on the coarser grid, and smooth again."""
        values = residual * self._step
        if self._coarser is None:
            return values
        coarse = self._coarser.cycle(_pooled(residual - self.apply(values)))
        height, width = values.shape[2:]
        fine = torch.nn.functional.interpolate(coarse, scale_factor=2.0)[..., :height, :width]
        values.addcmul_(fine, self._unknown)
        return values.addcmul_(residual - self.apply(values), self._step)


def _blur(values: Tensor) -> Tensor:
    """Return the sum over each 3 x 3 neighbourhood, with the weights (1, 2, 1) along both axes."""
    values = pad(values, (1, 1, 1, 1))
    rows = torch.add(values[..., :-2, :], values[..., 1:-1, :], alpha=2).add_(values[..., 2:, :])
    return torch.add(rows[..., :-2], rows[..., 1:-1], alpha=2).add_(rows[..., 2:])


def _pooled(values: Tensor) -> Tensor:
    """Sum each 2 x 2 block, padding odd sizes with zeros."""
    height, width = values.shape[2:]
    if height % 2 or width % 2:
        values = pad(values, (0, width % 2, 0, height % 2))
    rows = values[..., ::2, :] + values[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((2, 3), keepdim=True)
