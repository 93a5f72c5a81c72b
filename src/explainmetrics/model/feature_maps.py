"""Finding the layers that the whole signal passes through while it still has positions."""

from collections import Counter
from graphlib import TopologicalSorter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import earlier_nodes, without_underflow
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.execution.recording import Hooks, watching_outputs
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.sample_axes import keep_slopes, mixing_weights
from explainmetrics.model.trace.axes import find_channels, learned_positions
from explainmetrics.model.trace.graph import Node, Trace, ancestors, reachable


class FeatureMap(NamedTuple):
    """A layer's name, and the shape of one sample's output there, with and without its channels."""

    name: str
    shape: tuple[int, ...]
    positions: tuple[int, ...]


class _Output(NamedTuple):
    module: nn.Module
    node: Node
    edge: GradientEdge  # it outlives an in-place operation on the tensor
    is_start: bool


def find_feature_maps(model: BoundModel, batch: Batch, role: InputRole) -> list[FeatureMap]:
    """Those on the way from an input to the output whose positions have gradients, the last one first."""
    facts = model.facts(batch)
    starts_late = not role.is_ids and not (
        role.is_float and facts.depth == "inputs" and facts.sites[role.position].has_gradient
    )
    watcher = _Watcher(Trace(model.module), starts_late)
    rows, depth = batch.resized(facts.size, batch.size) if batch.size else batch, facts.depth
    with (
        PASS_LOCK,
        watching_outputs(model.module, watcher.see),
        model.probe(batch).recorded(
            rows.inputs, Hooks(trace=watcher.trace), "layers" if depth == "nowhere" else depth
        ) as recording,
    ):
        output, origin = find_output(recording.outputs, size=rows.size), recording.input_nodes[role.position]
        table = output.table
        starts = (x for x in watcher.outputs if x.is_start or isinstance(x.module, nn.Embedding))
        entries = {x.edge.node for x in starts if origin in ancestors(x.node)}
        if role.is_float and not starts_late:
            entries = {get_gradient_edge(recording.inputs[role.position]).node}
        if table.grad_fn is None or entries.isdisjoint(reachable([table.grad_fn], earlier_nodes)):
            return []
        narrows = _on_every_path(table.grad_fn, entries)
        chosen = [x for x in watcher.outputs if x.edge.node in narrows and watcher.calls[x.module] == 1]
        seed = mixing_weights(table).expand_as(table)
        keep_slopes(watcher.trace, output, model.module)
        edges = [x.edge for x in chosen]
        gradients = without_underflow(table, edges, seed, facts.coarsest if facts.repeats_backward else torch.float32)
    names = {part: name for name, part in model.module.named_modules()}
    found = [
        _read(names[x.module], x.node, gradient, len(table)) for x, gradient in zip(chosen, gradients, strict=True)
    ]
    return [x for x in reversed(found) if x is not None]


class _Watcher:
    """Notes the outputs that may have positions. ``starts_late`` starts a graph at any that has none yet."""

    def __init__(self, trace: Trace, starts_late: bool) -> None:
        self.trace, self._starts_late = trace, starts_late
        self.outputs: list[_Output] = []
        self.calls: Counter[nn.Module] = Counter()

    def see(self, part: nn.Module, returned: list[Tensor]) -> Tensor | None:
        self.calls[part] += 1
        output = returned[0]
        if is_start := self._starts_late and torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_().clone()
        with self.trace.paused():
            node = self.trace.node(output)
            # A module that returns more may have used this already, as a backbone has for its pooled output.
            is_passed_on = len(returned) > 1 and any(x.node is node for x in self.outputs)
            if output.ndim > 2 and output.requires_grad and not is_passed_on:
                self.outputs.append(_Output(part, node, get_gradient_edge(output), is_start))
        return output if is_start else None


def _on_every_path(last: torch.autograd.graph.Node, entries: set[torch.autograd.graph.Node]) -> set[object]:
    """The nodes of autograd's graph that no path from ``last`` back to the ``entries`` goes round."""
    nodes = list(reachable([last], earlier_nodes))
    order = list(TopologicalSorter({node: earlier_nodes(node) for node in nodes}).static_order())
    # A node is on every path if as many paths go through it as there are.
    to_entries, from_last = Counter[object](), Counter[object]({last: 1})
    for node in order:
        to_entries[node] = 1 if node in entries else sum(to_entries[other] for other in earlier_nodes(node))
    for node in reversed(order):
        for other in earlier_nodes(node):
            from_last[other] += from_last[node]
    return {node for node in nodes if from_last[node] * to_entries[node] == to_entries[last]}


def _read(name: str, node: Node, gradient: Tensor | None, size: int) -> FeatureMap | None:
    """None where only a class token or a last step is read, as in a transformer's last block."""
    channels = find_channels(node)
    samples = next((axis for axis in (0, 1) if node.shape[axis] == size and axis != channels), None)
    if gradient is None or channels is None or samples is None:
        return None
    axes = [axis for axis in range(len(node.shape)) if axis not in (samples, channels)]
    live = (gradient != 0).movedim((samples, channels), (0, -1)).any(-1).flatten(1).cpu()
    if len(axes) == 1:
        live = live[:, ~torch.tensor(learned_positions(node, axes[0]), device="cpu")]
    if live.shape[1] < 2 or live.sum(1).max() < min(3, live.shape[1]):
        return None
    shape = tuple(length for axis, length in enumerate(node.shape) if axis != samples)
    return FeatureMap(name, shape, tuple(node.shape[axis] for axis in axes))
