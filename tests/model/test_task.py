"""Each row of the task's table, through each host, against plain torch."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback
from tests.support.trainers import Wrapped, close, validate

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    BODY, X = nn.Sequential(nn.Linear(6, 9), nn.Tanh()), 2 * torch.randn(20, 6)
    THREE, ONE = nn.Sequential(*BODY, nn.Linear(9, 3)), nn.Sequential(*BODY, nn.Linear(9, 1))
    FINDINGS, FUTURE = (torch.rand(20, 3) < 0.5).float(), 5 * torch.randn(20, 3)
CLASSES, SIDES = torch.arange(20) % 3, torch.arange(20) % 2
SIGNS = 2 * SIDES - 1
BARE = {"controls": False, "progress": False}


def times_gradient(output):
    x = X.clone().requires_grad_()
    return X * torch.autograd.grad(output(x).sum(), x)[0]


def deletion_area(output, convert):
    """For input x gradient of `output`, in three steps of two features."""
    ranks = times_gradient(output).argsort(1, descending=True).argsort(1)
    with torch.no_grad():
        curves = torch.stack([convert(X * (ranks >= 2 * step)) for step in range(4)], 1)
    return float(torch.trapezoid(curves, dx=1 / 3).mean())


def by_evaluate(model, labels, metric=None, **options):
    data = X if labels is None else (X, labels)
    metric = em.Deletion(steps=3) if metric is None else metric
    return em.evaluate(model, data, metric, "input_x_gradient", **BARE, **options).rows[0].mean


def by_loader(model, labels, **options):
    data = DataLoader(X if labels is None else TensorDataset(X, labels), batch_size=7)
    return em.evaluate(model, data, em.Deletion(steps=3), "input_x_gradient", **BARE, **options).rows[0].mean


def by_callback(model, labels, **options):
    data = DataLoader(X if labels is None else TensorDataset(X, labels), batch_size=7)
    callback = AttributionCallback({"deletion": em.Deletion(steps=3)}, "input_x_gradient", **options)
    return validate([callback], Wrapped(model), data)["val/deletion"]


def second(x):
    return THREE(x)[:, 1]


def own_side(x):
    return ONE(x)[:, 0] * SIGNS


def lone(x):
    return ONE(x)[:, 0]


def with_unknown(value):
    return FINDINGS.where(torch.arange(60).view(20, 3) % 7 > 0, value)


def configured(model, problem_type):
    model = nn.Sequential(*model)
    model.config = SimpleNamespace(num_labels=model[-1].out_features, problem_type=problem_type)
    return model


SOFTMAX = deletion_area(second, lambda x: THREE(x).softmax(1)[:, 1])
SIGMOID = deletion_area(second, lambda x: second(x).sigmoid())
RAW = deletion_area(second, second)
BINARY = deletion_area(own_side, lambda x: own_side(x).sigmoid())
REGRESSION = deletion_area(lone, lone)
ONE_HOT = nn.functional.one_hot(CLASSES).float()
SEEN = {
    "indices": (THREE, CLASSES, {"target": 1}, SOFTMAX),
    "one-hot rows": (THREE, ONE_HOT, {"target": 1}, SOFTMAX),
    "smoothed rows": (THREE, 0.7 * ONE_HOT + 0.1, {"target": 1}, SOFTMAX),
    "multi-hot rows": (THREE, FINDINGS, {"target": 1}, SIGMOID),
    "multi-hot flags": (THREE, FINDINGS.bool(), {"target": 1}, SIGMOID),
    "unknown as -1": (THREE, with_unknown(-1), {"target": 1}, SIGMOID),
    "unknown as NaN": (THREE, with_unknown(torch.nan), {"target": 1}, SIGMOID),
    "final sigmoids": (nn.Sequential(THREE, nn.Sigmoid()), None, {"target": 1}, SIGMOID),
    "a forecast": (THREE, FUTURE, {"target": 1}, RAW),
    "0 and 1": (ONE, SIDES, {}, BINARY),
    "a column of 0 and 1": (ONE, SIDES[:, None].float(), {}, BINARY),
    "a final sigmoid": (nn.Sequential(ONE, nn.Sigmoid()), SIDES, {}, BINARY),
    "quantities": (ONE, FUTURE[:, 0], {}, REGRESSION),
    "counts": (ONE, torch.arange(20) % 5, {}, REGRESSION),
    "a multi-label config": (configured(THREE, "multi_label_classification"), ONE_HOT, {"target": 1}, SIGMOID),
    "a regression's config": (configured(ONE, "regression"), SIDES, {}, REGRESSION),
    "told multilabel": (THREE, ONE_HOT, {"target": 1, "task": "multilabel"}, SIGMOID),
    "told regression": (ONE, SIDES, {"task": "regression"}, REGRESSION),
}
ASKED = {
    "-1 and +1": (ONE, SIGNS, {}, "binary", BINARY),
    "1 and 2": (ONE, SIDES + 1, {}, "binary", BINARY),
    "smoothed": (ONE, 0.8 * SIDES + 0.1, {}, "binary", BINARY),
    "two quantities": (ONE, 3.5 * SIDES + 2, {}, "regression", REGRESSION),
    "one unlabelled output": (ONE, None, {"target": 0}, "regression", REGRESSION),
    "unlabelled classes": (THREE, None, {"target": 1}, "multiclass", SOFTMAX),
    "unlabelled steps": (THREE, None, {"target": 1}, "regression", RAW),
}
HOSTS = pytest.mark.parametrize("host", [by_evaluate, by_loader, by_callback])


@HOSTS
@pytest.mark.parametrize("name", SEEN)
def test_the_task_is_taken_from_what_shows_it(name, host):
    model, labels, options, expected = SEEN[name]
    assert host(model, labels, **options) == close(expected, 1e-5)


@HOSTS
@pytest.mark.parametrize("name", ASKED)
def test_the_task_is_asked_for_where_nothing_shows_it(name, host):
    model, labels, options, task, expected = ASKED[name]
    with pytest.raises(ValueError, match="task"):
        host(model, labels, **options)
    assert host(model, labels, task=task, **options) == close(expected, 1e-5)


def test_a_number_that_does_not_depend_on_the_task_needs_none():
    scores = [em.evaluate(ONE, (X, labels), em.Sparseness(), **BARE).rows[0].mean for labels in (SIGNS, SIDES)]
    assert scores[0] == scores[1]
    torch.testing.assert_close(em.explain(ONE, X, "input_x_gradient"), times_gradient(lone))


def test_functions_and_metrics_take_the_task():
    maps, ones = times_gradient(second), torch.ones(20, dtype=torch.long)
    for task, expected in (("multiclass", SOFTMAX), ("multilabel", SIGMOID), ("regression", RAW)):
        assert float(fn.deletion(THREE, maps, X, ones, steps=3, task=task)) == close(expected, 1e-5)
        assert float(em.Deletion(THREE, steps=3, task=task)(maps, X, ones)) == close(expected, 1e-5)
        assert by_evaluate(THREE, None, em.Deletion(steps=3, task=task), target=1) == close(expected, 1e-5)


@pytest.mark.parametrize("other", [em.Infidelity(), em.Deletion(activation=None), em.Sparseness()])
def test_the_task_does_not_depend_on_the_other_metrics(other):
    table = {"ours": em.Deletion(steps=3), "other": other}
    assert by_evaluate(ONE, SIDES, table) == close(BINARY, 1e-5)


@pytest.mark.parametrize("host", [by_loader, by_callback])
def test_a_later_batch_that_contradicts_the_task_is_refused(host):
    counts, findings = SIDES.clone(), ONE_HOT.clone()
    counts[15], findings[15] = 4, 1
    for model, labels, options in ((ONE, counts, {}), (THREE, findings, {"target": 1})):
        with pytest.raises(ValueError, match=r"later ones do not fit.*task"):
            host(model, labels, **options)


def test_data_that_is_given_whole_shows_its_task_whole():
    counts = SIDES.clone()
    counts[15:] = torch.arange(2, 7)
    assert by_evaluate(ONE, counts, batch_size=4) == close(REGRESSION, 1e-5)


def test_metrics_that_saw_different_tasks_are_not_merged_into_one_number():
    metric, other, maps = em.Deletion(ONE), em.Deletion(ONE), times_gradient(lone)
    metric.update(maps, X, SIDES)
    other.update(maps, X, FUTURE[:, 0])
    metric.merge_state(other)
    with pytest.raises(ValueError, match="different tasks"):
        metric.compute()


@pytest.mark.filterwarnings("ignore:.*too few")
def test_the_impact_on_a_finding_is_its_own_sigmoids():
    concept, negatives = torch.randn(30, 6) + 1, torch.randn(30, 6)
    data = X, FINDINGS
    report = em.run_tcav(THREE, "1", {"a": concept}, negatives, data, targets=[1], impact=True, progress=False)
    with torch.no_grad():
        hidden, shift = BODY(X[FINDINGS[:, 1] == 1]), BODY(concept).mean(0) - BODY(negatives).mean(0)
        falls = THREE[2](hidden).sigmoid() - THREE[2](hidden - shift).sigmoid()
    assert report.rows[0].impact == close(float(falls[:, 1].mean()), 1e-5)


@pytest.mark.parametrize(
    ("labels", "options", "rows"),
    [
        (SIDES, {"targets": [1]}, SIDES == 1),
        (SIGNS, {"targets": [1], "task": "binary"}, SIDES == 1),
        (SIDES + 1, {"targets": [1], "task": "binary"}, SIDES == 1),
        (SIDES, {}, slice(None)),
    ],
)
def test_the_impact_on_a_binary_logit_is_its_sigmoids(labels, options, rows):
    concept, negatives = torch.randn(30, 6) + 1, torch.randn(30, 6)
    report = em.run_tcav(ONE, "1", {"a": concept}, negatives, (X, labels), impact=True, progress=False, **options)
    with torch.no_grad():
        hidden, shift = BODY(X[rows]), BODY(concept).mean(0) - BODY(negatives).mean(0)
        falls = ONE[2](hidden).sigmoid() - ONE[2](hidden - shift).sigmoid()
    assert report.rows[0].impact == close(float(falls.mean()), 1e-5)


@pytest.mark.parametrize("size", [4, 8])
def test_a_mask_per_class_shows_overlapping_structures_at_either_resolution(size):
    model, images, masks = nn.Conv2d(3, 3, 2, 2), torch.randn(8, 3, 8, 8), torch.rand(8, 3, size, size) > 0.5

    def deletion(**options):
        result = em.evaluate(model, (images, masks), em.Deletion(), forward=em.Segmentation(1), **BARE, **options)
        return result.rows[0].mean

    assert deletion() == deletion(task="multilabel") != deletion(task="multiclass")


def test_an_unlabelled_study_takes_its_targets_for_classes_and_says_so():
    sets = {"a": torch.randn(30, 6) + 1}, torch.randn(30, 6)

    def impact(**options):
        return em.run_tcav(THREE, "1", *sets, X, targets=[1], impact=True, progress=False, **options).rows[0].impact

    with pytest.warns(UserWarning, match="exclusive classes.*`task`"):
        assumed = impact()
    assert assumed == impact(task="multiclass") != impact(task="multilabel")


@pytest.mark.parametrize("ending", [nn.Sigmoid(), nn.Identity()])
def test_overlapping_structures_are_each_found_by_their_own_threshold(ending):
    model, images = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), ending), torch.randn(5, 2, 6, 6)
    found = model[0](images)[:, 1] > 0
    x = images.clone().requires_grad_()
    (expected,) = torch.autograd.grad(((model(x)[:, 1] * found).sum((1, 2)) / found.sum((1, 2))).sum(), x)
    task = "auto" if isinstance(ending, nn.Sigmoid) else "multilabel"
    maps = em.explain(model, images, "input_x_gradient", forward=em.Segmentation(1), task=task)
    torch.testing.assert_close(maps, images * expected)


@pytest.mark.parametrize(
    "average",
    [
        lambda p: p @ torch.linspace(-1, 1, 3),
        lambda p: p @ torch.linspace(0, 1, 3),
        lambda p: (p * torch.arange(3)).sum(1),
        lambda p: torch.einsum("bk,k->b", p, torch.tensor([0.0, 20.0, 40.0])),
    ],
)
def test_a_soft_argmax_is_no_probability(average):
    def model(x):
        return average(THREE(x).softmax(1))

    torch.testing.assert_close(em.explain(model, X, "input_x_gradient"), times_gradient(model))
    assert by_evaluate(model, FUTURE[:, 0]) == close(deletion_area(model, model), 1e-4)


def test_a_weighted_ensemble_of_probabilities_stays_one():
    def model(x):
        members = torch.stack([THREE(x).softmax(1), (2 * THREE(x)).softmax(1)], -1)
        return members @ torch.tensor([0.3, 0.7])

    def followed(x):
        return model(x)[:, 1]

    assert by_evaluate(model, CLASSES, target=1) == close(deletion_area(followed, followed), 1e-5)
