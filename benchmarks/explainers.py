"""The metrics that run a model, beside its bare passes and the peers; imputation; and a whole table."""

from functools import partial

import numpy as np
import quantus
import torch
from captum.attr import Saliency
from captum.metrics import infidelity, sensitivity_max

import explainmetrics as em
from benchmarks.harness import agree, race, resnet
from explainmetrics import functional as fn

QUIET = {"disable_warnings": True, "return_aggregate": False, "normalise": False}
PIXELS = 112 * 112


def model_metrics(device):
    model, x = resnet(device), torch.randn(32, 3, 112, 112, device=device)
    maps, labels = torch.randn_like(x), torch.arange(32, device=device)
    arrays = {"x_batch": x, "y_batch": labels, "a_batch": maps}
    arrays = {name: tensor.cpu().numpy() for name, tensor in arrays.items()} | {"device": str(device)}

    def saliency(model, inputs, targets, **_):
        inputs, targets = (torch.as_tensor(array, device=device) for array in (inputs, targets))
        return Saliency(model).attribute(inputs.float().requires_grad_(), targets).cpu().numpy()

    def by_quantus(metric):
        return {"Quantus": lambda: metric(model, **arrays, explain_func=saliency, channel_first=True)}

    def forwards(count):
        return {f"{count} bare forward passes": torch.no_grad()(lambda: [model(x) for _ in range(count)])}

    def backwards(count):
        def gradient(inputs):
            return torch.autograd.grad(model(inputs).gather(1, labels[:, None]).sum(), inputs)

        return {f"{count} bare gradients": lambda: [gradient(x.clone().requires_grad_()) for _ in range(count)]}

    def subsets(inputs):
        chosen = torch.rand_like(inputs[:, :1]).lt(0.2).expand_as(inputs)
        return chosen.float(), inputs * ~chosen

    removed = {"perturb_baseline": 0.0, **QUIET}
    flipping = quantus.PixelFlipping(features_in_step=PIXELS // 2, **removed)
    correlation = quantus.FaithfulnessCorrelation(nr_runs=5, subset_size=3 * PIXELS // 5, **removed)
    captum = {"Captum": lambda: infidelity(model, subsets, x, maps, target=labels, n_perturb_samples=5, normalize=True)}
    for kind, options, rivals in [
        (em.Deletion, {"steps": 6}, forwards(7) | by_quantus(flipping)),
        (em.Insertion, {"steps": 4}, forwards(5)),
        (em.RelevanceGain, {"steps": 4}, forwards(8)),
        (em.Comprehensiveness, {}, forwards(6)),
        (em.Sufficiency, {}, forwards(6)),
        (em.FaithfulnessCorrelation, {"num_draws": 5}, forwards(6) | by_quantus(correlation)),
        (em.Infidelity, {"num_draws": 5}, forwards(6) | captum),
        *((kind, {}, forwards(2)) for kind in (em.AverageDrop, em.AverageIncrease, em.AverageGain)),
    ]:
        update = partial(kind(model, **options).to(device).update, maps, x, labels)
        race(f"{kind.__name__}, ResNet-18, 32 x 3 x 112 x 112", update, rivals, device)

    model.requires_grad_(False)
    captum = {"Captum": lambda: sensitivity_max(Saliency(model).attribute, x, target=labels, n_perturb_samples=3)}
    sensitivity = quantus.MaxSensitivity(nr_samples=3, **QUIET)
    logit = quantus.RandomLogit(num_classes=1000, **QUIET)
    weights = quantus.EfficientMPRT(**{**QUIET, "skip_layers": True})  # Quantus's MPRT explains once per layer
    del arrays["a_batch"]
    for kind, options, rivals in [
        (em.MaxSensitivity, {"num_draws": 3}, backwards(4) | captum | by_quantus(sensitivity)),
        (em.ParameterRandomisation, {}, backwards(2) | by_quantus(weights)),
        (em.TargetRandomisation, {}, backwards(2) | by_quantus(logit)),
    ]:
        metric = kind(model, "saliency", **options).to(device)
        race(f"{kind.__name__}, the same", partial(metric.update, x, labels), rivals, device)


def imputation(device):
    images = torch.nn.functional.interpolate(torch.randn(1, 3, 28, 28), 224, mode="bicubic")
    blobs = torch.nn.functional.interpolate(torch.rand(1, 1, 7, 7), 224, mode="bilinear")[:, 0]
    for name, maps in {"blob-shaped": blobs, "scattered": torch.rand(1, 224, 224)}.items():
        levels = [maps > maps.quantile(tenths / 10) for tenths in range(1, 10)]

        def ours(levels=levels):
            return torch.cat([fn.impute(images.to(device), removed.to(device)) for removed in levels])

        def theirs(levels=levels):
            indices = (removed.flatten().nonzero()[:, 0].numpy() for removed in levels)
            return np.stack([quantus.noisy_linear_imputation(images[0].numpy(), x, noise=0) for x in indices])

        agree(ours(), theirs(), 2e-3)
        race(f"Imputation of 10% to 90% of a 224 x 224 image, {name}", ours, {"Quantus": theirs}, device, rounds=1)


def table(device):
    model, x, labels = resnet(device), torch.randn(8, 3, 112, 112), torch.arange(8)
    metrics = [
        em.Sparseness(),
        em.Complexity(),
        em.Deletion(steps=12),
        em.FaithfulnessCorrelation(),
        em.MaxSensitivity(),
    ]
    explainers = ["saliency", "input_x_gradient", "grad_cam"]
    removed = {"perturb_baseline": 0.0, **QUIET}
    their_metrics = {
        "sparseness": quantus.Sparseness(**QUIET),
        "complexity": quantus.Complexity(**QUIET),
        "deletion": quantus.PixelFlipping(features_in_step=PIXELS // 4, **removed),
        "correlation": quantus.FaithfulnessCorrelation(nr_runs=30, subset_size=3 * PIXELS // 5, **removed),
        "sensitivity": quantus.MaxSensitivity(nr_samples=10, lower_bound=0.02, **QUIET),
    }

    def explain(model, inputs, targets, method, **_):
        options = {"gc_layer": model[4], "interpolate": (112, 112)} if method == "LayerGradCam" else {}
        maps = quantus.explain(model, inputs, targets, method=method, device=str(device), **options)
        return np.broadcast_to(maps, inputs.shape) + 1e-9 * np.random.rand(*inputs.shape)  # it refuses a blank map

    def theirs():
        methods = dict.fromkeys(["Saliency", "InputXGradient", "LayerGradCam"], explain)
        call = {"run": {"device": str(device), "channel_first": True}}
        found = quantus.evaluate(
            their_metrics, methods, model, x.numpy(), labels.numpy(), explain_func_kwargs={}, call_kwargs=call
        )
        assert all(len(scores) == len(x) for row in found.values() for scores in row.values())

    def ours():
        return em.evaluate(model, (x, labels), metrics, explainers, controls=False, progress=False)

    race(
        "Three explainers by five metrics, ResNet-18, 8 images",
        ours,
        {"quantus.evaluate": theirs},
        device,
        1,
        warm=False,
    )


def main(device):
    model_metrics(device)
    imputation(device)
    table(device)
