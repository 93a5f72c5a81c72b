"""A layer's activations and gradients in one call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, overload

import torch
from torch import Tensor, nn

from explainmetrics.core.labels import check_labels, one_class_each, read_labels
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.model.gradients import sample_gradients
from explainmetrics.model.inputs import Forward, call, fresh, read_batch, to_model
from explainmetrics.model.layers import Layer, Layers, find_layers
from explainmetrics.model.modes import is_sharded, owner, probing
from explainmetrics.model.outputs import Target, class_logits, find_target, logits
from explainmetrics.model.taps import Taps


@contextmanager
def tapped_pass(
    model: Callable[..., Any],
    layers: Mapping[str, nn.Module],
    inputs: Any,
    forward: Forward | None,
    *,
    grad: bool,
    keep: bool = True,
    stop_early: bool = False,
) -> Iterator[tuple[Any, Taps]]:
    """One forward pass, as its outputs and taps. Take gradients inside the block."""
    taps = Taps(owner(model), layers, grad=grad, keep=keep)
    with probing(model, grad=grad), taps.attached():
        yield taps.run(lambda: call(model, fresh(inputs), forward), stop_early=stop_early), taps


@overload
def layer_activations(model: nn.Module, layer: Layer, inputs: Any, *, forward: Forward | None = None) -> Tensor: ...
@overload
def layer_activations(
    model: nn.Module, layer: list[Any], inputs: Any, *, forward: Forward | None = None
) -> dict[str, Tensor]: ...
@uncompiled
def layer_activations(
    model: nn.Module, layer: Layers, inputs: Any, *, forward: Forward | None = None
) -> Tensor | dict[str, Tensor]:
    """The output of ``layer`` for one batch, in eval mode.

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
    with tapped_pass(model, find_layers(model, layer), _moved(inputs, model), forward, grad=False) as (_, taps):
        return _as_asked(taps.activations, layer)


@overload
def layer_gradients(
    model: nn.Module, layer: Layer, inputs: Any, target: Any = 0, *, forward: Forward | None = None
) -> Tensor: ...
@overload
def layer_gradients(
    model: nn.Module, layer: list[Any], inputs: Any, target: Any = 0, *, forward: Forward | None = None
) -> dict[str, Tensor]: ...
@uncompiled
def layer_gradients(
    model: nn.Module, layer: Layers, inputs: Any, target: Any = 0, *, forward: Forward | None = None
) -> Tensor | dict[str, Tensor]:
    """Each sample's gradient of its ``target`` output at ``layer``. Works in any grad mode.

    ``target`` is an index, a name, a ``(concept, state)`` pair, or a label per sample. With labels,
    a single output is class 1's logit, and class 0 takes its opposite. The other arguments are
    those of :func:`layer_activations`.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> torch.equal(layer_gradients(model, "1", torch.ones(1, 4), target=1)[0], model[2].weight[1])
        True
    """
    layers = find_layers(model, layer)
    with tapped_pass(model, layers, _moved(inputs, model), forward, grad=True, keep=False) as (outputs, taps):
        table, columns = _columns(outputs, target, len(next(iter(taps.zeros.values()))))
        return _as_asked(sample_gradients(table, columns, taps.zeros, sharded=is_sharded(model)), layer)


def _moved(inputs: Any, model: nn.Module) -> Any:
    return to_model(read_batch(inputs).inputs if isinstance(inputs, Mapping) else inputs, model)


def _as_asked(found: dict[str, Tensor], layer: Layers) -> Tensor | dict[str, Tensor]:
    return next(iter(found.values())) if isinstance(layer, str | nn.Module) else found


def _columns(outputs: Any, target: Target | list[int], size: int) -> tuple[Tensor, Tensor]:
    per_sample = isinstance(target, list) and not any(isinstance(item, str) for item in target)
    if not per_sample and not getattr(target, "ndim", 0):
        table, column, _ = find_target(outputs, target, size)  # type: ignore[arg-type]
        return table, torch.full((len(table),), column)
    table = class_logits(logits(outputs, size))
    labels = read_labels(target, len(table))
    check_labels(labels, table.shape[1])
    # A sample without a class keeps its row, with a gradient that no metric counts.
    columns = one_class_each(labels, "Pass one `target` index.").to(table.device)
    return table.where(columns[:, None] >= 0, torch.nan), columns.clamp(min=0)
