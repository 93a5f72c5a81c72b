"""The facts about a model that one traced pass shows, and that hold for every later batch of the same structure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from torch import nn

from explainmetrics.core.nested import tensors_in
from explainmetrics.core.types import Axis
from explainmetrics.model.axes import find_channels, find_image_channels, learned_positions, sequence_axes
from explainmetrics.model.endings import Scale, find_ending
from explainmetrics.model.features import InputRole, find_roles
from explainmetrics.model.links import lineage
from explainmetrics.model.outputs import Output
from explainmetrics.model.padding import MaskKey, MaskUse, Trust
from explainmetrics.model.recording import Recording
from explainmetrics.model.samples import SampleAxes, axes_of_length
from explainmetrics.model.trace import Node, Trace, ancestors

# A layer's name, or an input tensor's position.
SiteKey = str | int


class MaskSource(NamedTuple):
    """Where to find a mask in each pass."""

    key: MaskKey
    trust: Trust
    sample_axis: int


@dataclass
class Site:
    """A tensor that attributions or CAVs refer to: a layer's output, or an input. Axes count as the model has them.

    Attributes:
        sample_axes: The axes that can hold the samples. Each later batch narrows them down.
        interacts: Whether a sample's output was seen to depend on other samples' slices.
        runs_along_samples: Whether an attention or recurrent layer takes the samples for a sequence.
        masks: The masks that mark its positions, most trusted first.
        learned: How many positions at the start and at the end are class tokens and the like.
        is_tokens: Whether it is, or comes from, token ids.
    """

    what: str
    ndim: int
    sample_axes: list[int]
    interacts: bool
    runs_along_samples: bool
    averaged: Axis | Literal["unknown"]
    channels: int | None
    has_positions: bool
    masks: list[MaskSource]
    learned: tuple[int, int]
    is_tokens: bool

    def sample_axis(self, shape: Sequence[int], size: int) -> int:
        axes = [axis for axis in self.sample_axes if len(shape) == self.ndim and shape[axis] == size]
        if not axes or (len(axes) > 1 and size > 1):
            raise ValueError(
                f"There are {size} samples, but {self.what} has shape {tuple(shape)}, without an axis that gives "
                "one row per sample. Its rows may be folded views, windows or nodes. Choose a `layer` at which each "
                "sample has a row of its own, such as the block around this one."
            )
        if self.runs_along_samples:
            raise ValueError(
                f"A recurrent or attention layer runs along the samples of {self.what}, so they interact. Build it "
                "with `batch_first=True`, or give the samples first and transpose them in `forward=`."
            )
        self.sample_axes = axes
        return axes[0]


@dataclass
class Evidence:
    """What a model was seen to do with one kind of batch.

    Attributes:
        width: The number of outputs, or None if the model returns no table of scores.
        has_seen_gradients: Whether the samples' axes were checked by a backward pass.
        interacts: Whether that pass showed samples to interact anywhere.
        batching: Whether the model takes any number of a batch's rows, only ``size`` of them, or only whole batches.
    """

    size: int
    width: int | None
    scale: Scale
    roles: list[InputRole]
    sites: dict[SiteKey, Site]
    has_seen_gradients: bool = False
    interacts: bool = False
    batching: Literal["any", "fixed", "whole"] = "any"

    def check_independent(self) -> None:
        if self.interacts:
            raise ValueError(
                "A sample's output depends on other rows of its batch, so it has no gradient of its own. Look for "
                "BatchNorm without `track_running_stats=True`, a statistic or attention over the batch, a sequence "
                "layer without `batch_first=True`, or a layer between the sorting and unsorting of the rows."
            )

    def mask_sources(self, keys: Sequence[SiteKey]) -> list[MaskSource]:
        return [source for key in keys for source in self.sites[key].masks]

    def has_masks(self, uses: Mapping[MaskKey, MaskUse], shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether a pass has come far enough to show the most trusted mask of each layer, at that layer's length."""
        for name, shape in shapes.items():
            for source in self.sites[name].masks[:1]:
                if source.key not in uses or not any(set(m.shape) <= set(shape) for m in uses[source.key].read()):
                    return False
        return True


def read_evidence(
    recording: Recording,
    output: Output | None,
    module: nn.Module,
    names: Sequence[str],
    size: int,
    sample_axes: Mapping[SiteKey, SampleAxes],
) -> Evidence:
    """``sample_axes`` has what a backward pass showed. The other tensors go by which axes have ``size`` rows."""
    trace = recording.trace
    assert trace is not None
    outputs = [trace.node(x) for x in (tensors_in(recording.outputs) if output is None else [output.source])]
    inputs = recording.input_nodes
    roles = find_roles(recording.inputs, inputs, names, outputs, list(recording.masks.values()), module, size)
    reader = _SiteReader(trace, recording, roles, size)
    sites: dict[SiteKey, Site] = {}
    for name, node in recording.taps.nodes.items():
        sites[name] = reader.layer(name, node, sample_axes.get(name))
    for role, node in zip(roles, inputs, strict=True):
        sites[role.position] = reader.input(role, node, sample_axes.get(role.position))
    if output is None:
        return Evidence(size, None, "logit", roles, sites)
    return Evidence(size, output.table.shape[1], find_ending(outputs[0], module).scale, roles, sites)


class _SiteReader:
    """Reads each site's facts from one traced pass."""

    def __init__(self, trace: Trace, recording: Recording, roles: Sequence[InputRole], size: int) -> None:
        self._trace, self._size, self._inputs = trace, size, recording.input_nodes
        self._ids = {step.inputs[0] for step in trace.steps if step.name == "embedding"}
        self._token_inputs = {node for role, node in zip(roles, self._inputs, strict=True) if role.is_ids}
        # One float tensor gives a model nothing to make a mask of, so an argument that was None will stay so.
        may_get_mask = len(self._inputs) != 1 or self._inputs[0].is_discrete
        is_given_mask = any(role.role == "structure" for role in roles)
        self._masks: list[tuple[MaskSource, MaskUse]] = []
        for key, use in recording.masks.items():
            may_appear = is_given_mask if key.is_operation else may_get_mask
            axis = self._mask_sample_axis(use)
            if axis is not None and (may_appear or use.trust is not Trust.ABSENT):
                self._masks.append((MaskSource(key, use.trust, axis), use))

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
        return Site(
            what,
            len(node.shape),
            samples.axes,
            samples.interact,
            runs_along_samples=not lineage(node, known_samples).isdisjoint(sequence_axes(self._trace)),
            averaged=averaged,
            channels=channels,
            has_positions=bool(positions),
            masks=self._masks_of(node, positions),
            learned=(0, 0) if all(learned) else (first, last),
            is_tokens=not ancestors(node).isdisjoint(self._token_inputs),
        )

    def _masks_of(self, node: Node, positions: list[int]) -> list[MaskSource]:
        """The masks of the sequence that this tensor's positions run along, and not another tower's or stack's."""
        related = {other for other, _ in lineage(node, positions)}
        found = [source for source, use in self._masks if not related.isdisjoint(use.nodes)]
        if not found and len(node.shape) > 2 and related.isdisjoint([*self._inputs, *self._ids]):
            # An operation that we cannot follow hides where the positions come from. Any mask upstream may be theirs.
            upstream = ancestors(node)
            found = [source for source, use in self._masks if use.nodes[0] in upstream]
        if any(source.trust <= Trust.PER_TOKEN for source in found):
            found = [source for source in found if source.trust <= Trust.PER_TOKEN]
        return sorted(found, key=lambda source: source.trust)

    def _mask_sample_axis(self, use: MaskUse) -> int | None:
        """None for a mask that all samples share."""
        masks = use.read()
        if not masks:
            return 0
        axes = axes_of_length(masks[0].shape[:2], self._size).axes
        if use.trust not in (Trust.PADDING_INDEX, Trust.GATE):  # the conventions put samples first
            return 0 if 0 in axes else None
        if len(axes) > 1 and any((use.nodes[-1], 1) in lineage(node, [0]) for node in self._inputs if node.shape):
            return 1
        return axes[0] if axes else None
