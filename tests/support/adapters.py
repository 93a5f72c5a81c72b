"""Checking a `forward` through `evaluate`, `run_tcav` and the callbacks."""

import numpy as np
import torch

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, TCAVCallback
from tests.support import reference
from tests.support.trainers import Wrapped, close, validate


def check_everywhere(net, forward, data, layer, concepts, negatives, wanted, *, at=None, targets=None, **options):
    """The drivers agree with each other and with each sample's ``wanted`` Sparseness, Deletion and pooled gradient."""
    sparseness, deletion, gradients = wanted
    metrics = {"sparseness": em.Sparseness(), "deletion": em.Deletion(steps=2, **options)}
    explaining = {"forward": forward, "target": "prediction"}
    result = em.evaluate(net, data, metrics, layer=at, progress=False, **explaining)
    np.testing.assert_allclose(result.scores["saliency"]["sparseness"], sparseness, atol=1e-4)
    np.testing.assert_allclose(result.scores["saliency"]["deletion"], deletion, atol=1e-4)

    studying = {"forward": forward, "targets": targets, "pool": "mean", "sinks": []}
    report = em.run_tcav(net, layer, concepts, negatives, data, num_runs=1, progress=False, **studying)
    fixed = em.run_tcav(net, layer, None, None, data, cavs=report.cavs[layer], progress=False, **studying).rows[0]
    assert (fixed.num_samples, fixed.magnitude) == close(
        (len(gradients), (gradients @ report.cavs[layer].vectors[0]).mean().item()), 1e-3
    )

    ours = [
        AttributionCallback(metrics, layer=at and f"net.{at}", **explaining),
        TCAVCallback(f"net.{layer}", concepts, negatives, num_runs=1, **studying),
    ]
    logged, row = validate(ours, Wrapped(net), data), report.rows[0]
    assert (logged["val/sparseness"], logged["val/deletion"]) == close(
        (np.nanmean(sparseness), np.nanmean(deletion)), 1e-4
    )
    assert logged[f"val/tcav_p/net.{layer}/{row.target}/{row.concept}"] == close(row.p_adjusted, 1e-3)


def gradients_at(modules, score):
    kept = []
    handles = [module.register_forward_hook(lambda _, args, output: kept.append(output)) for module in modules]
    value = score()
    for handle in handles:
        handle.remove()
    return torch.autograd.grad(value, kept)


def text_curve(ids, strengths, removable, baseline, probability):
    order, points = [i for i in strengths.argsort(descending=True).tolist() if removable[i]], []
    for count in (0, len(order) // 2, len(order)):
        points.append(probability(ids.index_fill(1, torch.tensor(order[:count], dtype=torch.long), baseline)).item())
    return reference.area(np.array(points))
