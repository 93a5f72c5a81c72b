"""Models that end in a softmax or sigmoid, and models with one output."""

import copy

import pytest
import torch
from captum.attr import InputXGradient, Saliency
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback
from tests.support.trainers import Wrapped, close, gini, validate

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    BODY, X = nn.Sequential(nn.Linear(6, 9), nn.Tanh()), torch.randn(20, 6) * 2
    THREE, ONE, MAPS = nn.Linear(9, 3), nn.Linear(9, 1), torch.randn(20, 6)
Y = torch.arange(20) % 2


class Ends(nn.Module):
    def __init__(self, last, end, gain=5):
        super().__init__()
        self.body, self.last, self.end, self.gain = copy.deepcopy(BODY), copy.deepcopy(last), end, gain

    def forward(self, x):
        return self.end(self.gain * self.last(self.body(x)))


def data(labels=Y):
    return DataLoader(TensorDataset(X, labels), batch_size=7)


SOFTMAXES = {
    "module": nn.Softmax(1),
    "function": lambda z: nn.functional.softmax(z, dim=-1),
    "log": nn.LogSoftmax(-1),
    "exp of log": lambda z: z.log_softmax(1).exp(),
    "log of clamped": lambda z: z.softmax(1).clamp(min=1e-30).log(),
    "in a dict": lambda z: {"probabilities": torch.softmax(z[:, :, None], 1).squeeze(2).double(), "z": z[None]},
    "pooled": lambda z: torch.stack([z, z], 2).softmax(1).max(2).values,
    "renormalised": lambda z: z.softmax(1) * 0.5 / (z.softmax(1) * 0.5).sum(1, keepdim=True),
    "ensemble": lambda z: torch.stack([z.softmax(1), (z + 1).softmax(1)]).mean(0),
}
SIGMOIDS = {
    "module": nn.Sigmoid(),
    "squeezed": lambda z: torch.sigmoid(z).squeeze(1),
    "in place": lambda z: z.sigmoid_(),
    "log": nn.LogSigmoid(),
    "both classes": lambda z: torch.hstack([1 - z.sigmoid(), z.sigmoid()]),
    "one of two": lambda z: torch.cat([0 * z, z], 1).softmax(1)[:, 1],
}
ENDINGS = [pytest.param(THREE, end, id=name) for name, end in SOFTMAXES.items()]
ENDINGS += [pytest.param(ONE, end, id=f"sigmoid, {name}") for name, end in SIGMOIDS.items()]


@pytest.mark.parametrize(("last", "end"), ENDINGS)
@pytest.mark.parametrize("labels", [Y, None])
def test_curves_are_those_of_the_logits(last, end, labels):
    plain = Ends(last, nn.Identity())
    predicted = (plain(X)[:, 0] > 0).long() if last is ONE else plain(X).argmax(1)
    wanted = fn.perturbation_curves(plain, MAPS, X, predicted if labels is None else labels)
    torch.testing.assert_close(fn.perturbation_curves(Ends(last, end), MAPS, X, labels), wanted)
    torch.testing.assert_close(em.Deletion(Ends(last, end))(MAPS, X, labels), torch.trapezoid(wanted, dx=0.1).mean())


def test_a_scripted_softmax():
    scripted = torch.jit.script(nn.Sequential(BODY, THREE, nn.Softmax(1)))
    torch.testing.assert_close(fn.insertion(scripted, MAPS, X, Y), fn.insertion(nn.Sequential(BODY, THREE), MAPS, X, Y))


@pytest.mark.parametrize(
    "end",
    [
        lambda z: z.tanh() / 2 + 0.5,
        lambda z: z * z.sigmoid(),
        lambda z: z.softmax(1) + z,
        lambda z: z.log_softmax(1) / 2,
        lambda z: z.log_softmax(1) + z.flip(1).log_softmax(1),
        lambda z: z.log_softmax(1) + torch.tensor([1.0, 2, 0]),
        lambda z: (z.sigmoid() / (1 - z.sigmoid())).log(),
        lambda z: 30 * z.sigmoid() - 15,
    ],
)
def test_neither_values_from_0_to_1_nor_an_inner_sigmoid_make_probabilities(end):
    model = Ends(THREE, end)
    torch.testing.assert_close(fn.perturbation_curves(model, MAPS, X, Y)[:, 0], model(X).softmax(1)[range(20), Y])


def exact_gradients(model, name, at):
    """From the logits' Jacobian and the activation's derivative by hand, which subtracts nothing from 1."""
    net, values = copy.deepcopy(model).double(), at.detach().double()
    above = (lambda x: net.gain * net.last(net.body(x))) if at is X else (lambda h: net.gain * net.last(h))
    z, jacobians = above(values), torch.stack([torch.autograd.functional.jacobian(above, x) for x in values])
    if z.shape[1] == 1:
        return (2 * Y[:, None] - 1) * z.sigmoid() * (-z).sigmoid() * jacobians[:, 0]
    differences = jacobians[range(20), Y, None] - jacobians
    log_slope = (z.softmax(1)[..., None] * differences).sum(1)
    return log_slope if name == "log" else z.softmax(1)[range(20), Y, None] * log_slope


@pytest.mark.parametrize(
    ("name", "last", "end"),
    [("softmax", THREE, nn.Softmax(1)), ("log", THREE, nn.LogSoftmax(1)), ("", ONE, torch.sigmoid)],
)
@pytest.mark.parametrize("gain", [1, 40, 4000])
def test_a_saturated_ending_keeps_the_gradient(name, last, end, gain):
    model = Ends(last, end, gain)
    wanted, found = exact_gradients(model, name, BODY(X)), em.layer_gradients(model, "body", X, Y).double()
    assert found.any(1).all()
    within_range = wanted.abs().amax(1) > 1e-20
    torch.testing.assert_close(found[within_range], wanted[within_range], rtol=2e-3, atol=1e-25)
    known = wanted.abs().amax(1) > 1e-300
    unit = [x[known] / x[known].abs().amax(1, keepdim=True) for x in (found, wanted)]
    torch.testing.assert_close(*unit, rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_saturated_sigmoid_in_half_precision(dtype, autocast):
    model = Ends(ONE, lambda z: (z + 30).sigmoid(), gain=1)
    wanted = (ONE(BODY(X)) + 30).double().neg().sigmoid() * ONE.weight
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = em.layer_gradients(model if autocast else model.to(dtype), "body", X)
    torch.testing.assert_close(found.double(), wanted, rtol=0.2, atol=0)  # bfloat16 rounds these logits by 0.125


@pytest.mark.parametrize(
    "explainer", ["saliency", Saliency, lambda model, inputs, target: Saliency(model).attribute(inputs, target)]
)
def test_every_explainer_gets_through_a_saturated_softmax(explainer):
    model = Ends(THREE, nn.Softmax(1), gain=200)
    wanted = {"val/sparseness": gini(exact_gradients(model, "log", X))}
    assert validate([SparsenessCallback(explainer)], Wrapped(model), data()) == close(wanted, 1e-4)


def test_second_derivatives_and_batched_gradients_pass_through_the_ending():
    def curvature(model, inputs, target):
        (first,) = torch.autograd.grad(model(inputs).gather(1, target[:, None]).sum(), inputs, create_graph=True)
        return torch.autograd.grad(first.sum(), inputs)[0]

    def batched(model, inputs, target):
        return torch.autograd.functional.jacobian(lambda x: model(x).sum(0), inputs, vectorize=True)[0]

    model = Ends(THREE, nn.Softmax(1), gain=1)
    for explainer in (curvature, batched):
        wanted = {"val/sparseness": gini(explainer(model, X.clone().requires_grad_(), Y))}
        assert validate([SparsenessCallback(explainer)], Wrapped(model), data()) == close(wanted, 1e-5)


def test_the_ending_itself_can_be_the_layer():
    model = nn.Sequential(BODY, THREE, nn.Softmax(1))
    found = em.layer_gradients(model, ["1", "2"], X, 1)
    probabilities = model(X).detach()
    torch.testing.assert_close(found["2"], torch.eye(3)[[1] * 20])
    torch.testing.assert_close(found["1"], probabilities[:, 1:2] * (torch.eye(3)[1] - probabilities))


def test_a_named_binary_concept_behind_a_sigmoid():
    concepts = pytest.importorskip("torch_concepts")  # which the oldest environment lacks
    names = concepts.Annotations(labels=["a", "b", "c"], cardinalities=[1, 1, 1])

    def head(h):
        return torch.sigmoid(THREE(h.sin()) + 50)

    hidden, cavs = BODY(X).detach() * 3, torch.randn(4, 9)
    for column, name in enumerate("abc"):
        wanted = fn.tcav_score(hidden[Y == 1], lambda h: THREE(h.sin()), cavs, column)
        assert torch.equal(
            fn.tcav_score(hidden, lambda h: concepts.AnnotatedTensor(head(h), names), cavs, name, labels=Y), wanted
        )


def by_function(model, inputs, target):
    return InputXGradient(model).attribute(inputs, target)


@pytest.mark.parametrize("explainer", ["input_x_gradient", InputXGradient, by_function])
@pytest.mark.parametrize("end", [nn.Flatten(0), nn.Sigmoid()])
@pytest.mark.parametrize("target", ["label", "prediction"])
def test_one_logit_behaves_as_two(explainer, end, target):
    def run(model, labels):
        metrics = {"deletion": em.Deletion(), "point": em.PointingGame(), "sparseness": em.Sparseness()}
        callback = AttributionCallback(metrics, explainer, target=target, unpack=lambda b: (*b, b[0] > -1))
        return validate([callback], Wrapped(model), data(labels))

    two, labels = (
        Ends(ONE, lambda z: torch.cat([-z, z], 1) / 2),
        Y.where(torch.arange(20) != 3, -100 * (target == "label")),
    )
    assert run(Ends(ONE, end), labels.float()) == close(run(two, labels), 1e-5)


def test_a_regression_output_is_explained_as_it_is():
    def run(labels, **options):
        callback = AttributionCallback({"d": em.Deletion(activation=None)}, "input_x_gradient", **options)
        return validate([callback], Wrapped(model), data(labels))

    def pointing(labels, **options):
        callback = AttributionCallback(
            {"p": em.PointingGame()}, "input_x_gradient", unpack=lambda b: (*b, b[0] > 0), **options
        )
        return validate([callback], Wrapped(model), data(labels))

    model = Ends(ONE, nn.Identity())
    maps = InputXGradient(model).attribute(X.clone().requires_grad_())
    wanted = close({"val/d": fn.deletion(model, maps, X, activation=None).item()})
    counts = torch.tensor([0.0] * 14 + [2.0, 3.0] * 3)
    assert run(counts.flip(0)) == run(counts, task="regression") == run(Y, task="regression") == wanted
    assert (
        pointing(counts.flip(0)) == pointing(counts, target=0) == close({"val/p": fn.pointing_game(maps, X > 0).item()})
    )
    with pytest.raises(ValueError, match=r"later ones do not fit it.*`task`"):
        pointing(counts)
    assert validate([SparsenessCallback("input_x_gradient")], Wrapped(model), data(counts)) == close(
        {"val/sparseness": gini(maps)}
    )


def test_a_function_that_goes_round_the_model_cannot_explain_class_zero():
    callback = AttributionCallback({"d": em.Deletion()}, lambda model, x, target: by_function(model.net, x, target))
    with pytest.raises(ValueError, match="Have it call `model`"):
        validate([callback], Wrapped(Ends(ONE, nn.Identity())), data())
