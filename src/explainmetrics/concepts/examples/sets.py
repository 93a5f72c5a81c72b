"""Batching concept examples from any container, in a fixed order and with fixed seeds."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count
from operator import length_hint
from pathlib import Path
from typing import Any, TypeVar, cast
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from explainmetrics.concepts.examples.collating import ExampleCollator, is_reversed, is_single
from explainmetrics.concepts.examples.images import Images, Transform, images_in
from explainmetrics.concepts.examples.planned_batches import PlannedBatch, sampled_indices, seeded_loader
from explainmetrics.concepts.examples.protecting import protected_copy
from explainmetrics.concepts.fitting.contrasts import check_size
from explainmetrics.core import files
from explainmetrics.core.checks import describe
from explainmetrics.core.memory import is_out_of_memory
from explainmetrics.core.randomness import device_state, keep_random_state
from explainmetrics.core.runtime import ExampleReader, Runtime
from explainmetrics.core.subclasses import Subclass
from explainmetrics.core.types import Examples, FilePath, MaskFn, UnpackFn
from explainmetrics.data.batch import Batch, is_bare, read_batch
from explainmetrics.data.frames import Columns
from explainmetrics.data.loading.batching import mark_loader_text_columns, split
from explainmetrics.data.loading.loaders import private_copy, yields_batches
from explainmetrics.data.loading.order import keeping_order
from explainmetrics.data.loading.samples import (
    PLAIN_COLLATE_FNS,
    are_sequences,
    collated,
    is_indexed_dataset,
    runs_of_one_shape,
)
from explainmetrics.data.nested import is_array, listed

T = TypeVar("T")

_TRIAL_SIZE = 16
_END = object()  # not None, which a `collate_fn` returns for a batch that it skips


class ExampleSet:
    """A concept's examples, or the negatives.

    Batches are the same on every rank and at every run, so that they can be split among the ranks.

    Attributes:
        what: The set's name in error messages.
        size: The number of examples, or None if it is not known in advance.
        num_batches: The number of batches, or None likewise.
        is_in_memory: Whether the examples are tensors or arrays, whose batches need no loading.
        hides_sources: Whether a batch has hidden which example each row came from, where that matters. It had more
            rows than examples, as with windows or crops, or fewer in a set with ``groups`` or a table.
        rows_per_batch: The number of rows that each batch gave in the last run.
    """

    def __init__(
        self, what: str, source: Examples, step: int, transform: Transform | None = None, *, is_shard: bool = False
    ) -> None:
        self.what = what
        self.size: int | None = None
        self.num_batches: int | None = None
        self.hides_sources, self.rows_per_batch, self._needs_order = False, list[int](), False
        self._source: Iterable[object]
        self._plan: list[list[int]] | None = None
        self._columns: tuple[Columns | None, ...] = ()
        self._subclasses: Mapping[int, Subclass] = {}
        source = listed(source)
        images = images_in(source)
        if images is None and isinstance(source, str | os.PathLike):
            source = _load(source, what)
        # Images, tensors, and tuples or dicts of them are model inputs. Anything else yields batches, perhaps labelled.
        is_tuple = isinstance(source, tuple) and all(map(is_array, source))
        self._is_inputs = images is not None or is_bare(source) or is_tuple or isinstance(source, Mapping)
        self.is_in_memory = self._is_inputs and images is None
        self._listed, self._step = source if type(source) is list and images is None else [], step
        if images is not None:
            check_size(what, len(images), is_shard=is_shard)
            if transform is None:
                raise ValueError(
                    f"{what} is images. Pass the `transform` that makes a PIL image a tensor like the evaluated inputs."
                )
            self._source = DataLoader(Images(images, transform), batch_size=step)
        elif self._is_inputs:
            whole = Batch.of(source) if is_tuple else read_batch(source)
            pieces, self.size = split(whole.inputs, step, what)
            self._source, self.num_batches, self._columns = pieces, len(pieces), whole.columns
            self._subclasses = whole.subclasses
        elif is_indexed_dataset(source) or _differ_in_length(source):
            rows: Any = source
            self._source = DataLoader(rows, step, collate_fn=collated)
            self._plan = list(map(list, runs_of_one_shape(rows, step)))
            self.size, self.num_batches, self._is_inputs = len(rows), len(self._plan), isinstance(rows, list)
        else:
            self._source = _as_batches(source, step, what)
        self._is_dataset = not self._is_inputs and self._source is not source  # so it brings no `collate_fn`
        if self._plan is None and isinstance(self._source, DataLoader):
            self._plan_batches(self._source, step)
        if self.size is not None:
            check_size(what, self.size, is_shard=is_shard)

    @property
    def loaded(self) -> object:
        """What the batches are loaded from, or None if they are in memory."""
        return None if self.is_in_memory else self._source

    @property
    def expected_size(self) -> int:
        """The number of examples for estimates: the size, or else the length that a stream reports, or 0."""
        return self.size or length_hint(getattr(self._source, "dataset", None))

    @property
    def sources(self) -> list[int] | None:
        """For each row of the last run, the example that it was cut from. None if each example gave one row."""
        if self.size is None or self.size != self.num_batches or set(self.rows_per_batch) <= {1}:
            return None
        return [example for example, rows in enumerate(self.rows_per_batch) for _ in range(rows)]

    def load_one_at_a_time(self) -> None:
        """Give each example a batch of its own from now on, which shows the rows that it gives."""
        if self._plan is not None:
            self._plan = [[index] for indices in self._plan for index in indices]
            self.num_batches, self.hides_sources = len(self._plan), False
        elif self._is_dataset and isinstance(self._source, DataLoader):
            self._source = DataLoader(self._source.dataset, batch_size=1)

    def choose_batches(self, runtime: Runtime, *, needs_order: bool) -> None:
        """Load one example at a time if the ``collate_fn`` expects that, or may sort a set that ``needs_order``."""
        if self._is_inputs and self._listed and runtime.collation is not None:
            self._settle_list(ExampleCollator(runtime.collation, self.what))
        loader, self._needs_order = self._loader(runtime), needs_order
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None or loader.collate_fn in PLAIN_COLLATE_FNS:
            return
        takes_one = self._is_dataset and runtime.collation is not None and runtime.collation.batch_size == 1
        if takes_one or (needs_order and not self._keeps_order(loader, runtime.device)):
            self.load_one_at_a_time()

    def _settle_list(self, collator: ExampleCollator) -> None:
        """Take a list of texts, pairs or sequences for a dataset if the evaluated samples look the same."""
        if not collator.applies_to_bare(self._listed[0]):
            return
        self._source = loader = DataLoader(cast(Dataset[object], self._listed), self._step)
        self._is_dataset, self._is_inputs, self.is_in_memory = True, False, False
        self._plan_batches(loader, self._step)

    def _keeps_order(self, loader: DataLoader[object], device: torch.device) -> bool:
        """Check that reversing a batch's examples reverses its rows. A stream, which a trial would use up, fails."""
        if self._plan is None or self.size == self.num_batches:
            return False
        indices = list(chain(*self._plan))
        trial = indices[:: -(-len(indices) // _TRIAL_SIZE)]  # from all over, since neighbours may tie in length
        plan = [PlannedBatch(0, trial), PlannedBatch(0, trial[::-1])]
        with keep_random_state(device):
            forwards, backwards = seeded_loader(self._private(loader), plan, None)
        return is_reversed(forwards, backwards, len(trial))

    def _plan_batches(self, loader: DataLoader[object], step: int) -> None:
        """Divide a loader's indices into batches, unless it can only be iterated."""
        with keeping_order([loader]):
            indices = sampled_indices(private_copy(loader))
        if indices is not None:
            batches = loader.batch_sampler
            step = 1 if batches is None else getattr(batches, "batch_size", step)
            self._plan = [indices[start : start + step] for start in range(0, len(indices), step)]
            self.size, self.num_batches = None if batches is None else len(indices), len(self._plan)

    def _loader(self, runtime: Runtime) -> Iterable[object]:
        """Return the source of the batches. A dataset gets the evaluated data's ``collate_fn``."""
        source = self._source
        if not self._is_dataset or not isinstance(source, DataLoader) or runtime.collation is None:
            return source
        return DataLoader(source.dataset, source.batch_size, collate_fn=ExampleCollator(runtime.collation, self.what))

    def _private(self, loader: T) -> T:
        """Return a copy to iterate, which leaves the samples as they are. An ``ExampleCollator`` does that itself."""
        return private_copy(loader) if self._is_dataset else protected_copy(loader)

    def batches(
        self, first: int, step: int, seed: int, read: Callable[[object], Batch], runtime: Runtime
    ) -> Iterator[tuple[int, Batch]]:
        """Yield every ``step``-th batch from ``first``, with its index. A stream's others are loaded and dropped.

        Draws from the global generators depend on the seed, the set and the batch. A dataset's own generators are not
        seeded, since their state may define its samples. Call this inside ``ConceptSets.keeping_state``.
        """
        source, device = self._loader(runtime), runtime.device
        # Seeding a device disturbs cuDNN, so seed it only once loading is seen to use its random generator.
        done, drawn = -1, self._draw(source, first, step, seed, read, None)
        while True:
            with keep_random_state(device):
                before, item = device_state(device), next(drawn, None)
                if not torch.equal(device_state(device), before):
                    break
            if item is None:
                return
            done = item[0]
            yield item
        yield from (item for item in self._draw(source, first, step, seed, read, device) if item[0] > done)

    def _draw(
        self,
        loader: Iterable[object],
        first: int,
        step: int,
        seed: int,
        read: Callable[[object], Batch],
        device: torch.device | None,
    ) -> Iterator[tuple[int, Batch]]:
        """Yield what :meth:`batches` does, seeding each batch. The generator of ``device`` is seeded too, if given."""

        def seed_of(*key: int) -> int:
            return crc32(repr((seed, self.what, *key)).encode())

        numbers, source = count(), self._private(loader)
        if self._plan is not None and isinstance(source, DataLoader):
            plan = [PlannedBatch(seed_of(number), indices) for number, indices in enumerate(self._plan)]
            numbers, source = count(first, step), seeded_loader(source, plan[first::step], device)
        with keep_random_state(device, seed_of(-1)):
            iterator = iter(source)
        for number in numbers:
            with keep_random_state(device, seed_of(number)):
                if (drawn := self._next(iterator)) is _END:
                    return
            if drawn is None:
                self._note_rows(number, 0)
            elif number % step == first:
                with keep_random_state(device, seed_of(number, 1)):  # for the user's hooks
                    batch = read(drawn if self._is_inputs else mark_loader_text_columns(loader, drawn))
                self._note_rows(number, batch.size)
                yield number, batch

    def _next(self, batches: Iterator[object]) -> object:
        try:
            return next(batches, _END)
        except RuntimeError as error:
            if not self._is_dataset or "equal size" not in str(error):
                raise
            raise ValueError(
                f"{self.what} has samples that differ in shape. Wrap them in a DataLoader, with a `collate_fn` that "
                "pads them, or with `batch_size=None` if each is a batch already."
            ) from error

    def _note_rows(self, number: int, rows: int | None) -> None:
        if self._plan is not None and rows is not None and self.size not in (None, self.num_batches):
            examples = len(self._plan[number])
            self.hides_sources |= rows > examples or (self._needs_order and rows < examples)

    def read(self, batch: object, runtime: Runtime, unpack: UnpackFn | None, mask: MaskFn | None) -> Batch:
        """Parse one batch. Bare inputs go to the model as they are, and a full batch is read like an evaluated one."""
        reader: ExampleReader[Batch] | None = runtime.example_reader
        single = is_single(batch)
        if self._is_inputs or single or is_bare(batch):
            read = read_batch(batch if single else (batch, None), None, mask)
            read = replace(read, columns=self._columns or read.columns, subclasses=self._subclasses or read.subclasses)
            return read if reader is None else reader.read_bare(read, self.what, is_loaded=not self._is_inputs)
        try:
            if reader is None:
                return read_batch(batch, unpack, mask)
            return reader.read_whole(batch, self.what, unpack, mask)
        except Exception as error:  # from the user's own hooks or step, which may raise anything
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise
            raise TypeError(
                f"{self.what} yields batches that cannot be read like the evaluated ones ({error!r}). "
                "Have it yield the same structure, or bare inputs, or set `unpack`."
            ) from error


def _differ_in_length(source: Any) -> bool:
    return are_sequences(source) and len({np.shape(x) for x in source}) > 1


def _load(path: FilePath, what: str) -> Examples:
    if Path(path).suffix.lower() == ".npy":
        return cast(Examples, files.load_array(path))
    return cast(Examples, files.load(path, f"the examples of {what[0].lower()}{what[1:]}"))


def _as_batches(source: object, step: int, what: str) -> Iterable[object]:
    if isinstance(source, IterableDataset) and yields_batches(source):
        return source
    if not isinstance(source, tuple | Iterator):
        if isinstance(source, Dataset) or hasattr(source, "__getitem__"):
            return DataLoader(cast(Dataset[object], source), batch_size=step)
        if isinstance(source, Iterable):
            return source
    raise TypeError(
        f"{what} must be a tensor of model inputs, a tuple or dict of tensors, images, a list of samples, a Dataset "
        f"or a DataLoader; got {describe(source)}."
    )
