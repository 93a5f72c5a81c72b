"""The role of each of a model's input tensors: a feature, a mask or length, shared by all samples, or unused."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from explainmetrics.core.types import FeatureNames
from explainmetrics.data.batch import HELD
from explainmetrics.model.trace.axes import main_input
from explainmetrics.model.trace.graph import EXITS, Node, Step, ancestors, is_mask_name, reachable, results
from explainmetrics.model.trace.links import REARRANGING, channel_axis_of
from explainmetrics.model.trace.masks import MaskUse, Trust

# "structure" is a mask, a length or the like: it says where the features are. "shared" has no row per sample.
Role = Literal["feature", "structure", "shared", "unread"]

_STRUCTURE_NAMES: tuple[str, ...] = (
    "token_type_ids",
    "position_ids",
    "decoder_position_ids",
    "cache_position",
    "word_ids",
    HELD,
)
_STRUCTURE_NAMES += ("lengths", "input_lengths", "src_lengths", "seq_lengths", "seq_lens")
_INDEXING = ("getitem", "gather", "index_select", "pack_padded_sequence")


@dataclass(frozen=True)
class InputRole:
    """One input tensor, and how the model uses it.

    Attributes:
        position: Its index among the batch's input tensors.
        names: Its key in the batch, and the arguments that it is passed as.
        is_ids: Whether it indexes an embedding.
        padding_idx: That embedding's ``padding_idx``, if it has one.
        compared_with: The numbers that the model compares its values with, as it would to find padding.
    """

    position: int
    what: str
    names: frozenset[str]
    role: Role
    is_float: bool
    is_ids: bool
    padding_idx: int | None
    compared_with: frozenset[float]


def find_roles(
    tensors: Sequence[Tensor],
    nodes: Sequence[Node],
    keys: Sequence[str],
    outputs: Sequence[Node],
    masks: Sequence[MaskUse],
    module: nn.Module,
    size: int,
    seen_to_matter: Collection[int],
) -> list[InputRole]:
    """Return the role of each input tensor, from a traced pass.

    ``seen_to_matter`` holds the positions of inputs that the trace lost, but an experiment showed to be used.
    """
    tested = {use.nodes[1] for use in masks if use.trust is Trust.TESTED and use.nodes[1] is not use.nodes[0]}
    gated = {node for use in masks if use.trust is Trust.GATE for node in ancestors(use.nodes[1])}
    used = [_reaches(node, outputs, through_structure=True) for node in nodes]
    # The trace cannot see into TorchScript or foreign code, so there it cannot call an input unread.
    is_opaque = not any(used) or any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    roles = []
    for position, (tensor, node) in enumerate(zip(tensors, nodes, strict=True)):
        lookups = list(_lookups(node))
        is_flags = node in gated and not lookups and (tensor.dtype == torch.bool or tensor.ndim == 1)
        role: Role = "feature"
        if len(nodes) > 1 and (node in tested or _is_structure(node) or is_flags or _only_indexes(node, outputs)):
            role = "structure"
        elif size not in node.shape[:2]:
            role = "shared"
        elif not used[position] and not is_opaque and position not in seen_to_matter:
            role = "unread"
        elif used[position] and len(nodes) > 1 and not _reaches(node, outputs, through_structure=False):
            role = "structure"
        indices = {step.argument(2, "padding_idx") if step.name == "embedding" else None for step in lookups}
        padding_idx = indices.pop() if len(indices) == 1 else None
        roles.append(
            InputRole(
                position,
                f"input {keys[position]!r}" if keys[position] else f"input {position}",
                frozenset(node.names),
                role,
                is_float=tensor.is_floating_point(),
                is_ids=bool(lookups) or "input_ids" in node.names,
                padding_idx=padding_idx if isinstance(padding_idx, int) else None,
                compared_with=frozenset(_compared_with(node)),
            )
        )
    return roles


def pick_features(roles: Sequence[InputRole], chosen: FeatureNames | None) -> list[InputRole]:
    """Return the inputs that ``chosen`` names, or all features if it is None."""
    if chosen is None:
        return [role for role in roles if role.role == "feature"]
    picked = []
    for name in [chosen] if isinstance(chosen, str | int) else chosen:
        matches = [role for role in roles if role.what == f"input {name!r}" or role.position == name]
        matches = matches or [role for role in roles if name in role.names]
        if len(matches) != 1:
            known = ", ".join(role.what for role in roles)
            raise ValueError(f"`features` holds {name!r}, which is not the name or position of one of: {known}.")
        picked.append(matches[0])
    return picked


def _is_structure(node: Node) -> bool:
    """Check whether a tensor's name marks it as a mask, lengths, position ids or the like."""
    if not node.names.isdisjoint(_STRUCTURE_NAMES):
        return True
    return any(map(is_mask_name, node.names)) and not _is_read_as_data(node)


def _is_read_as_data(start: Node) -> bool:
    """Check whether a mask is used as data, such as a lesion mask that a convolution takes as one more channel."""

    def onwards(node: Node) -> list[Node]:
        return [x for x in results(node) if x.writer and x.writer.name in (*REARRANGING, "cat", "stack")]

    return any(
        channel_axis_of(step, node) is not None and main_input(step) is node
        for node in reachable([start], onwards)
        for step in node.readers
    )


def _only_indexes(start: Node, outputs: Sequence[Node]) -> bool:
    """Check whether an integer per sample only indexes, sorts or packs activations, as a sequence length does."""

    def indexes(step: Step, node: Node) -> bool:
        return step.name in _INDEXING and step.inputs[0] is not node and not step.inputs[0].is_weight

    def onwards(node: Node) -> list[Node]:
        return [result for step in node.readers if not indexes(step, node) for result in step.outputs]

    if len(start.shape) != 1 or not start.is_discrete:
        return False
    reached = list(reachable([start], onwards))
    is_used = any(indexes(step, node) or step.name == "tolist" for node in reached for step in node.readers)
    return is_used and not any(node in outputs for node in reached)


def _reaches(start: Node, outputs: Sequence[Node], *, through_structure: bool) -> bool:
    """Check whether a tensor reaches the outputs or leaves the trace. Paths via masks need ``through_structure``."""

    def onwards(node: Node) -> list[Node]:
        return [result for result in results(node) if through_structure or not _is_structure(result)]

    for node in reachable([start], onwards):
        if node in outputs or any(step.name in EXITS for step in node.readers):
            return True
    return False


def _lookups(start: Node) -> Iterator[Step]:
    """Yield the embedding operations that take this tensor's own values as their ids."""

    def onwards(node: Node) -> list[Node]:
        return [result for result in results(node) if result.writer and result.writer.name in REARRANGING]

    for node in reachable([start], onwards):
        for step in node.readers:
            if step.name in ("embedding", "embedding_bag") and step.inputs[0] is node:
                yield step


def _compared_with(start: Node) -> Iterator[float]:
    """Yield the numbers that an input is compared with before any weight is applied, such as the 0 in ``ids != 0``."""
    for node in reachable([start], lambda node: [x for x in results(node) if not x.is_learned]):
        for step in node.readers:
            is_flags = step.outputs and step.outputs[0].dtype == torch.bool
            if is_flags and isinstance(number := step.argument(1, "other", 0), int | float):
                yield float(number)
