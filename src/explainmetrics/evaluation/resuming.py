"""Saving a run's progress, and going on from it."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from explainmetrics.core.runtime import Runtime
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import FilePath
from explainmetrics.evaluation.loop.evaluator import Readings
from explainmetrics.evaluation.loop.runner import Runner
from explainmetrics.evaluation.records import joined_records
from explainmetrics.evaluation.table import TableEvaluator
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.settings import first_difference

_WORK_PER_SAVE = 20  # so that saving takes a twentieth of the time


class Progress:
    """One rank's part in a run that can be resumed. Each of several ranks has a file of its own until the end."""

    def __init__(
        self, path: FilePath, table: TableEvaluator, blank: SampleRecords, runtime: Runtime, examples: int
    ) -> None:
        self._path, self._table, self._runtime, self._examples = Path(path), table, runtime, examples
        ending = f".rank{runtime.rank}of{runtime.world_size}" if runtime.world_size > 1 else ""
        self._own = self._path.with_name(self._path.name + ending)
        self._file = next((file for file in (self._own, self._path) if file.exists()), None)
        self._saved = blank if self._file is None else SampleRecords.load(self._file)
        if self._file is not None and (difference := first_difference(blank.settings, self._saved.settings)):
            self._refuse(f"this one differs in {difference}")
        positions = [] if self._saved.positions is None else self._saved.positions.tolist()
        if not table.records.has_groups and self._saved.groups == positions:  # which a result makes of repeated draws
            self._saved = replace(self._saved, groups=None)
        self._unused: dict[int, deque[int]] = {}
        for row, position in enumerate(positions):
            self._unused.setdefault(position, deque()).append(row)
        self._restored: list[int] = []
        self._records: list[dict[str, Tensor]] = []  # of the restored batches, as the data has them now
        self._whole = self._stored = 0  # numbers of the table's batches
        self._next_save = 0.0

    def remaining(self, work: Iterable[Readings], runner: Runner) -> Iterator[Readings]:
        """The batches from the first one that the file lacks. Those before it are only checked against it."""
        work = iter(work)
        for readings in work:
            batch = readings[self._table]
            if batch.size is None or batch.positions is None or self._table.model.is_sharded:
                raise ValueError("`resume` needs batches with a row per sample, and a model that is not sharded.")
            positions = batch.positions[batch.real].tolist()
            rows = [found.popleft() if (found := self._unused.get(x)) else -1 for x in positions]
            known = torch.tensor([number for number, row in enumerate(rows) if row >= 0], dtype=torch.long)
            if len(known):
                saved = self._saved.rows(torch.tensor(rows)[known])
                self._check_samples(saved, readings, known)
                if not self._restored:
                    self._check_scores(saved, readings, known, runner)
            elif rows and self._file == self._own and len(self._saved) and not self._restored:
                self._refuse("its samples are others")
            if len(known) < len(rows):
                yield readings
                yield from work
                return
            self._restored += rows
            self._records.append({name: x[batch.real] for name, x in (batch.records or {}).items()})
        if self._file == self._own and len(self._restored) < len(self._saved):
            self._refuse("it has more samples than the data")

    def note_batch(self, runner: Runner) -> None:
        """Call after each batch."""
        self._whole = len(self._table.records)
        if time.monotonic() >= self._next_save:
            start = time.monotonic()
            self._save(runner)
            self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - start)

    @contextmanager
    def saving_on_error(self, runner: Runner) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with logging_errors("Saving the progress"):  # which would hide the cause, and the last save still stands
                self._save(runner)
            raise

    def with_restored(self, new: SampleRecords) -> SampleRecords:
        if not self._restored:
            return new
        restored, records = self._saved.rows(torch.tensor(self._restored, dtype=torch.long)), self._table.records
        entries = records.entries_in(joined_records(self._records)) | records.groups_as_entry(restored.groups)
        restored = replace(restored, entries=entries, class_names=new.class_names)
        return replace(SampleRecords.joined([restored, new], self._examples), is_finished=True)

    def finish(self, whole: SampleRecords) -> None:
        """Call on every rank. The result takes the place of the progress."""
        with self._runtime.failing_together():
            if self._runtime.rank == 0:
                whole.save(self._path)
        if self._own != self._path:
            self._own.unlink(missing_ok=True)

    def _save(self, runner: Runner) -> None:
        if self._whole > self._stored:
            runner.raise_faults()
            replace(self.with_restored(self._table.compute(self._whole)), is_finished=False).save(self._own)
            self._stored = self._whole

    def _check_samples(self, saved: SampleRecords, readings: Readings, known: Tensor) -> None:
        batch = readings[self._table]
        sums, groups = self._table.records.identify(batch)
        if saved.checksums is None or not torch.equal(sums[known], saved.checksums):
            self._refuse("its samples or labels are others, or are drawn at random")
        if self._file == self._own and saved.data_size != batch.extent.size:
            self._refuse(f"its data has {saved.data_size} samples, and this has {batch.extent.size}")
        if saved.groups != (None if groups is None else [groups[row] for row in known.tolist()]):
            self._refuse("its `groups` are others")

    def _check_scores(self, saved: SampleRecords, readings: Readings, known: Tensor, runner: Runner) -> None:
        """Settings cannot show what a function does, so one batch is scored again."""

        def scored() -> SampleRecords:
            runner.update(readings)
            found = self._table.compute().rows(known)
            self._table.discard(0)
            return found

        now = scored()
        if differing := _differing(now, saved):
            for explainer, metric in sorted(differing - _differing(now, scored())):  # unless it never repeats itself
                self._refuse(f"explainer {explainer!r} now scores otherwise under metric {metric!r}")

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"{self._file} is from another run: {reason}. Use the same model, data and settings, or give `resume` "
            "another path."
        )


def _differing(ours: SampleRecords, theirs: SampleRecords) -> set[tuple[str, str]]:
    """Rounding on another device may turn a few ranks round, but not most."""
    return {
        (explainer, metric)
        for explainer, row in ours.scores.items()
        for metric, scores in row.items()
        if 2 * torch.isclose(scores, theirs.scores[explainer][metric], 5e-3, 1e-5, equal_nan=True).sum() < len(scores)
    }
