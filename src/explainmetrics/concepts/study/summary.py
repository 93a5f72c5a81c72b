"""From a study's totals to its report."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from explainmetrics.concepts.study.directions import Fitted, Given, Totals
from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.report import TCAVReport, TCAVRow
from explainmetrics.concepts.study.significance import Array, draws_needed, effect_size, holm, permutation_test, t_test
from explainmetrics.functional.tcav import shares
from explainmetrics.metrics.per_sample import ONE


def summarise(study: Study, directions: Mapping[str, Given | Fitted], totals: Mapping[str, Totals]) -> TCAVReport:
    rows: list[TCAVRow] = []
    notes: list[str] = []
    for names, (layer, found) in zip(study.names, directions.items(), strict=True):
        rows += _layer_rows(study, layer, names, found, totals[layer])
        notes += _layer_notes(study, layer, found, totals[layer])
    adjusted = holm(np.array([row.p_value for row in rows])).tolist()
    rows = [replace(row, p_adjusted=p, significant=p <= study.alpha) for row, p in zip(rows, adjusted, strict=True)]
    cavs = {layer: found.cavs for layer, found in directions.items() if isinstance(found, Fitted)}
    return TCAVReport(rows, list(dict.fromkeys(notes)), cavs)


def _layer_rows(study: Study, layer: str, names: list[str], found: Given | Fitted, totals: Totals) -> list[TCAVRow]:
    counts, valid, ignore = totals.counts.cpu(), found.valid.numpy(), study.nan_strategy == "ignore"
    shape = (len(study.targets), *valid.shape)
    scores = np.where(valid, shares(counts, ignore_nan=ignore, dtype=torch.float64).reshape(shape), np.nan)
    magnitudes = (totals.sensitivity.cpu().double() / counts[:, -2:-1]).reshape(shape).numpy()
    samples = (counts[:, -2] if ignore else counts[:, -2:].sum(1)).tolist()
    fits = found.fits if isinstance(found, Fitted) else None
    effects, p_values = (
        _test(study, found, totals, scores) if isinstance(found, Fitted) else np.full((2, *shape[:2]), np.nan)
    )
    rows = []
    for (t, target), (c, concept) in product(enumerate(study.targets), enumerate(names)):
        blank = dict.fromkeys(("score", "score_std", "magnitude", "effect", "p_value", "p_adjusted"), math.nan)
        accuracy = fits[c].accuracy if fits else math.nan
        row = TCAVRow(layer, target, concept, **blank, accuracy=accuracy, significant=False, num_samples=samples[t])
        if len(runs := np.flatnonzero(np.isfinite(scores[t, c, : study.num_runs]))):
            row = replace(
                row,
                score=float(scores[t, c, runs].mean()),
                score_std=float(scores[t, c, runs].std()) if fits else math.nan,
                magnitude=float(magnitudes[t, c, runs].mean()),
                effect=float(effects[t, c]),
                p_value=float(p_values[t, c]),
            )
        rows.append(row)
    return rows


def _test(study: Study, found: Fitted, totals: Totals, scores: Array) -> tuple[Array, Array]:
    """Effects and raw p-values, as ``(targets, concepts)``."""
    effects, p_values = np.full((2, *scores.shape[:2]), np.nan)
    sound = [fit.flaw is None for fit in found.fits]
    # A sum serves for the mean: neither the statistic nor the effect depends on the direction's length.
    gradients = totals.direction.to(found.fits[0].vector.dtype) / ONE
    projections = found.onto_examples(gradients, sound)
    alike: dict[tuple[int, int], dict[int, Array]] = defaultdict(dict)
    for c in np.flatnonzero(sound).tolist():
        values, size = projections[c].cpu().double().numpy().T, int(found.contrasts[c].positive.sum())
        effects[:, c] = effect_size(values, size)
        alike[size, len(values)][c] = values
        if study.test == "ttest":
            p_values[:, c] = [t_test(*np.split(runs, 2)) for runs in scores[:, c]]
    draws = draws_needed(len(study.layers) * len(study.targets), len(sound), study.alpha)
    for (size, _), group in alike.items() if study.test == "permutation" else ():
        found_p = permutation_test(np.hstack(list(group.values())), size, study.seed, draws)
        p_values[:, list(group)] = found_p.reshape(len(group), -1).T
    return effects, p_values


def _layer_notes(study: Study, layer: str, found: Given | Fitted, totals: Totals) -> list[str]:
    notes = []
    for target, (finite, invalid) in zip(study.targets, totals.counts[:, -2:].tolist(), strict=True):
        if not finite + invalid:
            notes.append(f"Target {target!r} has no score: no sample of it was evaluated.")
        elif invalid and (study.nan_strategy == "propagate" or not finite):
            notes.append(
                f"Target {target!r} has no score at layer {layer!r}: {invalid} of {finite + invalid} samples have "
                "a NaN or inf output or gradient. `nan_strategy='ignore'` leaves them out."
            )
    tests = len(study.targets) * sum(map(len, study.names))
    for contrast, fit in zip(found.contrasts, found.fits, strict=True) if isinstance(found, Fitted) else ():
        examples, size = len(contrast.positive), int(contrast.positive.sum())
        splits = math.comb(examples, min(size, examples - size, 32)) / (2 if 2 * size == examples else 1)
        if fit.flaw:
            notes.append(f"Concept {contrast.name!r} has no score at layer {layer!r}: {fit.flaw}.")
        elif failed := int(fit.runs[: study.num_runs, 0].isnan().sum()):
            notes.append(
                f"Concept {contrast.name!r} found no CAV at layer {layer!r} in {failed} of {study.num_runs} runs."
            )
        elif study.test == "permutation" and splits * study.alpha < tests:
            notes.append(f"Concept {contrast.name!r} has too few examples to be found significant: add more.")
    return notes
