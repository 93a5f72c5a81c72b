"""The attribution metrics beside Xplique."""

import numpy as np
import tensorflow as tf
import torch
from xplique import metrics as xplique

from benchmarks.harness import SHAPES, agree, label, race
from explainmetrics import functional as fn


def concentration(function, peer, shape, device):
    x = torch.randn(shape, device=device)
    # Xplique takes channels last, and is given them so, in a tensor of its own.
    theirs = tf.constant((x.movedim(1, -1) if shape[1] == 3 else x).cpu().numpy())
    # Its entropy has 1e-8 inside the logarithm, which shifts it by about 1e-8 per feature.
    agree(
        function(x, reduction="none"),
        peer.detailed_evaluate(theirs),
        1e-4 + 1e-8 * x[0].numel() * (function is fn.complexity),
    )
    rival = {"Xplique": lambda: peer.detailed_evaluate(theirs)}
    race(f"{function.__name__}, {label(shape)}", lambda: function(x), rival, device)


def faithfulness(device):
    """One small CNN, with the same weights in both frameworks."""
    nn, layers = torch.nn, tf.keras.layers
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU())
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]).requires_grad_(False)
    model[-1].weight *= 30
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
    twin = tf.keras.Sequential([layers.Input((112, 112, 3)), *convolutions, layers.GlobalAvgPool2D(), layers.Dense(10)])
    twin.set_weights([(p.permute(2, 3, 1, 0) if p.ndim == 4 else p.t()).numpy() for p in model.parameters()])
    x, maps = torch.randn(2, 64, 3, 112, 112)
    labels = model(x).argmax(1)
    inputs, explanations = (np.ascontiguousarray(t.movedim(1, -1)) for t in (x, maps))
    arguments = [t.to(device) for t in (model, maps, x, labels)]
    for function, kind in ((fn.deletion, xplique.Deletion), (fn.insertion, xplique.Insertion)):
        peer = kind(twin, inputs, np.eye(10, dtype=np.float32)[labels], activation="softmax")
        agree(function(*arguments), peer(explanations))
        rival = {"Xplique": lambda peer=peer: peer(explanations)}
        race(f"{function.__name__}, small CNN, {label(x.shape)}", lambda f=function: f(*arguments), rival, device, 5)
    averages = {fn.average_drop: "Drop", fn.average_increase: "Increase", fn.average_gain: "Gain"}
    for function, name in averages.items():
        kind = getattr(xplique, f"Average{name}Metric")
        peer = kind(twin, inputs, np.eye(10, dtype=np.float32)[labels], activation="softmax")
        agree(function(*arguments), peer(explanations))
        rival = {"Xplique": lambda peer=peer: peer(explanations)}
        race(f"{function.__name__}, small CNN, {label(x.shape)}", lambda f=function: f(*arguments), rival, device, 9)


def main(device):
    for shape in SHAPES:
        concentration(fn.sparseness, xplique.Sparseness(), shape, device)
    concentration(fn.complexity, xplique.Complexity(), SHAPES[0], device)
    faithfulness(device)
