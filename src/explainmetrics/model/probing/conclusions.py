"""Deriving a model's facts from a traced forward pass."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Literal

from torch import nn

from explainmetrics.core.types import Axis
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.execution.outputs import Output
from explainmetrics.model.execution.recording import Recording
from explainmetrics.model.probing.input_roles import InputRole, find_roles
from explainmetrics.model.probing.model_facts import ModelFacts, Site, SiteKey
from explainmetrics.model.probing.sample_axes import SampleAxes, axes_of_length
from explainmetrics.model.probing.site_masks import MaskMatcher, without_bypassed_gates
from explainmetrics.model.trace.axes import (
    find_channels,
    find_image_channels,
    learned_positions,
    sequence_axes,
    sorting_steps,
)
from explainmetrics.model.trace.endings import find_ending
from explainmetrics.model.trace.graph import Node, Trace, ancestors, reachable
from explainmetrics.model.trace.linear_ending import ends_in_linear_layer
from explainmetrics.model.trace.links import earlier_axes, lineage


def read_facts(
    recording: Recording,
    output: Output | None,
    module: nn.Module,
    names: Sequence[str],
    size: int,
    sample_axes: Mapping[SiteKey, SampleAxes],
    seen_to_matter: Collection[int] = (),
) -> ModelFacts:
    """Return the facts that a traced pass proposes.

    ``sample_axes`` holds the batch dimensions that a backward pass has shown. For the other tensors, every dimension of
    length ``size`` is a candidate (for an input, only the first).
    """
    trace = recording.trace
    assert trace is not None
    outputs = [trace.node(x) for x in (tensors_in(recording.outputs) if output is None else [output.source])]
    inputs = recording.input_nodes
    uses = without_bypassed_gates(recording.masks, inputs, outputs)
    roles = find_roles(recording.inputs, inputs, names, outputs, list(uses.values()), module, size, seen_to_matter)
    token_inputs = {node for role, node in zip(roles, inputs, strict=True) if role.is_ids}
    reader = _SiteReader(trace, MaskMatcher(trace, uses, inputs, roles, size), inputs, token_inputs, size)
    sites: dict[SiteKey, Site] = {}
    for name, node in recording.taps.nodes.items():
        sites[name] = reader.layer(name, node, sample_axes.get(name))
    for role, node in zip(roles, inputs, strict=True):
        sites[role.position] = reader.input(role, node, sample_axes.get(role.position))
    if output is None:
        return ModelFacts(size, None, "logit", roles, sites)
    ending = find_ending(outputs[0], module, trace.values)
    ends_in_sigmoid = bool(ending.steps) and all("sigmoid" in step.name for step in ending.steps)
    features = [role.position for role in roles if role.role == "feature" and len(inputs[role.position].shape) > 1]
    columns = [axis for axis, length in enumerate(outputs[0].shape) if axis and length > 1]
    scored = [
        position
        for position in (features if len(columns) == 1 else ())
        if inputs[position].shape[1] == output.table.shape[1] and _axis_in(inputs[position], outputs[0], *columns) == 1
    ]
    facts = ModelFacts(size, output.table.shape[1], ending.scale, roles, sites, ends_in_sigmoid)
    is_linear = facts.width != 1 or ends_in_linear_layer(outputs[0], inputs)
    return replace(facts, ends_in_linear_layer=is_linear, scored_input=next(iter(scored), None))


class _SiteReader:
    """Reads each site's facts from one traced pass."""

    def __init__(
        self, trace: Trace, masks: MaskMatcher, inputs: Sequence[Node], token_inputs: set[Node], size: int
    ) -> None:
        self._masks, self._inputs, self._token_inputs, self._size = masks, inputs, token_inputs, size
        self._sequence_axes = sequence_axes(trace)

    def layer(self, name: str, node: Node, samples: SampleAxes | None) -> Site:
        samples = samples or axes_of_length(node.shape, self._size)
        channels = find_channels(node)
        if [channels] == samples.axes:
            channels = None
        averaged: Axis | Literal["unknown"] = None
        if len(node.shape) > 2:
            averaged = "unknown" if channels is None else channels
        return self._site(f"the output of layer {name!r}", node, samples, averaged, channels)

    def input(self, role: InputRole, node: Node, samples: SampleAxes | None) -> Site:
        samples = samples or axes_of_length(node.shape[:1], self._size)
        averaged = len(node.shape) - 1 if "inputs_embeds" in role.names else find_image_channels(node)
        channels = averaged if isinstance(averaged, int) else None
        if channels is None and len(node.shape) == 3:
            channels = find_channels(node)
        return self._site(role.what, node, samples, averaged, channels)

    def _site(
        self, what: str, node: Node, samples: SampleAxes, averaged: Axis | Literal["unknown"], channels: int | None
    ) -> Site:
        known_samples = samples.axes if len(samples.axes) == 1 else []
        positions = [axis for axis in range(len(node.shape)) if axis != channels and axis not in known_samples]
        learned = learned_positions(node, positions[0]) if len(positions) == 1 else []
        first, last = (len(list(takewhile(bool, flags))) for flags in (learned, learned[::-1]))
        masks, upstream = self._masks.sources_for(node, positions), ancestors(node)
        return Site(
            what,
            len(node.shape),
            samples.axes,
            is_sorted=any(step.inputs[1].shape == (self._size,) for step in sorting_steps(node)),
            runs_along_samples=bool(self._sequence_axes and lineage(node, known_samples) & self._sequence_axes),
            averaged=averaged,
            channels=channels,
            has_positions=bool(positions),
            masks=masks,
            doubt=None if masks else self._masks.unrecognised(node, positions),
            learned=(0, 0) if all(learned) else (first, last),
            is_tokens=not upstream.isdisjoint(self._token_inputs),
            from_inputs={
                number: [_axis_in(x, node, axis) for axis in positions]
                for number, x in enumerate(self._inputs)
                if positions and x in upstream
            },
            may_be_flipped=any(x.writer and x.writer.name.startswith("flip") for x in upstream if not x.is_weight),
            has_gradient=samples.has_gradient,
            has_dead_end=len(node.shape) == 3 and any(axis in samples.dead_ends for axis in positions),
        )


def _axis_in(source: Node, node: Node, axis: int) -> int | None:
    """Return the one dimension of ``source`` that ``axis`` of a later ``node`` comes from, or None."""
    axes = [other_axis for other, other_axis in reachable([(node, axis)], earlier_axes) if other is source]
    return axes[0] if len(axes) == 1 else None
