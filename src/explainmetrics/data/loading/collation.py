"""Finding the ``collate_fn`` of the evaluated data, which concept examples get too."""

import gc
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from explainmetrics.core.runtime import Collation
from explainmetrics.core.torch_private import collation_behind
from explainmetrics.data.loading.references import reachable
from explainmetrics.data.loading.samples import PLAIN_COLLATE_FNS


def find_collation(data: object) -> Collation | None:
    """Return how a DataLoader, or one behind a wrapper or iterator, makes its batches. None for the default way."""
    if isinstance(data, tqdm):
        return find_collation(data.iterable)
    if isinstance(data, list | tuple):
        return None
    if type(data) is islice:  # it passes the batches on as they are
        return next(filter(None, map(find_collation, filter(_is_iterator, gc.get_referents(data)))), None)
    if (own := _collation_of(data)) is not None:
        return None if own.collate_fn in PLAIN_COLLATE_FNS else own
    inner = list(filter(None, map(_collation_of, reachable(data, None, DataLoader, enters_iterators=True))))
    # Fabric's wrapper, for one, presents the loader's `collate_fn` as its own.
    named = [x for x in inner if x.collate_fn is getattr(data, "collate_fn", None)]
    custom = (x for x in named[:1] or inner if x.collate_fn not in PLAIN_COLLATE_FNS)
    return next((x._replace(is_wrapped=not named) for x in custom), None)


def _is_iterator(item: object) -> bool:
    return hasattr(type(item), "__next__")


def _collation_of(item: Any) -> Collation | None:
    """Return the collation of a DataLoader or of its iterator, and None for any other object."""
    if issubclass(type(item), DataLoader):
        return Collation(item.collate_fn, item.batch_size, item.dataset, item.batch_sampler is not None)
    return None if (parts := collation_behind(item)) is None else Collation(*parts)
