"""CAVs beside scikit-learn, and a whole study beside Captum."""

import tempfile

import numpy as np
import torch
from captum.concept import TCAV, Concept
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader

import explainmetrics as em
from benchmarks.harness import agree, race, resnet


def cavs(device):
    negatives = torch.randn(50, 12_544, device=device).relu()
    concepts = {i: (torch.randn(50, 12_544) + 0.2 * torch.randn(12_544)).relu().to(device) for i in range(39)}
    sets, y = [torch.cat([x, negatives]).cpu().numpy() for x in concepts.values()], np.arange(100) < 50

    def sgd():
        """The solver and the split that Captum, Xplique and tensorflow/tcav default to."""
        for x in sets:
            train, test, train_y, test_y = train_test_split(x, y, test_size=0.33, stratify=y, random_state=0)
            SGDClassifier(alpha=0.01, max_iter=1000, tol=1e-3, random_state=0).fit(train, train_y).score(test, test_y)

    def ours():
        return em.fit_cavs(concepts, negatives, solver="logistic")

    best = LogisticRegression(tol=1e-10, max_iter=9999).fit(sets[0].astype(float), y).coef_[0]
    agree(ours().vectors[0].cpu().numpy() @ best / np.linalg.norm(best), 1.0)
    race("39 logistic CAVs, 100 x 12,544 each, with accuracy", ours, {"scikit-learn SGD": sgd}, device, rounds=2)

    x = torch.randn(100_000, 512, device=device)
    labels = torch.rand(len(x), device=device) < x[:, :9].sum(1).sigmoid()
    exact, arrays = LogisticRegression(solver="newton-cholesky", tol=1e-8), (x.cpu().numpy(), labels.cpu().numpy())

    def large():
        return em.fit_cavs_from_labels(x, labels, solver="logistic")

    best = exact.fit(*arrays).coef_[0]
    agree(large().vectors[0].cpu().numpy() @ best / np.linalg.norm(best), 1.0)
    rival = {"scikit-learn Newton, no accuracy": lambda: exact.fit(*arrays)}
    race("1 logistic CAV, 100,000 x 512, with accuracy", large, rival, device, rounds=1, warm=False)


def study(device):
    model, layer = resnet(device), "3"
    sets = [torch.randn(50, 3, 112, 112, device=device) + (i < 3) * torch.randn(3, 1, 1).to(device) for i in range(13)]
    inputs, negatives = torch.randn(64, 3, 112, 112, device=device), torch.cat(sets[3:])

    def ours():
        return em.run_tcav(model, layer, dict(enumerate(sets[:3])), negatives, inputs, targets=[340], progress=False)

    def captum():
        concepts = [Concept(i, str(i), DataLoader(x, batch_size=32)) for i, x in enumerate(sets)]
        pairs = [[concept, random] for concept in concepts[:3] for random in concepts[3:]]
        with tempfile.TemporaryDirectory() as folder:
            TCAV(model, [layer], save_path=folder).interpret(inputs, pairs, target=340)

    def passes(concept_depth):
        with torch.no_grad():
            for batch in (batch for x in (*sets[:3], negatives) for batch in x.split(32)):
                model[:concept_depth](batch)
            hidden = [model[:4](batch) for batch in inputs.split(32)]
        for x in hidden:
            torch.autograd.grad(model[4:](x.requires_grad_())[:, 340].sum(), x)

    rivals = {"the model's passes": lambda: passes(None), "the same, stopped at the layer": lambda: passes(4)}
    race("Whole study, ResNet-18", ours, rivals, device, rounds=1)
    race("Whole study, ResNet-18", ours, {"Captum TCAV": captum}, device, rounds=1, warm=False)


def main(device):
    cavs(device)
    study(device)
