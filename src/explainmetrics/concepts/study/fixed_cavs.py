"""Detecting trainable weights up to a layer, which make its fixed CAVs meaningless as they train."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layers import find_layers
from explainmetrics.model.training import few_rows, weights_behind

FIXED_CAVS_WARNING = (
    "Weights up to layer {!r} require gradients. Once they train, fixed `cavs` stop matching the activations, and "
    "their scores mean nothing. Freeze those weights, or pass `concepts` and `negatives`, which are refitted at every "
    "run."
)


def trainable_layers_by_structure(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Return the layers with trainable weights in them, or before them in an ``nn.Sequential``.

    It runs no forward pass.
    """
    layers = find_layers(model, names)
    return [name for name, layer in layers.items() if any(x.requires_grad for x in _weights_up_to(layer, model))]


def _weights_up_to(layer: nn.Module, module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the parameters of ``layer``, and of the modules that precede it in any enclosing ``nn.Sequential``."""
    if module is layer:
        yield from layer.parameters()
    children = list(module.children())
    index = next((n for n, child in enumerate(children) if any(x is layer for x in child.modules())), None)
    if index is not None:
        runs_in_order = type(module).forward is nn.Sequential.forward
        yield from (x for child in children[: index * runs_in_order] for x in child.parameters())
        yield from _weights_up_to(layer, children[index])


def trainable_layers_by_forward(model: BoundModel, batch: Batch) -> list[str]:
    """Return the layers whose output depends on a trainable weight, from one forward pass over a few samples."""
    rows, trained = few_rows(batch, model.facts(batch)), list[str]()

    def hook(name: str, module: nn.Module, args: object, output: object) -> None:
        if weights_behind(tensors_in(output)):
            trained.append(name)

    with model.measuring(grad=True, trains=True), ExitStack() as hooks:
        for name, layer in model.layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        model.scores(rows.inputs, "logit")
    return trained
