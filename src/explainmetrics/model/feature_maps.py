"""Finding feature maps: layer outputs that have spatial or sequence positions, and that no skip connection bypasses."""

from collections import Counter
from graphlib import TopologicalSorter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import earlier_nodes, scaled_backward
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.execution.recording import Hooks, watching_outputs
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.sample_axes import avoid_saturation, mixing_weights
from explainmetrics.model.trace.axes import find_channels, learned_positions
from explainmetrics.model.trace.graph import Node, Trace, ancestors, reachable


class FeatureMap(NamedTuple):
    """A layer's name, and the shape of one sample's output there, with and without its channels."""

    name: str
    shape: tuple[int, ...]
    positions: tuple[int, ...]


class _Output(NamedTuple):
    """A submodule's output. ``is_start`` is true if we made it require gradients, so the graph starts there."""

    module: nn.Module
    node: Node
    edge: GradientEdge  # stays valid after an in-place operation on the tensor
    is_start: bool


def find_feature_maps(model: BoundModel, batch: Batch, role: InputRole) -> list[FeatureMap]:
    """Return the feature maps between an input and the output whose positions get gradients, the last one first."""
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
        bottlenecks = _on_every_path(table.grad_fn, entries)
        # Of a shared module's calls, only those on this input count. The trace may not show where a sole call is.
        totals = Counter(module for module, _ in watcher.calls)
        calls = Counter(module for module, node in watcher.calls if totals[module] == 1 or origin in ancestors(node))
        chosen = [x for x in watcher.outputs if x.edge.node in bottlenecks and calls[x.module] == 1]
        seed = mixing_weights(table).expand_as(table)
        avoid_saturation(watcher.trace, output, model.module)
        edges = [x.edge for x in chosen]
        gradients = scaled_backward(table, edges, seed, facts.coarsest if facts.repeats_backward else torch.float32)
    names = {module: name for name, module in model.module.named_modules()}
    feature_maps = [
        _read(names[x.module], x.node, gradient, len(table)) for x, gradient in zip(chosen, gradients, strict=True)
    ]
    return [x for x in reversed(feature_maps) if x is not None]


class _Watcher:
    """Records the submodule outputs that may have positions.

    With ``starts_late``, the input has no gradient, so outputs without an autograd graph are made to require gradients.
    """

    def __init__(self, trace: Trace, starts_late: bool) -> None:
        self.trace, self._starts_late = trace, starts_late
        self.outputs: list[_Output] = []
        self.calls: list[tuple[nn.Module, Node]] = []

    def see(self, part: nn.Module, returned: list[Tensor]) -> Tensor | None:
        """Record a submodule's first output. Return a replacement for it if the graph must start there."""
        output = returned[0]
        if is_start := self._starts_late and torch.is_grad_enabled() and not output.requires_grad:
            output = output.detach().requires_grad_().clone()
        with self.trace.paused():
            node = self.trace.node(output)
            self.calls.append((part, node))
            # A module with several outputs may have used this one already, as a backbone does for its pooled output.
            is_passed_on = len(returned) > 1 and any(x.node is node for x in self.outputs)
            if output.ndim > 2 and output.requires_grad and not is_passed_on:
                self.outputs.append(_Output(part, node, get_gradient_edge(output), is_start))
        return output if is_start else None


def _on_every_path(last: torch.autograd.graph.Node, entries: set[torch.autograd.graph.Node]) -> set[object]:
    """Return the autograd nodes that lie on every path from ``last`` back to the ``entries``."""
    nodes = list(reachable([last], earlier_nodes))
    order = list(TopologicalSorter({node: earlier_nodes(node) for node in nodes}).static_order())
    # A node is on every path if the number of paths through it equals the total number of paths.
    to_entries, from_last = Counter[object](), Counter[object]({last: 1})
    for node in order:
        to_entries[node] = 1 if node in entries else sum(to_entries[other] for other in earlier_nodes(node))
    for node in reversed(order):
        for other in earlier_nodes(node):
            from_last[other] += from_last[node]
    return {node for node in nodes if from_last[node] * to_entries[node] == to_entries[last]}


def _read(name: str, node: Node, gradient: Tensor | None, size: int) -> FeatureMap | None:
    """Return an output as a feature map, or None if its dimensions are unclear or few positions get a gradient.

    The latter happens where the model reads only a class token or a last step, as after a transformer's last block.
    """
    channels = find_channels(node)
    batch_dim = next((axis for axis in (0, 1) if node.shape[axis] == size and axis != channels), None)
    if gradient is None or channels is None or batch_dim is None:
        return None
    axes = [axis for axis in range(len(node.shape)) if axis not in (batch_dim, channels)]
    has_gradient = (gradient != 0).movedim((batch_dim, channels), (0, -1)).any(-1).flatten(1).cpu()
    if len(axes) == 1:
        has_gradient = has_gradient[:, ~torch.tensor(learned_positions(node, axes[0]), device="cpu")]
    if has_gradient.shape[1] < 2 or has_gradient.sum(1).max() < min(3, has_gradient.shape[1]):
        return None
    shape = tuple(length for axis, length in enumerate(node.shape) if axis != batch_dim)
    return FeatureMap(name, shape, tuple(node.shape[axis] for axis in axes))
