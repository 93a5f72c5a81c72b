"""Finding the sample that ``DistributedSampler`` repeats to give every rank the same number."""

import warnings
from collections.abc import Sized

from torch.utils.data import BatchSampler, DistributedSampler

from explainmetrics.core.runtime import Runtime
from explainmetrics.evaluation.loaders import sampler_of

# The samplers of torch and of both Lightning packages, which are known to put the padding last in a rank's stream.
_KNOWN = ("DistributedSampler.__iter__", "DistributedSamplerWrapper.__iter__")
_LIBRARIES = ("torch", "lightning", "lightning_fabric")


class RepeatedSample:
    """Follows one loader through one run. A rank has at most one repeated sample, and it comes last."""

    def __init__(self, loader: object) -> None:
        self._batch, self._rows = -1, 0
        self._loader = loader
        batches, sampler = getattr(loader, "batch_sampler", None), sampler_of(loader)
        self._is_foreign = not isinstance(sampler, DistributedSampler)
        if not isinstance(sampler, DistributedSampler):
            return
        real = len(sampler.dataset)  # type: ignore[arg-type]
        if len(range(sampler.rank, real, sampler.num_replicas)) >= len(sampler):
            return
        stock = batches is None or type(batches).__iter__ is BatchSampler.__iter__
        if not stock or not _is_known(sampler) or not getattr(loader, "in_order", True):
            _warn("a custom sampler or `in_order=False` hides where it is")
        elif batches is None:  # each item is a batch already
            self._batch = len(sampler) - 1
        else:
            self._batch, row = divmod(len(sampler) - 1, batches.batch_size)
            self._rows = row + 1

    def real_rows(self, batch_number: int, rows: int | None) -> slice:
        """The rows of a batch that are not the repeat."""
        if batch_number != self._batch:
            return slice(None)
        if not self._rows:
            return slice(0)
        if rows not in (None, self._rows):
            _warn("the `collate_fn` adds or removes rows")
            return slice(None)
        return slice(-1)

    def check_total(self, batches: int, rows: int, runtime: Runtime) -> None:
        """Call on every rank, after the run. Another sampler's padding shows only in how much the ranks have drawn."""
        dataset = getattr(self._loader, "dataset", None)
        drawn = batches if getattr(self._loader, "batch_sampler", None) is None else rows
        sizes, draws = zip(*runtime.gather((len(dataset) if isinstance(dataset, Sized) else 0, drawn)), strict=True)
        # Ranks with datasets of their own draw all of them, and so do ranks that do not share one out.
        if self._is_foreign and len(set(sizes)) == 1 and sizes[0] < sum(draws) < sum(sizes):
            _warn(f"the ranks drew {sum(draws)} of {sizes[0]}, through a sampler that is no DistributedSampler")


def _is_known(sampler: DistributedSampler[object]) -> bool:
    method = type(sampler).__iter__
    return method.__qualname__ in _KNOWN and method.__module__.split(".")[0] in _LIBRARIES


def _warn(reason: str) -> None:
    warnings.warn(
        f"A sample that pads a rank's share is counted twice, because {reason}. "
        "Use the stock sampler, or a dataset whose size the number of ranks divides.",
        stacklevel=2,
    )
