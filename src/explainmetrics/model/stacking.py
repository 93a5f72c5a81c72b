"""Running copies of a batch in few forward passes, by stacking small batches and trimming their padding."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explainmetrics.core.swallowed_errors import log_error, logging_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import fresh, map_tensors, repeated, take, tensors_in, with_tensors
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.rounding import Rounding
from explainmetrics.model.sizing import rows_that_fit
from explainmetrics.model.trace.masks import MaskKey, real_positions

_SPARE_LENGTH = 1.15  # a pass may be this much longer than its shortest row
_WORTH_A_PASS = {"cpu": 2**20}  # activation elements below which an extra pass costs more than the padding saves
_WORTH_A_LAUNCH = 2**26  # the same on an accelerator

RowIndices = NDArray[np.intp]


class _Group(NamedTuple):
    """Rows that run together, and the columns that hold all their real tokens."""

    rows: RowIndices
    columns: slice


class Stacker:
    """Computes the scores of perturbed copies of one batch. Use it inside :meth:`BoundModel.measuring`.

    Attributes:
        copies: How many copies to pass to :meth:`tables` at once.
        regroups: Whether a sample may share a forward pass with rows from outside its batch.
    """

    def __init__(self, model: BoundModel, batch: Batch) -> None:
        self._model, self._batch, self._facts = model, batch, model.facts(batch)
        self._rows = rows_that_fit(model, batch, keeps_graph=False)
        self._intact: Tensor | None = None
        self._groups: list[_Group] | None = None
        if (spans := self._find_spans()) is not None:
            rows = int(self._rows * self._width / np.mean(spans[1] - spans[0]))
            rows = min(rows, model.batch_size or rows)
            groups = self._group_by_length(spans[0], spans[1], max(1, rows // (batch.size or 1)))
            # A model that downsamples or reads its padding may agree at one length and not at another.
            shapes = self._width, *((group.columns.start, group.columns.stop) for group in groups)
            if model.once(batch, ("trimming", shapes), partial(self._keeps_scores, groups)):
                self._groups, self._rows = groups, rows
        self.copies = max(1, self._rows // (batch.size or 1))
        self.regroups = self.copies > 1

    @cached_property
    def outline(self) -> Pass:
        """A pass with the batch's inputs and layouts. The model runs only if its masks or scores are needed."""
        sites = [role.position for role in self._facts.roles]
        if self._groups is not None:
            return self._model.without_running(self._batch)
        forward_pass = self._model.outline(self._batch, sites, scores=not self.regroups)
        self._intact = None if forward_pass.recording is None else forward_pass.scores.table
        return forward_pass

    def intact(self) -> Tensor:
        """Return the ``(B, n_outputs)`` scores of the unperturbed batch."""
        if self._intact is None:
            self._intact = self._stacked({}, 1)[0]
        return self._intact

    def tables(self, changed: Mapping[int, Tensor], copies: int) -> Tensor:
        """Return the ``(copies, B, n_outputs)`` scores of perturbed copies of the batch.

        ``changed`` maps an input's position to the ``(copies, B, ...)`` tensor that replaces it.
        """
        if self.copies > 1:
            try:
                if self._intact is not None or copies == self.copies:
                    return self._stacked(changed, copies)
                inputs = tensors_in(self._batch.inputs)  # there is room for the intact batch too
                tables = self._stacked({n: torch.cat([inputs[n][None], x]) for n, x in changed.items()}, copies + 1)
                self._intact = tables[0]
                return tables[1:]
            except (RuntimeError, AssertionError, IndexError, ValueError) as error:  # a limit of the model or memory
                log_error("Stacking copies of a batch", error)
                self.copies = 1
                self._model.forbid_regrouping(self._batch)
        each = ({position: x[number, None] for position, x in changed.items()} for number in range(copies))
        return torch.cat([self._stacked(one, 1) for one in each])

    def _stacked(self, changed: Mapping[int, Tensor], copies: int) -> Tensor:
        flat = {position: x.flatten(0, 1) for position, x in changed.items()}
        replaces_all = isinstance(self._batch.inputs, Tensor) and flat
        inputs = flat[0] if replaces_all else with_tensors(repeated(self._batch.inputs, copies), flat)
        table = self._table(inputs) if self._groups is None else self._by_length(inputs, self._groups, copies)
        return table.reshape(copies, -1, table.shape[1])

    def _table(self, inputs: object) -> Tensor:
        return self._model.scores(inputs, self._facts.scale).table.clone()  # the model may reuse its buffer

    def _by_length(self, inputs: object, groups: Sequence[_Group], copies: int) -> Tensor:
        """Run each group's rows, in all copies, with their padding trimmed. Return the scores in the original order."""
        size, most = self._batch.size or 0, max(self._rows, 2)
        stacked = [(rows + size * np.arange(copies)[:, None]).ravel() for rows, _ in groups]
        tables = [
            self._trimmed(inputs, size * copies, rows[first : first + most], group.columns)
            for rows, group in zip(stacked, groups, strict=True)
            for first in range(0, len(rows), most)
        ]
        return torch.cat(tables)[torch.from_numpy(np.concatenate(stacked).argsort()).to(tables[0].device)]

    def _trimmed(self, inputs: object, size: int, rows: RowIndices, columns: slice) -> Tensor:
        """Return the scores of some ``rows``, with their sequences sliced to ``columns``."""
        chosen = take(inputs, torch.from_numpy(rows.repeat(2) if len(rows) == 1 else rows), size)  # avoid a batch of 1
        trimmed = map_tensors(chosen, lambda x: x[:, columns].contiguous() if x.shape[1:2] == (self._width,) else x)
        return self._table(trimmed)[: len(rows)]

    def _find_spans(self) -> RowIndices | None:
        """Return the ``(2, B)`` starts and stops of the real tokens, or None if trimming is no option or no gain."""
        batch, facts, inputs = self._batch, self._facts, tensors_in(self._batch.inputs)
        features = [role.position for role in facts.roles if role.role == "feature"]
        if facts.work is None or not self._rows or len(features) != 1 or batch.names.count("attention_mask") != 1:
            return None
        mask, (source, *_) = inputs[batch.names.index("attention_mask")], [*facts.mask_sources(features), None]
        if mask.ndim != 2 or mask.shape != inputs[features[0]].shape[:2] or source is None:
            return None
        self._width = mask.shape[1]
        per_token = facts.work.total / facts.work.inputs * sum(x.numel() for x in inputs) / mask.numel()
        self._fewest_tokens = _WORTH_A_PASS.get(mask.device.type, _WORTH_A_LAUNCH) / per_token
        if mask.numel() < 2 * self._fewest_tokens or source.key != MaskKey(None, "attention_mask", False):
            return None
        real = real_positions(mask).numpy(force=True)
        spans = np.stack([real.argmax(1), self._width - real[:, ::-1].argmax(1)])
        if np.mean(spans[1] - spans[0]) * _SPARE_LENGTH > self._width:
            return None
        return spans

    def _group_by_length(self, starts: RowIndices, stops: RowIndices, copies: int) -> list[_Group]:
        """Group rows of similar length. Every copy of a row is then trimmed alike, so one check covers them all."""
        order = np.argsort(stops - starts, kind="stable")
        lengths, groups, first = (stops - starts)[order], [], 0
        while first < len(order):
            tokens = lengths[first:] * np.arange(1, len(order) - first + 1) * copies  # if the group ends at each row
            enough = first + int(np.searchsorted(tokens, self._fewest_tokens))
            rows = order[first : max(enough, int(np.searchsorted(lengths, _SPARE_LENGTH * lengths[first], "right")))]
            groups.append(_Group(rows, slice(int(starts[rows].min()), int(stops[rows].max()))))
            first += len(rows)
        return groups

    def _keeps_scores(self, groups: Sequence[_Group]) -> bool:
        """Check whether every intact row scores the same when trimmed as in the user's own batch, up to rounding."""
        with self._model.measuring(grad=False), logging_errors("Trimming the padding"):
            own, trimmed = self._table(fresh(self._batch.inputs)), self._by_length(self._batch.inputs, groups, 1)
            if not Rounding().differ(trimmed, own, 1e-5):
                self._intact = trimmed
                return True
        return False
