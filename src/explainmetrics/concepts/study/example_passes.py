"""The forward passes that turn a study's concept examples into activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, tee

import numpy as np
import torch

from explainmetrics.concepts.examples.activations import SKETCH, Activations
from explainmetrics.concepts.examples.comparisons import ConceptSets
from explainmetrics.concepts.examples.scale import Peaks, check_scale, peaks
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.examples.sources import sketch_of
from explainmetrics.concepts.sinks import SinkSearch
from explainmetrics.concepts.study.options import Study
from explainmetrics.core.checks import describe
from explainmetrics.core.runtime import Runtime
from explainmetrics.data.batch import Batch
from explainmetrics.data.frames import Columns
from explainmetrics.data.nested import tensors_in
from explainmetrics.evaluation.pictures import Names, sample_pictures
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import is_from_the_model
from explainmetrics.model.pooling import Pooling, pooled_layouts
from explainmetrics.model.sizing import split_by_batch_size, split_to_fixed_size
from explainmetrics.plots.pictures import Picture

_PICTURES_PER_SET, _MAX_PICTURED_CONCEPTS = 5, 50


class ExamplePasses:
    """Runs sets of examples through the model, and pools their activations.

    ``like`` is an evaluated batch whose scale the examples must match, or None to skip that check. The columns of
    DataFrames are reordered to match ``columns``.

    Attributes:
        pictures: Thumbnails of each set's first examples, by name. Only for sets whose first batch ran on this rank.
    """

    def __init__(
        self, study: Study, model: BoundModel, runtime: Runtime, like: Batch | None, columns: tuple[Columns | None, ...]
    ) -> None:
        self._columns = columns
        self._options, self._model, self._runtime, self._reference = study.options, model, runtime, like
        self._started: dict[ExampleSet, Iterator[tuple[int, Batch]]] = {}
        self._pictured_rows: dict[ExampleSet, dict[str, Sequence[int]]] = {}
        self.pictures: dict[str, list[Picture]] = {}

    def draw(self, concepts: ConceptSets) -> None:
        """Choose the examples of each concept and its negatives that :meth:`activate` keeps thumbnails of."""
        for name, (own, *_), sides, _ in concepts.comparisons[:_MAX_PICTURED_CONCEPTS]:
            rows = range(_PICTURES_PER_SET) if sides is None else np.flatnonzero(sides > 0).tolist()
            self._pictured_rows.setdefault(concepts.sets[own.number], {})[name] = rows[:_PICTURES_PER_SET]
        for name, (_, *others), *_ in concepts.comparisons[:_MAX_PICTURED_CONCEPTS]:
            for other in others:
                shared = sum(other in x.members for x in concepts.comparisons) > 1
                title = "Without the concepts" if shared else f"Without {name}"
                self._pictured_rows.setdefault(concepts.sets[other.number], {title: range(_PICTURES_PER_SET)})

    def search(self, examples: ExampleSet) -> SinkSearch:
        """Search a set's first examples for sinks: outlier positions that mean pooling leaves out."""
        search = SinkSearch(self._options.channel_dim)
        for _, batch in self._preview(examples):
            with _naming_set_in_errors(examples, batch):
                if search.see(self._model, batch):
                    break
        return search

    def check_same_on_every_rank(self, sets: Sequence[ExampleSet]) -> None:
        """Raise if a set's size or values differ between ranks.

        For a set that is not in memory, only the values of the first batch are compared.
        """
        if self._runtime.world_size == 1:
            return
        local = [
            (x.size, [_checksums(batch) for _, batch in islice(self._preview(x), None if x.is_in_memory else 1)])
            for x in sets
        ]
        gathered = self._runtime.gather(local)
        for examples, ((size, first), *others) in zip(sets, zip(*gathered, strict=True), strict=True):
            if not all(size == other[0] and _are_close(first, other[1]) for other in others):
                raise ValueError(
                    f"{examples.what} differs between the ranks. Give every rank the same examples, drawn with one "
                    "seed. If each rank holds its own share of them, pass `sharded_examples=True`."
                )

    def _preview(self, examples: ExampleSet) -> Iterator[tuple[int, Batch]]:
        """Return an iterator for peeking at a set's first batches.

        A stream may not be restartable, so its batches are buffered for :meth:`activate`.
        """
        batches = self._started.pop(examples, None) or self._batches(examples, 0, 1)
        if examples.num_batches is None or self._runtime.world_size == 1:
            batches, self._started[examples] = tee(batches)
        return batches

    def activate(
        self, poolings: Mapping[str, Pooling], examples: ExampleSet, first: int, step: int
    ) -> Iterator[tuple[int, Activations]]:
        """Yield the index and the pooled activations of every ``step``-th batch, starting at ``first``."""
        model, batch_peaks = self._model, list[Peaks]()
        for number, batch in self._started.pop(examples, None) or self._batches(examples, first, step):
            if number % step != first:
                continue
            with _naming_set_in_errors(examples, batch):
                pieces = model.retrying(partial(self._in_pieces, batch, poolings), batch)
            if len(pieces) > 1:
                pieces = [{layer: torch.cat([piece[layer] for piece in pieces]) for layer in pieces[0]}]
            if batch.positions is not None:  # undo the step's sorting: groups and tables refer to the original order
                pieces = [{layer: x[batch.positions.argsort().to(x.device)] for layer, x in pieces[0].items()}]
            for name, rows in self._pictured_rows.get(examples, {}).items() if number == 0 else ():
                names = Names().completed_by(model, None)
                self.pictures[name] = sample_pictures(model, batch, [x for x in rows if x < (batch.size or 0)], names)
            if self._reference is not None:
                batch_peaks.append(peaks(model, batch))
            yield number, pieces[0]
        if self._reference is not None:
            check_scale(examples.what, batch_peaks, peaks(model, self._reference))

    def _batches(self, examples: ExampleSet, first: int, step: int) -> Iterator[tuple[int, Batch]]:
        options, runtime = self._options, self._runtime

        def read(batch: object) -> Batch:
            parsed = examples.read(batch, runtime, options.unpack, options.mask)
            self._columns = self._columns or parsed.columns
            return self._model.prepare(parsed.in_columns(self._columns, examples.what))

        return examples.batches(first, step, options.seed, read, runtime)

    def _in_pieces(self, batch: Batch, poolings: Mapping[str, Pooling]) -> list[Activations]:
        """Split a batch to sizes that the model can run, and return each piece's pooled activations."""
        model = self._model
        return [
            self._pooled(x, poolings)
            for piece in split_by_batch_size(model, batch)
            for x in split_to_fixed_size(model, piece)
        ]

    def _pooled(self, batch: Batch, poolings: Mapping[str, Pooling]) -> Activations:
        forward_pass = self._model.activations(batch, masks=self._options.pool is not None, stop_early=True)
        layouts = pooled_layouts(forward_pass, list(poolings), self._options.pool)
        activations = {
            layer: pooling.activations(forward_pass.values(layer), layouts.get(layer))[batch.real]
            for layer, pooling in poolings.items()
        }
        device = next(iter(activations.values())).device
        return activations | {SKETCH: sketch_of(batch.inputs, forward_pass.size)[batch.real].to(device)}


@contextmanager
def _naming_set_in_errors(examples: ExampleSet, batch: Batch) -> Iterator[None]:
    """Re-raise an error that the examples' structure may have caused as a ``TypeError`` that names the set."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, TypeError | LookupError) and not is_from_the_model(error):
            raise
        raise TypeError(
            f"{examples.what} reached the model as {describe(batch.inputs)}, and failed: {str(error).rstrip('.')}. "
            "Its examples need the structure of the evaluated inputs, and the same preprocessing, such as tokenizing."
        ) from error


def _checksums(batch: Batch) -> list[tuple[float, float]]:
    """Return a checksum that depends on values and their order, and the norm, for each input tensor."""
    values = [x.detach().cpu().double().nan_to_num(0, 0, 0).flatten() for x in tensors_in(batch.inputs)]
    return [(float(x @ torch.arange(len(x), device="cpu").double().cos()), float(x.norm())) for x in values]


def _are_close(ours: Sequence[list[tuple[float, float]]], theirs: Sequence[list[tuple[float, float]]]) -> bool:
    """Compare two ranks' checksums with a tolerance, since two machines may round a transform differently."""
    first, second = (np.array(list(chain.from_iterable(x))).reshape(-1, 2) for x in (ours, theirs))
    return first.shape == second.shape and bool((abs(first - second) <= 1e-5 * first[:, 1:]).all())
