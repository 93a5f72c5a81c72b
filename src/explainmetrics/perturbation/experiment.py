"""Running a model on changed copies of a batch, without making any pass twice."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from explainmetrics.core.checks import check_count, float_dtype, wide_device
from explainmetrics.core.draws import content_keys
from explainmetrics.core.faults import refuse
from explainmetrics.core.maps import Block, reduce
from explainmetrics.core.nested import tensors_in, with_tensors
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
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.scores import Scores, class_values
from explainmetrics.model.task import Activation, Clues, TaskOption, check_activation
from explainmetrics.perturbation.baselines import Baseline, Fill, Imputer, default_fill, fill_values
from explainmetrics.perturbation.units import Features, Segments, read_maps, segment_ids

T = TypeVar("T")
_PASS_ELEMENTS = 2**23  # a forward pass holds at most this many elements of inputs or attributions, or one sample

Measure = Callable[["Experiment"], Tensor]


class Removal(NamedTuple):
    """What is removed together, what takes its place, and what is followed."""

    baseline: Baseline = None
    segments: Segments = None
    activation: Activation = "auto"

    @property
    def shows_classes(self) -> bool:
        """Whether the user has said how the outputs become probabilities, and so that they are no regression's."""
        return self.activation not in ("auto", None)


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
    """A functional twin's work, for a ``measure`` that gives each sample a result of this ``shape``."""
    check_activation(activation)
    removal = Removal(baseline, segments, activation)
    bound = BoundModel(model, forward=forward, clues=Clues(task, removal.shows_classes), batch_size=batch_size)
    explained = ExplainedBatch.of(attributions, bound.following(inputs, labels), mask=mask, channel_dim=channel_dim)
    explained = replace(explained, bound=bound, features=features, seed=check_count("seed", seed, 0))
    return reduce(run_experiments(explained, removal, measure, shape, batch_size), reduction)


def run_experiments(
    explained: ExplainedBatch, removal: Removal, measure: Measure, shape: tuple[int, ...], batch_size: int | None
) -> Tensor:
    """``measure`` in pieces that fit, joined to ``(B, *shape)``. A sample without a valid map or a class gets NaN."""
    maps, dtype, results = explained.maps, float_dtype(*explained.maps), []
    if not sum(x.numel() for x in maps):
        return maps[0].new_full((explained.size, *shape), torch.nan, dtype=dtype)
    elements = max(sum(x.numel() for x in group) for group in (maps, tensors_in(explained.batch.inputs)))
    fitting = max(1, _PASS_ELEMENTS * explained.size // elements)
    for piece in explained.pieces(min(fitting, batch_size or fitting)):
        experiment = Experiment(piece, removal)
        with piece.model.measuring(grad=False):
            values = measure(experiment).to(dtype).to(maps[0].device)
        if values.shape != (piece.size, *shape):
            raise ValueError(f"Expected a score per sample, of shape ({piece.size},), got {tuple(values.shape)}.")
        results.append(values.where(per_row(experiment.valid, values), torch.nan))
    return torch.cat(results)


class Experiment:
    """Some samples, whose followed value can be asked for with any of their units removed.

    A unit is what is removed whole: a pixel, a token, or one of the ``segments``. Each value is a ``(B,)`` tensor in
    float64, and takes a pass unless another metric of the batch has asked for the same.

    Attributes:
        before: The value for the intact inputs.
    """

    def __init__(self, explained: ExplainedBatch, removal: Removal) -> None:
        self._explained, self._removal, self._model = explained, removal, explained.model
        self.maps, self.seed = explained.maps, explained.seed
        self._intact = explained.once(
            "intact", lambda: self._model.run(self._model.hold(explained.batch)), any_map=True
        )
        batch, scores = replace(self._intact.batch, classes=explained.batch.classes), self._intact.scores
        self._intact.facts.check_independent()
        task = self._model.task(self._intact.facts, batch)
        if removal.activation == "probability":
            scores = replace(scores, scale="probability")
        self._classes = task.classes(scores, batch).to(wide_device(scores.table.device))
        self.activation = task.activation(removal.activation, scores.scale, batch)
        if removal.activation is not None or batch.labels is not None:  # else a lone output is followed as it is
            task.require_side(batch)
        is_unnamed = batch.labels is None and batch.classes is None
        self._guesses_side = task.has_two_sides and scores.scale == "logit" and is_unnamed
        self.before, self.valid = self._follow(self._intact.scores), self._classes >= 0
        self._reading = _key((removal.segments, explained.channel_dim, explained.features))
        self._changing = _key((removal.baseline, self.activation, self.seed))
        self._features: dict[bool, Features] = {}

    @property
    def units(self) -> Block:
        """A column per unit: ``values`` has the sum of its attributions, up to a positive factor per sample."""
        return self.features().units._replace(values=self.features().totals)

    @property
    def counts(self) -> list[int]:
        """Each sample's number of units."""
        return self.features().counts

    def without_top(self, counts: int | Sequence[int]) -> Tensor:
        """The value when each sample loses that many of its highest units, or all that it has."""
        counts = self._at_most_all(counts)
        if not any(counts) and not self._model.is_sharded:
            return self.before
        top = partial(self.features().top, counts)
        return self.after(("without", *counts), lambda: self.removed(top()), any_map=counts == self.counts)

    def only_top(self, counts: int | Sequence[int]) -> Tensor:
        """The value when each sample keeps only that many of its highest units."""
        counts = self._at_most_all(counts)
        if not any(counts) or counts == self.counts:
            return self.without_top([total - kept for total, kept in zip(self.counts, counts, strict=True)])
        return self.after(("only", *counts), lambda: self.removed(~self.features().top(counts)))

    def without(self, flags: Tensor) -> Tensor:
        """The value without the flagged units. The flags broadcast to the shape of ``units.values``."""
        values = self.features().units.values
        return self._value(self.removed(flags.to(values.device, torch.bool).expand_as(values)))

    def without_each(self) -> Tensor:
        """The value without each unit alone, in the shape of ``units.values``. At padding it is ``before``."""
        real = self.units.mask
        real = torch.ones_like(self.units.values, dtype=torch.bool) if real is None else real
        numbers = real.cumsum(1).where(real, 0)  # from 1, wherever the padding is
        values = [
            self.after(("alone", number), partial(self._removed_where, numbers, number), any_map=True)
            for number in range(1, max(self.counts) + 1)
        ]
        return torch.stack([self.before, *values], dim=1).gather(1, numbers.to(self.before.device))

    def _removed_where(self, numbers: Tensor, number: int) -> list[Tensor]:
        return self.removed(numbers == number)

    def after(self, change: Hashable, inputs: Callable[[], Sequence[Tensor]], *, any_map: bool = False) -> Tensor:
        """The value for changed ``inputs``, one for each of the features' roles.

        ``change`` names them for other metrics. ``any_map`` says that they do not depend on the attributions.
        """
        if self._model.is_sharded:  # every rank must make the same number of passes
            return self._value(inputs())
        key = change, self._reading, self._changing, *self.features().shapes
        return self._explained.once(key, lambda: self._value(inputs()), any_map=any_map)

    def features(self, *, signed: bool = True) -> Features:
        """The features with their attributions, or with the magnitudes of those."""
        explained = self._explained

        def read() -> Features:
            laid = explained.on_inputs(signed=signed)
            maps = read_maps(self._intact, laid.maps, laid.mask, laid.channel_dim, explained.features, signed)
            segments = _per_input(self._removal.segments, len(maps.roles), "segments")
            return Features(maps, segment_ids(segments, maps.maps, self._intact.batch))

        if signed not in self._features:
            self._features[signed] = explained.once((signed, self._reading), read)
            self.valid = self.valid & self._features[signed].units.valid.to(self.valid.device)
            self._check_class_is_known(self._features[signed].units.values)
        return self._features[signed]

    @cached_property
    def keys(self) -> Tensor:
        """What each sample's random draws follow."""
        return content_keys(self.originals(), self.removable())

    def originals(self) -> list[Tensor]:
        return [self._intact.values(role.position) for role in self.features().roles]

    def removable(self) -> list[Tensor]:
        """Flags in the shape of each input, which are false at padding and at whatever else stays."""
        flags = self.features().spread(torch.ones_like(self.features().units.values, dtype=torch.bool))
        return [real.to(x.device).expand_as(x) for real, x in zip(flags, self.originals(), strict=True)]

    def removed(self, units: Tensor) -> list[Tensor]:
        """The inputs with the baseline in place of the flagged units."""
        changed = []
        for flags, original, fill in zip(self.features().spread(units), self.originals(), self.fills, strict=True):
            gone = flags.to(original.device)
            changed.append(torch.where(gone, fill(gone) if isinstance(fill, Imputer) else fill, original))
        return changed

    @cached_property
    def fills(self) -> list[Tensor | Imputer]:
        features, fills = self.features(), list[Tensor | Imputer]()
        baselines: Sequence[Fill] = _per_input(self._removal.baseline, len(features.roles), "baseline")
        for number, (given, original) in enumerate(zip(baselines, self.originals(), strict=True)):
            if given is None:
                given = default_fill(features.roles[number], features.layouts[number], features.roles)
            if isinstance(given, str) and given == "impute":
                fills.append(Imputer(original, features.shapes[number], self.keys, self.seed))
            else:
                fills.append(fill_values(given, original, self._intact.batch))
        return fills

    def _at_most_all(self, counts: int | Sequence[int]) -> list[int]:
        asked = [counts] * len(self.counts) if isinstance(counts, int) else counts
        return [min(int(count), total) for count, total in zip(asked, self.counts, strict=True)]

    def _check_class_is_known(self, maps: Tensor) -> None:
        """Explainers take a lone logit as it is. Its signed maps are then the opposite of class 0's."""
        if self._guesses_side:
            refuse(
                (self._classes == 0).to(maps.device) & (maps < 0).any(1),
                "The model has one logit and predicts class 0, but these signed attributions could be either class's. "
                "Pass the explained classes as `labels`: all ones for attributions of the logit as it is, which is "
                'what `explain` and Captum give by default. For a regression, pass `task="regression"`.',
            )

    def _value(self, inputs: Sequence[Tensor]) -> Tensor:
        changed = {role.position: x for role, x in zip(self.features().roles, inputs, strict=True)}
        everything = with_tensors(self._intact.batch.inputs, changed)
        return self._follow(self._model.scores(everything, self._intact.scores.scale))

    def _follow(self, scores: Scores) -> Tensor:
        table = scores.table.to(self._classes.device).double()
        values = class_values(table, scores.scale, self.activation)
        return values.gather(1, self._classes.clamp(min=0)[:, None])[:, 0]


def _per_input(option: T | tuple[T, ...], inputs: int, name: str) -> Sequence[T]:
    if not isinstance(option, tuple) or (inputs == 1 and len(option) > 1):  # or a tuple of one input's numbers
        return [cast(T, option)] * inputs
    if len(option) != inputs:
        raise ValueError(f"`{name}` has {len(option)} entries for {inputs} inputs: give one each.")
    return option


def _key(option: object) -> Hashable:
    """Equal for equal numbers and for the same array, without reading one that may be as large as the data."""
    if isinstance(option, tuple | list):
        return tuple(map(_key, option))
    if isinstance(option, Tensor) and option.numel() == 1 and option.device.type == "cpu":
        return option.item()
    if isinstance(option, Tensor):
        return option.data_ptr(), option.shape, option.stride(), option.dtype
    return option if isinstance(option, Hashable) else id(option)
