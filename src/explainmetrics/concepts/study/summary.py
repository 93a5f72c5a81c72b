"""Computing a TCAV report from the accumulated gradient sums."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch.nn.functional import normalize

from explainmetrics.concepts.study.directions import Directions, FittedDirections
from explainmetrics.concepts.study.gradient_sums import DIRECTION_UNIT, GradientSums
from explainmetrics.concepts.study.intervals import effect_bounds, impact_half_width
from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.permutations import Units, permutation_test
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.row import TCAVRow
from explainmetrics.concepts.study.significance import (
    chance_alignment,
    effect_size,
    permutation_units,
    smallest_p_value,
    t_test,
)
from explainmetrics.concepts.study.tails import Array
from explainmetrics.functional.tcav import SignCounts, project, rescale
from explainmetrics.results.statistics import holm

ReportColumns = dict[str, Array]

_TESTED_AT_ONCE = 2**23  # the number of projections to buffer before running their permutation tests


def summarise(study: Study, directions: Mapping[str, Directions], sums: Mapping[str, GradientSums]) -> TCAVReport:
    """Return the report for all layers, with Holm's correction applied over all of its rows."""
    layers: list[ReportColumns] = []
    notes: list[str] = []
    cavs = {}
    for layer, layer_directions in directions.items():
        layers.append(_layer_columns(study, layer_directions, sums[layer]))
        notes += _target_notes(study, layer, sums[layer])
        if isinstance(layer_directions, FittedDirections):
            notes += _concept_notes(study, layer, layer_directions)
            cavs[layer] = replace(layer_directions.cavs, layer=layer, pool=study.pooling.pool)
    adjusted = iter(holm(np.concatenate([columns["p_value"].ravel() for columns in layers])).tolist())
    rows = []
    for layer, names, columns in zip(directions, study.names, layers, strict=True):
        row_values = zip(*(column.ravel().tolist() for column in columns.values()), strict=True)
        for (target, concept), values in zip(product(study.targets, names), row_values, strict=True):
            named, p = dict(zip(columns, values, strict=True)), next(adjusted)
            by_chance = named.pop("by_chance")
            verdicts = {
                "significant": p <= study.options.alpha,
                "specific": p <= study.options.alpha and abs(named["alignment"]) > by_chance,
            }
            rows.append(TCAVRow(layer, target, concept, p_adjusted=p, **named, **verdicts))
    return TCAVReport(rows, list(dict.fromkeys(notes)), cavs)


def _layer_columns(study: Study, directions: Directions, sums: GradientSums) -> ReportColumns:
    """Return one layer's report columns, each ``(targets, concepts)``, except those that depend on other layers."""
    ignore, shape = study.options.nan_strategy == "ignore", (len(study.targets), *directions.valid.shape)
    counts = SignCounts(*(count.cpu() for count in sums.sign_counts))
    has_score = directions.valid & (sums.num_moving.cpu() > 0)[:, None, None]
    scores = counts.shares(ignore_nan=ignore, dtype=torch.float64).reshape(shape).where(has_score, torch.nan)
    magnitudes = (sums.sensitivity.cpu().double() / counts.num_scored[:, None]).reshape(shape)
    runs = scores[..., : study.options.num_runs]
    score, all_nan = runs.nanmean(2), np.full(shape[:2], np.nan)
    columns = dict.fromkeys(("score_std", "effect", "p_value", "alignment", "by_chance", "impact"), all_nan)
    columns["score"] = score.numpy()
    columns["magnitude"] = (
        magnitudes[..., : study.options.num_runs].where(runs.isfinite(), torch.nan).nanmean(2).numpy()
    )
    accuracy = all_nan
    if isinstance(directions, FittedDirections):
        columns["score_std"] = (runs - score[..., None]).square().nanmean(2).sqrt().numpy()
        columns |= _test(study, directions, sums, scores.numpy())
        accuracy = np.broadcast_to([fit.accuracy for fit in directions.fits], shape[:2])
        columns |= _impact(directions, sums, study.options.alpha) if study.options.impact else {}
    samples = (counts.num_scored if ignore else counts.num_scored + counts.num_nan).numpy()
    measured = {name: np.where(score.isfinite(), column, np.nan) for name, column in columns.items()}
    return {**measured, "accuracy": accuracy, "num_samples": np.broadcast_to(samples[:, None], shape[:2])}


def _impact(directions: FittedDirections, sums: GradientSums, alpha: float) -> ReportColumns:
    """Return the columns of the mean impact and its confidence interval."""
    count = sums.num_scored.cpu().double()[:, None]
    mean, mean_square = (sums.falls.cpu() / count[..., None]).unbind(2)
    variance = ((mean_square - mean.square()).clamp(min=0) / (count - 1).clamp(min=1)).numpy()
    slopes, impact, half_width = (sums.slopes.cpu() / count).numpy(), mean.numpy(), np.full(mean.shape, np.nan)
    for c, (contrast, span) in enumerate(zip(directions.contrasts, directions.spans, strict=True)):
        if contrast.flaw is None:
            half_width[:, c] = impact_half_width(slopes[:, span].T, contrast.sampling, variance[:, c], alpha)
    return {"impact": impact, "impact_low": impact - half_width, "impact_high": impact + half_width}


def _test(study: Study, directions: FittedDirections, sums: GradientSums, scores: Array) -> ReportColumns:
    """Return the columns of the effects and their bounds, the alignments and their thresholds, and raw p-values."""
    effects, lows, highs, p_values, by_chance = np.full((5, *scores.shape[:2]), np.nan)
    gradients = normalize(sums.direction.to(directions.differences) / DIRECTION_UNIT, eps=1e-30)
    alignments = project(gradients, normalize(rescale(directions.differences), eps=1e-30))
    fitted = [number for number, fit in enumerate(directions.fits) if fit.flaw is None]
    pending: dict[bytes, dict[int, Units]] = defaultdict(dict)
    for c, projections in directions.project_onto_examples(gradients, fitted):
        values, sampling = projections.cpu().double().numpy().T, directions.contrasts[c].sampling
        effects[:, c] = effect_size(values, sampling)
        lows[:, c], highs[:, c] = effect_bounds(values, sampling, effects[:, c], study.options.alpha)
        by_chance[:, c] = chance_alignment(
            values, sampling, directions.variation(c), directions.width, study.options.alpha
        )
        if study.options.test == "ttest":
            p_values[:, c] = [t_test(*np.split(runs, 2)) for runs in scores[:, c]]
        elif (units := permutation_units(values, sampling)) is not None:
            pending[units.positive.tobytes() + units.strata.tobytes()][c] = units
        if sum(units.values.size for group in pending.values() for units in group.values()) > _TESTED_AT_ONCE:
            _run_permutation_tests(pending, study.options.seed, p_values)
    _run_permutation_tests(pending, study.options.seed, p_values)
    cosines = alignments.cpu().double().numpy()
    bounds = {"effect_low": lows, "effect_high": highs}
    return {"effect": effects, **bounds, "alignment": cosines, "by_chance": by_chance, "p_value": p_values}


def _run_permutation_tests(pending: dict[bytes, dict[int, Units]], seed: int, p_values: Array) -> None:
    """Run the permutation tests in ``pending``, write them into ``p_values``, and empty ``pending``.

    Concepts whose units have the same labels and strata share their permutations.
    """
    while pending:
        _, group = pending.popitem()
        joined = next(iter(group.values()))._replace(values=np.hstack([units.values for units in group.values()]))
        p_values[:, list(group)] = permutation_test(joined, seed).reshape(len(group), -1).T


def _target_notes(study: Study, layer: str, sums: GradientSums) -> Iterator[str]:
    """Yield a note for each target that has no score, with the cause."""
    counts = zip(study.targets, sums.num_scored.tolist(), sums.num_nan.tolist(), sums.num_moving.tolist(), strict=True)
    for target, scored, invalid, moving in counts:
        if not scored + invalid:
            yield f"Target {target!r} has no score: no sample of it was evaluated."
        elif invalid and (study.options.nan_strategy == "propagate" or not scored):
            yield (
                f"Target {target!r} has no score at layer {layer!r}: {invalid} of {scored + invalid} samples have "
                "a NaN or inf output or gradient. `nan_strategy='ignore'` leaves them out."
            )
        elif not moving:
            yield (
                f"Target {target!r} has no score at layer {layer!r}: its gradient there is zero for every sample, "
                f"with `pool={study.pooling.pool!r}`. Choose another layer, or the `pool` that the model's head reads."
            )


def _concept_notes(study: Study, layer: str, directions: FittedDirections) -> Iterator[str]:
    """Yield a note for each concept that has no score, has failed runs, or has too few examples to be significant."""
    tests, runs = len(study.targets) * sum(map(len, study.names)), study.options.num_runs
    for contrast, fit in zip(directions.contrasts, directions.fits, strict=True):
        if fit.flaw:
            yield f"Concept {contrast.name!r} has no score at layer {layer!r}: {fit.flaw}."
        elif failed := int(fit.runs[:runs, 0].isnan().sum()):
            yield f"Concept {contrast.name!r} found no CAV at layer {layer!r} in {failed} of {runs} runs."
        elif study.options.test == "permutation":
            units = permutation_units(np.zeros((len(contrast.sampling.sides), 1)), contrast.sampling)
            if units is None or smallest_p_value(units) * tests > study.options.alpha:
                yield (
                    f"Concept {contrast.name!r} has too few examples to be found significant at layer {layer!r}, "
                    "counting a group or near-duplicates as one: add more. If examples that are much alike are "
                    "independent, say so with `groups=range(n)`."
                )
