"""What a TCAV study is asked to do: its examples, targets and options, checked once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from torch import Tensor, nn

from explainmetrics.adapters.dense import ClassPositions
from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.concept import Concept
from explainmetrics.concepts.examples.comparisons import Concepts, ConceptSets
from explainmetrics.concepts.examples.images import Transform
from explainmetrics.concepts.fitting.solvers import Solver, check_solver
from explainmetrics.concepts.pooling import Pooling
from explainmetrics.core import files
from explainmetrics.core.checks import as_index, check_alpha, check_choice, check_count, distinct
from explainmetrics.core.types import Examples, FilePath, Forward, Layer, Layers, MaskOf, NanStrategy, Unpack
from explainmetrics.evaluation.runner import ReadingOptions
from explainmetrics.functional.tcav import CAVsLike, cav_names, read_cavs
from explainmetrics.model.layers import as_list, find_layers, is_same_layer
from explainmetrics.model.task import Activation, TaskOption, check_activation

Test = Literal["permutation", "ttest"]
# Class indices, or names with their indices.
Targets = int | Mapping[str, int] | Iterable[int]
# Vectors or their file, for one layer or by layer.
GivenCAVs = Mapping[str, FilePath | CAVsLike] | FilePath | CAVsLike


class FixedCAVs(NamedTuple):
    """``layer`` and ``pool`` are those that they were fitted with, if that is known and is to be checked."""

    names: list[str]
    vectors: Tensor
    layer: str | None = None
    pool: str | None = None


class StudyOptions:
    """The arguments of :func:`run_tcav`, less the model and the data.

    Attributes:
        targets: The targets' names. ``classes`` has their indices, or is None for a single output.
        concepts: The examples and their comparisons; None if there are ``fixed`` CAVs for each layer.
        names: The concepts' names, for each layer.
    """

    def __init__(
        self,
        layer: Layers,
        concepts: Concepts | None,
        negatives: Examples | Concept | None,
        *,
        cavs: GivenCAVs | None,
        targets: Targets | None,
        solver: Solver,
        num_runs: int,
        test: Test,
        alpha: float,
        pooling: Pooling,
        mask: MaskOf | None,
        forward: Forward | None,
        unpack: Unpack | None,
        batch_size: int | None,
        nan_strategy: NanStrategy,
        seed: int,
        check_cavs: bool,
        check_scale: bool,
        transform: Transform | None,
        impact: bool,
        activation: Activation,
        task: TaskOption,
    ) -> None:
        check_solver(solver)
        check_activation(activation)
        self.reading = ReadingOptions(task=task, forward=forward, unpack=unpack, mask=mask, batch_size=batch_size)
        if impact and concepts is None:
            raise ValueError(
                "`impact` subtracts the difference of two sets' means, so it needs `concepts`, not `cavs`."
            )
        check_choice("test", test, get_args(Test))
        check_choice("nan_strategy", nan_strategy, get_args(NanStrategy))
        check_alpha(alpha)
        if (concepts is None) == (cavs is None) or (cavs is not None and negatives is not None):
            raise ValueError("Pass either `concepts` and their `negatives`, to fit CAVs, or fixed `cavs`.")
        self.layers, self.solver, self.test, self.alpha = as_list(layer), solver, test, alpha
        self.pooling, self.nan_strategy = pooling, nan_strategy
        self.mask, self.forward, self.unpack = mask, forward, unpack
        self.num_runs = check_count("num_runs", num_runs, 2 if test == "ttest" else 1)
        self.batch_size, self.seed = self.reading.step, check_count("seed", seed, 0)
        self.targets, self.classes = _read_targets(
            forward.index if targets is None and isinstance(forward, ClassPositions) else targets
        )
        self.impact, self.check_scale = impact, check_scale
        # A lone output without classes is a regression's.
        self.task, self.activation = task, activation
        if (activation, task, self.classes) == ("auto", "auto", None):
            self.activation = None
        self.fixed = [] if cavs is None else [_read_fixed(given, check_cavs) for given in _per_layer(cavs, self.layers)]
        self.concepts = None if concepts is None else ConceptSets(concepts, negatives, self.batch_size, transform)
        self.names = (
            [x.names for x in self.fixed] if self.concepts is None else [self.concepts.names] * len(self.layers)
        )

    def check_origins(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        """Fixed CAVs mean nothing at another layer or with another pooling, though their shape may fit."""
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
    if targets is None:
        return ["output"], None
    given: list[object] = [targets]
    if isinstance(targets, Mapping):
        given = list(targets.values())
    elif isinstance(targets, Iterable) and as_index(targets) is None:
        given = list(targets)
    classes = [index for index in map(as_index, given) if index is not None and index >= 0]
    if not classes or len(classes) < len(given) or len(set(classes)) < len(classes):
        raise ValueError(
            f"`targets` must be distinct class indices from 0, or a mapping of names to them; got {targets!r}."
        )
    return list(distinct(targets)) if isinstance(targets, Mapping) else list(classes), classes


def _per_layer(cavs: GivenCAVs, layers: list[Layer]) -> list[FilePath | CAVsLike]:
    if not isinstance(cavs, Mapping) and len(layers) == 1:
        return [cavs]
    by_layer: dict[object, FilePath | CAVsLike] = {**cavs} if isinstance(cavs, Mapping) else {}  # type: ignore[dict-item]
    if not all(layer in by_layer for layer in layers):
        raise ValueError(f"`cavs` must map each layer to its CAVs: expected the keys {layers}.")
    return [by_layer[layer] for layer in layers]


def _read_fixed(given: FilePath | CAVsLike, check: bool) -> FixedCAVs:
    if isinstance(given, str | os.PathLike):
        stored = files.load(given, "a CAV file")
        cavs: CAVsLike = stored if isinstance(stored, Tensor) else CAVs.from_dict(stored)
    else:
        cavs = given
    fixed = FixedCAVs(distinct(cav_names(cavs)), read_cavs(cavs).clone())
    return fixed._replace(layer=cavs.layer, pool=cavs.pool) if check and isinstance(cavs, CAVs) else fixed
