"""The attribution metrics, beside Quantus and bare sorts."""

import numpy as np
import quantus
import torch

import explainmetrics as em
from explainmetrics import functional as fn
from integration.benchmarks.harness import SHAPES, agree, label, race, resnet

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
    race("  the same", lambda: fn.sparseness(x), full, device, rounds=3)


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
    race(f"{function.__name__}, {label(x.shape)}", lambda: function(*data), rivals, device, rounds=5)


def faithfulness(device):
    model, x = resnet(device), torch.randn(16, 3, 112, 112, device=device)
    maps, labels = torch.randn_like(x), torch.arange(16, device=device)

    @torch.no_grad()
    def passes():
        for _ in range(11):
            model(x)

    for function in (fn.deletion, fn.insertion):
        work = f"{function.__name__}, ResNet-18, {label(x.shape)}, 10 steps"
        race(work, lambda f=function: f(model, maps, x, labels), {"11 bare forward passes": passes}, device, rounds=5)

    # Quantus takes single elements, which equal pixels only in one channel.
    grey = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), model).eval().to(device)
    x, maps = x[:, :1].contiguous(), maps[:, :1].contiguous()
    peer = quantus.PixelFlipping(features_in_step=112 * 14, perturb_baseline=0.0, normalise=False, **QUIET)
    arrays = [tensor.cpu().numpy() for tensor in (x, labels, maps)]
    flipping = {"Quantus PixelFlipping": lambda: np.array(peer(grey, *arrays, channel_first=True, device=str(device)))}
    agree(fn.perturbation_curves(grey, maps, x, labels, steps=8)[:, 1:], flipping["Quantus PixelFlipping"]())
    race("deletion, one channel, 8 steps", lambda: fn.deletion(grey, maps, x, labels, steps=8), flipping, device, 5)


def main(device):
    for shape in SHAPES:
        sparseness(shape, device)
    class_overhead(device)
    other_metric(fn.complexity, quantus.Complexity(**QUIET), device)
    other_metric(fn.pointing_game, quantus.PointingGame(**QUIET), device)
    other_metric(fn.relevance_mass_accuracy, quantus.RelevanceMassAccuracy(**QUIET), device)
    other_metric(fn.relevance_rank_accuracy, quantus.RelevanceRankAccuracy(**QUIET), device)
    faithfulness(device)
