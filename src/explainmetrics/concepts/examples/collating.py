"""Collating concept examples with a ``collate_fn`` of the user's own."""

from copy import copy

import torch
from torch.utils.data import default_collate

from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import CollateFn
from explainmetrics.data.batch import is_bare
from explainmetrics.data.nested import is_array
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.data.texts import mark_text_columns


class ExampleCollator:
    """Applies the evaluated data's ``collate_fn``, which may pad, tokenize or normalise, to a set of examples.

    Bare inputs get the default ``collate_fn``. So do samples that only the default one accepts, since those are
    finished already. The first batch decides, so that all examples are treated alike.
    """

    def __init__(self, collate_fn: CollateFn, what: str) -> None:
        self._candidates, self._what = [collate_fn, _by_default], what

    def __call__(self, samples: list[object]) -> object:
        if is_array(samples[0]) or isinstance(samples[0], str) or is_single(samples[0]):
            return _by_default(samples)
        errors: list[Exception] = []
        for collate_fn in self._candidates:
            with logging_errors("Collating concept examples", raises_out_of_memory=True) as caught:
                batch = collate_fn([copy(sample) for sample in samples])  # it may pop their entries
                self._candidates = [collate_fn]
                return batch
            errors += caught
        raise TypeError(
            f"{self._what} has samples that cannot be collated ({errors[0]!r}). Give them the form of the evaluated "
            "DataLoader's samples, or pass a DataLoader with a `collate_fn` for them."
        ) from errors[0]


def is_single(item: object) -> bool:
    """Check for inputs alone in a tuple, as a ``TensorDataset`` of one tensor yields them."""
    return isinstance(item, list | tuple) and len(item) == 1 and not is_bare(item)


def is_reversed(batch: object, other: object, size: int) -> bool:
    """Check that two collated batches show the same ``size`` samples in opposite orders. False if they cannot tell."""
    first, second = ([x for _, x in tensors_by_path(item) if x.shape[:1] == (size,)] for item in (batch, other))
    if len(first) != len(second) or all(map(torch.equal, first, second)):
        return False
    return all(torch.equal(x, y.flip(0)) for x, y in zip(first, second, strict=True))


def _by_default(samples: list[object]) -> object:
    return mark_text_columns(default_collate(samples), is_collated=True)
