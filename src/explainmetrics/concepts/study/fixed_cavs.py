"""Telling the user that fixed CAVs lose their meaning, since the weights up to their layer train."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layers import find_layers
from explainmetrics.model.training import few_rows, weights_behind

MOVING = (
    "Weights up to layer {!r} require gradients. Once they train, fixed `cavs` point along nothing, and their scores "
    "mean nothing. Freeze those weights, or pass `concepts` and `negatives`, which are refitted at every run."
)


def layers_known_to_train(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Return the layers with weights that train in them, or before them in an ``nn.Sequential``. It makes no pass."""
    layers = find_layers(model, names)
    return [name for name, layer in layers.items() if any(x.requires_grad for x in _weights_up_to(layer, model))]


def _weights_up_to(layer: nn.Module, module: nn.Module) -> Iterator[nn.Parameter]:
    if module is layer:
        yield from layer.parameters()
    children = list(module.children())
    place = next((n for n, child in enumerate(children) if any(x is layer for x in child.modules())), None)
    if place is not None:
        runs_in_order = type(module).forward is nn.Sequential.forward
        yield from (x for child in children[: place * runs_in_order] for x in child.parameters())
        yield from _weights_up_to(layer, children[place])


def layers_seen_to_train(model: BoundModel, batch: Batch) -> list[str]:
    """Return the layers whose output has a gradient in some weight, in one pass over a few rows."""
    rows, found = few_rows(batch, model.facts(batch)), list[str]()

    def see(name: str, module: nn.Module, args: object, output: object) -> None:
        if weights_behind(tensors_in(output)):
            found.append(name)

    with model.measuring(grad=True, trains=True), ExitStack() as hooks:
        for name, layer in model.layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(see, name)))
        model.scores(rows.inputs, "logit")
    return found
