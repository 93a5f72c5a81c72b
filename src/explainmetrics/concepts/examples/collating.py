"""Collating concept examples with a ``collate_fn`` of the user's own."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from explainmetrics.concepts.examples.protecting import DEPTH, collate_copies
from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Collation
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.batch import is_bare
from explainmetrics.data.loading.own_generators import OwnGenerators
from explainmetrics.data.nested import is_array, is_numbers
from explainmetrics.data.objects import parts_of, tensors_by_path
from explainmetrics.data.texts import mark_text_columns

_TRIALS = 4
_OWN_LOADER = "wrap them in a DataLoader, with the `collate_fn` that they need, or with none if they are finished."


class ExampleCollator:
    """Collates examples with the evaluated data's ``collate_fn``, which may pad, tokenize or normalise them.

    Bare inputs are only stacked, unless the evaluated samples are bare too. ``what`` names the set in errors.
    """

    def __init__(self, collation: Collation, what: str) -> None:
        self._collation, self._collate_fn, self._what = collation, collation.collate_fn, what
        self._applies: bool | None = None

    def __call__(self, samples: object) -> object:
        if not isinstance(samples, list):  # the dataset's `__getitems__` has made a batch
            return self._collate(samples, applies=True)
        if (example := next((x for x in samples if x is not None), None)) is None:
            return None
        if self._applies is None:
            is_labelled = self._collation.takes_lists and not _is_bare(example)
            self._applies = is_labelled or self.applies_to_bare(example)
        return self._collate(samples, applies=self._applies)

    def _collate(self, samples: Any, *, applies: bool) -> object:
        if applies and self._collation.is_wrapped:
            raise ValueError(
                f"{self._what} cannot be collated like the evaluated data, which is a wrapper or an iterator around a "
                f"DataLoader and may do more than its `collate_fn`. To say how to collate these examples, {_OWN_LOADER}"
            )
        try:
            if applies:
                return collate_copies(self._collate_fn, samples)
            return mark_text_columns(default_collate([x for x in samples if x is not None]), is_collated=True)
        except Exception as error:  # from the user's own function, which may raise anything
            if is_out_of_memory(error):
                raise
            raise TypeError(
                f"{self._what} cannot be collated like the evaluated data ({error!r}). Its samples need the same form "
                f"as those of the evaluated DataLoader, with any labels. Or {_OWN_LOADER}"
            ) from error

    def applies_to_bare(self, example: object) -> bool:
        """Check whether an example that may be finished is like the evaluated samples. Raise if that is unsafe."""
        self._check_keeps_values(example)
        return self._collation.takes_lists and _structure(example) in map(_structure, self._samples)

    def _check_keeps_values(self, example: object) -> None:
        """Raise unless a trial shows that the ``collate_fn`` leaves the values of arrays like the example's alone."""
        arrays, takes_lists = _arrays_in(example), self._collation.takes_lists
        if not arrays:
            return
        # Without automatic batching, the evaluated items may be whole batches of such examples.
        kinds = set(map(_kind, arrays if takes_lists else [*arrays, *(x[None] for x in arrays)]))
        stand_in = (arrays[0], 0) if _is_bare(example) else example
        trials = [x for x in map(self._changed_kinds, self._samples or [stand_in]) if x is not None]
        if not trials or any(kinds & changed for changed in trials):
            raise ValueError(
                f"{self._what} may or may not need what the evaluated DataLoader's `collate_fn` does to its samples' "
                f"values. To say which it is for these examples, {_OWN_LOADER}"
            )

    @cached_property
    def _samples(self) -> list[object]:
        """The first few evaluated samples. A stream gives none, since it may not restart."""
        dataset: Any = self._collation.dataset
        samples = []
        with logging_errors("Loading evaluated samples"), OwnGenerators(dataset).kept(), keep_random_state(None, 0):
            for index in range(0 if isinstance(dataset, IterableDataset) else min(len(dataset), _TRIALS)):
                samples.append(dataset[index])
        return [x for x in samples if x is not None]

    def _changed_kinds(self, sample: object) -> set[tuple[int, bool]] | None:
        """Return the kinds of a sample's arrays whose values do not all reach the batch. None if it gives no batch."""
        with logging_errors("Collating a sample"), keep_random_state(None, 0):
            samples = [sample] if self._collation.takes_lists else sample
            if batch := _arrays_in(collate_copies(self._collate_fn, samples)):
                return {_kind(x) for x in _arrays_in(sample) if not any(_holds_values(y, x) for y in batch)}
        return None


def _is_bare(sample: object) -> bool:
    return is_array(sample) or isinstance(sample, str) or is_single(sample)


def is_single(item: object) -> bool:
    """Check for inputs alone in a tuple, as a ``TensorDataset`` of one tensor yields them."""
    return isinstance(item, list | tuple) and len(item) == 1 and not is_bare(item)


def _structure(sample: Any) -> object:
    if is_array(sample) or is_numbers(sample):
        return np.ndim(sample)
    if isinstance(sample, list | tuple):
        return tuple(map(_structure, sample))
    return str if isinstance(sample, str) else None


def _arrays_in(value: object, depth: int = DEPTH) -> list[Tensor]:
    """Return the arrays and lists of numbers in a sample or batch, as tensors. Scalars are left out."""
    if isinstance(value, Tensor):
        return [value] if value.ndim else []
    if isinstance(value, np.ndarray) or is_numbers(value):
        array = np.array(value)
        return _arrays_in(torch.from_numpy(array)) if array.dtype.kind in "biuf" else []
    return [x for part in parts_of(value).values() for x in _arrays_in(part, depth - 1)] if depth else []


def _kind(array: Tensor) -> tuple[int, bool]:
    return array.ndim, array.is_floating_point()


def _holds_values(batch: Tensor, array: Tensor) -> bool:
    """Check whether a batch has an array's values: in their places, or anywhere if it is padded or transposed."""
    values = array.to(batch.dtype) if batch.is_floating_point() else array
    values, batch = (x.cpu().double().nan_to_num().squeeze() for x in (values, batch))
    return torch.equal(values, batch) if values.shape == batch.shape else bool(torch.isin(values, batch).all())


def is_reversed(batch: object, other: object, size: int) -> bool:
    """Check that two collated batches show the same ``size`` samples in opposite orders. False if they cannot tell."""
    first, second = ([x for _, x in tensors_by_path(item) if x.shape[:1] == (size,)] for item in (batch, other))
    if len(first) != len(second) or all(map(torch.equal, first, second)):
        return False
    return all(torch.equal(x, y.flip(0)) for x, y in zip(first, second, strict=True))
