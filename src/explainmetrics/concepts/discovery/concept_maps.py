"""Maps of where a CAV's concept appears in an input."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.discovery.positions import Amounts, LayerReader, Positions
from explainmetrics.concepts.discovery.sightings import Tokenizer, find_sightings
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.checks import check_choice
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Data, Forward, Inputs, Layer, MaskFn, UnpackFn
from explainmetrics.evaluation.loop.evaluator import ReadingOptions
from explainmetrics.functional.tcav import CAVsLike, cav_names, read_cavs
from explainmetrics.model.layers import find_layers, is_same_layer
from explainmetrics.plots.gallery import Gallery, plot_gallery


@uncompiled
def concept_maps(
    model: nn.Module,
    layer: Layer,
    cavs: CAVsLike | Mapping[str, CAVs],
    inputs: Inputs,
    *,
    forward: Forward | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
    ignore_special_tokens: bool = False,
    batch_size: int = 32,
) -> Tensor:
    """Return how strongly each position of a layer shows each concept, as ``(B, n_concepts, *positions)``.

    A value is the dot product of the position's activation with the CAV, plus the CAV's bias. Padding is 0.

    Args:
        model: Any torch module, which is left as it was.
        layer: The layer that the CAVs belong to, as a name or a module.
        cavs: :class:`CAVs` fitted with a ``pool``, a report's ``cavs``, or ``(n_concepts, channels)`` vectors.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        mask: ``mask(inputs)`` is true at the non-padding positions. The default is the model's own padding mask.
        channel_dim: The layer's channel dimension, if it cannot be inferred from the model.
        ignore_special_tokens: Treat special tokens, and a ViT's class token, as padding.
        batch_size: The maximum number of samples in one forward pass.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 4 * 4, 2))
        >>> concept_maps(model, "0", torch.eye(8)[:2], torch.ones(5, 3, 6, 6)).shape
        torch.Size([5, 2, 4, 4])
    """
    positions = Positions(channel_dim, ignore_special_tokens)
    reader = LayerReader(model, layer, positions, ReadingOptions(forward=forward, mask=mask, batch_size=batch_size))
    return reader.maps_of_inputs(inputs, _margins(model, layer, _at_layer(model, layer, cavs)))


def plot_concept_maps(
    model: nn.Module,
    layer: Layer,
    cavs: CAVsLike | Mapping[str, CAVs],
    data: Data,
    *,
    tokenizer: Tokenizer | None = None,
    max_samples: int = 500,
    forward: Forward | None = None,
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
    batch_size: int | None = None,
) -> Gallery:
    """Draw a row per CAV: the crops or words of ``data`` that show its concept most, and its map over one sample.

    ``data`` and ``unpack`` are as for :func:`run_tcav`, and about the first ``max_samples`` are searched. A
    Hugging Face ``tokenizer`` turns ids into words, and special tokens are left out. :func:`concept_maps` describes
    the other arguments. Return the figure and a grid of axes.
    """
    positions = Positions(channel_dim, ignore_special_tokens=True)
    reader = LayerReader(
        model, layer, positions, ReadingOptions(forward=forward, unpack=unpack, mask=mask, batch_size=batch_size)
    )
    cavs, everything = _at_layer(model, layer, cavs), TargetClasses(None, unpacks=True)
    sightings = find_sightings(reader, _margins(model, layer, cavs), data, everything, tokenizer, max_samples)
    return plot_gallery(list(map(str, cav_names(cavs))), sightings)


def _at_layer(model: nn.Module, layer: Layer, cavs: CAVsLike | Mapping[str, CAVs]) -> CAVsLike:
    """Pick the layer's entry if ``cavs`` is a mapping by layer name."""
    if not isinstance(cavs, Mapping):
        return cavs
    (name,) = find_layers(model, layer)
    check_choice("layer", name, list(cavs))
    return cavs[name]


def _margins(model: nn.Module, layer: Layer, cavs: CAVsLike) -> Amounts:
    """Return a function from ``(n, channels)`` activations to their signed distances from each CAV's boundary."""
    vectors, name = read_cavs(cavs).flatten(1), next(iter(find_layers(model, layer)))
    bias = cavs.bias if isinstance(cavs, CAVs) else vectors.new_zeros(len(vectors))
    if isinstance(cavs, CAVs) and cavs.layer is not None and not is_same_layer(model, name, cavs.layer):
        raise ValueError(
            f"These `cavs` were fitted at layer {cavs.layer!r}, not {name!r}. "
            "Use that layer, or pass `cavs.vectors` if you mean it."
        )

    def margins(activations: Tensor) -> Tensor:
        if activations.shape[1] != vectors.shape[1]:
            raise ValueError(
                f"The `cavs` have {vectors.shape[1]} features, and layer {name!r} has {activations.shape[1]} channels. "
                'A map needs an entry per channel, so fit them with `pool="mean"`.'
            )
        return activations @ vectors.to(activations).T + bias.to(activations)

    return margins
