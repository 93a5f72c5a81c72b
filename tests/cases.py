"""A row per metric, for the contract suite here and its several-process half in integration/."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

import explainmetrics as em
from explainmetrics import functional as fn
from tests import reference

SIZE = 23

with torch.random.fork_rng([]):
    torch.manual_seed(1)
    MODEL = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3))
    MAPS, INPUTS, CAVS = torch.randn(SIZE, 12), torch.randn(SIZE, 12) * 3, torch.randn(6, 12)
    REGIONS, LABELS = (torch.rand(SIZE, 12) < 0.3) | (torch.arange(12) == 0), torch.arange(SIZE) % 3


@dataclass
class Case:
    make: Callable
    function: Callable
    reference: Callable
    data: tuple
    per_sample: bool = True
    exact: bool = True  # false where a model's own last bits depend on the batch

    def rows(self, index):
        return tuple(x[index] for x in self.data)


def _mean(formula):
    return lambda *data: np.mean([formula(*row) for row in zip(data[0].double(), *data[1:], strict=True)])


def _curve_case(metric, function, insert):
    formula = _mean(lambda *row: reference.area(reference.curve(MODEL, *row, 4, insert)))
    data = (MAPS, INPUTS, LABELS)
    return Case(partial(metric, MODEL, steps=4), partial(function, MODEL, steps=4), formula, data, exact=False)


CASES = {
    "Sparseness": Case(em.Sparseness, fn.sparseness, _mean(reference.gini), (MAPS,)),
    "Complexity": Case(em.Complexity, fn.complexity, _mean(reference.entropy), (MAPS,)),
    "PointingGame": Case(em.PointingGame, fn.pointing_game, _mean(reference.pointing), (MAPS, REGIONS)),
    "Mass": Case(em.RelevanceMassAccuracy, fn.relevance_mass_accuracy, _mean(reference.mass), (MAPS, REGIONS)),
    "Rank": Case(em.RelevanceRankAccuracy, fn.relevance_rank_accuracy, _mean(reference.rank), (MAPS, REGIONS)),
    "Deletion": _curve_case(em.Deletion, fn.deletion, False),
    "Insertion": _curve_case(em.Insertion, fn.insertion, True),
    "TCAVScore": Case(
        partial(em.TCAVScore, MODEL, CAVS, 1),
        lambda x: fn.tcav_score(x, MODEL, CAVS, 1),
        lambda x: reference.tcav(MODEL, x, CAVS, 1),
        (INPUTS,),
        per_sample=False,
    ),
}
