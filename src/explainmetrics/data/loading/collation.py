"""Finding the ``collate_fn`` of the evaluated data, which concept examples get too."""

from torch.utils.data import DataLoader
from tqdm import tqdm

from explainmetrics.core.runtime import Collation
from explainmetrics.core.torch_private import loader_behind
from explainmetrics.data.loading.references import reachable
from explainmetrics.data.loading.samples import PLAIN_COLLATE_FNS


def find_collation(data: object) -> Collation | None:
    """Return how a DataLoader, or one behind a wrapper or iterator, makes its batches. None for the default way."""
    if isinstance(data, tqdm):
        return find_collation(data.iterable)
    if isinstance(data, list | tuple):
        return None
    loaders = [data] if isinstance(data, DataLoader) else _loaders_in(data)
    # Fabric's wrapper, for one, presents the loader's `collate_fn` as its own.
    named = [x for x in loaders if x.collate_fn is getattr(data, "collate_fn", None)]
    for loader in named[:1] or loaders:
        if loader.collate_fn not in PLAIN_COLLATE_FNS:
            takes_lists = loader.batch_sampler is not None
            return Collation(loader.collate_fn, loader.batch_size, loader.dataset, takes_lists, is_wrapped=not named)
    return None


def _loaders_in(wrapper: object) -> list[DataLoader[object]]:
    found = reachable(wrapper, None, DataLoader, enters_iterators=True)
    loaders = (x if issubclass(type(x), DataLoader) else loader_behind(x) for x in found)
    return [x for x in loaders if x is not None]
