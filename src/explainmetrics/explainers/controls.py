"""Explainers that ignore the model, to show what a metric gives for nothing."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import float_dtype
from explainmetrics.core.draws import seed_of, uniform
from explainmetrics.core.types import FeatureNames
from explainmetrics.explainers.base import Explanation, explained_inputs, explained_sites
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.fingerprints import keys_beside, sample_keys
from explainmetrics.model.scores import ClassChooser


class RandomExplainer:
    """Uniform noise between 0 and 1, which differs from sample to sample and does not depend on the batch."""

    scales_gradients = True
    own_layer = None

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None, seed: int
    ) -> Explanation:
        sites = explained_sites(model, explained_inputs(model, batch, features))
        if not sites:
            raise ValueError("The inputs hold no tensor to explain. Tokenize in the loader, or name a `layer`.")
        found = model.outline(batch, sites, scores=chooser.needs_scores)
        is_all_inputs = not model.layers and features is None
        keys = sample_keys(found) if is_all_inputs else keys_beside(model, batch, mask_is_for_inputs=False)
        layouts = found.layouts(sites)
        maps = [uniform(keys, x.shape, x.mask(None), seed_of(seed, "control", n)) for n, x in enumerate(layouts)]
        return Explanation(tuple(maps), layouts, chooser.choose(found.scores, batch), found.scores.is_single)


class EdgeExplainer:
    """The strength of each channel's edges, by Sobel's filter."""

    scales_gradients = True
    own_layer = None

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None, seed: int
    ) -> Explanation:
        if model.layers or not reads_images(model, batch, features):
            raise ValueError(
                "The explainer 'edges' is for images, which a 2-D convolution reads as inputs. It takes no `layer`."
            )
        sites = [role.position for role in explained_inputs(model, batch, features)]
        found = model.outline(batch, sites, scores=chooser.needs_scores)
        layouts, maps = found.layouts(sites), []
        for site, layout in zip(sites, layouts, strict=True):
            assert layout.channels is not None
            maps.append(_sobel(found.values(site).movedim(layout.channels, 1)).movedim(1, layout.channels))
        return Explanation(tuple(maps), layouts, chooser.choose(found.scores, batch), found.scores.is_single)


def reads_images(model: BoundModel, batch: Batch, features: FeatureNames | None) -> bool:
    sites = [model.facts(batch).sites[role.position] for role in explained_inputs(model, batch, features)]
    return bool(sites) and all(site.ndim == 4 and site.channels is not None for site in sites)


def _sobel(images: Tensor) -> Tensor:
    padded = pad(images.to(float_dtype(images)), (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    return torch.hypot(across, down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:])
