"""Running a model on changed copies of a batch, without making any pass twice."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, cast

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import as_tensor, check_count, float_dtype, wide_device
from explainmetrics.core.draws import fingerprints
from explainmetrics.core.faults import refuse
from explainmetrics.core.maps import read_attributions, row_slices
from explainmetrics.core.nested import is_array, take, tensors_in, with_tensors
from explainmetrics.core.types import Attributions, ChannelDim, FeatureNames, Flags, Memo
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.scores import Scores, class_values
from explainmetrics.model.task import Activation, check_activation
from explainmetrics.perturbation.baselines import Baseline, Fill, Imputer, default_fill, fill_values
from explainmetrics.perturbation.segments import Segments, segment_ids
from explainmetrics.perturbation.units import Features, read_maps

T = TypeVar("T")
_PASS_ELEMENTS = 2**23  # a forward pass holds at most this many elements of inputs or attributions, or one sample


@dataclass(frozen=True)
class Settings:
    """The options that every metric which changes the inputs has."""

    baseline: Baseline = None
    segments: Segments = None
    activation: Activation = "auto"
    channel_dim: ChannelDim = "auto"
    features: FeatureNames | None = None
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_activation(self.activation)
        check_count("seed", self.seed, 0)


@dataclass(frozen=True)
class Subject:
    """A batch with its attributions, and what other metrics have found out about them.

    Attributes:
        classes: The class to follow for each sample; None for the batch's labels, or else the predictions.
        of_batch: Results that hold for any attributions of this batch, and ``of_attributions`` those for these.
    """

    model: BoundModel
    batch: Batch
    attributions: Attributions
    mask: Flags | None = None
    classes: Tensor | None = None
    of_batch: Memo = field(default_factory=dict)
    of_attributions: Memo = field(default_factory=dict)


def run_experiments(
    subject: Subject, settings: Settings, measure: Callable[["Experiment"], Tensor], *shape: int
) -> Tensor:
    """``measure`` in pieces that fit, joined to ``(B, *shape)``. A sample without a valid map or a class gets NaN."""
    tensors, batch = read_attributions(subject.attributions), subject.batch
    size, dtype = len(tensors[0]), float_dtype(*tensors)
    if batch.size not in (None, size):
        raise ValueError(f"Got attributions of shape {tuple(tensors[0].shape)} for {batch.size} samples of `inputs`.")
    if not sum(x.numel() for x in tensors):
        return tensors[0].new_full((size, *shape), torch.nan, dtype=dtype)
    subject, results = replace(subject, batch=batch, attributions=tensors), []
    elements = max(sum(x.numel() for x in group) for group in (tensors, tensors_in(batch.inputs))) // size
    for rows in row_slices(size, _PASS_ELEMENTS // max(1, elements), settings.batch_size):
        experiment = Experiment(subject, settings, rows, size)
        with subject.model.measuring(grad=False):
            values = measure(experiment).to(dtype).to(tensors[0].device)
        valid = experiment.valid.to(values.device)
        results.append(values.where(valid.reshape(-1, *[1] * len(shape)), torch.nan))
    return torch.cat(results)


class Experiment:
    """Some samples, whose class's value can be asked for under any change of their features.

    Attributes:
        before: The class's value for the intact inputs, in float64 like all values here.
        valid: The samples that have a class, and a valid map among those that were asked for.
    """

    def __init__(self, subject: Subject, settings: Settings, rows: slice, size: int) -> None:
        self._subject, self.settings, self._rows, self._size = subject, settings, rows, size
        self._place = rows.start, min(rows.stop, size)
        self._reading = _key((settings.segments, settings.channel_dim, settings.features))
        self._intact = self._once(subject.of_batch, "intact", lambda: subject.model.run(subject.batch.rows(rows, size)))
        batch, scores = self._intact.batch, self._intact.scores
        task = subject.model.task(self._intact.facts, batch)
        if settings.activation == "probability":
            scores = replace(scores, scale="probability")
        classes = task.classes(scores, batch) if subject.classes is None else subject.classes[rows]
        self.activation = task.activation(settings.activation, scores.scale, batch)
        if settings.activation is not None or batch.labels is not None:  # else a lone output is followed as it is
            task.require_side(batch)
        self._is_side_guessed = task.has_two_sides and scores.scale == "logit" and batch.labels is None
        self._changing = _key((settings.baseline, self.activation, settings.seed))
        self._classes = classes.to(wide_device(self._intact.scores.table.device))
        self.before, self.valid = self._follow(self._intact.scores), self._classes >= 0
        self._fills: list[Tensor | Imputer] = []
        self._features: dict[bool, Features] = {}

    @cached_property
    def attributions(self) -> tuple[Tensor, ...]:
        return take(read_attributions(self._subject.attributions), self._rows, self._size)

    @cached_property
    def keys(self) -> Tensor:
        """What each sample's random draws follow."""
        parts = [fingerprints(x, real) for x, real in zip(self.originals(), self.removable(), strict=True)]
        return fingerprints(torch.stack(parts, dim=1))

    def features(self, *, signed: bool = True) -> Features:
        """The features with their attributions, or with the magnitudes of those."""
        settings = self.settings

        def read() -> Features:
            mask = take(_as_tensors(self._subject.mask), self._rows, self._size)
            maps = read_maps(self._intact, self.attributions, mask, settings.channel_dim, settings.features, signed)
            segments = _per_input(settings.segments, len(maps.roles), "segments")
            return Features(maps, segment_ids(segments, maps.maps, self._intact.batch, self._rows, self._size))

        if signed not in self._features:
            self._features[signed] = self._once(self._subject.of_attributions, (signed, self._reading), read)
            self.valid = self.valid & self._features[signed].units.valid.to(self.valid.device)
            self._check_class_is_known(self._features[signed].units.values)
        return self._features[signed]

    def without_top(self, counts: Sequence[int]) -> Tensor:
        """The value when each sample loses that many of its highest units."""
        features = self.features()
        if not any(counts) and not self._subject.model.is_sharded:
            return self.before
        is_all = list(counts) == features.counts
        return self.after(("without", *counts), lambda: self.removed(features.top(counts)), any_map=is_all)

    def only_top(self, counts: Sequence[int]) -> Tensor:
        """The value when each sample keeps only that many of its highest units."""
        features = self.features()
        if not any(counts) or list(counts) == features.counts:
            return self.without_top([total - kept for total, kept in zip(features.counts, counts, strict=True)])
        return self.after(("only", *counts), lambda: self.removed(~features.top(counts)))

    def after(self, change: Hashable, inputs: Callable[[], Sequence[Tensor]], *, any_map: bool = False) -> Tensor:
        """The value for changed ``inputs``, one for each of the features' roles.

        ``change`` names them for other metrics. ``any_map`` says that they do not depend on the attributions.
        """
        subject, features = self._subject, self.features()

        def run() -> Tensor:
            changed = {role.position: x for role, x in zip(features.roles, inputs(), strict=True)}
            everything = with_tensors(self._intact.batch.inputs, changed)
            return self._follow(subject.model.scores(everything, self._intact.scores.scale))

        if subject.model.is_sharded:  # every rank must make the same number of passes
            return run()
        memo = subject.of_batch if any_map else subject.of_attributions
        return self._once(memo, (change, self._reading, self._changing, *features.shapes), run)

    def originals(self) -> list[Tensor]:
        return [self._intact.values(role.position) for role in self.features().roles]

    def removable(self) -> list[Tensor]:
        """Flags in the shape of each input, which are false at padding and at whatever else stays."""
        flags = self.features().spread(torch.ones_like(self.features().units.values, dtype=torch.bool))
        return [real.to(x.device).expand_as(x) for real, x in zip(flags, self.originals(), strict=True)]

    def removed(self, units: Tensor) -> list[Tensor]:
        """The inputs with the baseline in place of the flagged units."""
        changed = []
        for flags, original, fill in zip(self.features().spread(units), self.originals(), self.fills(), strict=True):
            gone = flags.to(original.device)
            changed.append(torch.where(gone, fill(gone) if isinstance(fill, Imputer) else fill, original))
        return changed

    def fills(self) -> list[Tensor | Imputer]:
        if self._fills:
            return self._fills
        features, whole = self.features(), tensors_in(self._subject.batch.inputs)
        baselines: Sequence[Fill] = _per_input(self.settings.baseline, len(features.roles), "baseline")
        for given, role, layout, shape in zip(
            baselines, features.roles, features.layouts, features.shapes, strict=True
        ):
            if isinstance(given, str) and given == "impute":
                self._fills.append(Imputer(self._intact.values(role.position), shape, self.keys, self.settings.seed))
            else:
                fill = default_fill(role, layout, features.roles) if given is None else given
                self._fills.append(fill_values(fill, whole[role.position], self._rows))
        return self._fills

    def _check_class_is_known(self, maps: Tensor) -> None:
        """Explainers take a lone logit as it is. Its signed maps are then the opposite of class 0's."""
        if self._is_side_guessed and self._subject.classes is None:
            refuse(
                (self._classes == 0).to(maps.device) & (maps < 0).any(1),
                "The model has one logit and predicts class 0, but these signed attributions could be either class's. "
                "Pass the explained classes as `labels`: all ones for attributions of the logit as it is, which is "
                'what `explain` and Captum give by default. For a regression, pass `task="regression"`.',
            )

    def _follow(self, scores: Scores) -> Tensor:
        table = scores.table.to(self._classes.device).double()
        values = class_values(table, scores.scale, self.activation)
        return values.gather(1, self._classes.clamp(min=0)[:, None])[:, 0]

    def _once(self, memo: Memo, key: Hashable, make: Callable[[], T]) -> T:
        if (self._place, key) not in memo:
            memo[self._place, key] = make()
        return cast(T, memo[self._place, key])


def _per_input(option: T | tuple[T, ...], inputs: int, name: str) -> Sequence[T]:
    if not isinstance(option, tuple) or (inputs == 1 and len(option) > 1):  # or a tuple of one input's numbers
        return [cast(T, option)] * inputs
    if len(option) != inputs:
        raise ValueError(f"`{name}` has {len(option)} entries for {inputs} inputs: give one each.")
    return option


def _as_tensors(mask: Flags | None) -> Flags | None:
    if isinstance(mask, tuple):
        return tuple(None if item is None else as_tensor(item, "mask") for item in mask)
    return None if mask is None else as_tensor(mask, "mask")


def _key(option: object) -> Hashable:
    """Equal for equal options, also where they belong to copies of a metric."""
    if isinstance(option, tuple | list):
        return tuple(map(_key, option))
    if is_array(option):
        values = as_tensor(option, "baseline")
        return values.shape, values.cpu().double().numpy().tobytes()
    return option if isinstance(option, Hashable) else id(option)
