"""What a TCAV study is asked to do: its examples, targets and options, checked once."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.examples.pooling import Pool
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.fitting.fit import concept_names, distinct
from explainmetrics.concepts.fitting.solvers import check_solver
from explainmetrics.core.checks import as_index, check_choice, check_count
from explainmetrics.functional.tcav import cav_names, read_cavs
from explainmetrics.metrics.base import NAN_STRATEGIES, NanStrategy
from explainmetrics.model.inputs import Forward, MaskOf, Unpack
from explainmetrics.model.layers import Layers, as_list

Test = Literal["permutation", "ttest"]


class Study:
    """The arguments of :func:`run_tcav`, less the model and the data."""

    def __init__(
        self,
        layer: Layers,
        concepts: Mapping[Any, Any] | None,
        negatives: Any,
        *,
        cavs: Any,
        targets: Any,
        solver: Any,
        num_runs: int,
        test: Test,
        alpha: float,
        pool: Pool,
        channel_dim: int | Literal["auto"],
        mask: MaskOf | None,
        forward: Forward | None,
        unpack: Unpack | None,
        batch_size: int,
        nan_strategy: NanStrategy,
        seed: int,
    ) -> None:
        check_solver(solver)
        check_choice("test", test, ("permutation", "ttest"))
        check_choice("pool", pool, (None, "mean", "first"))
        check_choice("nan_strategy", nan_strategy, NAN_STRATEGIES)
        if not 0 < alpha < 1:
            raise ValueError(f"`alpha` must lie between 0 and 1, got {alpha!r}.")
        if channel_dim != "auto" and not as_index(channel_dim):
            raise ValueError(f"`channel_dim` must be 'auto' or an axis other than 0, got {channel_dim!r}.")
        if (concepts is None) == (cavs is None) or (cavs is not None and negatives is not None):
            raise ValueError("Pass either `concepts` and their `negatives`, to fit CAVs, or fixed `cavs`.")
        self.layers, self.solver, self.test, self.alpha = as_list(layer), solver, test, alpha
        self.pool, self.channel_dim, self.nan_strategy = pool, as_index(channel_dim) or "auto", nan_strategy
        self.mask, self.forward, self.unpack = mask, forward, unpack
        self.num_runs = check_count("num_runs", num_runs, 2 if test == "ttest" else 1)
        self.batch_size, self.seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
        self.targets, self.classes = _read_targets(targets)
        self.sets: list[ExampleSet] = []
        self.cavs: list[tuple[list[str], Tensor]] = []
        if concepts is None:
            self.cavs = [_read_given(given) for given in _per_layer(cavs, self.layers)]
            self.names = [names for names, _ in self.cavs]
        else:
            names = concept_names(concepts, relative=negatives is None)
            self.names = [names] * len(self.layers)
            for name, source in zip(names, concepts.values(), strict=True):
                self.sets.append(ExampleSet(f"Concept {name!r}", source, self.batch_size))
            if negatives is not None:
                self.sets.append(ExampleSet("`negatives`", negatives, self.batch_size))


def _read_targets(targets: Any) -> tuple[list[int | str], list[int] | None]:
    """The targets' names, and their class indices; no indices for a single output."""
    if targets is None:
        return ["output"], None
    listed = isinstance(targets, Iterable) and as_index(targets) is None
    given = list(targets.values() if isinstance(targets, Mapping) else targets if listed else [targets])
    classes = [index for index in map(as_index, given) if index is not None and index >= 0]
    if not classes or len(classes) < len(given) or len(set(classes)) < len(classes):
        raise ValueError(
            f"`targets` must be distinct class indices from 0, or a mapping of names to them; got {targets!r}."
        )
    return list(distinct(targets)) if isinstance(targets, Mapping) else list(classes), classes


def _per_layer(cavs: Any, layers: list[Any]) -> list[Any]:
    if not isinstance(cavs, Mapping) and len(layers) == 1:
        return [cavs]
    if not isinstance(cavs, Mapping) or not all(layer in cavs for layer in layers):
        raise ValueError(f"`cavs` must map each layer to its CAVs: expected the keys {layers}.")
    return [cavs[layer] for layer in layers]


def _read_given(cavs: Any) -> tuple[list[str], Tensor]:
    if isinstance(cavs, str | os.PathLike):
        stored = torch.load(cavs, map_location="cpu", weights_only=True)
        cavs = stored if isinstance(stored, Tensor) else CAVs.from_dict(stored)
    return distinct(cav_names(cavs)), read_cavs(cavs).clone()
