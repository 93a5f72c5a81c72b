"""The configuration of a TCAV study: its examples, targets and options, validated once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import length_hint
from typing import Literal, NamedTuple, get_args

from torch import Tensor, nn
from typing_extensions import TypeAliasType

from explainmetrics.adapters.dense import ClassPositions
from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts, ConceptSets
from explainmetrics.concepts.examples.images import Transform
from explainmetrics.concepts.fitting.solvers import Solver, check_solver
from explainmetrics.concepts.sinks import Sinks, read_sinks
from explainmetrics.core import files
from explainmetrics.core.checks import as_index, check_alpha, check_choice, check_class_count, check_repeats, distinct
from explainmetrics.core.types import Examples, FilePath, Layer, Layers, NanStrategy
from explainmetrics.evaluation.loop.evaluator import ReadingKwargs, ReadingOptions
from explainmetrics.functional.tcav import CAVsLike, cav_names, read_cavs
from explainmetrics.model.layers import as_list, find_layers, is_same_layer
from explainmetrics.model.pooling import Pool, Pooling
from explainmetrics.model.task import Activation, check_activation

Test = Literal["permutation", "ttest"]
# Class indices, or names with their indices.
Targets = TypeAliasType("Targets", Sequence[int] | Mapping[str, int] | int | Iterable[int])
# Vectors or their file, for one layer or by layer.
GivenCAVs = Mapping[str, FilePath | CAVsLike] | FilePath | CAVsLike


class FixedCAVs(NamedTuple):
    """CAVs that the user supplies for one layer.

    ``layer``, ``pool`` and ``sinks`` are the settings that they were fitted with. They are None if unknown, or with
    ``check_cavs=False``.
    """

    names: list[str]
    vectors: Tensor
    layer: str | None = None
    pool: str | None = None
    sinks: Sinks | None = None


class StudyKwargs(ReadingKwargs, total=False):
    """The fields of :class:`StudyOptions` as keyword arguments."""

    targets: Targets | None
    solver: Solver
    num_runs: int
    test: Test
    alpha: float
    pool: Pool
    sinks: Literal["auto"] | Sequence[int]
    cavs: GivenCAVs | None
    channel_dim: int | Literal["auto"]
    ignore_special_tokens: bool
    nan_strategy: NanStrategy
    check_cavs: bool
    check_scale: bool
    transform: Transform | None
    sharded_examples: bool
    impact: bool
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class StudyOptions(ReadingOptions):
    """The options that :func:`run_tcav` and ``TCAVCallback`` share. :func:`run_tcav` documents them."""

    targets: Targets | None = None
    solver: Solver = "pattern"
    num_runs: int = 20
    test: Test = "permutation"
    alpha: float = 0.05
    pool: Pool = None
    sinks: Literal["auto"] | Sequence[int] = "auto"
    cavs: GivenCAVs | None = None
    channel_dim: int | Literal["auto"] = "auto"
    ignore_special_tokens: bool = False
    nan_strategy: NanStrategy = "propagate"
    check_cavs: bool = True
    check_scale: bool = True
    transform: Transform | None = None
    sharded_examples: bool = False
    impact: bool = False
    activation: Activation = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_solver(self.solver)
        check_activation(self.activation)
        check_choice("test", self.test, get_args(Test))
        check_choice("nan_strategy", self.nan_strategy, get_args(NanStrategy))
        check_alpha(self.alpha)
        object.__setattr__(self, "num_runs", check_repeats("num_runs", self.num_runs, 2 if self.test == "ttest" else 1))


class Study:
    """The validated layers, concepts, targets and options of a TCAV study.

    Attributes:
        targets: The targets' names. ``classes`` has their indices, or is None for a single output.
        concepts: The examples and their comparisons; None if there are ``fixed`` CAVs for each layer.
        names: The concepts' names, for each layer.
        sinks: The positions that the user excluded from mean pooling; None if they are to be detected.
        is_checked: Whether the examples have passed the set-up checks. Later runs skip them, since they could fail
            by chance.
    """

    def __init__(
        self, layer: Layers, concepts: Concepts | None, negatives: Examples | Concept | None, options: StudyOptions
    ) -> None:
        cavs, targets = options.cavs, options.targets
        if options.impact and concepts is None:
            raise ValueError(
                "`impact` subtracts the difference of two sets' means, so it needs `concepts`, not `cavs`."
            )
        if (concepts is None) == (cavs is None) or (cavs is not None and negatives is not None):
            raise ValueError("Pass either `concepts` and their `negatives`, to fit CAVs, or fixed `cavs`.")
        self.layers, self.options = as_list(layer), options
        self.pooling = Pooling(options.pool, options.channel_dim, options.ignore_special_tokens)
        self.sinks = read_sinks(options.sinks, options.pool)
        if targets is None and isinstance(options.forward, ClassPositions):
            targets = options.forward.index
        self.targets, self.classes = _read_targets(targets)
        given = [] if cavs is None else _per_layer(cavs, self.layers)
        self.fixed = [_read_fixed(vectors, options.check_cavs) for vectors in given]
        self.concepts, self.is_checked = None, False
        if concepts is not None:
            sharded = options.sharded_examples
            self.concepts = ConceptSets(concepts, negatives, options.step, options.transform, sharded=sharded)
        self.names = (
            [x.names for x in self.fixed] if self.concepts is None else [self.concepts.names] * len(self.layers)
        )

    def check_origins(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        """Raise if fixed CAVs were fitted at another layer or with another pooling.

        They would be meaningless there, even if their shape fits.
        """
        for fixed, layer in zip(self.fixed, find_layers(model, layers), strict=False):
            if fixed.layer is not None and (
                fixed.pool != self.pooling.pool or not is_same_layer(model, layer, fixed.layer)
            ):
                raise ValueError(
                    f"These `cavs` were fitted at layer {fixed.layer!r} with `pool={fixed.pool!r}`, and are to be "
                    f"scored at layer {layer!r} with `pool={self.pooling.pool!r}`. Use their own layer and pooling, "
                    "or pass `check_cavs=False` if you mean it."
                )


def _read_targets(targets: Targets | None) -> tuple[list[int | str], list[int] | None]:
    """Return the targets' names and their class indices. The indices are None for a single output."""
    if targets is None:
        return ["output"], None
    given: list[object] = [targets]
    if isinstance(targets, Mapping):
        given = list(targets.values())
    elif isinstance(targets, Iterable) and as_index(targets) is None:
        check_class_count("targets", length_hint(targets) or 1)
        given = list(targets)
    classes = [index for index in map(as_index, given) if index is not None and index >= 0]
    if not classes or len(classes) < len(given) or len(set(classes)) < len(classes):
        raise ValueError(
            f"`targets` must be distinct class indices from 0, or a mapping of names to them; got {targets!r}."
        )
    check_class_count("targets", max(classes) + 1)
    return list(distinct(targets)) if isinstance(targets, Mapping) else list(classes), classes


def _per_layer(cavs: GivenCAVs, layers: list[Layer]) -> list[FilePath | CAVsLike]:
    """Return the entry of ``cavs`` for each layer, in the order of ``layers``."""
    if not isinstance(cavs, Mapping) and len(layers) == 1:
        return [cavs]
    by_layer: dict[object, FilePath | CAVsLike] = {**cavs} if isinstance(cavs, Mapping) else {}  # type: ignore[dict-item]
    if not all(layer in by_layer for layer in layers):
        raise ValueError(f"`cavs` must map each layer to its CAVs: expected the keys {layers}.")
    return [by_layer[layer] for layer in layers]


def _read_fixed(given: FilePath | CAVsLike, check: bool) -> FixedCAVs:
    """Read CAVs from a file, tensor or ``CAVs``. With ``check``, keep the settings that they were fitted with."""
    if isinstance(given, str | os.PathLike):
        stored = files.load(given, "a CAV file")
        cavs: CAVsLike = stored if isinstance(stored, Tensor) else CAVs.from_dict(stored)
    else:
        cavs = given
    fixed = FixedCAVs(distinct(cav_names(cavs)), read_cavs(cavs).clone())
    if check and isinstance(cavs, CAVs):
        return fixed._replace(layer=cavs.layer, pool=cavs.pool, sinks=cavs.sinks)
    return fixed
