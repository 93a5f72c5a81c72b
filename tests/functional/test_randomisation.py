"""The randomisation checks must test something, or say that they cannot."""

import pytest
import torch
from torch import nn

import explainmetrics as em
from explainmetrics import functional as fn


class Integers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-99, 99, (20, 3), dtype=torch.int8))
        self.scale, self.bias = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(3))

    def forward(self, x):
        return x @ (self.codes * self.scale / 99) + self.bias


class Cached(nn.Linear):
    def __init__(self, bias):
        super().__init__(20, 3, bias)
        self.ready = self.weight.detach().T.clone()

    def forward(self, x):
        return x @ self.ready + (0 if self.bias is None else self.bias)


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.adapter = [nn.Linear(20, 3)], nn.Linear(3, 3)

    def forward(self, x):
        return self.adapter(self.backbone[0](x))


class Offloaded(Cached):
    def __init__(self):
        super().__init__(bias=True)
        self.weight = nn.Parameter(self.weight.to("meta"))
        self._parameters = dict(reversed(self._parameters.items()))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Integers, "are integers"),
        (Offloaded, "offloaded"),
        (Unregistered, "does not register"),
        (lambda: Cached(bias=False), "as before"),
        (lambda: Cached(bias=True), "as before"),
        (lambda: nn.Sequential(Cached(bias=True), nn.Softmax(1)), "as before"),
        (lambda: nn.Sequential(Cached(bias=True), nn.Sigmoid()), "as before"),
    ],
)
def test_weights_that_cannot_be_randomised_are_refused(make, message, rows):
    with pytest.raises(ValueError, match=message):
        fn.parameter_randomisation(make(), "saliency", torch.randn(rows, 20))


@pytest.mark.parametrize("score", [fn.parameter_randomisation, fn.target_randomisation, fn.max_sensitivity])
def test_an_explainer_may_reuse_its_buffer(score):
    model, x, buffer = (
        nn.Sequential(nn.Linear(20, 8), nn.Tanh(), nn.Linear(8, 4)),
        torch.randn(9, 20),
        torch.zeros(9, 20),
    )

    def saliency(model, x, target):
        return buffer.copy_(torch.autograd.grad(model(x)[range(9), target].sum(), x)[0].abs())

    torch.testing.assert_close(score(model, saliency, x), score(model, "saliency", x))


def test_a_sound_explainer_of_a_linear_model_passes():
    model = nn.Linear(400, 2)
    model.register_buffer("causal", torch.ones(64, 64, dtype=torch.uint8).tril())
    assert abs(fn.parameter_randomisation(model, "saliency", torch.randn(9, 400))) < 0.15


def test_a_flat_map_is_drawn_again_and_does_not_pass():
    calls = []

    def blind(model, x, target):
        calls.append(None)
        return x * (len(calls) != 2)

    assert fn.parameter_randomisation(nn.Linear(20, 3), blind, torch.randn(9, 20)) == pytest.approx(1)


@pytest.mark.parametrize(
    "model", [nn.Linear(20, 1), *(nn.Sequential(nn.Linear(20, 2), end(1)) for end in (nn.Softmax, nn.LogSoftmax))]
)
def test_without_another_class_there_is_no_score(model):
    x = torch.randn(9, 20)
    assert fn.target_randomisation(model, "saliency", x, reduction="none").isnan().all()
    with pytest.warns(UserWarning, match="no other class"):
        em.evaluate(model, x, em.TargetRandomisation(), target="prediction", progress=False)
