"""Verdicts on concept sets as people have them: grouped, copied, or tied to a class. `-s` prints the figures."""

import lightning as L
import numpy as np
import pytest
import torch
from quickstart import Classifier, load_splits, loader

from explainmetrics import Concept, concepts_from_labels, run_tcav
from tests.support.trainers import trainer

DRAWS = 600


@pytest.fixture(scope="module")
def digits():
    """A trained model, the evaluated images and labels, and a pool of other images and labels."""
    L.seed_everything(0, verbose=False)
    train, evaluated, pool = load_splits()
    model = Classifier(pixels=64)
    trainer([], max_epochs=8).fit(model, loader(*train, shuffle=True))
    return model, evaluated, pool


def rejected(digits, make_concept, draws=DRAWS):
    """The share of raw p-values up to 0.05. Ten concepts share a study, each drawn anew with its own negatives."""
    model, (images, labels), _ = digits
    p_values = []
    for number in range(draws // 10):
        target, concepts = number % 10, {name: make_concept(number % 10) for name in range(10)}
        options = {"targets": [target], "num_runs": 1, "seed": number, "batch_size": 200, "progress": False}
        p_values += [
            row.p_value for row in run_tcav(model, "features", concepts, None, images[labels == target], **options).rows
        ]
    return np.mean(np.array(p_values) <= 0.05)


def copies(pool, change):
    """Five changed copies of each of ten images, and fifty other images changed alike."""
    sources, others = pool[torch.randperm(len(pool))[:60]].split([10, 50])
    return change(sources.repeat_interleave(5, 0)), change(others)


def shifted(images):
    """Like other crops of one photograph, these are too unlike to be found as near-duplicates."""
    return torch.stack([image.roll(int(torch.randint(-1, 2, ())), -1) for image in images]) + 0.2 * torch.randn_like(
        images
    )


def test_groups_keep_the_level(digits):
    def concept(groups):
        examples, negatives = copies(digits[2][0], shifted)
        return Concept(examples, negatives=negatives, groups=groups)

    grouped = rejected(digits, lambda target: concept(np.arange(50) // 5))
    ungrouped = rejected(digits, lambda target: concept(None), 200)
    print(f"\nShifted copies: {grouped:.1%} with groups, {ungrouped:.1%} without")
    assert 0.03 <= grouped <= 0.08
    assert ungrouped > 0.1


@pytest.mark.parametrize("noise", [pytest.param(0, marks=pytest.mark.variant), 0.05])
def test_near_duplicates_need_no_option(digits, noise):
    def concept(groups):
        examples, negatives = copies(digits[2][0], lambda images: images + noise * torch.randn_like(images))
        return Concept(examples, negatives=negatives, groups=groups)

    found, as_independent = (
        rejected(digits, lambda _: concept(None)),
        rejected(digits, lambda _: concept(range(50)), 200),
    )
    print(f"\nCopies with noise {noise}: {found:.1%}, and {as_independent:.1%} if they are declared independent")
    assert found <= 0.08
    assert as_independent > 0.15


def test_an_attribute_that_only_goes_with_a_class(digits):
    _, _, (pool, classes) = digits

    def concept(target, within):
        rows = torch.randperm(len(pool))[:100]
        table = torch.rand(100) < torch.where(classes[rows] == target, 0.8, 0.1)
        return concepts_from_labels(pool[rows], table, within=classes[rows] if within else None)["0"]

    within = rejected(digits, lambda target: concept(target, True))
    across = rejected(digits, lambda target: concept(target, False), 100)
    print(f"\nAn attribute that is not in the image: {within:.1%} within classes, {across:.1%} across them")
    assert 0.03 <= within <= 0.08
    assert across > 0.8
