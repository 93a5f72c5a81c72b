"""A row per metric, for the contract suite here and its several-process half in integration/."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import stats
from sklearn.metrics import average_precision_score, f1_score, jaccard_score, roc_auc_score
from torch import nn

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support import reference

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
    tolerance: float = 1e-6
    takes_maps: bool = True  # or else the inputs come first

    def rows(self, index):
        return tuple(x[index] for x in self.data)


def _mean(formula):
    known = {}  # many tests ask for the same rows

    def of_row(*row):
        key = repr([x.tolist() for x in row])
        if key not in known:
            known[key] = formula(*row)
        return known[key]

    return lambda *data: np.mean([of_row(*row) for row in zip(data[0].double(), *data[1:], strict=True)])


def _overlap_case(metric, function, score):
    formula = _mean(lambda x, marked: score(marked, x >= x.topk(4).values[-1]))
    return Case(partial(metric, k=4), partial(function, k=4), formula, (MAPS, REGIONS))


def _model_case(metric, function, formula, tolerance=1e-6, **options):
    make, call = partial(metric, MODEL, **options), partial(function, MODEL, **options)
    return Case(make, call, _mean(formula), (MAPS, INPUTS, LABELS), exact=False, tolerance=tolerance)


def _curve_case(metric, function, insert):
    return _model_case(metric, function, lambda *row: reference.area(reference.curve(MODEL, *row, 4, insert)), steps=4)


def _faded_case(metric, function, formula):
    return _model_case(metric, function, lambda *row: formula(*reference.faded(MODEL, *row)))


def _sampled_case(metric, function, formula):
    def of_row(x, inputs, label):
        """The subsets are those that the model is shown for this sample alone."""
        seen = []
        function(lambda batch: seen.append(batch) or MODEL(batch), x[None], inputs[None], label[None], num_draws=6)
        return formula(*reference.changes(MODEL, x, inputs, label, torch.cat(seen[-6:])))

    return _model_case(metric, function, of_row, 1e-5, num_draws=6)


def _explainer_case(metric, function, formula, **options):
    def of_row(inputs, label):
        """Plain gradients for each model, input and class that the explainer is asked about for this sample alone."""
        maps = []

        def spy(model, x, target):
            maps.append(reference.gradients(copy.deepcopy(model), x.detach(), target)[0].abs().numpy())
            return x

        function(MODEL, spy, inputs[None].float(), label[None], **options)
        return formula(*maps)

    make, call = partial(metric, MODEL, "saliency", **options), partial(function, MODEL, "saliency", **options)
    return Case(make, call, _mean(of_row), (INPUTS, LABELS), exact=False, tolerance=1e-5, takes_maps=False)


def _sensitivity(first, *others):
    return max(np.linalg.norm(other - first) for other in others) / np.linalg.norm(first)


def _spearman(first, second):
    return stats.spearmanr(first, second).statistic


def _single_deletion(x, inputs, label):
    return _spearman(x, (MODEL(inputs)[label] - MODEL(inputs * (1 - torch.eye(12)))[:, label]).detach())


CASES = {
    "Sparseness": Case(em.Sparseness, fn.sparseness, _mean(reference.gini), (MAPS,)),
    "Complexity": Case(em.Complexity, fn.complexity, _mean(reference.entropy), (MAPS,)),
    "PointingGame": Case(em.PointingGame, fn.pointing_game, _mean(reference.pointing), (MAPS, REGIONS)),
    "Mass": Case(em.RelevanceMassAccuracy, fn.relevance_mass_accuracy, _mean(reference.mass), (MAPS, REGIONS)),
    "Rank": Case(em.RelevanceRankAccuracy, fn.relevance_rank_accuracy, _mean(reference.rank), (MAPS, REGIONS)),
    "TokenF1": _overlap_case(em.TokenF1, fn.token_f1, f1_score),
    "TokenIOU": _overlap_case(em.TokenIOU, fn.token_iou, jaccard_score),
    "Deletion": _curve_case(em.Deletion, fn.deletion, False),
    "Insertion": _curve_case(em.Insertion, fn.insertion, True),
    "AUROC": Case(em.RegionAUROC, fn.region_auroc, _mean(lambda x, y: roc_auc_score(y, x)), (MAPS, REGIONS)),
    "AveragePrecision": Case(
        em.RegionAveragePrecision,
        fn.region_average_precision,
        _mean(lambda x, y: average_precision_score(y, x)),
        (MAPS, REGIONS),
    ),
    "RelevanceGain": _model_case(
        em.RelevanceGain, fn.relevance_gain, partial(reference.relevance_gain, MODEL, steps=5), steps=5
    ),
    "Comprehensiveness": _model_case(
        em.Comprehensiveness, fn.comprehensiveness, partial(reference.eraser, MODEL, keep=False)
    ),
    "Sufficiency": _model_case(em.Sufficiency, fn.sufficiency, partial(reference.eraser, MODEL, keep=True)),
    "AverageDrop": _faded_case(em.AverageDrop, fn.average_drop, lambda p, q: max(p - q, 0) / p),
    "AverageIncrease": _faded_case(em.AverageIncrease, fn.average_increase, lambda p, q: float(q > p)),
    "AverageGain": _faded_case(em.AverageGain, fn.average_gain, lambda p, q: max(q - p, 0) / (1 - p)),
    "Correlation": _sampled_case(
        em.FaithfulnessCorrelation, fn.faithfulness_correlation, lambda *both: stats.pearsonr(*both).statistic
    ),
    "Infidelity": _sampled_case(em.Infidelity, fn.infidelity, reference.infidelity),
    "SingleDeletion": _model_case(em.SingleDeletion, fn.single_deletion, _single_deletion),
    "MaxSensitivity": _explainer_case(em.MaxSensitivity, fn.max_sensitivity, _sensitivity, num_draws=2, radius=0.5),
    "Parameters": _explainer_case(em.ParameterRandomisation, fn.parameter_randomisation, _spearman),
    "Targets": _explainer_case(em.TargetRandomisation, fn.target_randomisation, _spearman),
    "EditEffect": Case(
        partial(em.EditEffect, torch.sin, MODEL, control=torch.neg),
        partial(fn.edit_effect, MODEL, torch.sin, control=torch.neg),
        _mean(lambda x, y: (MODEL(x.float().sin()).softmax(0) - MODEL(-x.float()).softmax(0))[y].item()),
        (INPUTS, LABELS),
        exact=False,
        takes_maps=False,
    ),
    "TCAVScore": Case(
        partial(em.TCAVScore, MODEL, CAVS, 1),
        lambda x: fn.tcav_score(x, MODEL, CAVS, 1),
        lambda x: reference.tcav(MODEL, x, CAVS, 1),
        (INPUTS,),
        per_sample=False,
    ),
}
