"""Public functions that return a layer's activations or gradients."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Literal, overload

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from explainmetrics.concepts.sinks import SinkSearch, read_sinks, sinks_at
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.rows import per_row
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Inputs, Labels, Layer, Layers, MaskFn, Target, UnpackFn
from explainmetrics.data.batch import Batch, read_batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.loading.batching import mark_loader_text_columns
from explainmetrics.data.loading.loaders import private_copy
from explainmetrics.data.loading.order import keeping_order
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.model.bound import bind_model
from explainmetrics.model.execution.outputs import check_target
from explainmetrics.model.pooling import Pool, Pooling
from explainmetrics.model.task import TaskHints, TaskOption

LayerList = list[str] | list[nn.Module] | list[Layer]


@overload
def layer_activations(
    model: nn.Module,
    layer: Layer,
    inputs: Inputs | DataLoader[object],
    *,
    forward: Forward | None = None,
    pool: Pool = None,
    sinks: Literal["auto"] | Sequence[int] = "auto",
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
) -> Tensor: ...
@overload
def layer_activations(
    model: nn.Module,
    layer: LayerList,
    inputs: Inputs | DataLoader[object],
    *,
    forward: Forward | None = None,
    pool: Pool = None,
    sinks: Literal["auto"] | Sequence[int] = "auto",
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
) -> dict[str, Tensor]: ...
@uncompiled
def layer_activations(
    model: nn.Module,
    layer: Layers,
    inputs: Inputs | DataLoader[object],
    *,
    forward: Forward | None = None,
    pool: Pool = None,
    sinks: Literal["auto"] | Sequence[int] = "auto",
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
) -> Tensor | dict[str, Tensor]:
    """Return the output of ``layer`` in eval mode, as ``(N, ...)`` with the batch dimension first.

    Raises for a layer whose rows are not samples but, for example, windows or graph nodes.

    Args:
        model: Any torch module. Its modes, hooks and gradients are left as they were.
        layer: A name or a module. A list of them gives a dict, by name. Where a layer returns a tuple
            or a mapping, its first float tensor is taken.
        inputs: A tensor, a tuple or dict of the model's arguments, or a ``DataLoader``, whose order is kept.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        pool: ``"mean"``, ``"first"`` or ``"last"`` give ``(N, channels)``, over the non-padding positions.
        sinks: The positions that ``"mean"`` leaves out. ``"auto"`` finds positions whose norm is many times the
            others' in nearly all of the first inputs, such as a decoder's first token.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for a loader's batches of another structure.
        mask: ``mask(inputs)`` is true at the non-padding positions. The default is the model's own padding mask.
        channel_dim: The dimension that ``pool`` keeps, if it cannot be inferred from the model.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> layer_activations(model, "1", torch.ones(5, 4)).shape
        torch.Size([5, 8])
    """
    bound, pooling = bind_model(model, layer, forward=forward), Pooling(pool, channel_dim, ignore_special_tokens=False)
    pieces: dict[str, list[Tensor]] = {name: [] for name in bound.layers}
    # Iterating a DataLoader advances the RNG, so restore it. Otherwise leave it: lazy modules draw their weights here.
    with (
        OwnGenerators(inputs).kept(),
        keeping_order([inputs]),
        keep_random_state(None) if isinstance(inputs, DataLoader) else nullcontext(),
    ):
        if isinstance(inputs, DataLoader):
            loaded = (x for x in private_copy(inputs) if x is not None)
            batches = (read_batch(mark_loader_text_columns(inputs, x), unpack, mask) for x in loaded)
        else:
            batches = (read_batch(x, None, mask) for x in [inputs if isinstance(inputs, Mapping) else (inputs,)])
        prepared, first_batches = map(bound.prepare, batches), []
        given_sinks, search = read_sinks(sinks, pool), SinkSearch(channel_dim)
        for batch in prepared if given_sinks is None else ():
            first_batches.append(batch)
            if search.see(bound, batch):
                break
        poolings = {
            x: replace(pooling, sinks=sinks_at(x, [search]) if given_sinks is None else given_sinks) for x in pieces
        }
        for batch in chain(first_batches, prepared):
            forward_pass = bound.activations(batch, masks=pool is not None, stop_early=False)
            for name, values in pieces.items():
                layout = None if pool is None else forward_pass.layouts([name])[0]
                values.append(
                    poolings[name].activations(forward_pass.values(name), layout)
                    if layout
                    else forward_pass.values(name)
                )
    return _unwrap_single_layer({name: _concatenate_batches(name, values) for name, values in pieces.items()}, layer)


@overload
def layer_gradients(
    model: nn.Module,
    layer: Layer,
    inputs: Inputs,
    target: Target | Labels = 0,
    *,
    task: TaskOption = "auto",
    forward: Forward | None = None,
) -> Tensor: ...
@overload
def layer_gradients(
    model: nn.Module,
    layer: LayerList,
    inputs: Inputs,
    target: Target | Labels = 0,
    *,
    task: TaskOption = "auto",
    forward: Forward | None = None,
) -> dict[str, Tensor]: ...
@uncompiled
def layer_gradients(
    model: nn.Module,
    layer: Layers,
    inputs: Inputs,
    target: Target | Labels = 0,
    *,
    task: TaskOption = "auto",
    forward: Forward | None = None,
) -> Tensor | dict[str, Tensor]:
    """Return each sample's gradient of its ``target`` output with respect to the output of ``layer``.

    The result has the shape of the layer's output, with the batch dimension first. Works in any grad mode.

    Args:
        model: Any torch module. Its modes, hooks and gradients are left as they were.
        layer: A name or a module. A list of them gives a dict, by name.
        inputs: A tensor, or a tuple or dict of the model's arguments.
        target: An index, a name, a ``(concept, state)`` pair, or a label per sample. With labels, a single
            output is class 1's score, and class 0 takes its negative. A sample labelled -100 gets NaN.
        task: ``"binary"`` or ``"regression"``, for a single output whose labels do not show which it is.
        forward: ``forward(model, inputs)``, for a model that is called in another way.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> torch.equal(layer_gradients(model, "1", torch.ones(1, 4), target=1)[0], model[2].weight[1])
        True
    """
    is_list = isinstance(target, list) and not any(isinstance(item, str) for item in target)
    per_sample = is_list or getattr(target, "ndim", 0) > 0
    bound = bind_model(
        model, layer, forward=forward, hints=TaskHints(task), output=0 if per_sample else check_target(target)
    )
    batch = bound.prepare(_batch(inputs))
    if per_sample:
        batch = replace(batch, labels=as_tensor(target, "target"), target="given")
        bound.note_labels(batch)
    with bound.differentiate(bound.hold(batch), list(bound.layers)) as (forward_pass, differentiator):
        scores = forward_pass.scores
        if per_sample:
            bound.task(forward_pass.facts, batch).require_task_if_single_output(batch)
            classes = bound.task(forward_pass.facts, batch).classes(scores, batch)
        else:
            classes = scores.at_index(scores.output.column)
        gradients = differentiator.of_columns(scores.per_class(), classes.clamp(min=0))
    gradients = [gradient.where(per_row(classes >= 0, gradient), torch.nan) for gradient in gradients]
    return _unwrap_single_layer(dict(zip(bound.layers, gradients, strict=True)), layer)


def _concatenate_batches(name: str, batches: list[Tensor]) -> Tensor:
    shapes = {tuple(batch.shape[1:]) for batch in batches}
    if len(shapes) != 1:
        raise ValueError(
            f"The loader's batches give layer {name!r} the shapes {sorted(shapes)}, and they must all be equal. "
            'Use inputs of one size, or `pool="mean"`.'
        )
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def _batch(inputs: Inputs) -> Batch:
    return read_batch(inputs) if isinstance(inputs, Mapping) else Batch.of(inputs)


def _unwrap_single_layer(by_layer: dict[str, Tensor], layer: Layers) -> Tensor | dict[str, Tensor]:
    """Return a single tensor if ``layer`` is one layer, and the dict by name if it is a list."""
    return next(iter(by_layer.values())) if isinstance(layer, str | nn.Module) else by_layer
