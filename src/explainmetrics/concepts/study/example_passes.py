"""The passes that turn a study's examples into activations."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, tee

import numpy as np
import torch

from explainmetrics.concepts.examples.activations import Activations
from explainmetrics.concepts.examples.comparisons import ConceptSets
from explainmetrics.concepts.examples.scale import Peaks, check_scale, peaks
from explainmetrics.concepts.examples.sets import ExampleSet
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

_DRAWN, _MOST_DRAWN = 5, 50  # examples of a set, and concepts


class ExamplePasses:
    """``like`` is an evaluated batch, whose scale the examples must have. DataFrames get the order of ``columns``.

    Attributes:
        pictures: By name, the first examples of the sets whose first batch this rank has run.
    """

    def __init__(
        self, study: Study, model: BoundModel, runtime: Runtime, like: Batch | None, columns: tuple[Columns | None, ...]
    ) -> None:
        self._columns = columns
        self._options, self._model, self._runtime, self._like = study.options, model, runtime, like
        self._begun: dict[ExampleSet, Iterator[tuple[int, Batch]]] = {}
        self._shown: dict[ExampleSet, dict[str, Sequence[int]]] = {}
        self.pictures: dict[str, list[Picture]] = {}

    def draw(self, concepts: ConceptSets) -> None:
        """Have :meth:`activate` keep pictures of these."""
        for name, (own, *_), sides, _ in concepts.comparisons[:_MOST_DRAWN]:
            rows = range(_DRAWN) if sides is None else np.flatnonzero(sides > 0).tolist()
            self._shown.setdefault(concepts.sets[own.number], {})[name] = rows[:_DRAWN]
        for name, (_, *others), *_ in concepts.comparisons[:_MOST_DRAWN]:
            for other in others:
                shared = sum(other in x.members for x in concepts.comparisons) > 1
                title = "Without the concepts" if shared else f"Without {name}"
                self._shown.setdefault(concepts.sets[other.number], {title: range(_DRAWN)})

    def search(self, examples: ExampleSet) -> SinkSearch:
        """For sinks, in a set's first examples."""
        search = SinkSearch(self._options.channel_dim)
        for _, batch in self._preview(examples):
            with _naming(examples, batch):
                if search.see(self._model, batch):
                    break
        return search

    def check_same_on_every_rank(self, sets: Sequence[ExampleSet]) -> None:
        """By their sizes and their values; of sets that must be loaded, only by the first batch's."""
        if self._runtime.world_size == 1:
            return
        own = [
            (x.size, [_outline(batch) for _, batch in islice(self._preview(x), None if x.is_in_memory else 1)])
            for x in sets
        ]
        everyones = self._runtime.gather(own)
        for examples, ((size, first), *others) in zip(sets, zip(*everyones, strict=True), strict=True):
            if not all(size == theirs[0] and _are_close(first, theirs[1]) for theirs in others):
                raise ValueError(
                    f"{examples.what} differs between the ranks. Give every rank the same examples, drawn with one "
                    "seed. If each rank holds its own share of them, pass `sharded_examples=True`."
                )

    def _preview(self, examples: ExampleSet) -> Iterator[tuple[int, Batch]]:
        """A set's first batches. A stream later goes on from there, since it may not start again."""
        batches = self._begun.pop(examples, None) or self._batches(examples, 0, 1)
        if examples.num_batches is None or self._runtime.world_size == 1:
            batches, self._begun[examples] = tee(batches)
        return batches

    def activate(
        self, poolings: Mapping[str, Pooling], examples: ExampleSet, first: int, step: int
    ) -> Iterator[tuple[int, Activations]]:
        """Every ``step``-th batch from ``first``, numbered."""
        model, seen = self._model, list[Peaks]()
        for number, batch in self._begun.pop(examples, None) or self._batches(examples, first, step):
            if number % step != first:
                continue
            with _naming(examples, batch):
                pieces = model.retrying(partial(self._in_pieces, batch, poolings), batch)
            if len(pieces) > 1:
                pieces = [{layer: torch.cat([piece[layer] for piece in pieces]) for layer in model.layers}]
            if batch.positions is not None:  # a step has sorted the rows, and groups or a table go by their place
                pieces = [{layer: x[batch.positions.argsort().to(x.device)] for layer, x in pieces[0].items()}]
            for name, rows in self._shown.get(examples, {}).items() if number == 0 else ():
                names = Names().completed_by(model, None)
                self.pictures[name] = sample_pictures(model, batch, [x for x in rows if x < (batch.size or 0)], names)
            if self._like is not None:
                seen.append(peaks(model, batch))
            yield number, pieces[0]
        if self._like is not None:
            check_scale(examples.what, seen, peaks(model, self._like))

    def _batches(self, examples: ExampleSet, first: int, step: int) -> Iterator[tuple[int, Batch]]:
        options, runtime = self._options, self._runtime

        def read(batch: object) -> Batch:
            found = examples.read(batch, runtime, options.unpack, options.mask)
            self._columns = self._columns or found.columns
            return self._model.prepare(found.in_columns(self._columns, examples.what))

        return examples.batches(first, step, options.seed, read, runtime.device)

    def _in_pieces(self, batch: Batch, poolings: Mapping[str, Pooling]) -> list[Activations]:
        model = self._model
        return [
            self._pooled(x, poolings)
            for piece in split_by_batch_size(model, batch)
            for x in split_to_fixed_size(model, piece)
        ]

    def _pooled(self, batch: Batch, poolings: Mapping[str, Pooling]) -> Activations:
        found = self._model.activations(batch, masks=self._options.pool is not None, stop_early=True)
        layouts = pooled_layouts(found, list(poolings), self._options.pool)
        return {
            layer: pooling.activations(found.values(layer), layouts.get(layer))[batch.real]
            for layer, pooling in poolings.items()
        }


@contextmanager
def _naming(examples: ExampleSet, batch: Batch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, TypeError | LookupError) and not is_from_the_model(error):
            raise
        raise TypeError(
            f"{examples.what} reached the model as {describe(batch.inputs)}, and failed: {error}. "
            "Its examples need the structure of the evaluated inputs."
        ) from error


def _outline(batch: Batch) -> list[tuple[float, float]]:
    """For each tensor, a sum that any change of a value or of its place moves, and its length."""
    values = [x.detach().cpu().double().nan_to_num(0, 0, 0).flatten() for x in tensors_in(batch.inputs)]
    return [(float(x @ torch.arange(len(x), device="cpu").double().cos()), float(x.norm())) for x in values]


def _are_close(ours: Sequence[list[tuple[float, float]]], theirs: Sequence[list[tuple[float, float]]]) -> bool:
    """Two machines may round a transform differently."""
    first, second = (np.array(list(chain.from_iterable(x))).reshape(-1, 2) for x in (ours, theirs))
    return first.shape == second.shape and bool((abs(first - second) <= 1e-5 * first[:, 1:]).all())
