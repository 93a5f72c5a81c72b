"""Collating concept examples with a ``collate_fn`` of the user's own."""

from copy import copy

import torch
from torch.utils.data import default_collate

from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.types import CollateFn
from explainmetrics.data.batch import is_bare
from explainmetrics.data.nested import is_array
from explainmetrics.data.objects import tensors_by_path
from explainmetrics.data.texts import mark_text_columns


def collate_examples(collate_fn: CollateFn, what: str, samples: list[object]) -> object:
    """Collate examples with the evaluated data's ``collate_fn``, which may pad, tokenize or normalise them.

    Bare inputs are finished already, and are only stacked. ``what`` names the set in errors.
    """
    are_bare = is_array(samples[0]) or isinstance(samples[0], str) or is_single(samples[0])
    try:
        if are_bare:
            return mark_text_columns(default_collate(samples), is_collated=True)
        return collate_fn([copy(sample) for sample in samples])  # it may pop their entries
    except Exception as error:  # from the user's own function, which may raise anything
        if is_out_of_memory(error):
            raise
        raise TypeError(
            f"{what} cannot be collated like the evaluated data ({error!r}). Give its samples the same form as those "
            "of the evaluated DataLoader, with any labels. If they need none of its `collate_fn`'s work, wrap them in "
            "a DataLoader."
        ) from error


def is_single(item: object) -> bool:
    """Check for inputs alone in a tuple, as a ``TensorDataset`` of one tensor yields them."""
    return isinstance(item, list | tuple) and len(item) == 1 and not is_bare(item)


def is_reversed(batch: object, other: object, size: int) -> bool:
    """Check that two collated batches show the same ``size`` samples in opposite orders. False if they cannot tell."""
    first, second = ([x for _, x in tensors_by_path(item) if x.shape[:1] == (size,)] for item in (batch, other))
    if len(first) != len(second) or all(map(torch.equal, first, second)):
        return False
    return all(torch.equal(x, y.flip(0)) for x, y in zip(first, second, strict=True))
