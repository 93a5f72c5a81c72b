"""What the runner promises every host: rows cut with their samples, bounded passes, and one order."""

from functools import partial

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation, GradientShap, IntegratedGradients
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback, TCAVCallback
from tests.support.metric_cases import CASES
from tests.support.trainers import Wrapped, close, validate

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    MLP, X = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 3)), torch.randn(21, 10)
    GROUPS, STARTS = torch.stack([torch.randperm(10) // 2 for _ in X]), torch.randn(21, 10)
    IMAGES = torch.randn(21, 3, 8, 8)
Y = torch.arange(21) % 3
DATASET = TensorDataset(X, Y)
BARE = {"controls": False, "progress": False}
DATA = {
    "tensors": ((X, Y), 8),
    "a dataset": (DATASET, 5),
    "a loader": (DataLoader(DATASET, 8), None),
    "a loader, cut again": (DataLoader(DATASET, 8), 3),
    "a shuffled loader": (DataLoader(DATASET, 8, shuffle=True), None),
    "a sampler": (DataLoader(DATASET, 8, sampler=SubsetRandomSampler(range(21))), None),
    "rows in bulk": (DataLoader(DATASET, None, sampler=BatchSampler(RandomSampler(DATASET), 8, False)), None),
    "all rows in bulk": (
        DataLoader(DATASET, None, sampler=BatchSampler(SubsetRandomSampler(range(21)), 21, False)),
        None,
    ),
    "a list of batches": ([(X[:9], Y[:9]), (X[9:], Y[9:])], 4),
}


def scores_of(result):
    (by_metric,) = result.scores.values()
    (scores,) = by_metric.values()
    return torch.as_tensor(scores).float()


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("option", [{"segments": GROUPS}, {"baseline": STARTS}, {"baseline": STARTS.numpy()}])
def test_a_metrics_option_with_a_row_per_sample_is_cut(option, name):
    maps, (data, size) = em.explain(MLP, X, target=Y), DATA[name]
    rows = [{key: value[i : i + 1] for key, value in option.items()} for i in range(21)]
    alone = [fn.deletion(MLP, maps[i : i + 1], X[i : i + 1], Y[i : i + 1], **rows[i]) for i in range(21)]
    result = em.evaluate(MLP, data, em.Deletion(**option), batch_size=size, **BARE)
    torch.testing.assert_close(scores_of(result), torch.stack(alone))
    torch.testing.assert_close(
        fn.deletion(MLP, maps, X, Y, batch_size=4, reduction="none", **option), torch.stack(alone)
    )


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize(
    ("method", "keywords"), [(FeatureAblation, {"feature_mask": GROUPS}), (IntegratedGradients, {"baselines": STARTS})]
)
def test_an_explainers_option_with_a_row_per_sample_is_cut(method, keywords, name):
    expected, (data, size) = method(MLP).attribute(X, target=Y, **keywords).float(), DATA[name]
    maps = em.explain(MLP, X, method, target=Y, attribute_kwargs=keywords, batch_size=size or 6)
    torch.testing.assert_close(maps.float(), expected)
    result = em.evaluate(MLP, data, em.Sparseness(), method, attribute_kwargs=keywords, batch_size=size, **BARE)
    torch.testing.assert_close(scores_of(result), fn.sparseness(expected, reduction="none"))


def test_a_callback_cuts_them_too():
    callback = AttributionCallback(
        {"deletion": em.Deletion(segments=GROUPS)}, FeatureAblation, attribute_kwargs={"feature_mask": GROUPS}
    )
    maps = FeatureAblation(MLP).attribute(X, target=Y, feature_mask=GROUPS)
    expected = float(fn.deletion(MLP, maps, X, Y, segments=GROUPS))
    assert validate([callback], Wrapped(MLP), DataLoader(DATASET, 8)) == close({"val/deletion": expected})


def test_a_functions_rows_are_cut_and_what_it_binds_is_not():
    def shifted(model, inputs, target, starts):
        return inputs - starts

    def centred(model, inputs, target, background):
        return inputs - background.mean(0)

    torch.testing.assert_close(
        em.explain(MLP, X, shifted, attribute_kwargs={"starts": STARTS}, batch_size=8), X - STARTS
    )
    maps = em.explain(MLP, X, partial(centred, background=STARTS), batch_size=8)
    torch.testing.assert_close(maps, X - STARTS.mean(0))


def test_a_background_as_long_as_the_data_stays_whole():
    seen = []

    class Watched(GradientShap):
        def attribute(self, inputs, baselines, target):
            seen.append(len(baselines))
            return super().attribute(inputs, baselines, target=target)

    em.explain(MLP, X, Watched, attribute_kwargs={"baselines": STARTS}, batch_size=8)
    assert set(seen) == {21}


def test_rows_are_refused_where_the_loader_hides_its_samples():
    shuffled = DataLoader(DATASET, 8, shuffle=True)
    callback = AttributionCallback({"deletion": em.Deletion(segments=GROUPS)})
    with pytest.raises(ValueError, match="`segments` has a row for each sample"):
        validate([callback], Wrapped(MLP), shuffled)
    sorting = DataLoader(DATASET, 8, collate_fn=lambda rows: default_collate(sorted(rows, key=lambda row: row[1])))
    with pytest.raises(ValueError, match="`baseline` has a row for each sample"):
        em.evaluate(MLP, sorting, em.AverageDrop(baseline=X), **BARE)
    in_their_order = torch.cat([x for x, _ in sorting])
    assert em.evaluate(MLP, list(sorting), em.AverageDrop(baseline=in_their_order), **BARE).rows[0].mean == close(0)


def test_a_value_per_channel_is_not_cut_for_as_many_images():
    model, keywords = cnn(), {"baselines": torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)}
    maps = em.explain(model, IMAGES[:3], FeatureAblation, target=0, attribute_kwargs=keywords, batch_size=1)
    torch.testing.assert_close(maps, FeatureAblation(model).attribute(IMAGES[:3], target=0, **keywords))


def images_loader():
    return DataLoader(TensorDataset(IMAGES, Y), 16)


def study_of(model, size):
    sets = {"a": DataLoader(IMAGES + 1, 16)}, IMAGES
    return em.run_tcav(model, "1", *sets, images_loader(), targets=[0], impact=True, batch_size=size, progress=False)


def callbacks_on(model, size):
    study = TCAVCallback("net.1", {"a": IMAGES + 1}, IMAGES, targets=[0], batch_size=size)
    return validate([SparsenessCallback(batch_size=size), study], Wrapped(model), images_loader())


RUNS = {
    **{
        str(name): lambda model, size, name=name: em.explain(model, IMAGES, name, batch_size=size)
        for name in ("saliency", "integrated_gradients", "smoothgrad", "grad_cam", IntegratedGradients)
    },
    "segmentation": lambda model, size: em.explain(model[:2], IMAGES, forward=em.Segmentation(1), batch_size=size),
    "evaluate": lambda model, size: em.evaluate(
        model, images_loader(), [em.Deletion(), em.Infidelity(), em.MaxSensitivity()], batch_size=size, progress=False
    ),
    "function": lambda model, size: fn.deletion(model, IMAGES, IMAGES, Y, batch_size=size),
    "metric": lambda model, size: em.Deletion(model, batch_size=size)(IMAGES, IMAGES, Y),
    "study": study_of,
    "callbacks": callbacks_on,
    "discovery": lambda model, size: em.discover_concepts(
        model, "1", images_loader(), target=0, n_concepts=2, batch_size=size, progress=False
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", RUNS)
def test_batch_size_bounds_every_pass(name, size):
    model, sizes = cnn(), []
    model[0].register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    RUNS[name](model, size)
    assert max(sizes) <= size


class Shuffles:
    """A sampler of the user's, which draws from NumPy."""

    def __len__(self):
        return 21

    def __iter__(self):
        return iter(np.random.permutation(21).tolist())


SAMPLERS = {
    "subset": lambda: SubsetRandomSampler(range(21)),
    "weighted": lambda: WeightedRandomSampler([1.0] * 21, 21, replacement=False),
    "seeded": lambda: RandomSampler(range(21), generator=torch.Generator().manual_seed(4)),
    "custom": Shuffles,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_scores_are_in_the_datasets_order_under_a_random_sampler(name):
    expected = fn.sparseness(em.explain(MLP, X, target=Y), reduction="none")
    sampler = SAMPLERS[name]()
    batches = BatchSampler(sampler, 4, drop_last=False)
    in_bulk = DataLoader(DATASET, None, sampler=batches)
    for loader in (DataLoader(DATASET, 4, sampler=sampler), DataLoader(DATASET, batch_sampler=batches), in_bulk):
        torch.testing.assert_close(scores_of(em.evaluate(MLP, loader, em.Sparseness(), **BARE)), expected)


def test_a_sampler_with_replacement_draws_the_same_samples_each_time():
    loader = DataLoader(DATASET, 4, sampler=RandomSampler(range(21), replacement=True, num_samples=30))
    each = fn.sparseness(em.explain(MLP, X, target=Y), reduction="none")
    first = scores_of(em.evaluate(MLP, loader, em.Sparseness(), **BARE))
    torch.rand(5)
    assert torch.equal(scores_of(em.evaluate(MLP, loader, em.Sparseness(), **BARE)), first)
    rows = (first[:, None] - each).abs().argmin(1)
    assert len(rows) == 30
    assert (rows.diff() >= 0).all()


def test_a_list_of_indices_keeps_its_order():
    rows = [20, 3, 3, 11]
    result = em.evaluate(MLP, DataLoader(DATASET, 3, sampler=rows), em.Sparseness(), **BARE)
    torch.testing.assert_close(scores_of(result), fn.sparseness(em.explain(MLP, X, target=Y), reduction="none")[rows])


def test_two_rows_never_share_a_key():
    metrics, explainers = {"b/c": em.Sparseness(), "c": em.Complexity()}, {"a": "saliency", "a/b": "input_x_gradient"}
    result = em.evaluate(MLP, (X, Y), metrics, explainers, **BARE)
    with pytest.raises(ValueError, match="a/b/c"):
        result.means()


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("float64_by_default")
def test_float64_as_the_default_dtype():
    model, images = cnn(), IMAGES.double()
    data, regions = (images, Y), images[:, 0] > 0
    metrics = [type(case.make())() for case in CASES.values() if case.per_sample and case.make().reads_attributions]
    metrics.append(em.EditEffect(torch.neg))
    explainers = ["saliency", "grad_cam", "smoothgrad", "integrated_gradients"]
    result = em.evaluate(model, (images[:5], Y[:5], regions[:5]), metrics, explainers[:1], progress=False)
    assert all(np.isfinite(row.mean) for row in result.rows if row.explainer == "saliency")
    for name in explainers:
        found = em.evaluate(model, data, em.Deletion(baseline="impute"), name, **BARE).rows[0].mean
        maps = em.explain(model, images, name, target=Y)
        assert found == close(float(fn.deletion(model, maps, *data, baseline="impute")))
    for solver in ("pattern", "logistic"):
        options = {"targets": [0], "solver": solver, "impact": True}
        report = em.run_tcav(model, "1", {"a": images + 1}, images, data, progress=False, **options)
        study = TCAVCallback("net.1", {"a": images + 1}, images, **options)
        logged = validate([study], Wrapped(model), DataLoader(TensorDataset(*data), 8), precision="64-true")
        assert logged["val/tcav/net.1/0/a"] == close(report.rows[0].score)
    found = em.discover_concepts(model, "1", data, target=0, n_concepts=2, progress=False)
    assert found.maps(images).isfinite().all()
