"""A layer's activations and gradients in one call."""

from collections.abc import Mapping
from typing import overload

import torch
from torch import Tensor, nn

from explainmetrics.core.batch import Batch, read_batch
from explainmetrics.core.rows import per_row
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Inputs, Labels, Layer, Layers, Target
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.outputs import check_target

LayerList = list[str] | list[nn.Module] | list[Layer]


@overload
def layer_activations(model: nn.Module, layer: Layer, inputs: Inputs, *, forward: Forward | None = None) -> Tensor: ...
@overload
def layer_activations(
    model: nn.Module, layer: LayerList, inputs: Inputs, *, forward: Forward | None = None
) -> dict[str, Tensor]: ...
@uncompiled
def layer_activations(
    model: nn.Module, layer: Layers, inputs: Inputs, *, forward: Forward | None = None
) -> Tensor | dict[str, Tensor]:
    """The output of ``layer`` for one batch, in eval mode, with the samples on the first axis.

    A layer whose rows are not samples, but windows or nodes, is refused.

    Args:
        model: Any torch module. Its modes, hooks and gradients are left as they were.
        layer: A name or a module. A list of them gives a dict, by name. Where a layer returns a tuple
            or a mapping, its first float tensor is taken.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        forward: ``forward(model, inputs)``, for a model that is called in another way.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> layer_activations(model, "1", torch.ones(5, 4)).shape
        torch.Size([5, 8])
    """
    bound = BoundModel(model, layer, forward=forward)
    found = bound.activations(bound.prepare(_batch(inputs)), masks=False, stop_early=False)
    return _as_asked({name: found.values(name) for name in bound.layers}, layer)


@overload
def layer_gradients(
    model: nn.Module, layer: Layer, inputs: Inputs, target: Target | Labels = 0, *, forward: Forward | None = None
) -> Tensor: ...
@overload
def layer_gradients(
    model: nn.Module, layer: LayerList, inputs: Inputs, target: Target | Labels = 0, *, forward: Forward | None = None
) -> dict[str, Tensor]: ...
@uncompiled
def layer_gradients(
    model: nn.Module, layer: Layers, inputs: Inputs, target: Target | Labels = 0, *, forward: Forward | None = None
) -> Tensor | dict[str, Tensor]:
    """Each sample's gradient of its ``target`` output at ``layer``, samples first. Works in any grad mode.

    Args:
        model: Any torch module. Its modes, hooks and gradients are left as they were.
        layer: A name or a module. A list of them gives a dict, by name.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        target: An index, a name, a ``(concept, state)`` pair, or a label per sample. With labels, a single
            output is class 1's score, and class 0 takes its opposite. A sample labelled -100 gets NaN.
        forward: ``forward(model, inputs)``, for a model that is called in another way.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> torch.equal(layer_gradients(model, "1", torch.ones(1, 4), target=1)[0], model[2].weight[1])
        True
    """
    is_list = isinstance(target, list) and not any(isinstance(item, str) for item in target)
    per_sample = is_list or getattr(target, "ndim", 0) > 0
    bound = BoundModel(model, layer, forward=forward, target=0 if per_sample else check_target(target))
    with bound.differentiate(bound.prepare(_batch(inputs)), list(bound.layers)) as (found, differentiator):
        scores = found.scores
        if per_sample:
            classes = scores.labelled(target, "Pass one `target` index.")
        else:
            classes = scores.at_index(scores.output.column)
        gradients = differentiator.of_columns(scores.per_class(), classes.clamp(min=0))
    gradients = [gradient.where(per_row(classes >= 0, gradient), torch.nan) for gradient in gradients]
    return _as_asked(dict(zip(bound.layers, gradients, strict=True)), layer)


def _batch(inputs: Inputs) -> Batch:
    return read_batch(inputs) if isinstance(inputs, Mapping) else Batch.of(inputs)


def _as_asked(found: dict[str, Tensor], layer: Layers) -> Tensor | dict[str, Tensor]:
    return next(iter(found.values())) if isinstance(layer, str | nn.Module) else found
