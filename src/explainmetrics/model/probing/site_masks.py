"""Which of a pass's masks mark which tensor's positions."""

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
    """Flags that switch off only one branch, like a holiday's term in a forecast, mark no padding."""
    gated = {use.gate.outputs[0] for use in uses.values() if use.gate}

    def is_bypassed(use: MaskUse) -> bool:
        upstream = [node for node in ancestors(use.nodes[0]) if not node.is_discrete and not node.is_weight]
        origins = [node for node in upstream if node in inputs or (node.writer and node.writer.name == "embedding")]
        reached = reachable(origins, lambda node: [x for x in results(node) if x not in gated and not x.is_discrete])
        return any(node in outputs for node in reached)

    return {key: use for key, use in uses.items() if not (use.gate and is_bypassed(use))}


class MaskMatcher:
    """The masks of one traced pass that have a row per sample."""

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
        # One float tensor gives a model nothing to make a mask of, so an argument that was None will stay so.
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
        """The masks of the sequence that this tensor's positions run along, and not another tower's or stack's."""
        if not self._masks:
            return []
        related, upstream = {other for other, _ in lineage(node, positions)}, ancestors(node)
        found = [(source, use) for source, use in self._masks if not related.isdisjoint(use.nodes)]
        origins = [*self._inputs, *(step.inputs[0] for step in self._lookups)]
        if not found and len(node.shape) > 2 and related.isdisjoint(origins):
            # An operation that we cannot follow hides where the positions come from. Any mask upstream may be theirs.
            found = [(source, use) for source, use in self._masks if use.nodes[0] in upstream]
        named = [source for source, _ in found if source.trust <= Trust.PER_TOKEN]
        others = [
            source for source, use in found if use.trust is not Trust.PADDING_INDEX or self._pads(use, node, related)
        ]
        return sorted(named or others, key=lambda source: source.trust)

    def unrecognised(self, node: Node, positions: list[int]) -> str | None:
        lengths = [node.shape[axis] for axis in positions]
        unread = (what for what, mask in self._unrecognised if mask.shape[1] in lengths)
        return next(
            (f"The model uses {what}, but does not show which of its values mark padding" for what in unread), None
        )

    def _pads(self, use: MaskUse, node: Node, related: set[Node]) -> bool:
        """Whether an embedding's padding index marks padding in ``node``, and not just a missing tag or position 0."""
        ids, upstream = use.nodes[0], ancestors(node)
        if node in self._inputs:
            return node in _copied_from(ids)
        roots = [other for other in ancestors(ids) if not sources(other)]
        counted = all(root.is_weight or (root.writer and root.writer.name in _COUNTING) for root in roots)
        if ids not in upstream or counted:
            return False
        # Beside an embedding of other features that has no padding index, the position holds something.
        unpadded = [step.inputs[0] for step in self._lookups if step.argument(2, "padding_idx") is None]
        return not any(
            x in upstream and x in related and not self._features.isdisjoint(_copied_from(x)) for x in unpadded
        )

    def _sample_axis(self, use: MaskUse) -> int | None:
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


def _names_padding(node: Node) -> bool:
    return len(node.shape) == 2 and any(map(is_mask_name, node.names)) and node.names.isdisjoint(_OTHER_MASKS)


def _copied_from(node: Node) -> set[Node]:
    return set(reachable([node], lambda x: sources(x)[:1] if x.writer and x.writer.name in REARRANGING else ()))
