"""The attribution metrics, beside Quantus and bare sorts."""

import numpy as np
import quantus
import torch

import explainmetrics as em
from benchmarks.harness import SHAPES, agree, label, race
from explainmetrics import functional as fn

QUIET = {"disable_warnings": True, "return_aggregate": False}


def torch_gini(maps):
    ordered = maps.flatten(1).sort().values
    n = ordered.shape[1]
    return 2 * (ordered @ torch.arange(1.0, n + 1, device=maps.device)) / (n * ordered.sum(1)) - (n + 1) / n


def call_quantus(metric, maps, regions=None):
    """Quantus wants one channel, and inputs and labels that it does not use."""
    maps = maps[:, None]
    extra = {} if regions is None else {"s_batch": regions[:, None]}
    return np.array(metric(None, maps, np.zeros(len(maps), int), maps, channel_first=True, **extra), dtype=float)


def sparseness(shape, device):
    x, axis = torch.randn(shape, device=device), shape.index(3) if len(shape) == 4 else None
    array, peer = x.cpu().numpy(), quantus.Sparseness(**QUIET)
    magnitudes = np.abs(array)

    def pixels(values):
        return values if axis is None else values.mean(axis)

    def bare_sort():
        return np.sort(pixels(magnitudes).reshape(len(x), -1))

    rivals = {
        "torch.sort version": lambda: torch_gini(pixels(x.abs())),
        "bare np.sort" + ("" if axis is None else " and channel mean"): bare_sort,
        "Quantus, formula only": lambda: peer.evaluate_batch(a_batch=pixels(np.abs(array)), x_batch=array),
    }
    ours = fn.sparseness(x, reduction="none")
    agree(ours, rivals["torch.sort version"]())
    agree(ours, rivals["Quantus, formula only"]())
    race(f"Sparseness, {label(shape)}", lambda: fn.sparseness(x), rivals, device)
    agree(ours, call_quantus(peer, pixels(magnitudes)))
    full = {"Quantus, full call": lambda: call_quantus(peer, pixels(np.abs(array)))}
    race(f"Sparseness, {label(shape)}", lambda: fn.sparseness(x), full, device, rounds=1, warm=False)


def class_overhead(device):
    x, metric = torch.randn(32, 784, device=device), em.Sparseness().to(device)
    race(
        "Sparseness.update, 32 x 784", lambda: metric.update(x), {"the function": lambda: fn.sparseness(x)}, device, 999
    )


def other_metric(function, peer, device):
    x, regions = torch.rand(SHAPES[0], device=device), torch.zeros(SHAPES[0], dtype=torch.bool, device=device)
    regions[:, 40:160, 60:200] = True
    data = (x,) if function is fn.complexity else (x, regions)
    arrays = [tensor.cpu().numpy() for tensor in data]
    batches = dict(zip(("a_batch", "s_batch"), (array[:, None] for array in arrays), strict=False))
    rivals = {
        "Quantus, full call": lambda: call_quantus(peer, *arrays),
        "Quantus, formula only": lambda: peer.evaluate_batch(x_batch=batches["a_batch"], **batches),
    }
    agree(function(*data, reduction="none"), rivals["Quantus, full call"](), 2e-4)
    race(f"{function.__name__}, {label(x.shape)}", lambda: function(*data), rivals, device, rounds=1)


def main(device):
    for shape in SHAPES:
        sparseness(shape, device)
    class_overhead(device)
    other_metric(fn.complexity, quantus.Complexity(**QUIET), device)
    other_metric(fn.pointing_game, quantus.PointingGame(**QUIET), device)
    other_metric(fn.relevance_mass_accuracy, quantus.RelevanceMassAccuracy(**QUIET), device)
    other_metric(fn.relevance_rank_accuracy, quantus.RelevanceRankAccuracy(**QUIET), device)
