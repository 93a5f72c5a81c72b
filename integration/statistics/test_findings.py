"""The significance test on real digits: it passes over chance and finds a planted truth. `-s` prints the figures."""

import lightning as L
import numpy as np
import torch
from noisy_captions import SEEDS, measure
from quickstart import Classifier, load_splits, loader, with_strip

from explainmetrics import Concept, run_tcav
from tests.support.trainers import trainer

DRAWS = 1000


def test_meaningless_concepts_are_rejected_at_the_stated_rate():
    L.seed_everything(0, verbose=False)
    train, (images, labels), (pool, _) = load_splits()
    model = Classifier(pixels=64)
    trainer([], max_epochs=8).fit(model, loader(*train, shuffle=True))
    p_values = {"permutation": [], "ttest": []}
    for number in range(DRAWS // 10):  # ten draws share a study, each with negatives of its own
        pairs = [pool[torch.randperm(len(pool))[:100]].split(50) for _ in range(10)]
        concepts = {name: Concept(examples, negatives=negatives) for name, (examples, negatives) in enumerate(pairs)}
        options = {"targets": [number % 10], "seed": number, "batch_size": 50, "progress": False}
        for test, found in p_values.items():
            if test == "permutation" or number < 20:
                data = images[labels == number % 10]
                report = run_tcav(model, ["features", "hidden"], concepts, None, data, test=test, **options)
                found.extend(np.reshape([row.p_value for row in report.rows], (2, 10)).T)
    ours, usual = ((np.array(found) <= 0.05).mean(0) for found in p_values.values())
    print(f"\nRejected at a hidden layer and at the last: permutation test {ours}, t-test {usual}")
    assert ((ours >= 0.03) & (ours <= 0.07)).all()
    assert (usual > 0.2).all()


def test_behind_a_linear_head_each_cav_scores_zero_or_one():
    _, (images, _), (pool, _) = load_splits()
    model, examples = Classifier(), with_strip(pool).split(50)
    report = run_tcav(
        model, "hidden", {"a": examples[0]}, examples[1], with_strip(images), targets=range(10), num_runs=1
    )
    assert {row.score for row in report.rows} == {0, 1}


def test_the_planted_strip_is_found_where_the_model_uses_it_and_its_impact_follows_the_truth():
    found = {
        noise: [measure(noise, seed) for seed in range(seeds)] for noise, seeds in {0: 3, 0.3: 1, 1: SEEDS}.items()
    }
    for noise, runs in found.items():
        print(f"\nNoise {noise}:", *(f"{name} {[round(float(run[name]), 3) for run in runs]}" for name in runs[0]))
    assert all(run["wrong-mark accuracy"] < 0.5 and run["specific"] >= 0.9 for run in found[0])
    assert all(run["wrong-mark accuracy"] > 0.5 and run["significant"] <= 0.2 for run in found[1])
    truth, impact = (
        [np.mean([run[name] for run in runs]) for runs in found.values()] for name in ("true effect", "impact")
    )
    assert truth == sorted(truth, reverse=True)
    assert impact == sorted(impact, reverse=True)
    assert abs(impact[-1]) < 0.03
