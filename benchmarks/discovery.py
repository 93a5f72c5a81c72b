"""The factorisation beside scikit-learn's, and a whole discovery beside the model's passes."""

import sys

import numpy as np
import torch
from sklearn.decomposition import NMF

import explainmetrics as em
from benchmarks.harness import race, resnet
from explainmetrics.concepts.discovery.factorisation import factorise
from tests.support.processes import ROOT


def main(device):
    sys.path.append(str(ROOT / "docs/examples"))
    from photographs import crops

    model, images = resnet(device, pretrained=True), crops(64, 224).to(device)
    activations = em.layer_activations(model, "3", images).movedim(1, -1).flatten(0, 2)
    array, peer = activations.cpu().numpy(), NMF(10, init="nndsvda", random_state=0)

    def ours():
        factors = factorise(activations, 10, 0, signed=False)
        return factors.amounts(activations) @ factors.directions

    ratio = np.linalg.norm(array - ours().cpu().numpy()) / peer.fit(array).reconstruction_err_
    print(f"Our reconstruction error is {ratio:.4f} times scikit-learn's")
    assert ratio < 1.02
    race("NMF of 12,544 x 256 into 10", ours, {"scikit-learn": lambda: peer.fit(array)}, device, rounds=3)

    def passes():
        for batch in images.split(32):
            with torch.no_grad():
                hidden = model[:4](batch)
            torch.autograd.grad(model[4:](hidden.requires_grad_())[:, 281].sum(), hidden)

    def discover():
        return em.discover_concepts(model, "3", images, target=281, progress=False)

    race("discover_concepts, ResNet-18, 64 x 3 x 224 x 224", discover, {"the model's passes": passes}, device, rounds=2)
