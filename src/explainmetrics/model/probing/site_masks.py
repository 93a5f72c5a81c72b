"""Matching the masks in a forward pass to the tensors whose positions they mark."""

from collections.abc import Mapping, Sequence

from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.model_facts import MaskSource
from explainmetrics.model.probing.sample_axes import axes_of_length
from explainmetrics.model.trace.graph import Node, Trace, ancestors, is_mask_name, reachable, results, sources
from explainmetrics.model.trace.links import REARRANGING, lineage
from explainmetrics.model.trace.masks import MaskKey, MaskUse, Trust

_COUNTING = ("arange", "zeros", "ones", "full", "zeros_like", "ones_like", "new_zeros", "new_ones")
_OTHER_MASKS = {"special_tokens_mask", "global_attention_mask"}


def without_bypassed_gates(
    uses: Mapping[MaskKey, MaskUse], inputs: Sequence[Node], outputs: Sequence[Node]
) -> dict[MaskKey, MaskUse]:
    """Drop the 0/1 masks that switch off only one branch, like a holiday term in a forecast. They mark no padding."""
    gated = {use.gate.outputs[0] for use in uses.values() if use.gate}

    def is_bypassed(use: MaskUse) -> bool:
        upstream = [node for node in ancestors(use.nodes[0]) if not node.is_discrete and not node.is_weight]
        origins = [node for node in upstream if node in inputs or (node.writer and node.writer.name == "embedding")]
        reached = reachable(origins, lambda node: [x for x in results(node) if x not in gated and not x.is_discrete])
        return any(node in outputs for node in reached)

    return {key: use for key, use in uses.items() if not (use.gate and is_bypassed(use))}


class MaskMatcher:
    """Matches tensors to the masks of one traced pass. Only masks with a row per sample count."""

    def __init__(
        self,
        trace: Trace,
        uses: Mapping[MaskKey, MaskUse],
        inputs: Sequence[Node],
        roles: Sequence[InputRole],
        size: int,
    ) -> None:
        self._inputs, self._size = inputs, size
        self._features = {node for role, node in zip(roles, inputs, strict=True) if role.role == "feature"}
        self._lookups = [step for step in trace.steps if step.name == "embedding"]
        # A model cannot build a mask from a single float input, so a mask argument that was None will stay None.
        may_get_mask = len(inputs) != 1 or inputs[0].is_discrete
        is_given_mask = any(role.role == "structure" for role in roles)
        self._masks: list[tuple[MaskSource, MaskUse]] = []
        for key, use in uses.items():
            may_appear = is_given_mask if key.is_operation else may_get_mask
            axis = self._sample_axis(use)
            if axis is not None and (may_appear or use.trust is not Trust.ABSENT):
                self._masks.append((MaskSource(key, use.trust, axis), use))
        understood = {node for _, use in self._masks for mask in use.nodes[1:] for node in ancestors(mask)}
        self._unrecognised = [
            (role.what, node)
            for role, node in zip(roles, inputs, strict=True)
            if role.role == "structure" and node.readers and node not in understood and _names_padding(node)
        ]

    def sources_for(self, node: Node, positions: list[int]) -> list[MaskSource]:
        """Return the masks of this tensor's own sequence (not another tower's or stack's), most trusted first."""
        if not self._masks:
            return []
        related, upstream = {other for other, _ in lineage(node, positions)}, ancestors(node)
        candidates = [(source, use) for source, use in self._masks if not related.isdisjoint(use.nodes)]
        origins = [*self._inputs, *(step.inputs[0] for step in self._lookups)]
        if not candidates and len(node.shape) > 2 and related.isdisjoint(origins):
            # An operation that we cannot follow hides where the positions come from. Any mask upstream may be theirs.
            candidates = [(source, use) for source, use in self._masks if use.nodes[0] in upstream]
        named = [source for source, _ in candidates if source.trust <= Trust.PER_TOKEN]
        others = [
            source
            for source, use in candidates
            if use.trust is not Trust.PADDING_INDEX or self._pads(use, node, related)
        ]
        return sorted(named or others, key=lambda source: source.trust)

    def unrecognised(self, node: Node, positions: list[int]) -> str | None:
        """Return a message if a mask input fits this tensor but we cannot tell how the model uses it, or else None."""
        lengths = [node.shape[axis] for axis in positions]
        unread = (what for what, mask in self._unrecognised if mask.shape[1] in lengths)
        return next(
            (f"The model uses {what}, but does not show which of its values mark padding" for what in unread), None
        )

    def _pads(self, use: MaskUse, node: Node, related: set[Node]) -> bool:
        """Check whether an embedding's ``padding_idx`` marks padding in ``node``, not a missing tag or position 0."""
        ids, upstream = use.nodes[0], ancestors(node)
        if node in self._inputs:
            return node in _copied_from(ids)
        roots = [other for other in ancestors(ids) if not sources(other)]
        counted = all(root.is_weight or (root.writer and root.writer.name in _COUNTING) for root in roots)
        if ids not in upstream or counted:
            return False
        # A position is not padding if another feature's embedding, without a `padding_idx`, also fills it.
        unpadded = [step.inputs[0] for step in self._lookups if step.argument(2, "padding_idx") is None]
        return not any(
            x in upstream and x in related and not self._features.isdisjoint(_copied_from(x)) for x in unpadded
        )

    def _sample_axis(self, use: MaskUse) -> int | None:
        """Return a mask's batch dimension, or None if all samples share the mask."""
        masks = use.read()
        if not masks:
            return 0
        axes = axes_of_length(masks[0].shape[:2], self._size).axes
        if use.trust not in (Trust.PADDING_INDEX, Trust.GATE):  # attention masks are batch-first by convention
            return 0 if 0 in axes else None
        if len(axes) > 1 and any((use.nodes[-1], 1) in lineage(node, [0]) for node in self._inputs if node.shape):
            return 1
        return axes[0] if axes else None


def _names_padding(node: Node) -> bool:
    """Check whether a tensor is 2D and named like a padding mask."""
    return len(node.shape) == 2 and any(map(is_mask_name, node.names)) and node.names.isdisjoint(_OTHER_MASKS)


def _copied_from(node: Node) -> set[Node]:
    """Return ``node`` and the tensors that it is only a rearrangement of."""
    return set(reachable([node], lambda x: sources(x)[:1] if x.writer and x.writer.name in REARRANGING else ()))
