"""Occlusion, LIME and Kernel SHAP against Captum, exact Shapley values and known truths."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation
from sklearn.linear_model import LinearRegression
from torch import nn
from transformers import RobertaConfig, RobertaForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.texts import SIZES, TEXTS, roberta_tokenizer

METHODS = ["occlusion", "lime", "kernel_shap"]


def mlp(width):
    return nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 3)).requires_grad_(False)


@pytest.mark.parametrize("width", [1, 4, 40])
@pytest.mark.parametrize("method", METHODS)
def test_a_linear_model_is_recovered(method, width):
    net, x, y = nn.Linear(width, 3), torch.randn(6, width), torch.arange(6) % 3
    found = em.explain(net, x, method, target=y, attribute_kwargs={"baseline": 0.5})
    torch.testing.assert_close(found, (x - 0.5) * net.weight[y], atol=1e-5, rtol=0)


def test_occlusion_is_captums_by_patch():
    net, x = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(392, 3)), torch.randn(4, 3, 16, 16)
    patches = torch.arange(64).view(1, 1, 8, 8).repeat_interleave(2, 2).repeat_interleave(2, 3)
    wanted, found = (
        FeatureAblation(net).attribute(x, target=1, feature_mask=patches),
        em.explain(net, x, "occlusion", target=1),
    )
    torch.testing.assert_close(found * 12, wanted, atol=1e-5, rtol=0)
    assert fn.single_deletion(net, found, x, [1] * 4, segments=2) == pytest.approx(1, abs=1e-4)


def shapley(net, x):
    values, orders = torch.zeros(len(x)), torch.tensor(list(permutations(range(len(x)))))
    for step in range(len(x)):
        before, after = (net(x * (orders.argsort(1) < count))[:, 0] for count in (step, step + 1))
        values.index_add_(0, orders[:, step], (after - before) / len(orders))
    return values


def test_kernel_shap_gives_the_shapley_values():
    net, x = mlp(7), 2 * torch.randn(3, 7)
    wanted = torch.stack([shapley(net, row) for row in x])
    torch.testing.assert_close(em.explain(net, x, "kernel_shap", target=0), wanted, atol=1e-4, rtol=0)
    drawn = em.explain(net, x, "kernel_shap", target=0, attribute_kwargs={"n_samples": 100})
    torch.testing.assert_close(drawn.sum(1), wanted.sum(1), atol=1e-4, rtol=0)
    assert 0 < (drawn - wanted).norm() < 0.1 * wanted.norm()


def test_lime_is_a_weighted_regression():
    net, x, kept = mlp(5), 2 * torch.randn(1, 5), torch.tensor(list(product([0.0, 1.0], repeat=5)))
    weights = np.exp(-8 * (1 - torch.cosine_similarity(kept, torch.ones(1, 5)).numpy()) ** 2)
    wanted = LinearRegression().fit(kept, net(x * kept)[:, 2], weights).coef_
    assert em.explain(net, x, "lime", target=2)[0].tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_texts_words_do_not_depend_on_its_batch(method):
    tokenizer = roberta_tokenizer()
    net = RobertaForSequenceClassification(RobertaConfig(vocab_size=len(tokenizer), **SIZES))
    options = {
        "forward": em.Tokenized(tokenizer),
        "attribute_kwargs": {} if method == "occlusion" else {"n_samples": 20},
    }
    together = em.explain_words(net, TEXTS, method, **options)
    for text, words in zip(TEXTS, together, strict=True):
        assert dict(em.explain_words(net, [text], method, **options)[0]) == pytest.approx(dict(words), abs=1e-4)
    metrics = {"x": em.SingleDeletion(segments="word_ids")}
    options |= {"layer": "roberta.embeddings", "target": "prediction"}
    found = em.evaluate(net, TEXTS, metrics, ["saliency", method], **options).means()[f"{method}/x"]
    assert found == pytest.approx(1) if method == "occlusion" else found > 0


def test_several_inputs_and_the_other_side_of_one_logit():
    first, second, weight = torch.randn(4, 3), torch.randn(4), torch.randn(3)
    found = em.explain(lambda a, b: a @ weight + 2 * b, (first, second), "kernel_shap", target=[0, 1, 0, 1])
    sides = torch.tensor([-1, 1, -1, 1])
    torch.testing.assert_close(found, (sides[:, None] * first * weight, 2 * sides * second), atol=1e-5, rtol=0)


def test_work_that_would_not_finish_is_refused():
    with pytest.raises(ValueError, match="larger `segments`"):
        em.explain(nn.Linear(3000, 2), torch.randn(2, 3000), "lime")
    with pytest.raises(TypeError, match="Captum's class"):
        em.explain(nn.Linear(3, 2), torch.randn(2, 3), "occlusion", attribute_kwargs={"strides": 2})
