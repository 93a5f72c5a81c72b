"""From a study's sums to its report."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from explainmetrics.concepts.study.directions import Directions, FittedDirections
from explainmetrics.concepts.study.options import StudyOptions
from explainmetrics.concepts.study.report import TCAVReport, TCAVRow
from explainmetrics.concepts.study.significance import Array, draws_needed, effect_size, holm, permutation_test, t_test
from explainmetrics.concepts.study.sums import DIRECTION_UNIT, GradientSums
from explainmetrics.functional.tcav import SignCounts


def summarise(
    study: StudyOptions, directions: Mapping[str, Directions], sums: Mapping[str, GradientSums]
) -> TCAVReport:
    rows: list[TCAVRow] = []
    notes: list[str] = []
    cavs = {}
    for names, (layer, found) in zip(study.names, directions.items(), strict=True):
        rows += _layer_rows(study, layer, names, found, sums[layer])
        notes += _target_notes(study, layer, sums[layer])
        if isinstance(found, FittedDirections):
            notes += _concept_notes(study, layer, found)
            cavs[layer] = replace(found.cavs, layer=layer, pool=study.pooling.pool)
    adjusted = holm(np.array([row.p_value for row in rows])).tolist()
    rows = [replace(row, p_adjusted=p, significant=p <= study.alpha) for row, p in zip(rows, adjusted, strict=True)]
    return TCAVReport(rows, list(dict.fromkeys(notes)), cavs)


def _layer_rows(
    study: StudyOptions, layer: str, names: list[str], found: Directions, sums: GradientSums
) -> list[TCAVRow]:
    ignore, shape = study.nan_strategy == "ignore", (len(study.targets), *found.valid.shape)
    counts = SignCounts(*(count.cpu() for count in sums.sign_counts))
    has_score = found.valid & (sums.num_moving.cpu() > 0)[:, None, None]
    scores = counts.shares(ignore_nan=ignore, dtype=torch.float64).reshape(shape).where(has_score, torch.nan).numpy()
    magnitudes = (sums.sensitivity.cpu().double() / counts.num_scored[:, None]).reshape(shape).numpy()
    samples = (counts.num_scored if ignore else counts.num_scored + counts.num_nan).tolist()
    effects, p_values = np.full((2, *shape[:2]), np.nan)
    accuracies = [math.nan] * len(names)
    if isinstance(found, FittedDirections):
        effects, p_values = _test(study, found, sums, scores)
        accuracies = [fit.accuracy for fit in found.fits]
    rows = []
    blank = dict.fromkeys(("score", "score_std", "magnitude", "effect", "p_value", "p_adjusted"), math.nan)
    for (t, target), (c, concept) in product(enumerate(study.targets), enumerate(names)):
        row = TCAVRow(
            layer, target, concept, **blank, accuracy=accuracies[c], significant=False, num_samples=samples[t]
        )
        runs = np.flatnonzero(np.isfinite(scores[t, c, : study.num_runs]))
        if len(runs):
            row = replace(
                row,
                score=float(scores[t, c, runs].mean()),
                score_std=float(scores[t, c, runs].std()) if study.sets else math.nan,
                magnitude=float(magnitudes[t, c, runs].mean()),
                effect=float(effects[t, c]),
                p_value=float(p_values[t, c]),
            )
        rows.append(row)
    return rows


def _test(study: StudyOptions, found: FittedDirections, sums: GradientSums, scores: Array) -> tuple[Array, Array]:
    """Effects and raw p-values, as ``(targets, concepts)``."""
    effects, p_values = np.full((2, *scores.shape[:2]), np.nan)
    sound = [number for number, fit in enumerate(found.fits) if fit.flaw is None]
    # A sum serves for the mean: neither the statistic nor the effect depends on the direction's length.
    gradients = sums.direction.to(found.fits[0].vector) / DIRECTION_UNIT
    by_sizes: dict[tuple[int, int], dict[int, Array]] = defaultdict(dict)
    for c, projections in found.onto_examples(gradients, sound).items():
        values, size = projections.cpu().double().numpy().T, int(found.contrasts[c].positive.sum())
        effects[:, c] = effect_size(values, size)
        by_sizes[size, len(values)][c] = values
    if study.test == "ttest":
        for c in sound:
            p_values[:, c] = [t_test(*np.split(runs, 2)) for runs in scores[:, c]]
        return effects, p_values
    draws = draws_needed(len(study.layers) * len(study.targets), len(sound), study.alpha)
    for (size, _), group in by_sizes.items():  # concepts of equal sizes share their permutations
        found_p = permutation_test(np.hstack(list(group.values())), size, study.seed, draws)
        p_values[:, list(group)] = found_p.reshape(len(group), -1).T
    return effects, p_values


def _target_notes(study: StudyOptions, layer: str, sums: GradientSums) -> Iterator[str]:
    counts = zip(study.targets, sums.num_scored.tolist(), sums.num_nan.tolist(), sums.num_moving.tolist(), strict=True)
    for target, scored, invalid, moving in counts:
        if not scored + invalid:
            yield f"Target {target!r} has no score: no sample of it was evaluated."
        elif invalid and (study.nan_strategy == "propagate" or not scored):
            yield (
                f"Target {target!r} has no score at layer {layer!r}: {invalid} of {scored + invalid} samples have "
                "a NaN or inf output or gradient. `nan_strategy='ignore'` leaves them out."
            )
        elif not moving:
            yield (
                f"Target {target!r} has no score at layer {layer!r}: its gradient there is zero for every sample, "
                f"with `pool={study.pooling.pool!r}`. Choose another layer, or the `pool` that the model's head reads."
            )


def _concept_notes(study: StudyOptions, layer: str, found: FittedDirections) -> Iterator[str]:
    tests = len(study.targets) * sum(map(len, study.names))
    for contrast, fit in zip(found.contrasts, found.fits, strict=True):
        examples, size = len(contrast.positive), int(contrast.positive.sum())
        splits = math.comb(examples, min(size, examples - size, 32)) / (2 if 2 * size == examples else 1)
        if fit.flaw:
            yield f"Concept {contrast.name!r} has no score at layer {layer!r}: {fit.flaw}."
        elif failed := int(fit.runs[: study.num_runs, 0].isnan().sum()):
            yield f"Concept {contrast.name!r} found no CAV at layer {layer!r} in {failed} of {study.num_runs} runs."
        elif study.test == "permutation" and splits * study.alpha < tests:
            yield f"Concept {contrast.name!r} has too few examples to be found significant: add more."
