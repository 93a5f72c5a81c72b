"""Tracking the lowest- and highest-scoring samples of a run, and drawing each as a picture."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from explainmetrics.adapters.answer import Answer
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import label_table
from explainmetrics.data.nested import fresh, tensors_in
from explainmetrics.evaluation.edit_pictures import edit_pictures
from explainmetrics.evaluation.pictures import Names, map_pictures
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.plots.pictures import Picture, of_words
from explainmetrics.results.examples import Example, ends

_MAX_PENDING_BYTES, _MAX_PENDING_BATCHES = 2**25, 256


class _PendingBatch(NamedTuple):
    explained: ExplainedBatch
    scores: Mapping[str, Tensor]
    predicted: Tensor | None
    edits: Mapping[str, Sequence[Batch]]


class Extremes:
    """The ``count`` lowest- and highest-scoring samples of one explainer, for each metric.

    Batches are buffered and ranked together, since ranking synchronises with the device and most samples are never
    drawn.
    """

    def __init__(self, count: int, names: Names) -> None:
        self._count, self._names = count, names
        self._pending: list[_PendingBatch] = []
        self._bytes = 0
        self._ranked: dict[str, list[Example]] = {}

    def see(
        self,
        explained: ExplainedBatch,
        scores: Mapping[str, Tensor],
        predicted: Tensor | None,
        edits: Mapping[str, Sequence[Batch]] | None = None,
    ) -> None:
        """Buffer a batch. ``scores`` has a ``(B,)`` tensor per metric, with NaN for the samples that do not count.

        ``edits`` has, for each metric that edits the inputs, the batch after its edit and after any control.
        """
        if not self._count or not scores:
            return
        batch, edits = explained.batch, edits or {}
        # A loader may reuse its buffers.
        batch = replace(
            batch,
            inputs=fresh(batch.inputs),
            labels=fresh(batch.labels),
            regions=fresh(batch.regions) if isinstance(batch.regions, Tensor) else None,
        )
        self._pending.append(
            _PendingBatch(replace(explained, batch=batch, cache=PassCache()), scores, predicted, edits)
        )
        edited = [x.inputs for batches in edits.values() for x in batches]
        self._bytes += sum(x.nbytes for x in tensors_in((explained.maps, batch.per_sample, edited)) if not x.is_sparse)
        if self._bytes > _MAX_PENDING_BYTES or len(self._pending) >= _MAX_PENDING_BATCHES:
            self.examples()

    def examples(self) -> dict[str, list[Example]]:
        """Rank the buffered batches. Return the extreme samples so far for each metric, by ascending score."""
        pending, self._pending, self._bytes = self._pending, [], 0
        if not pending:
            return dict(self._ranked)
        batch_and_row = [(number, row) for number, x in enumerate(pending) for row in range(x.explained.size)]
        positions = torch.cat([x.explained.batch.positions_of(x.explained.size) for x in pending])
        winners: dict[str, dict[int, float]] = {}
        for metric in pending[0].scores:
            scores = torch.cat([x.scores[metric] for x in pending]).cpu()
            winners[metric] = self._select_extremes(scores, positions, self._ranked.get(metric, []))
        # Metrics share a sample's picture, unless it shows their own edit.
        edit_of = {metric: metric if metric in pending[0].edits else None for metric in winners}
        drawn: dict[tuple[str | None, int], tuple[str, Picture]] = {}
        for edit in dict.fromkeys(edit_of.values()):
            wanted = sorted({index for metric in winners if edit_of[metric] == edit for index in winners[metric]})
            for number, group in groupby(wanted, lambda index: batch_and_row[index][0]):
                indices = list(group)
                pictures = self._draw(pending[number], [batch_and_row[i][1] for i in indices], edit)
                drawn.update(zip([(edit, index) for index in indices], pictures, strict=True))
        for metric, selected in winners.items():
            new = [Example(int(positions[i]), score, *drawn[edit_of[metric], i]) for i, score in selected.items()]
            self._ranked[metric] = ends([*self._ranked.get(metric, []), *new], self._count)
        return dict(self._ranked)

    def _select_extremes(self, scores: Tensor, positions: Tensor, kept: list[Example]) -> dict[int, float]:
        """Return ``{index: score}`` for the new samples that are among the lowest or highest, counting ``kept``."""
        order = positions.argsort(stable=True)
        order = order[scores[order].argsort(stable=True)]
        order = order[scores[order].isfinite()]
        is_new = torch.ones_like(order, dtype=torch.bool)  # a sampler may draw a sample twice
        is_new[1:] = (positions[order].diff() != 0) | (scores[order].diff() != 0)
        candidates = order[is_new][: self._count].tolist() + order[is_new][-self._count :].tolist()
        keys = {i: (float(scores[i]), int(positions[i])) for i in candidates}
        ranked = sorted({*keys.values(), *((x.score, x.position) for x in kept)})
        return {i: key[0] for i, key in keys.items() if key in ranked[: self._count] + ranked[-self._count :]}

    def _draw(self, pending: _PendingBatch, rows: list[int], edit: str | None) -> list[tuple[str, Picture]]:
        """Return a caption and a picture for each of the ``rows``: of its map, or of the metric ``edit``'s edit."""
        explained = pending.explained
        names = self._names.completed_by(explained.model, explained.facts.width)
        try:
            with keep_random_state(explained.has_class.device):
                if edit is None:
                    pictures = map_pictures(explained, rows, names)
                else:
                    after, before, *_ = *pending.edits[edit], explained.batch
                    pictures = edit_pictures(explained.model, before, after, rows, names)
        except Exception as error:  # a failed picture must not end a long run
            log_error("Drawing a sample", error)
            warnings.warn(f"Some examples could not be drawn ({error!r}). The scores are not affected.", stacklevel=2)
            pictures = [of_words(["(no picture)"], None)] * len(rows)
        return list(zip(_captions(pending, rows, names), pictures, strict=True))


def labels_as_table(explained: ExplainedBatch) -> Tensor | None:
    """Return the labels as ``(B, columns)``, with binary ones as 0 and 1. None if they are not classes or numbers."""
    task, batch = explained.task, explained.batch
    table = label_table(task.sides(batch.labels) if task.is_single_output_binary else batch.labels)
    return table if table is not None and len(table) == explained.size else None


def _captions(pending: _PendingBatch, rows: list[int], names: Names) -> list[str]:
    """Return a caption for each row, with its true and predicted class, and the explained one if it differs."""
    explained, task = pending.explained, pending.explained.task
    has_classes = task.name != "regression" and (task.is_single_output_binary or not task.is_single)
    labels, classes = labels_as_table(explained), explained.batch.classes
    assert classes is not None
    captions = []
    for row in rows:
        true = [] if labels is None else labels[row].tolist()
        if has_classes and len(true) > 1:
            true = [number for number, share in enumerate(true) if share > 0 and share == max(true)]
        by_kind = {"true": [int(x) for x in true if x >= 0] if has_classes else []}
        by_kind["predicted"] = [] if pending.predicted is None else [int(pending.predicted[row])]
        by_kind["explained"] = [] if [int(classes[row])] in by_kind.values() else [int(classes[row])]
        words = {kind: [names.of_class(x, task.width) for x in numbers] for kind, numbers in by_kind.items()}
        words = words if has_classes else {"true": [f"{x:.4g}" for x in true]}
        if isinstance(adapter := explained.model.forward, Answer):
            words = {kind: [text] for kind, text in adapter._question_and_answer(explained.batch, row).items()}
        captions.append("\n".join(f"{kind}: {', '.join(texts)}" for kind, texts in words.items() if texts))
    return captions
