"""Adapters that reduce per-pixel or per-token outputs to one row of class scores per sample."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from explainmetrics.adapters.base import Adapter
from explainmetrics.adapters.text import check_mask_is_named, named_input
from explainmetrics.core.checks import check_choice, check_count, describe
from explainmetrics.core.faults import refuse
from explainmetrics.core.rows import per_row
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.labels import IGNORED
from explainmetrics.data.nested import tensors_in
from explainmetrics.data.regions import interpolated
from explainmetrics.data.texts import is_texts
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import device_of, to_model
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.trace.endings import Scale

Where = Literal["predicted", "labelled"]
_THRESHOLDS = {"logit": 0.0, "probability": 0.5, "log_probability": math.log(0.5)}


@dataclass(frozen=True)
class ClassPositions(Adapter):
    """An adapter that averages every class's outputs over the positions that belong to class ``index``."""

    index: int
    positions: Where = "predicted"
    forward: Forward | None = None
    is_classifier = reads_one_tensor = True

    def __post_init__(self) -> None:
        check_count("index", self.index, 0)
        check_choice("positions", self.positions, get_args(Where))

    @abstractmethod
    def _classes_first(self, outputs: Tensor, size: torch.Size | None) -> Tensor:
        """Return the outputs as ``(B, n_classes, *positions)``, resized to ``size`` if one is given."""

    @abstractmethod
    def _flags_per_class(self, batch: Batch) -> Tensor | None:
        """Return the labels as ``(B, n_classes, *positions)`` if they have a channel per class, or else None."""

    def _real(self, model: Model, inputs: object) -> Tensor | None:
        """Return a mask of the positions that are neither padding nor special tokens, or None if all count."""
        return None

    def label_rows(self, batch: Batch) -> Tensor | None:
        flags = self._flags_per_class(batch)
        return None if flags is None else flags.movedim(1, -1).flatten(0, -2)

    @abstractmethod
    def _check(self, batch: Batch, model: BoundModel, positions: torch.Size) -> None:
        """Raise if the batch's ``positions`` would be misread."""

    def __call__(self, model: Model, inputs: object, held: Tensor | None = None) -> Tensor:
        if held is not None:
            flags = held
            outputs = self._classes_first(find_tensor(self.call_model(model, inputs)), flags.shape[1:])
        else:  # a probing pass, or concept examples, for which only a layer's activations are read
            inputs = to_model(self.convert(Batch.of(inputs)).inputs, model) if is_texts(inputs) else inputs
            outputs = self._classes_first(find_tensor(self.call_model(model, inputs)), None)
            flags, _ = self._followed(self._predicted(outputs.detach(), "logit", overlap=False), model, inputs)
        if outputs[:, 0].shape != flags.shape:
            raise ValueError(
                f"The positions to follow have shape {tuple(flags.shape)}, and the outputs have them as "
                f"{tuple(outputs[:, 0].shape)}. Labels must be a class index for each of the outputs' positions."
            )
        weights = flags.flatten(1).float()
        with torch.autocast(outputs.device.type, enabled=False):  # float16 cannot add up a large region
            totals = torch.einsum("bcp,bp->bc", outputs.flatten(2).float(), weights)
        return totals / weights.sum(1, keepdim=True)

    def hold(self, batch: Batch, model: BoundModel) -> Batch:
        width = model.facts(batch).width or 0
        if self.index >= max(2, width):
            raise ValueError(f"`index` is {self.index}, but the model has {max(2, width)} classes, numbered from 0.")
        if self.positions == "labelled":
            flags = self._labelled(batch).to(device_of(model.model))
        else:
            outputs = self._classes_first(find_tensor(model.outputs(batch.inputs)), None)
            everywhere = batch.holding(torch.ones_like(outputs[:, 0], dtype=torch.bool))
            facts = model.facts(everywhere)
            task = model.task(facts, batch)
            task.require(replace(batch, labels=self.label_rows(batch)))
            flags = self._predicted(outputs, facts.scale, overlap=task.name == "multilabel")
        self._check(batch, model, flags.shape[1:])
        flags, has_any = self._followed(flags, model.model, batch.inputs)
        return replace(batch.holding(flags), labels=torch.where(has_any, self.index, IGNORED), follows_positions=True)

    def _followed(self, flags: Tensor, model: Model, inputs: object) -> tuple[Tensor, Tensor]:
        """Remove padding from the flagged positions. Return them, and which samples have any.

        A sample without any gets all positions, so that its mean stays finite.
        """
        real = self._real(model, inputs)
        flags = flags if real is None or real.shape != flags.shape else flags & real
        has_any = flags.flatten(1).any(1)
        return flags | ~per_row(has_any, flags), has_any

    def _predicted(self, outputs: Tensor, scale: Scale, *, overlap: bool) -> Tensor:
        """Return a mask of the positions predicted as class ``index``. ``overlap`` is true for multi-label tasks."""
        if overlap:
            return outputs[:, self.index] > _THRESHOLDS[scale]
        classes = outputs[:, 0] > _THRESHOLDS[scale] if outputs.shape[1] == 1 else outputs.argmax(1)
        return classes == self.index

    def _labelled(self, batch: Batch) -> Tensor:
        """Return a mask of the positions labelled as class ``index``."""
        if (flags := self._flags_per_class(batch)) is not None and self.index < flags.shape[1]:
            return flags[:, self.index] > 0.5
        labels = None if batch.labels is None else as_tensor(batch.labels, "labels")
        if labels is None or labels.ndim < 2:
            raise ValueError(
                f'`positions="labelled"` needs a class index for each position as the labels, got {describe(labels)}.'
            )
        refuse(labels != labels.long(), "`labels` must be a class index for each position. Undo any scaling of masks.")
        return (labels.squeeze(1) if labels.ndim > 2 else labels) == self.index


class Segmentation(ClassPositions):
    """An adapter that follows one class of a segmentation model, whose outputs are ``(B, n_classes, ...)``.

    Pass it as ``forward``. It returns ``(B, n_classes)`` scores.

    The class's score is its mean output over its pixels. Those are found once, for the intact input, and stay the same
    while features are removed. A sample without any is left out. A single channel is class 1 against class 0.
    In a multi-label task, a class is predicted wherever its own probability is above a half.

    Args:
        index: The class.
        positions: ``"predicted"``, or ``"labelled"`` for the pixels at which the batch's labels hold ``index``. Outputs
            that are coarser than the labels are resized.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
    """

    def _classes_first(self, outputs: Tensor, size: torch.Size | None) -> Tensor:
        if outputs.ndim not in (3, 4, 5):
            raise ValueError(f"`Segmentation` needs outputs of shape (B, n_classes, ...), got {describe(outputs)}.")
        if size is None or outputs.shape[2:] == size or len(size) != outputs.ndim - 2:
            return outputs
        _check_same_grid(outputs.shape[2:], size)
        return interpolated(outputs, size)

    def _flags_per_class(self, batch: Batch) -> Tensor | None:
        images = tensors_in(batch.inputs)
        if not images or getattr(batch.labels, "ndim", 0) != images[0].ndim or images[0].ndim < 3:
            return None
        labels = as_tensor(batch.labels, "labels")
        # The labels may be coarser than the image. The grid check rules out class indices of shape (B, H, W, 1).
        has_channels = labels.shape[1] > 1 and _is_grid_on(labels.shape[2:], images[0].shape[2:])
        return labels if has_channels else None

    def _check(self, batch: Batch, model: BoundModel, positions: torch.Size) -> None:
        image, site = tensors_in(batch.inputs)[0], model.facts(batch).sites[0]
        if site.channels is not None and self.positions == "predicted":
            _check_same_grid(
                positions, [size for axis, size in enumerate(image.shape) if axis not in (0, site.channels)]
            )


def _is_grid_on(positions: Sequence[int], expected: Sequence[int]) -> bool:
    """Check whether a spatial size matches ``expected``, up to about the same scaling or crop in every dimension."""
    ratios = [size / expected_size for size, expected_size in zip(positions, expected, strict=False)]
    return len(positions) == len(expected) and max(ratios) <= 1.5 * min(ratios)


def _check_same_grid(outputs: Sequence[int], expected: Sequence[int]) -> None:
    if not _is_grid_on(outputs, expected):
        raise ValueError(
            f"With the classes on axis 1, the outputs have the positions {tuple(outputs)}, which are no grid on "
            f"{tuple(expected)}. Have `forward` return (B, n_classes, ...), also for a single class."
        )


class TokenClassification(ClassPositions):
    """An adapter that follows one class of a token classifier, whose outputs are ``(B, T, n_classes)``.

    Pass it as ``forward``. It returns ``(B, n_classes)`` scores.

    The class's score is its mean logit over its real tokens. Those are found once, for the intact input, and stay the
    same while tokens are removed. A sample without any is left out.

    Args:
        index: The class.
        positions: ``"predicted"``, or ``"labelled"`` for the tokens at which the batch's labels hold ``index``.
        forward: ``forward(model, inputs)``, or :class:`Tokenized`.
    """

    def _classes_first(self, outputs: Tensor, size: torch.Size | None) -> Tensor:
        if outputs.ndim != 3:
            raise ValueError(
                f"`TokenClassification` needs outputs of shape (B, T, n_classes), got {describe(outputs)}."
            )
        return outputs.transpose(1, 2)

    def _flags_per_class(self, batch: Batch) -> Tensor | None:
        return as_tensor(batch.labels, "labels").transpose(1, 2) if getattr(batch.labels, "ndim", 0) == 3 else None

    def _check(self, batch: Batch, model: BoundModel, positions: torch.Size) -> None:
        check_mask_is_named(type(self).__name__, batch, model.model)

    def _real(self, model: Model, inputs: object) -> Tensor | None:
        mask, special = (named_input(name, model, inputs) for name in ("attention_mask", "special_tokens_mask"))
        if special is None:
            return None if mask is None else mask != 0
        return special == 0 if mask is None else (special == 0) & (mask != 0)
