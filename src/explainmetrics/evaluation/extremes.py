"""The samples with the lowest and the highest scores of a run, each as a picture."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.data.labels import label_table
from explainmetrics.data.nested import fresh, tensors_in
from explainmetrics.evaluation.pictures import Names, map_pictures
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.plots.pictures import Picture, of_words
from explainmetrics.results.examples import Example, ends

_WAITING_BYTES, _WAITING_BATCHES = 2**25, 256


class _Waiting(NamedTuple):
    explained: ExplainedBatch
    scores: Mapping[str, Tensor]
    predicted: Tensor | None


class Extremes:
    """For one explainer. Batches wait for a while, since ranking them waits for the device and most are not drawn."""

    def __init__(self, count: int, names: Names) -> None:
        self._count, self._names = count, names
        self._waiting: list[_Waiting] = []
        self._bytes = 0
        self._ranked: dict[str, list[Example]] = {}

    def see(self, explained: ExplainedBatch, scores: Mapping[str, Tensor], predicted: Tensor | None) -> None:
        """``scores`` has a ``(B,)`` tensor for each metric, with NaN at the samples that do not count."""
        if not self._count or not scores:
            return
        batch = explained.batch
        batch = replace(batch, inputs=fresh(batch.inputs), labels=fresh(batch.labels))  # a loader may reuse its buffers
        self._waiting.append(_Waiting(replace(explained, batch=batch, cache=PassCache()), scores, predicted))
        self._bytes += sum(x.nbytes for x in tensors_in((explained.maps, batch.per_sample)) if not x.is_sparse)
        if self._bytes > _WAITING_BYTES or len(self._waiting) >= _WAITING_BATCHES:
            self.examples()

    def examples(self) -> dict[str, list[Example]]:
        """So far, by metric."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if not waiting:
            return dict(self._ranked)
        places = [(number, row) for number, x in enumerate(waiting) for row in range(x.explained.size)]
        positions = torch.cat([x.explained.batch.positions_of(x.explained.size) for x in waiting])
        winners: dict[str, dict[int, float]] = {}
        for metric in waiting[0].scores:
            scores = torch.cat([x.scores[metric] for x in waiting]).cpu()
            winners[metric] = self._winners(scores, positions, self._ranked.get(metric, []))
        drawn: dict[int, tuple[str, Picture]] = {}
        wanted = sorted({index for found in winners.values() for index in found})
        for number in dict.fromkeys(places[index][0] for index in wanted):
            indices = [index for index in wanted if places[index][0] == number]
            drawn.update(zip(indices, self._drawn(waiting[number], [places[i][1] for i in indices]), strict=True))
        for metric, found in winners.items():
            new = [Example(int(positions[index]), score, *drawn[index]) for index, score in found.items()]
            self._ranked[metric] = ends([*self._ranked.get(metric, []), *new], self._count)
        return dict(self._ranked)

    def _winners(self, scores: Tensor, positions: Tensor, kept: list[Example]) -> dict[int, float]:
        """The indices that are among the ends so far, with their scores."""
        order = positions.argsort(stable=True)
        order = order[scores[order].argsort(stable=True)]
        order = order[scores[order].isfinite()]
        is_new = torch.ones_like(order, dtype=torch.bool)  # a sampler may draw a sample twice
        is_new[1:] = (positions[order].diff() != 0) | (scores[order].diff() != 0)
        outer = order[is_new][: self._count].tolist() + order[is_new][-self._count :].tolist()
        keys = {i: (float(scores[i]), int(positions[i])) for i in outer}
        ranked = sorted({*keys.values(), *((x.score, x.position) for x in kept)})
        return {i: key[0] for i, key in keys.items() if key in ranked[: self._count] + ranked[-self._count :]}

    def _drawn(self, waiting: _Waiting, rows: list[int]) -> list[tuple[str, Picture]]:
        explained = waiting.explained
        names = self._names.completed_by(explained.model, explained.facts.width)
        try:
            with keep_random_state(explained.has_class.device):
                pictures = map_pictures(explained, rows, names)
        except Exception as error:  # hours of scores are worth more than a picture
            log_error("Drawing a sample", error)
            warnings.warn(f"Some examples could not be drawn ({error!r}). The scores are not affected.", stacklevel=2)
            pictures = [of_words(["(no picture)"], None)] * len(rows)
        return list(zip(_captions(waiting, rows, names), pictures, strict=True))


def own_labels(explained: ExplainedBatch) -> Tensor | None:
    """``(B, columns)``, with a binary task's as 0 and 1. None for labels that are no classes or numbers."""
    task, batch = explained.task, explained.batch
    table = label_table(task.sides(batch.labels) if task.has_two_sides else batch.labels)
    return table if table is not None and len(table) == explained.size else None


def _captions(waiting: _Waiting, rows: list[int], names: Names) -> list[str]:
    explained, task = waiting.explained, waiting.explained.task
    has_classes = task.name != "regression" and (task.has_two_sides or not task.is_single)
    labels, classes = own_labels(explained), explained.batch.classes
    assert classes is not None
    captions = []
    for row in rows:
        true = [] if labels is None else labels[row].tolist()
        if has_classes and len(true) > 1:
            true = [number for number, share in enumerate(true) if share > 0 and share == max(true)]
        found = {"true": [int(x) for x in true if x >= 0] if has_classes else []}
        found["predicted"] = [] if waiting.predicted is None else [int(waiting.predicted[row])]
        found["explained"] = [] if [int(classes[row])] in found.values() else [int(classes[row])]
        words = {what: [names.of_class(x, task.width) for x in numbers] for what, numbers in found.items()}
        words = words if has_classes else {"true": [f"{x:.4g}" for x in true]}
        captions.append("\n".join(f"{what}: {', '.join(texts)}" for what, texts in words.items() if texts))
    return captions
