"""Saving a run's progress, and resuming from it."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn, cast

import torch
from torch import Tensor

from explainmetrics.core.files import exists, remove
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import FilePath
from explainmetrics.evaluation import fingerprints
from explainmetrics.evaluation.loop.evaluator import Readings
from explainmetrics.evaluation.loop.runner import Runner
from explainmetrics.evaluation.records import joined_records
from explainmetrics.evaluation.table import TableEvaluator
from explainmetrics.results.sample_records import SampleRecords
from explainmetrics.results.settings import first_difference

_WORK_PER_SAVE = 20  # work this many times as long as a save took, so that saving costs about 5%
_UNSEEDED = " (to repeat itself, a random function must draw from the global generators, which are seeded)"


class Progress:
    """Saves and restores one rank's progress. With several ranks, each writes its own file until the run ends."""

    def __init__(
        self, path: FilePath, table: TableEvaluator, blank: SampleRecords, runtime: Runtime, examples: int
    ) -> None:
        self._path, self._table, self._runtime, self._examples = os.fspath(path), table, runtime, examples
        suffix = f".rank{runtime.rank}of{runtime.world_size}" if runtime.world_size > 1 else ""
        self._rank_path = self._path + suffix
        self._file, self._saved = cast(str | None, None), replace(blank, is_finished=False)
        for file in filter(exists, dict.fromkeys([self._path, self._rank_path])):
            if not self._saved.is_finished:  # a finished result goes before any progress that is left beside it
                self._file, self._saved = file, SampleRecords.load(file)
                if difference := first_difference(blank.settings, self._saved.settings):
                    self._raise_mismatch(f"this one differs in {difference}")
        if runtime.world_size > 1 and exists(self._path) and not self._saved.is_finished:
            self._file = self._path
            self._raise_mismatch("it is the progress of a single process, which several ranks cannot continue")
        positions = [] if self._saved.positions is None else self._saved.positions.tolist()
        # A finished result groups by position if the sampler drew with replacement. Those are not the user's groups.
        if not table.records.has_groups and self._saved.groups == positions:
            self._saved = replace(self._saved, groups=None)
        self._unused: dict[int, deque[int]] = {}
        for row, position in enumerate(positions):
            self._unused.setdefault(position, deque()).append(row)
        self._restored: list[int] = []
        self._records: list[dict[str, Tensor]] = []  # of the restored batches, read from the current data
        self._num_completed = self._num_saved = 0  # counts of the evaluator's batches
        self._next_save = 0.0

    def remaining(self, work: Iterable[Readings], runner: Runner) -> Iterator[Readings]:
        """Yield the batches from the first one that is not fully saved. Earlier ones are checked against the file."""
        work = iter(work)
        for count, readings in enumerate(work, 1):
            batch = readings[self._table]
            if batch.size is None or batch.positions is None or self._table.model.is_sharded:
                raise ValueError("`resume` needs batches with a row per sample, and a model that is not sharded.")
            positions = batch.positions[batch.real].tolist()
            rows = [saved_rows.popleft() if (saved_rows := self._unused.get(x)) else -1 for x in positions]
            known = torch.tensor([number for number, row in enumerate(rows) if row >= 0], dtype=torch.long)
            if len(known):
                saved = self._saved.rows(torch.tensor(rows)[known])
                self._check_samples(saved, readings, known)
                # Batches 1, 2, 4, 8 and so on are scored again, and all of a file that has only its scores to go by.
                rescore = count.bit_count() == 1 or not saved.fingerprints
                self._check_results(saved, readings, known, runner, rescore=rescore)
            if len(known) < len(rows):
                if self._saved.is_finished or (len(self._saved) and not self._restored and not len(known)):
                    self._raise_mismatch("its samples are different")
                yield readings
                yield from work
                return
            self._restored += rows
            self._records.append({name: x[batch.real] for name, x in (batch.records or {}).items()})
        if self._file == self._rank_path and len(self._restored) < len(self._saved):
            self._raise_mismatch("it has more samples than the data")

    def note_batch(self, runner: Runner) -> None:
        """Mark a batch as complete, and save if enough time has passed. Call after each batch."""
        self._num_completed = len(self._table.records)
        if time.monotonic() >= self._next_save:
            start = time.monotonic()
            self._save(runner)
            self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.monotonic() - start)

    @contextmanager
    def saving_on_error(self, runner: Runner) -> Iterator[None]:
        """Save the completed batches if the block raises or is interrupted."""
        try:
            yield
        except BaseException:
            with logging_errors("Saving the progress"):  # must not mask the error; the last save is still valid
                self._save(runner)
            raise

    def with_restored(self, new: SampleRecords) -> SampleRecords:
        """Return the records restored from the file, followed by the ``new`` ones."""
        if not self._restored:
            return new
        restored, records = self._saved.rows(torch.tensor(self._restored, dtype=torch.long)), self._table.records
        entries = records.entries_in(joined_records(self._records)) | records.groups_as_entry(restored.groups)
        restored = replace(
            restored,
            entries=entries,
            class_names=new.class_names,
            metrics=new.metrics,
            saved_entries=list(records.groups_as_entry(None)),
        )
        return replace(SampleRecords.joined([restored, new], self._examples), is_finished=True)

    def finish(self, whole: SampleRecords) -> None:
        """Replace the progress files with the final result. A finished file stays as it is. Call on every rank."""
        with self._runtime.failing_together():
            if self._saved.is_finished and (len(whole), whole.data_size) != (len(self._saved), self._saved.data_size):
                self._raise_mismatch(f"it has {len(self._saved)} samples, and this one {len(whole)}")
            if self._runtime.rank == 0 and not self._saved.is_finished:
                whole.save(self._path)
        if self._rank_path != self._path:
            remove(self._rank_path)

    def _save(self, runner: Runner) -> None:
        if self._num_completed > self._num_saved:
            runner.raise_deferred_errors()
            replace(self.with_restored(self._table.compute(self._num_completed)), is_finished=False).save(
                self._rank_path
            )
            self._num_saved = self._num_completed

    def _check_samples(self, saved: SampleRecords, readings: Readings, known: Tensor) -> None:
        """Raise if the batch's checksums, the data's size or the groups differ from the saved ones."""
        batch = readings[self._table]
        sums, groups = self._table.records.identify(batch)
        if saved.checksums is not None and not torch.equal(sums[known], saved.checksums):
            self._raise_mismatch("its samples or labels are different, or are drawn at random")
        if self._file == self._rank_path and saved.data_size != batch.extent.size:
            self._raise_mismatch(f"its data has {saved.data_size} samples, and this has {batch.extent.size}")
        if saved.groups != (None if groups is None else [groups[row] for row in known.tolist()]):
            self._raise_mismatch("its `groups` are different")

    def _check_results(
        self, saved: SampleRecords, readings: Readings, known: Tensor, runner: Runner, *, rescore: bool
    ) -> None:
        """Run a saved batch through the model and the edits, and raise if they give anything else now.

        The settings cannot capture a function's code or a model's whole state. With ``rescore``, the batch is also
        explained and scored again.
        """
        self._table.skips_scores = not rescore
        runner.update(readings)
        current = self._table.compute().rows(known)
        self._table.discard(0)
        self._table.skips_scores = False
        for name, now in current.fingerprints.items():
            if name in saved.fingerprints and not fingerprints.agree(saved.fingerprints[name], now):
                self._raise_mismatch(f"{name} now gives other values{_UNSEEDED}")
        for explainer, metric in _differing_scores(current, saved) if rescore else ():
            self._raise_mismatch(f"explainer {explainer!r} now scores otherwise under metric {metric!r}{_UNSEEDED}")

    def _raise_mismatch(self, reason: str) -> NoReturn:
        raise ValueError(
            f"{self._file} is from another run: {reason}. Use the same model, data and settings, or give `resume` "
            "another path."
        )


def _differing_scores(first: SampleRecords, second: SampleRecords) -> list[tuple[str, str]]:
    """Return the ``(explainer, metric)`` pairs for which any sample's score differs by more than rounding."""
    return [
        (explainer, metric)
        for explainer, row in first.scores.items()
        for metric, scores in row.items()
        if not torch.allclose(scores, second.scores[explainer][metric], 1e-3, 1e-5, equal_nan=True)
    ]
