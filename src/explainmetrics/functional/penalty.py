"""A loss that trains a model not to rely on some concepts."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Flags, Forward, Inputs, Labels, Layer, Model
from explainmetrics.functional.tcav import CAVsLike, check_features, read_cavs, rescale
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.layers import is_same_layer
from explainmetrics.model.pooling import Pool, Pooling, pooled_layouts
from explainmetrics.model.task import TaskHints, TaskOption
from explainmetrics.model.training import check_trains, run_for_loss


@uncompiled
def concept_penalty(
    model: Model,
    layer: Layer,
    cavs: CAVsLike | Mapping[str, CAVsLike],
    inputs: Inputs,
    labels: Labels | None = None,
    *,
    pool: Pool | Literal["auto"] = "auto",
    channel_dim: int | Literal["auto"] = "auto",
    ignore_special_tokens: bool = False,
    mask: Flags | None = None,
    task: TaskOption = "auto",
    forward: Forward | None = None,
) -> Tensor:
    """Compute a loss that penalises the model's sensitivity to concepts (RR-ClArC; Dreyer et al., 2024).

    It is the mean squared derivative of each sample's class output along each normalised concept activation vector
    (CAV). Add it to a training step's loss. It runs its own forward pass, in eval mode, and leaves the model unchanged.
    A CAV is valid only while the layers up to ``layer`` do not change, so freeze them.

    Args:
        model: A module, which may be wrapped in DDP.
        layer: The layer that the CAVs belong to.
        cavs: A :class:`~explainmetrics.CAVs`, a report's ``cavs``, or a tensor ``(n_concepts, ...)``.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        labels: Each sample's class. The default is the predicted class. A sample labelled -100 is ignored.
        pool: How activations were pooled to fit the CAVs. The default is the pooling stored with the CAVs, or no
            pooling for a plain tensor.
        channel_dim: The dimension that ``pool`` keeps, if it cannot be inferred from the model.
        ignore_special_tokens: Exclude special tokens from pooling. Set it as it was set when the CAVs were fitted.
        mask: True at the layer's real positions. The default is the padding mask that the model uses.
        task: What the outputs mean, if that cannot be inferred from the labels.
        forward: ``forward(model, inputs)``, for a model that is called in another way.

    Returns:
        A differentiable scalar tensor: the mean over the concepts and the samples that are not ignored.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
        >>> penalty = concept_penalty(model, "0", torch.tensor([[5.0, 0.0]]), torch.ones(4, 3), [1, 1, 1, 1])
        >>> torch.allclose(penalty, model[1].weight[1, 0] ** 2), penalty.requires_grad
        (True, True)
    """

    def penalty(bound: BoundModel) -> Tensor:
        (name,) = bound.layers
        layer_cavs = _cavs_at_layer(cavs, bound, name)
        pooling = Pooling(
            getattr(layer_cavs, "pool", None) if pool == "auto" else pool,
            channel_dim,
            ignore_special_tokens,
            getattr(layer_cavs, "sinks", None) or (),
        )
        batch = bound.hold(bound.prepare_batch(inputs, labels, mask))
        check_trains(bound, batch, [name], with_values=False)
        with bound.differentiate(batch, [name]) as (forward_pass, differentiator):
            classes = bound.classes(forward_pass)
            (gradients,) = differentiator.of_columns(forward_pass.scores.per_class(), classes.clamp(min=0))
        layout = pooled_layouts(forward_pass, [name], pooling.pool).get(name)
        with torch.autocast(gradients.device.type, enabled=False):
            pooled, vectors = pooling.gradients(gradients, layout, forward_pass.facts.coarsest), read_cavs(layer_cavs)
            check_features(pooled, vectors, f"The gradients at layer {name!r}")
            directions = normalize(rescale(vectors.flatten(1))).to(pooled)
            squares, counted = (pooled.flatten(1) @ directions.T).square().mean(1), (classes >= 0).to(pooled.device)
            return squares.where(counted, 0).sum() / counted.sum().clamp(min=1)

    return run_for_loss(penalty, bind_model(model, layer, forward=forward, hints=TaskHints(task)))


def _cavs_at_layer(cavs: CAVsLike | Mapping[str, CAVsLike], model: BoundModel, layer: str) -> CAVsLike:
    """Return the CAVs fitted at ``layer``, or raise. Another layer's CAVs are meaningless even if their shape fits."""
    by_layer = cavs if isinstance(cavs, Mapping) else {getattr(cavs, "layer", None) or layer: cavs}
    for name, layer_cavs in by_layer.items():
        if name == layer or is_same_layer(model.module, layer, name):
            return layer_cavs
    raise ValueError(f"These `cavs` were fitted at {list(by_layer)}, not at layer {layer!r}. Use their own layer.")
