"""The ``Batch`` class, which holds inputs, labels, masks and sample positions, and reading a user's batch into it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from explainmetrics.core.checks import describe
from explainmetrics.core.subclasses import Subclass, as_plain
from explainmetrics.core.types import LossKind, MaskFn, TargetRule, UnpackFn
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.frame_source import FrameSource, IntegerSource
from explainmetrics.data.frames import Columns, aligned, is_frame
from explainmetrics.data.nested import (
    Constant,
    count_rows,
    is_array,
    keyed_tensors,
    listed,
    plain,
    take,
    tensors_in,
    with_tensors,
    without_subclasses,
)
from explainmetrics.data.rationales import read_rationales
from explainmetrics.data.regions import stacked_boxes
from explainmetrics.data.texts import are_pairs, as_columns, is_texts, texts_in

_LABEL_KEYS = ("labels", "label")
_MASKS = ("mask", "attention_mask", "special_tokens_mask")
_PER_SAMPLE: tuple[str, ...] = ("inputs", "labels", "regions", *_MASKS, "classes", "positions", "groups", "records")
_PER_SAMPLE += ("raw", "frame_rows", "step_output")
DEFAULT_BATCH_SIZE = 32  # the batch size for data that does not come in batches
HELD = "held"  # the name of the held values among the input tensors


class Held(NamedTuple):
    """A model's inputs plus the values that an adapter holds fixed, so that both are sliced and repeated alike."""

    inputs: object
    values: Tensor
    source: Constant | None = None  # for a table that the model gets as the user gave it; ``values`` are its rows


class Extent(NamedTuple):
    """The number of samples in a batch's dataset, and the position of the first one. Each is None if unknown."""

    size: int | None = None
    start: int | None = None


@dataclass(frozen=True)
class Batch:
    """One batch, as plain containers of tensors. Every field with a row per sample is sliced along with the inputs.

    Attributes:
        inputs: The model's arguments.
        names: For each tensor in ``inputs``, its key in the user's batch, or ``""``.
        mask: What the user's ``mask`` function returned: one mask, or one for each feature.
        attention_mask: The batch's entry of that name, if the model is not given it.
        special_tokens_mask: The batch's entry of that name.
        target: Which output to explain per sample. ``"given"`` means that the labels name it, whatever the task.
        classes: The class to explain per sample, once it is chosen and must no longer change.
        positions: Each sample's position in the dataset's ``extent``, on the CPU. None if the batch is all the data.
        groups: The index of each sample's group, if the batch provides one.
        records: Other per-sample values to keep in the result, by name.
        raw: The texts that were tokenized into ``inputs``, if any.
        columns: For each tensor in ``inputs``, the columns of the DataFrame it came from, or None. Empty if the
            batch had no DataFrame.
        frames: The original DataFrames. ``frame_rows`` holds each sample's row index in them.
        subclasses: The subclass that the model gets in place of a plain tensor, by its position in ``inputs``.
        loss: How the validation step's loss treats the outputs, if the step has a loss.
        step_output: The outputs that the step computed for these inputs, if later forward passes must match them.
        fixed: The positions of input tensors that are not data, such as an initial state that the step created.
        unread: The entries of the user's batch that the step did not pass to the model.
        notes: Messages for the user about how the batch was interpreted.
        parts: The sizes of the batches that were concatenated into this one, if any.
        follows_positions: Whether an adapter averages the outputs over one class's positions, and ``labels`` name
            that class.
        whole: All of the in-memory data, if this batch is one that we have split from it.
        real: The leading rows, which count towards results. The rest are ignored, such as repeats that pad the batch.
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
    positions: Tensor | None = None
    groups: Tensor | None = None
    records: dict[str, Tensor] | None = None
    raw: object = None
    columns: tuple[Columns | None, ...] = ()
    frames: tuple[Any, ...] = ()
    frame_rows: Tensor | None = None
    subclasses: Mapping[int, Subclass] = field(default_factory=dict)
    loss: LossKind | None = None
    step_output: Tensor | None = None
    fixed: tuple[int, ...] = ()
    unread: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    parts: tuple[int, ...] = ()
    extent: Extent = field(default_factory=Extent)
    follows_positions: bool = False
    whole: "Batch | None" = field(default=None, repr=False, compare=False)
    real: slice = field(default_factory=lambda: slice(None))

    @classmethod
    def of(cls, inputs: object, labels: object = None) -> "Batch":
        """Build a batch, converting arrays, DataFrames and tensor subclasses in ``inputs`` to plain tensors."""
        frames, labels = tuple(_frames_in(inputs)), aligned(labels, inputs, "labels")
        inputs = as_columns(plain(inputs))
        keyed = list(keyed_tensors(inputs))
        names = tuple(key for key, _ in keyed)
        subclasses = {position: subclass for position, (_, x) in enumerate(keyed) if (subclass := Subclass.of(x))}
        batch = cls(
            without_subclasses(inputs) if subclasses else inputs,
            names,
            without_subclasses(labels),
            special_tokens_mask=_find_tensor("special_tokens_mask", inputs),
            subclasses=subclasses,
        )
        if len(frames) != len(names) or all(x is None for x in frames):
            return batch
        columns = tuple(None if x is None else Columns.of(x) for x in frames)
        return replace(batch, columns=columns, frames=frames, frame_rows=torch.arange(batch.size or 0, device="cpu"))

    @cached_property
    def size(self) -> int | None:
        """The size of the inputs' batch dimension, or None if they do not share one."""
        return count_rows(self.inputs)

    @property
    def model_inputs(self) -> object:
        """The inputs without any held values, as the model and the user's own functions take them."""
        return self.inputs.inputs if isinstance(self.inputs, Held) else self.inputs

    @property
    def held(self) -> Tensor | None:
        """The ``(B, ...)`` values that an adapter holds fixed while the inputs are perturbed, or None."""
        return self.inputs.values if isinstance(self.inputs, Held) else None

    @property
    def source(self) -> FrameSource | IntegerSource | None:
        """The user's own table, if the model gets that in place of the input tensor."""
        source = self.inputs.source if isinstance(self.inputs, Held) else None
        return None if source is None else cast(FrameSource | IntegerSource, source.value)

    def standing_for(self, source: FrameSource | IntegerSource, table: Tensor, rows: Tensor) -> "Batch":
        """Return the batch with ``table`` as its inputs, from which each call rebuilds these ``rows`` of the source."""
        return replace(self, inputs=Held(table, rows, Constant(source)), names=(self.names[0], HELD))

    def holding(self, values: Tensor) -> "Batch":
        """Return the batch with ``(B, ...)`` values that the adapter gets as ``held`` in every later call."""
        if self.size is not None and values.shape[:1] != (self.size,):
            raise ValueError(f"The held values need a row for each of {self.size} samples, got {describe(values)}.")
        names = self.names if self.held is not None else (*self.names, HELD)
        return replace(self, inputs=Held(self.model_inputs, values.detach()), names=names)

    def attach_held(self, inputs: object) -> object:
        """Attach this batch's held values, if it has any, to inputs that the user's code has changed."""
        if (held := self.held) is None:
            return inputs
        if self.source is not None:
            if not isinstance(inputs, Tensor):
                return inputs
            # Any row serves as a template, since the cells that differ from it are replaced.
            template = held if len(inputs) == len(held) else held[:1].expand(len(inputs))
            return Held(inputs, template, Constant(self.source))
        if (rows := count_rows(inputs)) not in (None, len(held)) and len(held) > 1:
            raise ValueError(
                f"The adapter holds a different value fixed for each of {len(held)} samples, and the model was "
                f"called on {rows} rows. An explainer function must call it on as many rows as it was given, or run "
                "with `batch_size=1`."
            )
        return Held(inputs, held.expand(rows or len(held), *held.shape[1:]))

    @property
    def is_all_of_the_data(self) -> bool:
        """Whether the batch holds the whole dataset, in order."""
        size, start = self.extent
        if self.positions is None or size is None or start is None:
            return self.positions is None
        return torch.equal(self.positions, torch.arange(start, start + size))

    def starting_at(self, start: int, size: int) -> "Batch":
        """Return the batch as a whole dataset, whose ``size`` samples have positions from ``start`` on."""
        return replace(self, positions=torch.arange(start, start + size), extent=Extent(size, start))

    def positions_of(self, samples: int) -> Tensor:
        """Return a position for each of the ``samples`` that the model outputs for this batch.

        For a graph, that number cannot be read from the inputs, so the positions are derived from the batch's first.
        """
        if self.positions is not None and len(self.positions) == samples:
            return self.positions
        return torch.arange(samples) + (0 if self.positions is None else self.positions[0] << 20)

    def rows(self, rows: Tensor | slice, size: int, real: slice = slice(None)) -> "Batch":
        """Return the given ``rows`` of a batch of ``size`` samples. The leading ``real`` rows of the result count."""
        whole = self.starting_at(0, size) if self.positions is None else self
        if isinstance(rows, Tensor) and rows.device.type != "cpu":  # avoids a sync; TCAV needs no positions
            whole = replace(whole, positions=None)
        return replace(
            whole, real=real, parts=(), **{name: take(getattr(whole, name), rows, size) for name in _PER_SAMPLE}
        )

    def counting_only(self, rows: Sequence[int], size: int) -> "Batch":
        """Return the batch with these rows first. The other rows follow, and do not count towards results."""
        order = [*rows, *(row for row in range(size) if row not in rows)]
        return self.rows(torch.tensor(order, device="cpu"), size, slice(len(rows)))

    def pieces(self, rows: Iterable[Tensor], size: int) -> Iterator["Batch"]:
        """Yield a sub-batch for each index tensor in ``rows``.

        Each tensor holds consecutive indices, optionally followed by repeats that pad the sub-batch and do not count.
        """
        num_real = len(range(size)[self.real])
        for indices in rows:
            start, stop = int(indices[0]), int(indices.max()) + 1
            chosen = slice(start, stop) if len(indices) == stop - start else indices
            yield self.rows(chosen, size, slice(max(0, min(stop, num_real) - start)))

    def split_as_joined(self) -> list["Batch"]:
        """Return the batches that were concatenated into this one, or a list of only this batch."""
        ends = list(accumulate(self.parts, initial=0))
        return [self.rows(slice(*pair), ends[-1]) for pair in pairwise(ends)] if len(self.parts) > 1 else [self]

    @property
    def per_sample(self) -> tuple[object, ...]:
        """The values of all fields that have a row per sample, including the inputs."""
        return tuple(getattr(self, name) for name in _PER_SAMPLE)

    def with_per_sample(self, values: Sequence[Any]) -> "Batch":
        """Return a copy with new values for the fields in :attr:`per_sample`, given in the same order."""
        return replace(self, **dict(zip(_PER_SAMPLE, values, strict=True)))

    def has_row_per_sample(self, option: Sized) -> bool:
        """Check whether an option has a row for each sample of the dataset, while this batch is only part of it."""
        return len(option) == self.extent.size and not self.is_all_of_the_data

    def own_rows(self, option: Sized, name: str) -> Any:
        """Return this batch's rows of an option that has a row per sample of the dataset, and any other unchanged."""
        if not self.has_row_per_sample(option):
            return option
        rows = self.dataset_indices(len(option), f"`{name}`", "pass a function of the inputs")
        return [option[row] for row in rows.tolist()] if isinstance(option, list) else as_tensor(option, name)[rows]

    def dataset_indices(self, length: int, what: str, alternative: str) -> Tensor:
        """Return the ``(B,)`` indices of this batch's samples in an array with a row per sample of the dataset.

        Raise if the array's ``length`` is wrong or the indices are unknown. The error names the array as ``what``, and
        suggests the ``alternative``.
        """
        if self.positions is None:
            rows = torch.arange(length if self.size is None else self.size, device="cpu")
            check_row_count(what, length, len(rows))
            return rows
        if self.extent.start is None or self.size is None:
            raise ValueError(
                f"{what} has a row for each sample, but the loader does not show which samples a batch holds, as a "
                "`collate_fn` may sort them. Use a DataLoader in the dataset's order and with the default "
                f"`collate_fn`, or a list of batches such as `list(loader)`. Or {alternative}."
            )
        rows = self.positions - self.extent.start
        check_row_count(what, length, self.extent.size or max(length, int(rows.max()) + 1))
        return rows

    def masked(self, mask: object) -> "Batch":
        """Return the batch with the user's ``mask``, or with no mask if it is None."""
        return replace(self, mask=None if mask is None else _masks(mask))

    def in_columns(self, wanted: tuple[Columns | None, ...], what: str) -> "Batch":
        """Return the batch with its DataFrame columns and category codes converted to another batch's, ``wanted``."""
        if self.source is not None or self.columns == wanted or len(self.columns) != len(wanted):
            return self
        tables = {
            position: torch.from_numpy(reference.convert_from(table.numpy(force=True), current, what)).to(table.device)
            for position, (table, current, reference) in enumerate(
                zip(tensors_in(self.inputs), self.columns, wanted, strict=True)
            )
            if current and reference and current != reference
        }
        return replace(self, inputs=with_tensors(self.inputs, tables), columns=wanted)

    def resized(self, new_size: int, size: int) -> "Batch":
        """Return the first ``new_size`` of the batch's ``size`` samples, wrapping around if there are too few."""
        return self.rows(torch.arange(new_size) % size, size)


def check_row_count(what: str, length: int, samples: int) -> None:
    """Raise unless ``what``, which has ``length`` values, has one for each sample."""
    if length != samples:
        raise ValueError(f"{what} has {length} values, and the data has {samples} samples: give one each.")


def is_bare(batch: object) -> bool:
    """Check whether a batch holds only inputs and no labels: an array, a DataFrame, or texts."""
    return is_texts(listed(batch)) or is_array(batch) or are_pairs(batch)


def read_batch(
    batch: object, unpack: UnpackFn | None = None, mask: MaskFn | None = None, *, regions: bool = False
) -> Batch:
    """Convert a user's batch to a ``Batch``.

    A third item in a tuple is accepted only if ``regions`` is true, since it could be anything.
    """
    inputs, labels, given_regions, *_ = *split_batch(batch, unpack, regions), None, None
    read = Batch.of(inputs, labels)
    # `unpack` may have taken the inputs out of a dict, so look their keys up in the original batch.
    keys = {id(tensor): key for key, tensor in keyed_tensors(batch)}
    pairs = zip(read.names, tensors_in(plain(inputs) if read.subclasses else read.inputs), strict=True)
    names = tuple(name or keys.get(id(tensor), "") for name, tensor in pairs)
    is_raw_text = (
        given_regions is not None and texts_in(read.inputs) and all(x.ndim < 2 for x in tensors_in(read.inputs))
    )
    return replace(
        read,
        names=names,
        regions=without_subclasses(
            plain(read_rationales(given_regions) if is_raw_text else stacked_boxes(given_regions))
        ),
        mask=None if mask is None else _masks(mask(read.inputs)),
        attention_mask=None if "attention_mask" in names else _find_tensor("attention_mask", batch),
        special_tokens_mask=_find_tensor("special_tokens_mask", read.inputs, batch),
    )


def split_batch(batch: object, unpack: UnpackFn | None, regions: bool) -> Sequence[object]:
    """Return a batch's inputs, followed by its labels and regions if it has them."""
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


def _frames_in(value: object) -> Iterator[Any]:
    """Yield, for each tensor that ``value`` will hold after conversion, the DataFrame it comes from or None."""
    if isinstance(value, Tensor):
        yield None
    elif is_frame(value):
        yield value
    elif isinstance(value, Mapping | tuple | list) and not is_texts(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _frames_in(item)
    elif is_array(listed(value)):
        yield None


def _find_tensor(key: str, *containers: object) -> Tensor | None:
    """Return the first tensor stored under ``key`` in any of the containers, or None."""
    return next((as_plain(tensor) for name, tensor in keyed_tensors(containers) if name == key), None)


def _masks(given: object) -> tuple[Tensor | None, ...]:
    items = given if isinstance(given, tuple) else (given,)
    return tuple(None if item is None else as_tensor(item, "mask") for item in items)
