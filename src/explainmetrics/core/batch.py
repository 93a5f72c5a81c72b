"""Splitting the user's batch into inputs, labels and what else it states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor, describe
from explainmetrics.core.nested import count_rows, is_array, is_texts, keyed_tensors, plain, take, tensors_in
from explainmetrics.core.regions import stacked_boxes
from explainmetrics.core.types import Labels, MaskOf, TargetRule, Unpack

_LABEL_KEYS = ("labels", "label")
HELD = "held_positions"


class Held(NamedTuple):
    """A model's inputs, and the positions of its output to follow. As an input, those are cut and repeated alike."""

    inputs: object
    positions: Tensor


@dataclass(frozen=True)
class Batch:
    """One batch, as plain containers of tensors.

    Attributes:
        inputs: What the model is called with.
        names: For each tensor in ``inputs``, its key in the user's batch, or ``""``.
        mask: What the user's ``mask`` function returned: one mask, or one for each feature.
        attention_mask: The batch's entry of that name, if the model is not given it.
        special_tokens_mask: The batch's entry of that name.
        target: The output that each sample follows. ``"given"`` says that the labels name it, whatever the task.
        classes: Those outputs' classes, once they are chosen and must stay.
    """

    inputs: object
    names: tuple[str, ...]
    labels: object = None
    regions: object = None
    mask: tuple[Tensor | None, ...] | None = None
    attention_mask: Tensor | None = None
    special_tokens_mask: Tensor | None = None
    target: TargetRule | Literal["given"] = "label"
    classes: Tensor | None = None

    @classmethod
    def of(cls, inputs: object, labels: object = None) -> "Batch":
        inputs = plain(inputs)
        special = _entry("special_tokens_mask", inputs)
        return cls(inputs, tuple(key for key, _ in keyed_tensors(inputs)), labels, special_tokens_mask=special)

    @classmethod
    def following(cls, inputs: object, labels: Labels | None) -> "Batch":
        """For a caller who names each sample's class, or else means the predictions."""
        batch = cls.of(inputs)
        if labels is None:
            return replace(batch, target="prediction")
        classes = as_tensor(labels, "labels")
        if not classes.ndim or batch.size not in (None, len(classes)):
            raise ValueError(f"Expected a label for each of {batch.size} samples, got shape {tuple(classes.shape)}.")
        return replace(batch, labels=classes, target="given")

    @property
    def size(self) -> int | None:
        """The length of the inputs' first axis, if they agree on one."""
        return count_rows(self.inputs)

    @property
    def users_inputs(self) -> object:
        """The inputs as the user's own code expects them."""
        return self.inputs.inputs if isinstance(self.inputs, Held) else self.inputs

    def like_inputs(self, inputs: object) -> object:
        """The reverse, for inputs that such code has changed."""
        return Held(inputs, self.inputs.positions) if isinstance(self.inputs, Held) else inputs

    def rows(self, rows: Tensor | slice, size: int) -> "Batch":
        """Some of the batch's ``size`` samples."""
        return replace(self, **{name: take(value, rows, size) for name, value in vars(self).items() if name != "names"})

    def masked(self, mask: object) -> "Batch":
        """The batch with a mask of the user's, or without one."""
        return replace(self, mask=None if mask is None else _masks(mask))

    def resized(self, new_size: int, size: int) -> "Batch":
        """The first ``new_size`` samples, starting again at the first if there are too few."""
        return self.rows(torch.arange(new_size) % size, size)


def is_bare(batch: object) -> bool:
    """Whether a batch is nothing but inputs: an array, a table, or texts."""
    return is_texts(batch) or is_array(batch)


def read_batch(
    batch: object, unpack: Unpack | None = None, mask: MaskOf | None = None, *, regions: bool = False
) -> Batch:
    """Split a batch. A third item is read only if ``regions`` are wanted, since it could be anything."""
    inputs, labels, found_regions, *_ = *_split(batch, unpack, regions), None, None
    read = Batch.of(inputs, labels)
    # `unpack` may have taken the inputs out from under their keys.
    keys = {id(tensor): key for key, tensor in keyed_tensors(batch)}
    pairs = zip(read.names, tensors_in(read.inputs), strict=True)
    names = tuple(name or keys.get(id(tensor), "") for name, tensor in pairs)
    return replace(
        read,
        names=names,
        regions=plain(stacked_boxes(found_regions)),
        mask=None if mask is None else _masks(mask(read.inputs)),
        attention_mask=None if "attention_mask" in names else _entry("attention_mask", batch),
        special_tokens_mask=_entry("special_tokens_mask", read.inputs, batch),
    )


def _split(batch: object, unpack: Unpack | None, regions: bool) -> Sequence[object]:
    if unpack is not None:
        parts = unpack(batch)
        if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
            raise TypeError(f"`unpack` must return `(inputs, labels)`, got {describe(parts)}.")
        return parts
    if is_bare(batch):
        return (batch,)
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in (*_LABEL_KEYS, "regions")}
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return inputs, labels, batch.get("regions")
    if isinstance(batch, tuple | list) and len(batch) <= (3 if regions else 2):
        return batch
    raise TypeError(
        f"Cannot tell the inputs from the labels in a batch that is {describe(batch)}. "
        "Pass `unpack=lambda batch: (inputs, labels)`."
    )


def _entry(key: str, *containers: object) -> Tensor | None:
    return next((tensor for name, tensor in keyed_tensors(containers) if name == key), None)


def _masks(given: object) -> tuple[Tensor | None, ...]:
    items = given if isinstance(given, tuple) else (given,)
    return tuple(None if item is None else as_tensor(item, "mask") for item in items)
