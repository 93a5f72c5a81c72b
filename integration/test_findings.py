"""The significance test on real digits: it passes over chance and finds a planted truth. `-s` prints the figures."""

import lightning as L
import numpy as np
import pytest
import torch
from noisy_captions import measure
from quickstart import Classifier, load_splits, loader, with_strip

from explainmetrics import run_tcav
from integration.common import trainer

DRAWS = 1000


def test_meaningless_concepts_are_rejected_at_the_stated_rate():
    L.seed_everything(0, verbose=False)
    train, (images, labels), (pool, _) = load_splits()
    model = Classifier(pixels=64)
    trainer([], max_epochs=8).fit(model, loader(*train, shuffle=True))
    p_values = {"permutation": [], "ttest": []}
    for draw in range(DRAWS):
        concept, negatives = pool[torch.randperm(len(pool))[:100]].split(50)
        data, options = images[labels == draw % 10], {"targets": [draw % 10], "seed": draw, "progress": False}
        for test, found in p_values.items():
            report = run_tcav(model, ["features", "hidden"], {"none": concept}, negatives, data, test=test, **options)
            found.append([row.p_value for row in report.rows])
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


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise", "fewest", "most"), [(0, 9, 10), (1, 0, 2)], ids=["predictive", "random"])
def test_the_planted_strip_is_found_only_where_the_model_uses_it(noise, fewest, most, seed):
    accuracy_when_misled, _, _, significant = measure(noise, seed)
    print(f"\nSignificant for {significant * 10:.0f} classes; accuracy with a wrong mark {accuracy_when_misled:.2f}")
    assert (accuracy_when_misled > 0.5) == bool(noise)
    assert fewest <= round(significant * 10) <= most
