"""Running a model on perturbed copies of a batch, with a cache so that no forward pass is repeated."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import check_count, device_for_64_bit, float_dtype
from explainmetrics.core.draws import content_keys
from explainmetrics.core.faults import refuse
from explainmetrics.core.rows import per_row
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import (
    Attributions,
    ChannelDim,
    FeatureNames,
    Flags,
    Forward,
    Inputs,
    Labels,
    Model,
    Reduction,
)
from explainmetrics.data.maps import Block, chunk_ranges, reduce
from explainmetrics.data.nested import tensors_in
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.explainers.given import explained_from_attributions
from explainmetrics.model.bound import bind_model
from explainmetrics.model.execution.gradients import largest_on_any_rank
from explainmetrics.model.replacement import default_fill
from explainmetrics.model.scores import class_values
from explainmetrics.model.sizing import rows_that_fit
from explainmetrics.model.stacking import Stacker
from explainmetrics.model.task import Activation, TaskHints, TaskOption, check_activation
from explainmetrics.perturbation.baselines import Baseline, Fill, Imputer, check_model_takes, default_row, fill_values
from explainmetrics.perturbation.units import Counts, Features, Segments, read_maps, segment_ids

T = TypeVar("T")
_PASS_ELEMENTS = 2**23  # a forward pass holds at most this many elements of inputs or attributions, or one sample

_MANY_ROWS = 256  # splitting a batch into chunks this large, to fit the CPU cache, adds no overhead to its passes
Measure = Callable[["Experiment"], Tensor]
Known = dict[Hashable, Tensor]  # cached values, by the name of a change


class Removal(NamedTuple):
    """Removal options: what replaces a feature, which features go together, and the activation of the output."""

    baseline: Baseline = None
    segments: Segments = None
    activation: Activation = "auto"


class Change(NamedTuple):
    """A perturbation of the inputs, with a name that lets metrics share its cached result.

    Attributes:
        any_map: Whether it is the same for any attributions.
        is_none: Whether it leaves every sample as it is.
    """

    name: Hashable
    any_map: bool = False
    is_none: bool = False


@uncompiled
def score_removal(
    measure: Measure,
    shape: tuple[int, ...],
    model: Model,
    attributions: Attributions,
    inputs: Inputs,
    labels: Labels | None,
    *,
    baseline: Baseline = None,
    segments: Segments = None,
    activation: Activation = "auto",
    task: TaskOption = "auto",
    mask: Flags | None = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    forward: Forward | None = None,
    features: FeatureNames | None = None,
    seed: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Compute a functional removal metric, for a ``measure`` that gives each sample a result of this ``shape``."""
    check_activation(activation)
    removal = Removal(baseline, segments, activation)
    bound = bind_model(model, forward=forward, hints=TaskHints.of_options(task, activation), batch_size=batch_size)
    request = Request(bound, bound.prepare_batch(inputs, labels), features, check_count("seed", seed, 0))
    explained = explained_from_attributions(attributions, request, mask, channel_dim)
    return reduce(run_experiments(explained, removal, measure, shape, batch_size), reduction)


def run_experiments(
    explained: ExplainedBatch, removal: Removal, measure: Measure, shape: tuple[int, ...], batch_size: int | None
) -> Tensor:
    """Run ``measure`` on chunks that fit in memory, and concatenate the results to ``(B, *shape)``.

    A sample without a valid map or a class gets NaN.
    """
    maps, dtype, results = explained.maps, float_dtype(*explained.maps), []
    if not sum(x.numel() for x in maps):
        return maps[0].new_full((explained.size, *shape), torch.nan, dtype=dtype)
    elements = max(sum(x.numel() for x in group) for group in (maps, tensors_in(explained.batch.inputs)))
    max_rows = max(1, _PASS_ELEMENTS * explained.size // elements)
    if (efficient_rows := rows_that_fit(explained.model, explained.batch)) >= _MANY_ROWS:
        max_rows = min(max_rows, efficient_rows)
    for piece in explained.pieces(min(max_rows, batch_size or max_rows)):
        experiment = Experiment(piece, removal)
        with piece.model.measuring(grad=False):
            values = measure(experiment).to(dtype).to(maps[0].device)
        if values.shape != (piece.size, *shape):
            raise ValueError(f"Expected a score per sample, of shape ({piece.size},), got {tuple(values.shape)}.")
        results.append(values.where(per_row(experiment.valid, values), torch.nan))
    return torch.cat(results)


class Experiment:
    """A batch of samples, whose explained output can be computed with any of their units removed.

    A unit is what is removed as a whole: a pixel, a token, or one of the ``segments``. Each value is a ``(B,)`` float64
    tensor, and costs a forward pass unless another metric has already requested it for this batch. Changes that are
    requested together share forward passes, and give a column each.
    """

    def __init__(self, explained: ExplainedBatch, removal: Removal) -> None:
        self._explained, self._removal, self._model = explained, removal, explained.model
        self.maps, self.seed = explained.maps, explained.seed
        self._stacker = explained.once(
            "stacker", lambda: Stacker(self._model, self._model.hold(explained.batch)), any_map=True
        )
        self._intact, classes = self._stacker.outline, explained.batch.classes
        self._batch = batch = self._intact.batch if classes is None else replace(self._intact.batch, classes=classes)
        self._intact.facts.check_independent()
        self._task = task = self._model.task(self._intact.facts, batch)
        scores = self._intact.class_scores
        self._scores = scores = replace(scores, scale="probability") if removal.activation == "probability" else scores
        if batch.target != "prediction":  # raise on invalid labels before any forward pass
            _ = self._classes
        self.activation = task.activation(removal.activation, scores.scale, batch)
        if removal.activation is not None or batch.labels is not None:  # otherwise a single output is used as is
            task.require_task_if_single_output(batch)
        is_unnamed = batch.labels is None and batch.classes is None
        self._guesses_side = task.is_single_output_binary and scores.scale == "logit" and is_unnamed
        self._units_key = _key((removal.segments, explained.channel_dim, explained.features))
        self._removal_key = _key((removal.baseline, self.activation, self.seed))
        self._features: dict[bool, Features] = {}

    @cached_property
    def before(self) -> Tensor:
        """The ``(B,)`` value for the intact inputs. Read it after the perturbed values to share their forward pass."""
        return self._follow(self._stacker.intact()[None])[0]

    @property
    def valid(self) -> Tensor:
        """A ``(B,)`` mask of the samples that have a class and a valid map."""
        flags = [x.units.valid.to(self._classes.device) for x in self._features.values()]
        return torch.stack([self._classes >= 0, *flags]).all(0)

    @cached_property
    def _classes(self) -> Tensor:
        scores = self._scores
        if self._batch.target == "prediction" and self._batch.classes is None:
            scores = replace(scores, output=scores.output._replace(table=self._stacker.intact()))
        return self._task.classes(scores, self._batch).to(device_for_64_bit(scores.table.device))

    @property
    def units(self) -> Block:
        """The units, one per column. ``values`` holds their summed attributions, up to a positive factor per sample."""
        return self.features().units._replace(values=self.features().totals)

    @property
    def counts(self) -> list[int]:
        """Each sample's number of units."""
        counts: list[int] = self.features().counts.tolist()
        return counts

    def without_top(self, counts: int | Sequence[int]) -> Tensor:
        """Return the ``(B,)`` value with each sample's ``counts`` top units removed, or all if it has fewer."""
        return self.by_counts(np.array([counts]).reshape(1, -1), keep=False)[:, 0]

    def only_top(self, counts: int | Sequence[int]) -> Tensor:
        """Return the ``(B,)`` value with only each sample's ``counts`` top units kept."""
        return self.by_counts(np.array([counts]).reshape(1, -1), keep=True)[:, 0]

    def by_counts(self, counts: Counts, *, keep: bool) -> Tensor:
        """Return ``(B, K)`` values for ``(K, B)`` counts: :meth:`only_top` if ``keep``, else :meth:`without_top`."""
        features, totals = self.features(), self.features().counts
        counts = np.minimum(counts.astype(np.int64), totals)
        removed = totals - counts if keep else counts
        are_all, are_none = np.stack([(removed == totals).all(1), ~removed.any(1)]).tolist()
        changes = [
            Change((keep and not is_all, row.tobytes()), is_all, is_none)
            for row, is_all, is_none in zip(removed, are_all, are_none, strict=True)
        ]
        return self.after(changes, lambda rows: self.removed(features.top(counts[rows]) ^ keep))

    def without(self, flags: Tensor) -> Tensor:
        """Return the ``(B,)`` value with the flagged units removed. ``flags`` broadcasts to ``units.values``."""
        values = self.features().units.values
        return self._values(self.removed(flags.to(values.device, torch.bool).expand_as(values)[None]))[0]

    def without_each(self) -> Tensor:
        """Return the value with each unit removed on its own, shaped like ``units.values``. Padding gets ``before``."""
        real = self.units.mask
        real = torch.ones_like(self.units.values, dtype=torch.bool) if real is None else real
        numbers = real.cumsum(1).where(real, 0)  # from 1, wherever the padding is
        most = self.max_over_ranks(max(self.counts))
        changes = [Change(("alone", number), any_map=True) for number in range(max(1, most))]
        values = self.after(changes, lambda rows: self.removed(numbers == numbers.new_tensor(rows)[:, None, None] + 1))
        return torch.cat([self.before[:, None], values], dim=1).gather(1, numbers.to(values.device))

    def max_over_ranks(self, passes: int) -> int:
        """Return the maximum of ``passes`` over a sharded model's ranks, which must all run equally many passes."""
        if not self._model.is_sharded:
            return passes
        return largest_on_any_rank(torch.tensor(passes, device=self.maps[0].device), sharded=True)

    def chunk_ranges(self, count: int) -> list[range]:
        """Split ``range(count)`` into chunks of as many perturbed copies as fit in one forward pass."""
        return chunk_ranges(count, self._stacker.copies)

    def after(self, changes: Sequence[Change], inputs: Callable[[list[int]], Sequence[Tensor]]) -> Tensor:
        """Return the ``(B, K)`` values after ``K`` changes, running only the changes that are not cached.

        ``inputs`` takes the indices of ``k`` changes, and returns a ``(k, B, ...)`` tensor for each explained input.
        """
        key, uses_cache = (self._units_key, self._removal_key, *self.features().shapes), not self._model.is_sharded
        # Every rank of a sharded model must make the same number of passes.
        map_cache, shared_cache = (
            self._explained.once(key, Known, any_map=x) if uses_cache else Known() for x in (False, True)
        )
        slots = [
            (shared_cache if x.any_map else map_cache, x.name if uses_cache else number)
            for number, x in enumerate(changes)
        ]
        needed = (number for number, change in enumerate(changes) if not (change.is_none and uses_cache))
        numbers = list({slots[n][1]: n for n in needed if slots[n][1] not in slots[n][0]}.values())
        found = None  # one buffer for all: small tensors between the passes' large ones would fragment the heap
        for run in self.chunk_ranges(len(numbers)):
            values = self._values(inputs(numbers[run.start : run.stop]))
            found = values.new_empty(len(numbers), values.shape[1]) if found is None else found
            found[run.start : run.stop] = values
        for number, values in zip(numbers, () if found is None else found, strict=True):
            cache, name = slots[number]
            cache[name] = values
        return torch.stack([cache.get(name, self.before) for cache, name in slots], dim=1)

    def features(self, *, signed: bool = True) -> Features:
        """Return the features with their attributions, or with their absolute values if not ``signed``."""
        explained = self._explained

        def read() -> Features:
            on_inputs = explained.on_inputs(signed=signed)
            maps = read_maps(
                self._intact, on_inputs.maps, on_inputs.mask, on_inputs.channel_dim, explained.features, signed
            )
            segments = _per_input(self._removal.segments, len(maps.roles), "segments")
            return Features(maps, segment_ids(segments, maps.maps, self._intact.batch, self._model.tokenizer))

        if signed not in self._features:
            self._features[signed] = explained.once((signed, self._units_key), read)
            self._check_class_is_known(self._features[signed].units.values)
        return self._features[signed]

    @cached_property
    def keys(self) -> Tensor:
        """A hash of each sample's content, which seeds its random draws."""
        is_whole = self.features().units.mask is None
        return content_keys(self.originals(), [None] * len(self.maps) if is_whole else self.removable())

    def originals(self) -> list[Tensor]:
        """Return the intact tensor of each explained input."""
        return [self._intact.values(role.position) for role in self.features().roles]

    def removable(self) -> list[Tensor]:
        """Return a mask in the shape of each input, false at padding and at anything else that is never removed."""
        flags = self.features().spread(torch.ones_like(self.features().units.values, dtype=torch.bool))
        return [real.to(x.device).expand_as(x) for real, x in zip(flags, self.originals(), strict=True)]

    def removed(self, units: Tensor) -> list[Tensor]:
        """Return ``(k, B, ...)`` inputs, with the baseline in place of the units that a ``(k, B, n)`` mask marks."""
        changed = []
        for flags, original, fill in zip(self.features().spread(units), self.originals(), self.fills, strict=True):
            is_removed = flags.to(original.device)
            changed.append(torch.where(is_removed, fill(is_removed) if isinstance(fill, Imputer) else fill, original))
        return changed

    @cached_property
    def fills(self) -> list[Tensor | Imputer]:
        """The baseline of each explained input: a tensor of its shape, or an imputer."""
        features, batch, fills = self.features(), self._intact.batch, list[Tensor | Imputer]()
        baselines: Sequence[Fill] = _per_input(self._removal.baseline, len(features.roles), "baseline")
        for number, (given, original) in enumerate(zip(baselines, self.originals(), strict=True)):
            role = features.roles[number]
            if given is None:
                given = default_fill(
                    self._model, self._intact, role, features.roles, "baseline=tokenizer.mask_token_id"
                )
                given = given or default_row(batch, role.position)
            if isinstance(given, str) and given == "impute":
                fills.append(Imputer(original, features.shapes[number], self.keys, self.seed))
            else:
                fills.append(fill := fill_values(given, original, batch, role.position))
                check_model_takes(fill, self._model, batch)
        return fills

    def _check_class_is_known(self, maps: Tensor) -> None:
        """Raise if signed maps of a one-logit model could belong to either class.

        Explainers attribute a single logit as it is, so their maps are the negative of class 0's.
        """
        if self._guesses_side:
            refuse(
                (self._classes == 0).to(maps.device) & (maps < 0).any(1),
                "The model has one logit and predicts class 0, but these signed attributions could be either class's. "
                "Pass the explained classes as `labels`: all ones for attributions of the logit as it is, which is "
                'what `explain` and Captum give by default. For a regression, pass `task="regression"`.',
            )

    def _values(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the model on ``(k, B, ...)`` perturbed inputs, and return ``(k, B)`` values."""
        changed = {role.position: x for role, x in zip(self.features().roles, inputs, strict=True)}
        tables, intact = self._stacker.tables(changed, len(inputs[0])), self._stacker.intact()
        if self._stacker.regroups:  # a row rounds differently in another batch, which must not count as a change
            pairs = zip(inputs, self.originals(), strict=True)
            is_same = torch.stack([_are_equal(x, original) for x, original in pairs]).all(0).to(tables.device)
            size = intact.abs().amax(1, keepdim=True) if self._intact.scores.scale == "logit" else intact.abs()
            rounding = 4 * torch.finfo(float_dtype(intact)).eps * size
            tables = torch.where(is_same[..., None] | ((tables - intact).abs() <= rounding), intact, tables)
        return self._follow(tables)

    def _follow(self, tables: Tensor) -> Tensor:
        """Apply the activation and select each sample's class, from ``(k, B, outputs)`` to ``(k, B)``."""
        tables = self._scores.without_padding(tables) if self.activation == "softmax" else tables
        table = tables.flatten(0, 1).to(self._classes.device).double()
        values = class_values(table, self._intact.scores.scale, self.activation).reshape(*tables.shape[:2], -1)
        return values.gather(2, self._classes.clamp(min=0).expand(len(tables), -1)[..., None])[..., 0]


def _are_equal(copies: Tensor, original: Tensor) -> Tensor:
    """Return a ``(k, B)`` mask of the rows equal to the original.

    Summing absolute differences is several times faster than reducing a boolean tensor.
    """
    gaps = (copies - original).abs_() if original.is_floating_point() else copies != original
    return gaps.reshape(*copies.shape[:2], -1).sum(2) == 0


def _per_input(option: T | tuple[T, ...], inputs: int, name: str) -> Sequence[T]:
    """Expand an option to one entry per input. A tuple gives each input its own."""
    if not isinstance(option, tuple) or (inputs == 1 and len(option) > 1):  # or a tuple of one input's numbers
        return [cast(T, option)] * inputs
    if len(option) != inputs:
        raise ValueError(f"`{name}` has {len(option)} entries for {inputs} inputs: give one each.")
    return option


def _key(option: object) -> Hashable:
    """Return a cache key that is equal for equal numbers or the same array, without reading a large array."""
    if isinstance(option, tuple | list):
        return tuple(map(_key, option))
    if isinstance(option, Tensor) and option.numel() == 1 and option.device.type == "cpu":
        return option.item()
    if isinstance(option, Tensor):
        return option.data_ptr(), option.shape, option.stride(), option.dtype
    return option if isinstance(option, Hashable) else id(option)
