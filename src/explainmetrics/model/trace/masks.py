"""Finding the padding masks that a model uses, by the argument names and conventions of torch and Hugging Face."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.rows import any_along
from explainmetrics.core.signatures import parameter_names
from explainmetrics.model.trace.axes import sorting_steps
from explainmetrics.model.trace.graph import Node, Step, Trace, ancestors, is_mask_name, reachable
from explainmetrics.model.trace.links import CASTING

_MASK_ARGUMENTS = ("attention_mask", "pixel_mask", "key_padding_mask", "src_key_padding_mask", "attn_mask")
_STREAM_NAMES = ("input_ids", "inputs_embeds", "hidden_states")
_OTHER_STREAM_NAMES = ("encoder_hidden_states", "key_value_states")
_BLOCKED = -100  # an attention bias at or below this masks its position


class Trust(IntEnum):
    """The kinds of mask, ordered from the most to the least direct evidence of what the model ignores."""

    TESTED = -1  # confirmed by an experiment
    KEY_PADDING = 0  # torch's attention, and packed sequences
    PER_TOKEN = 1  # `attention_mask`, `pixel_mask`
    PAIRWISE = 2  # which query may attend to which key
    PADDING_INDEX = 3
    GATE = 4  # a 0/1 tensor that activations are multiplied by or filled with, as in `masked_fill`
    ABSENT = 5  # an argument that was None, and may be a mask in another batch


class MaskKey(NamedTuple):
    """Where in a forward pass a mask appears: a module's argument, a batch entry (no module), or an operation."""

    module: nn.Module | None
    name: str
    is_operation: bool
    call: int = 0


class MaskUse(NamedTuple):
    """One use of a mask in a forward pass.

    Attributes:
        read: Returns the mask as booleans that are true at non-padding positions. The list has several
            candidates if the padded length is ambiguous.
        nodes: In a traced pass, the masked tensor, followed by the mask itself.
        gate: The operation that applies a ``GATE`` outside attention. That only counts as a padding mask if the
            masked positions do not also reach the output unmasked.
    """

    trust: Trust
    read: Callable[[], list[Tensor]]
    nodes: list[Node]
    gate: Step | None = None


class InputMask(NamedTuple):
    """A rule by which the input at index ``source`` may mark the non-padding positions of the one at ``feature``.

    Attributes:
        axis: The feature's sequence axis, which lengths and padding run along.
        value: By ``kind``: the value at non-padding positions, an offset to add to the lengths, or the padding value.
        words: A description of the rule, for messages.
    """

    feature: int
    source: int
    kind: Literal["flags", "lengths", "shares", "filler"]
    axis: int
    value: float
    words: str

    def real(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return a boolean mask that is true at the non-padding positions."""
        source, length = inputs[self.source], inputs[self.feature].shape[self.axis]
        if self.kind == "flags":
            return source == self.value
        if self.kind == "filler":
            return any_along(source != self.value, self.axis)
        lengths = (source * length).round() if self.kind == "shares" else source + self.value
        return _masks_from_lengths(lengths.flatten(), [length])[0]


class MaskWatcher:
    """Collects the masks of one forward pass, from modules' arguments and, given a trace, from single operations."""

    def __init__(self, trace: Trace | None) -> None:
        self.uses: dict[MaskKey, MaskUse] = {}
        self._trace = trace
        self._counts: Counter[MaskKey] = Counter()

    @contextmanager
    def attached(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Hook the modules inside the block, to record the masks among their arguments."""
        with ExitStack() as stack:
            for module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._hook, with_kwargs=True))
            yield

    def _hook(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.record_argument_masks(module, dict(zip(parameter_names(module), args, strict=False)) | kwargs)

    def record_argument_masks(self, module: nn.Module | None, arguments: Mapping[str, object]) -> None:
        """Record the masks among a call's arguments. ``module`` is None for the batch's own inputs."""
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        if self._trace is not None:
            for name, tensor in tensors.items():
                self._trace.name(tensor, name)
        for name, trust, read, marked in _argument_masks(module, arguments, tensors):
            nodes = [self._trace.node(tensor) for tensor in marked] if self._trace else []
            self._add(MaskKey(module, name, is_operation=False), MaskUse(trust, read, nodes))

    def record_tested_masks(self, masks: Sequence[InputMask], inputs: Sequence[Tensor]) -> None:
        """Record the masks that experiments confirmed. Call it before the forward pass, which may modify ``inputs``."""
        for mask in masks:
            nodes = [self._trace.node(inputs[x]) for x in (mask.feature, mask.source)] if self._trace else []
            use = MaskUse(Trust.TESTED, partial(list, [mask.real(inputs)]), nodes)
            self._add(MaskKey(None, mask.words, is_operation=False), use)

    def record_operation_masks(self) -> None:
        """Record the masks that the traced operations used. Call it after the forward pass."""
        if self._trace is not None:
            for step in self._trace.steps:
                if use := _operation_mask(step, self._trace):
                    self._add(MaskKey(None, step.name, is_operation=True), use)

    def _add(self, key: MaskKey, use: MaskUse) -> None:
        self.uses[key._replace(call=self._counts[key])] = use
        self._counts[key] += 1


def real_positions(mask: Tensor, *, blocked: float = -1) -> Tensor:
    """Convert a Hugging Face mask to booleans of the same shape, which are true at non-padding positions.

    The mask is either 0/1, or additive with ``blocked`` or less at padding.
    """
    if mask.dtype == torch.bool:
        return mask
    additive = (mask < 0).any()
    if mask.is_floating_point():  # without padding, an additive mask has no negative entry, but no 1 either
        additive = additive | ~(mask == 1).any()
    return torch.where(additive, mask > blocked, mask != 0)


def _argument_masks(
    module: nn.Module | None, arguments: Mapping[str, object], tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Trust, Callable[[], list[Tensor]], list[Tensor]]]:
    """Yield ``(name, kind, reader, [masked tensor, mask])`` for each mask among a call's arguments."""
    if isinstance(module, nn.Embedding) and module.padding_idx is not None and tensors:
        ids, padding_idx = next(iter(tensors.values())), module.padding_idx
        if ids.ndim > 1:
            yield "padding_idx", Trust.PADDING_INDEX, lambda: [ids != padding_idx], [ids]
    for name, value in arguments.items():
        if name not in _MASK_ARGUMENTS or (stream := _masked_tensor(name, tensors)) is None:
            continue
        per_token = isinstance(value, Tensor) and value.ndim == 2
        if name == "attention_mask" and not per_token and tensors.keys() & _OTHER_STREAM_NAMES:
            continue  # in cross-attention, the mask could belong to either sequence
        if value is None:
            yield name, Trust.ABSENT, list, [stream]
        elif isinstance(value, Tensor) and (trust := _trust(name, value, module)) is not None:
            yield name, trust, partial(_read_argument, name, value, module), [stream, value]


def _trust(name: str, mask: Tensor, module: nn.Module | None) -> Trust | None:
    """Return which kind of mask an argument is, or None if it cannot mark padding."""
    if name == "attn_mask":  # with two axes, it is the same for every sample
        return Trust.PAIRWISE if isinstance(module, nn.MultiheadAttention) and mask.ndim == 3 else None
    if mask.ndim < 2:
        return None
    if name.endswith("key_padding_mask"):
        return Trust.KEY_PADDING if isinstance(module, nn.MultiheadAttention) else Trust.PER_TOKEN
    return Trust.PER_TOKEN if mask.ndim == 2 or name == "pixel_mask" else Trust.PAIRWISE


def _read_argument(name: str, mask: Tensor, module: nn.Module | None) -> list[Tensor]:
    """Convert a mask argument to booleans that are true at non-padding positions."""
    if name in ("attention_mask", "pixel_mask"):
        if mask.ndim == 2 or name == "pixel_mask":
            return [real_positions(mask)]
        return [_attended_keys(real_positions(mask, blocked=_BLOCKED))]
    allowed = mask > _BLOCKED if mask.is_floating_point() else mask == 0  # torch's masks are true at padding
    if isinstance(module, nn.MultiheadAttention) and name == "attn_mask":
        return [_attended_keys(allowed.unflatten(0, (-1, module.num_heads)))]
    return [allowed]


def _masked_tensor(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the argument that the mask called ``name`` applies to."""
    usual = {"pixel_mask": ("pixel_values",), "attention_mask": _STREAM_NAMES}.get(name, ("key", "src"))
    if matches := [tensors[key] for key in usual if key in tensors]:
        return matches[0]
    others = [tensor for key, tensor in tensors.items() if key not in _MASK_ARGUMENTS and tensor.ndim > 1]
    if name in tensors:
        others.sort(key=lambda other: other.shape[:2] != tensors[name].shape)
    return others[0] if others else tensors.get(name)


def _operation_mask(step: Step, trace: Trace) -> MaskUse | None:
    """Return the mask that a traced operation applies, if any."""
    if step.name == "pack_padded_sequence":
        stream, lengths = step.inputs[:2]
        if lengths not in trace.values:
            return None
        counts, padded = trace.values[lengths], stream.shape[1 if step.argument(2, "batch_first") else 0]
        for sorting in sorting_steps(stream):  # back into the batch's order
            if sorting.inputs[1] not in trace.values:
                return None
            stream, counts = sorting.inputs[0], counts[trace.values[sorting.inputs[1]].argsort().to(counts.device)]
        # Unpacking pads only to the longest sequence.
        return MaskUse(
            Trust.KEY_PADDING, lambda: _masks_from_lengths(counts, [padded, int(counts.max())]), [stream, lengths]
        )
    if step.name == "scaled_dot_product_attention":
        mask = step.argument(3, "attn_mask")
        if mask is None:
            return MaskUse(Trust.ABSENT, list, [step.inputs[1]])
        if not isinstance(mask, Node) or mask not in trace.values or len(mask.shape) < 3:
            return None
        given = trace.values[mask]
        allowed = given if given.dtype == torch.bool else given > _BLOCKED
        return MaskUse(Trust.PAIRWISE, lambda: [_attended_keys(allowed)], [step.inputs[1], mask])
    return _manual_mask(step, trace)


def _manual_mask(step: Step, trace: Trace) -> MaskUse | None:
    """Detect manual masking, as in ``hidden * mask[..., None]`` or ``scores.masked_fill(mask == 0, -inf)``."""
    if step.name not in ("mul", "masked_fill", "where", "add"):
        return None
    activations = [node for node in step.inputs if not node.is_discrete and not node.is_weight]
    gates = [node for node in step.inputs if node in trace.values and node.is_discrete and len(node.shape) > 1]
    if len(activations) != 1 or not gates or gates[0].is_weight:
        return None
    gate = gates[0]
    while (writer := gate.writer) and writer.inputs and writer.name in (*CASTING, "expand", "expand_as", "repeat"):
        gate = writer.inputs[0]  # the mask before it was cast or broadcast over the channels
    in_attention = _feeds_softmax(step.outputs[0])
    values = trace.values.get(gate, trace.values[gates[0]])
    is_named = any(is_mask_name(name) for node in ancestors(gate) for name in node.names)
    one_per_position = sum(size != 1 for size in values.shape[1:]) == 1 and (
        values.shape != step.outputs[0].shape or is_named
    )
    if values.ndim < 2 or (not in_attention and (step.name == "add" or not one_per_position)):
        return None

    def read() -> list[Tensor]:
        if step.name == "add":
            real = values > _BLOCKED
        elif step.name == "masked_fill" or (step.name == "where" and step.argument(2, "other") is activations[0]):
            real = values == 0
        else:
            real = values != 0
        return [real.flatten(1) if one_per_position or real.ndim == 2 else _attended_keys(real)]

    return MaskUse(Trust.GATE, read, [activations[0], gate], None if in_attention else step)


def _feeds_softmax(node: Node) -> bool:
    """Check whether a softmax reads the tensor, possibly after casts and scaling."""

    def scaled(node: Node) -> list[Node]:
        steps = [step for step in node.readers if step.name in (*CASTING, "mul", "div") and len(step.inputs) == 1]
        return [step.outputs[0] for step in steps]

    return any(step.name == "softmax" for other in reachable([node], scaled) for step in other.readers)


def _attended_keys(allowed: Tensor) -> Tensor:
    """Reduce a ``(B, ..., keys)`` attention mask to the ``(B, keys)`` that at least one query attends to."""
    return allowed.flatten(1, -2).any(1)


def _masks_from_lengths(lengths: Tensor, padded_lengths: Iterable[int]) -> list[Tensor]:
    """Turn ``(B,)`` sequence lengths into one ``(B, padded_length)`` mask for each padded length."""
    return [torch.arange(padded, device=lengths.device) < lengths[:, None] for padded in padded_lengths]
