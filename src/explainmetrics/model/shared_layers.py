"""Hooking one call of a layer that runs once for each of several inputs, as in a Siamese network."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.execution.recording import Hooks, watching_outputs
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.trace.graph import Node, Trace, ancestors


class _OneCall(nn.Module):
    """Stands for a layer, and runs its forward hooks at only one of the calls in each pass."""

    def __init__(self, layer: nn.Module, index: int, calls: int) -> None:
        super().__init__()
        self.layer, self._index, self._calls = layer, index, calls

    def register_forward_hook(self, hook: Callable[..., Any], **kwargs: bool) -> RemovableHandle:
        numbers = count()
        return self.layer.register_forward_hook(
            lambda *args: hook(*args) if next(numbers) % self._calls == self._index else None, **kwargs
        )


def at_layer_for(model: BoundModel, batch: Batch, role: InputRole, name: str) -> BoundModel:
    """Return the model hooked at a layer. If that runs several times, only its call on this input is hooked."""
    model, at_inputs = model.at_layer(name), model.at_layer(None)
    if sum(x.role == "feature" for x in at_inputs.facts(batch).roles) < 2:
        return model
    (layer,) = model.layers.values()
    find = partial(_calls_on_input, at_inputs, batch, role, layer)
    calls = at_inputs.once(batch, ("calls", name, role.position), find, on_all_ranks=True) or []
    if len(calls) < 2 or sum(calls) != 1:
        return model
    index = calls.index(True)
    return replace(model, layers={f"{name}, call {index + 1}": _OneCall(layer, index, len(calls))})


def _calls_on_input(model: BoundModel, batch: Batch, role: InputRole, layer: nn.Module) -> list[bool]:
    """Return for each call of the layer whether its output depends on the input."""
    facts, trace, outputs = model.facts(batch), Trace(model.module), list[Node]()

    def see(part: nn.Module, returned: list[Tensor]) -> None:
        if part is layer:
            outputs.append(trace.node(returned[0]))

    rows = batch.resized(facts.size, batch.size) if batch.size and facts.batching != "whole" else batch
    with (
        PASS_LOCK,
        watching_outputs(model.module, see),
        model.probe(batch).recorded(rows.inputs, Hooks(trace=trace), facts.depth) as recording,
    ):
        return [recording.input_nodes[role.position] in ancestors(node) for node in outputs]
