"""Rounding in half precision must not look like state, like samples that interact, or like a missing gradient."""

import copy

import pytest
import torch
from torch import nn

import explainmetrics as em
from tests.support import reference
from tests.support.rounding import GPURounding, in_half

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.register_buffer("edges", torch.randint(40, (2, 400)))

    def spread(self, h):
        return torch.zeros_like(h).index_add(1, self.edges[1], h[:, self.edges[0]]) / 10

    def forward(self, x):
        return self.c(self.spread(self.b(self.spread(self.a(x)).tanh())).tanh().mean(1))


def deep(*ending):
    """Untrained, so that its outputs hardly differ between the samples."""
    blocks = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(nn.Flatten(), nn.Linear(320, 64), *blocks, nn.Linear(64, 4), *ending)


@HALVES
@pytest.mark.parametrize("make", [MessagePassing, deep, lambda: deep(nn.Softmax(1))])
def test_an_ordinary_model_is_never_refused(make, dtype):
    for _ in range(8):
        model, x = make(), torch.randn(6, 40, 8)
        right = reference.gradients(model, x, 0).abs()
        with GPURounding():
            found = em.explain(in_half(model, dtype), x, target=0)
        assert (found - right).norm() < 0.1 * right.norm()


@HALVES
def test_true_state_and_true_interaction_are_still_refused(dtype):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    mixing = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))
    for model, words in ((Counting(8, 3), "keeps state"), (mixing, "depends on other rows")):
        with GPURounding(), pytest.raises(ValueError, match=words):
            em.explain(in_half(model, dtype), torch.randn(6, 8), target=0)


def test_grad_cam_finds_its_layer_behind_a_confident_softmax_in_float16():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    model[4].bias.data = torch.tensor([7.0, -7.0])
    x, options = torch.rand(4, 3, 16, 16), {"forward": lambda model, x: model(x).softmax(1), "target": 1}
    right = em.explain(model, x, "grad_cam", attribute_kwargs={"relu_attributions": False}, **options)
    found = em.explain(
        in_half(model, torch.float16), x, "grad_cam", attribute_kwargs={"relu_attributions": False}, **options
    )
    assert (found - right).norm() < 0.02 * right.norm()


def test_padding_is_found_through_gradients_that_float16_would_flush():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
            self.head.weight.data *= 1e-3
            self.steps.weight.data *= 1e-4

        def forward(self, x, n):
            states = self.steps(x * 1e4).tanh()
            return self.head(
                torch.stack([row[:length].mean(0) for row, length in zip(states, n.tolist(), strict=True)])
            )

    model, data = Pooling(), ((torch.randn(4, 12, 4), torch.tensor([12, 5, 8, 3])), torch.tensor([0, 1, 0, 1]))
    right, found = (
        em.evaluate(x, data, em.Sparseness(), progress=False).rows[0].mean
        for x in (model, in_half(copy.deepcopy(model), torch.float16))
    )
    assert found == pytest.approx(right, abs=0.01)
