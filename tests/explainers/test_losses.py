"""Losses on maps and on concepts: their gradients against finite differences and against the same loss by hand."""

import copy
import gc
import weakref

import pytest
import torch
from captum.attr import Saliency
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import RobertaConfig, RobertaForSequenceClassification

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.texts import SIZES, TEXTS, roberta_tokenizer

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(5, 2, 6, 6, generator=GENERATOR), torch.arange(5) % 3
CAVS = torch.randn(2, 3, generator=GENERATOR)
OPTIONS = {
    "smoothgrad": {"nt_samples": 2},
    "integrated_gradients": {"n_steps": 3},
    "grad_cam": {"relu_attributions": False},
}


def cnn(*ending):
    first = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(0.5)]
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(48, 6), nn.Tanh(), nn.Linear(6, 3), *ending)


def gradients(net, loss):
    found = torch.autograd.grad(loss, list(net.parameters()), allow_unused=True, materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def assert_matches_differences(net, loss):
    """Along random directions in all the weights."""
    slope, start = gradients(net, loss()), nn.utils.parameters_to_vector(net.parameters()).detach()
    for direction in torch.randn(3, len(start), dtype=torch.float64):
        ends = []
        for step in (1e-6, -1e-6):
            nn.utils.vector_to_parameters(start + step * direction, net.parameters())
            ends.append(loss().item())
        assert (slope @ direction).item() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4)
    assert slope.any()


@pytest.mark.parametrize("ending", [[], [nn.Softmax(1)]], ids=["logits", "probabilities"])
@pytest.mark.parametrize(
    ("name", "layer"),
    [*((x, None) for x in ("saliency", "input_x_gradient", *OPTIONS)), ("saliency", "0"), ("input_x_gradient", "2")],
)
def test_a_loss_on_maps(name, layer, ending):
    net, options = cnn(*ending).double(), {"target": Y, "layer": layer, "attribute_kwargs": OPTIONS.get(name)}
    state, maps = copy.deepcopy(net.state_dict()), em.explain(net, X, name, create_graph=True, **options)
    torch.testing.assert_close(maps, em.explain(net, X, name, **options))
    torch.testing.assert_close(net.state_dict(), state)
    assert all(part.training for part in net.modules())
    assert_matches_differences(
        net, lambda: fn.sparseness(em.explain(net, X, name, create_graph=True, **options), channel_dim=1)
    )


def by_hand(net, cavs):
    values = net[:3](X.to(net[0].weight))
    (slopes,) = torch.autograd.grad(net[3:](values)[range(5), Y].sum(), values, create_graph=True)
    return (slopes.sum((2, 3)).float() @ (cavs / cavs.norm(dim=1, keepdim=True)).T).square().mean()


def test_the_concept_penalty():
    net, cavs = cnn(), em.CAVs(CAVS, torch.zeros(2), torch.ones(2), ["a", "b"], "2", "mean")
    found, wanted = em.concept_penalty(net, "2", {"2": cavs}, X, Y), by_hand(net.eval(), CAVS)
    torch.testing.assert_close((found, gradients(net, found)), (wanted, gradients(net, wanted)))
    fewer = em.concept_penalty(net, "2", cavs, X, Y.where(Y < 2, -100))
    torch.testing.assert_close(fewer, em.concept_penalty(net, "2", CAVS, X[Y < 2], Y[Y < 2], pool="mean"))
    with pytest.raises(ValueError, match="fitted at"):
        em.concept_penalty(net, "0", cavs, X, Y)
    net.double().train()
    assert_matches_differences(net, lambda: em.concept_penalty(net, "2", cavs, X, Y))


def test_a_transformer_with_fused_attention_and_checkpointing():
    tokenizer = roberta_tokenizer()
    net = RobertaForSequenceClassification(RobertaConfig(vocab_size=len(tokenizer), **SIZES)).double()
    net.gradient_checkpointing_enable()
    inputs, cav = dict(tokenizer(TEXTS, padding=True, return_tensors="pt")), torch.randn(1, 16)
    net.roberta.embeddings.requires_grad_(False)  # whose rows for padding get no gradient, by design
    trained = nn.ModuleList([net.roberta.encoder, net.classifier])
    assert_matches_differences(
        trained, lambda: em.concept_penalty(net, "roberta.embeddings", cav, inputs, [1] * 4, pool="mean")
    )
    alive, net, trained = weakref.ref(net), None, None
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("explains_first", [False, True])
def test_under_autocast_beside_the_steps_own_loss(dtype, explains_first):
    def step(is_mixed):
        net = copy.deepcopy(start)
        with torch.autocast("cpu", dtype, enabled=is_mixed):
            loss = 0 if explains_first else nn.functional.cross_entropy(net(X), Y)
            loss += em.explain(net, X, "grad_cam", target=Y, create_graph=True).square().sum()
            loss += em.concept_penalty(net, "2", CAVS, X, Y, pool="mean")
            loss += nn.functional.cross_entropy(net(X), Y) if explains_first else 0
        return gradients(net, loss)

    start = cnn()
    start[3].p = 0
    assert torch.cosine_similarity(step(True), step(False), 0) > 0.999


def test_only_the_first_step_probes():
    net, rows = cnn(), []
    net[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    for _ in range(2):
        rows.clear()
        em.explain(net, X, "grad_cam", target=Y, create_graph=True, forward=lambda model, x: model(x)).sum().backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    assert rows == [5]
    with torch.no_grad():
        assert not em.explain(net, X, create_graph=True).requires_grad


def test_what_was_learned_of_one_head_is_not_taken_for_another():
    net = nn.ModuleDict(
        {"body": nn.Sequential(nn.Linear(6, 8), nn.Tanh()), "one": nn.Linear(8, 1), "three": nn.Linear(8, 3)}
    )
    x, y, cavs = torch.randn(16, 6), torch.arange(16) % 3, torch.eye(8)[:1]
    heads = {"one": net.one, "three": net.three, "squashed": lambda h: net.three(h).softmax(1)}
    for name in [*heads] * 2:
        options = {"forward": lambda m, x: heads[name](m.body(x))}  # noqa: B023
        labels = None if name == "one" else y
        maps = em.explain(net, x, target=0 if labels is None else labels, create_graph=True, **options)
        torch.testing.assert_close(maps, em.explain(net, x, target=0 if labels is None else labels, **options))
        if name != "squashed":
            slopes = heads[name].weight[0 * y if labels is None else y, 0]
            torch.testing.assert_close(
                em.concept_penalty(net, "body", cavs, x, labels, **options), slopes.square().mean()
            )


def test_explain_takes_a_mask():
    x, real = torch.randn(4, 6), torch.arange(6) < torch.tensor([6, 2, 3, 4])[:, None]
    maps = em.explain(net := nn.Linear(6, 3), x * real, target=0, mask=lambda rows: rows != 0)
    torch.testing.assert_close(maps, net.weight[0].abs() * real)


@pytest.mark.parametrize("explainer", ["occlusion", "random", Saliency, lambda model, inputs, target: inputs])
def test_an_explainer_without_a_graph_is_refused(explainer):
    with pytest.raises(ValueError, match="would train nothing"):
        em.explain(cnn(), X, explainer, create_graph=True)


def test_a_loss_that_reaches_no_weight_is_refused():
    net = nn.Sequential(nn.Flatten(), nn.Linear(72, 3), nn.ReLU(), nn.Linear(3, 3))
    em.concept_penalty(net, "1", CAVS, X, Y)
    net[3].requires_grad_(False)
    with pytest.raises(ValueError, match="would train nothing"):
        em.concept_penalty(net, "1", CAVS, X, Y)
    with pytest.raises(ValueError, match="would train nothing"):
        em.explain(net.requires_grad_(False), X, create_graph=True)


def test_layers_that_would_run_again_in_train_mode_are_refused():
    with pytest.raises(ValueError, match=r"again in the backward pass|cannot be differentiated"):
        em.explain(cnn(), X, create_graph=True, forward=lambda net, x: checkpoint(net, x, use_reentrant=False))


@pytest.mark.parametrize(
    "loss", [em.functional.relevance_mass_accuracy, lambda maps, _: em.functional.sparseness(maps)]
)
def test_a_loss_leaves_out_the_samples_without_a_score(loss):
    model, x = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(6, 6)
    labels, regions = torch.tensor([0, 1, 2, 0, -100, 1]), (torch.arange(6) < 3).repeat(6, 1)
    regions[5] = False
    kept = slice(4) if loss is em.functional.relevance_mass_accuracy else [0, 1, 2, 3, 5]
    found, wanted = (
        loss(em.explain(model, x[rows], target=labels[rows], create_graph=True), regions[rows])
        for rows in (slice(None), kept)
    )
    torch.testing.assert_close(*([value, *torch.autograd.grad(value, model[0].weight)] for value in (found, wanted)))
