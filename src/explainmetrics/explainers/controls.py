"""Control explainers that ignore the model, to show what a metric scores for uninformative maps."""

from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import pad

from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import position_keys, seed_of, uniform
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.model.layout import Layout


class Control(Explainer):
    """The base class of the explainers whose maps do not depend on the model."""

    scales_gradients = explains_rows_alone = True
    class_flip_changes = "nothing"


class RandomExplainer(Control):
    """Uniform noise between 0 and 1 for each feature, seeded by the sample's index in the dataset.

    All channels of a feature share one value, since the mean of many draws would be nearly constant.
    """

    def explain(self, request: Request) -> Explanation:
        if not request.sites:
            raise ValueError("The inputs hold no tensor to explain. Tokenize in the loader, or name a `layer`.")
        keys = position_keys(request.batch.positions_of(request.outline.size)).to(request.outline.scores.table.device)
        seeds = (seed_of(request.seed, "control", number) for number in count())
        return request.answer(*(noise(keys, layout, next(seeds)) for layout in request.layouts))


def noise(keys: Tensor, layout: Layout, seed: int) -> Tensor:
    """Return uniform noise of the layout's shape, seeded per sample by ``keys`` and shared by averaged channels."""
    axis = layout.averaged if isinstance(layout.averaged, int) else None
    if axis is None:
        return uniform(keys, layout.shape, layout.mask(None), seed)
    shape = [1 if number == axis else length for number, length in enumerate(layout.shape)]
    return uniform(keys, shape, layout.mask(axis), seed).expand(layout.shape)


class EdgeExplainer(Control):
    """The edge strength in each channel, from a Sobel filter."""

    def explain(self, request: Request) -> Explanation:
        if request.model.layers or not reads_images(request):
            raise ValueError(
                "The explainer 'edges' is for images, which a 2-D convolution reads as inputs. It takes no `layer`."
            )
        maps = []
        for site, layout in zip(request.sites, request.layouts, strict=True):
            assert layout.channels is not None
            maps.append(_sobel(request.outline.values(site).movedim(layout.channels, 1)).movedim(1, layout.channels))
        return request.answer(*maps)


def reads_images(request: Request) -> bool:
    """Check whether all explained inputs are 4-D and have a known channel dimension."""
    sites = [request.model.facts(request.batch).sites[role.position] for role in request.roles]
    return bool(sites) and all(site.ndim == 4 and site.channels is not None for site in sites)


def _sobel(images: Tensor) -> Tensor:
    padded = pad(images.to(float_dtype(images)), (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    return torch.hypot(across, down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:])
