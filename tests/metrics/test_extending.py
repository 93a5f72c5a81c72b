"""Users' own metrics and explainers, written on public names alone."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback
from tests.support.trainers import Wrapped, close, validate

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    MLP, X = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3)), 2 * torch.randn(20, 10)
Y = torch.arange(20) % 3
MAPS = em.explain(MLP, X, "input_x_gradient", target=Y)


def through_hosts(metric, explainer="input_x_gradient", model=MLP, labels=Y):
    """The mean from `evaluate` and from the callback."""
    result = em.evaluate(model, (X, labels), metric, {"ours": explainer}, controls=False, progress=False)
    callback = AttributionCallback({"ours": metric}, explainer)
    logged = validate([callback], Wrapped(model), DataLoader(TensorDataset(X, labels), 7))
    return [result.rows[0].mean, logged["val/ours"]]


class Peak(em.SampleMetric):
    def score(self, explained):
        return explained.attributions.abs_().amax(1)


class FallWithoutBest(em.RemovalMetric):
    def measure(self, experiment):
        return experiment.before - experiment.without_top(1)


def test_a_score_serves_every_host():
    expected = float(MAPS.abs().amax(1).mean())
    assert [float(Peak()(MAPS)), *through_hosts(Peak())] == close([expected] * 3)
    assert (MAPS < 0).any()  # the metric wrote to a copy


@pytest.mark.parametrize("baseline", [0, 0.5])
def test_a_removal_metric_gets_baselines_and_the_task(baseline):
    without = X.scatter(1, MAPS.argmax(1, keepdim=True), baseline)
    expected = (MLP(X).softmax(1) - MLP(without).softmax(1))[range(20), Y].mean().item()
    alone = float(FallWithoutBest(MLP, baseline=baseline)(MAPS, X, Y))
    assert [alone, *through_hosts(FallWithoutBest(baseline=baseline))] == close([expected] * 3)


def test_a_removal_metric_shares_the_passes_of_ours():
    calls = []
    for metrics in ([em.Deletion()], [em.Deletion(), FallWithoutBest()]):
        calls.append(0)
        with MLP.register_forward_pre_hook(lambda *_: calls.append(calls.pop() + 1)):
            em.evaluate(MLP, (X, Y), metrics, controls=False, progress=False)
    assert calls[0] == calls[1]


def test_a_subclass_of_ours_is_scored_by_its_own_score():
    class OfMagnitudes(em.Deletion):
        def score(self, explained):
            return super().score(explained.with_attributions(explained.attributions.abs()))

    expected = float(em.Deletion(MLP)(MAPS.abs(), X, Y))
    assert expected != close(float(em.Deletion(MLP)(MAPS, X, Y)), 1e-3)
    assert [float(OfMagnitudes(MLP)(MAPS, X, Y)), *through_hosts(OfMagnitudes())] == close([expected] * 3)


def test_a_subclass_with_its_own_update_is_never_bypassed():
    class Squared(em.Sparseness):
        def update(self, attributions, mask=None):
            super().update(attributions.square(), mask)

    class OfMagnitudes(em.Deletion):
        def update(self, attributions, inputs, labels=None):
            super().update(attributions.abs(), inputs, labels)

    assert through_hosts(Squared()) == close([float(em.Sparseness()(MAPS.square()))] * 2)
    with pytest.raises(ValueError, match="Override `score"):
        through_hosts(OfMagnitudes())


def test_a_metric_that_names_its_arguments_sees_one_logit_as_it_was_explained():
    class Incompleteness(em.SampleMetric):
        def update(self, attributions, inputs, target, model):
            rise = (model(inputs) - model(torch.zeros_like(inputs))).gather(1, target[:, None])[:, 0]
            self.record((attributions.sum(1) - rise).abs())

    assert through_hosts(Incompleteness(), model=nn.Linear(10, 1), labels=Y % 2) == close([0, 0], 1e-5)


def test_an_explainer_of_the_users():
    class Inputs(em.Explainer):
        def explain(self, request):
            return request.answer(request.batch.inputs * (1 + request.classes[:, None]))

    torch.testing.assert_close(em.explain(MLP, X, Inputs(), target=Y), X * (1 + Y[:, None]))
    assert through_hosts(em.Sparseness(), Inputs()) == close([float(em.Sparseness()(X))] * 2)


def test_reset_forgets_what_was_learned_about_the_model():
    model = nn.Sequential(*MLP)
    metric = em.Deletion(model)
    before = metric(MAPS, X, Y)
    model.append(nn.Softmax(1))
    metric.reset()
    torch.testing.assert_close(metric(MAPS, X, Y), before)


def test_a_subclass_never_scores_padding_that_it_was_not_told_of():
    class Forwarding(em.Sparseness):
        def update(self, attributions, **kwargs):
            super().update(attributions, **kwargs)

    class Unaware(em.Sparseness):
        def update(self, attributions):
            super().update(attributions)

    def mean(metric, width):
        options = {"mask": lambda x: (torch.arange(10) < width).expand_as(x), "controls": False, "progress": False}
        return em.evaluate(MLP, (X, Y), metric, "input_x_gradient", **options).rows[0].mean

    assert mean(Forwarding(), 6) == close(float(em.Sparseness()(MAPS[:, :6])))
    assert mean(Unaware(), 10) == close(float(em.Sparseness()(MAPS)))
    with pytest.raises(ValueError, match="parameter `mask`"):
        mean(Unaware(), 6)
