"""What holds for every metric."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.wrappers import BootStrapper, MetricTracker, MinMaxMetric, Running

import explainmetrics as em
from tests.support.metric_cases import CASES, CAVS, MODEL, SIZE

every = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
per_sample = pytest.mark.parametrize("case", [c for c in CASES.values() if c.per_sample], ids=list(CASES)[:-1])
WITH_MAPS = {name: x for name, x in CASES.items() if x.per_sample and x.make().reads_attributions}
BASES = {em.SampleMetric, em.RegionMetric, em.RemovalMetric, em.ExplainerMetric}
FIRST, REST = slice(9), slice(9, None)


def fed(case, *slices, **options):
    metric = case.make(**options)
    for rows in slices or [slice(None)]:
        metric.update(*case.rows(rows))
    return metric


def assert_right(value, case, rows=slice(None)):
    assert value.dtype == torch.float32
    np.testing.assert_allclose(value, case.reference(*case.rows(rows)), atol=case.tolerance)


def test_every_metric_has_a_row():
    public = {getattr(em, name) for name in em.__all__}
    metrics = {x for x in public if isinstance(x, type) and issubclass(x, nn.Module)} - BASES
    assert {type(case.make()) for case in CASES.values()} == metrics


@every
def test_class_equals_function_equals_reference(case):
    assert_right(fed(case).compute(), case)
    assert_right(case.function(*case.data), case)
    assert_right(case.function(*(x.numpy() for x in case.data)), case)


@every
@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, SIZE), max_size=4), order=st.permutations(range(SIZE)))
def test_any_batching_and_order_give_one_result(case, cuts, order):
    result = fed(case, *torch.tensor(order).tensor_split(sorted(cuts))).compute()
    torch.testing.assert_close(result, fed(case).compute(), rtol=0, atol=0 if case.exact else case.tolerance)


@every
def test_forward_returns_the_batch_and_accumulates(case):
    metric = fed(case, FIRST)
    value = metric(case.data[0][REST].clone().requires_grad_(), *case.rows(REST)[1:])
    assert value.requires_grad == metric.is_differentiable
    assert_right(value.detach(), case, REST)
    assert_right(metric.compute(), case)


@every
def test_is_differentiable_is_true(case):
    first, *rest = case.rows(slice(2))
    first, metric = first.double().requires_grad_(), case.make()
    value = case.function(first, *rest)
    assert (value.requires_grad and bool(torch.autograd.grad(value.sum(), first)[0].any())) == metric.is_differentiable
    if metric.is_differentiable:
        assert torch.autograd.gradcheck(lambda x: case.function(x, *rest), first)
        torch.testing.assert_close(
            *(torch.autograd.grad(call(first, *rest), first) for call in (metric, case.function))
        )


@every
def test_reset_and_empty_result(case):
    metric = fed(case, FIRST)
    metric.reset()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute().isnan().all()
    metric.update(*case.rows(REST))
    assert_right(metric.compute(), case, REST)


def through_state_dict(metric, blank):
    metric.persistent(True)
    torch.save(metric.state_dict(), file := io.BytesIO())
    file.seek(0)
    blank.load_state_dict(torch.load(file, weights_only=True))
    return blank


@every
@pytest.mark.parametrize("how", ["clone", "pickle", "state_dict"])
def test_a_copy_carries_on_alone(case, how):
    metric = fed(case, FIRST)
    copies = {"clone": metric.clone, "pickle": lambda: pickle.loads(pickle.dumps(metric))}
    other = copies[how]() if how in copies else through_state_dict(metric, case.make())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_right(other.compute(), case, FIRST)
    other.update(*case.rows(REST))
    assert_right(other.compute(), case)
    assert_right(metric.compute(), case, FIRST)


@every
def test_merge_state(case):
    metric = fed(case, FIRST, compute_with_cache=True)
    metric.compute()
    metric.merge_state(fed(case, REST))
    assert_right(metric.compute(), case)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (em.Sparseness(), em.Complexity()),
        (em.Sparseness(), em.Sparseness(channel_dim=None)),
        (em.Sparseness(), em.Sparseness(reduction="none")),
        (em.Deletion(MODEL), em.Deletion(MODEL, baseline=1)),
        (em.TCAVScore(MODEL, CAVS), em.TCAVScore(MODEL, -CAVS)),
        (em.TCAVScore(MODEL, CAVS), em.TCAVScore(MODEL, CAVS, 1)),
    ],
)
def test_unlike_states_do_not_merge(ours, theirs):
    with pytest.raises(ValueError, match="merge"):
        ours.merge_state(theirs)


def test_a_state_of_another_shape_does_not_load():
    with pytest.raises(ValueError, match="settings that the state was collected with"):
        through_state_dict(em.TCAVScore(MODEL, CAVS), em.TCAVScore(MODEL, CAVS[:2]))


@every
def test_input_is_unchanged(case):
    data = copy.deepcopy(case.data)
    case.make()(*data)
    assert all(map(torch.equal, data, case.data))


@every
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_values(case, dtype):
    # Whole numbers, distinct within a row, so that rounding makes no ties.
    data = ((case.data[0].argsort(1) - 4).to(dtype), *case.data[1:])
    np.testing.assert_allclose(case.make()(*data), case.reference(*data), atol=case.tolerance)


@every
@pytest.mark.parametrize("cast", ["half", "bfloat16", "double", torch.bfloat16, torch.float64])
def test_casting_a_parent_harms_nothing(case, cast):
    for options in [{}, {"reduction": "none"}][: 1 + case.per_sample]:
        parent = nn.ModuleList([fed(case, FIRST, **options)])
        getattr(parent, cast)() if isinstance(cast, str) else parent.to(cast)
        parent[0].update(*case.rows(REST))
        torch.testing.assert_close(parent[0].compute(), fed(case, FIRST, REST, **options).compute(), rtol=0, atol=0)
        assert all(buffer.dtype == torch.float32 for buffer in parent.buffers())


@every
def test_state_is_integer_and_constant(case):
    once, often = fed(case).metric_state, fed(case, *[slice(None)] * 5).metric_state
    assert {name: (x.shape, x.dtype) for name, x in often.items()} == {
        n: (x.shape, torch.long) for n, x in once.items()
    }


@every
def test_inference_mode_and_back(case):
    with torch.inference_mode():
        metric = case.make()
        metric.reset()
        metric(*(x.clone() for x in case.rows(FIRST)))
    metric.update(*case.rows(REST))
    assert_right(metric.compute(), case)


@every
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_refused_batch_changes_nothing(case, method):
    for options in [{}, {"reduction": "none"}][: 1 + case.per_sample]:
        metric = fed(case, FIRST, **options)
        before = metric.compute()
        with pytest.raises(ValueError, match="shape"):
            getattr(metric, method)(case.data[0][0], *case.data[1:])
        assert torch.equal(metric.compute(), before)
        assert (metric.update_count, metric._to_sync, metric._should_unsync) == (1, True, True)


@every
def test_wrappers(case):
    running, tracker = Running(case.make(), window=1), MetricTracker(case.make(), maximize=True)
    for rows in (FIRST, REST):
        running.update(*case.rows(rows))
        tracker.increment()
        tracker.update(*case.rows(rows))
    assert_right(running.compute(), case, REST)
    assert_right(tracker.compute_all()[0], case, FIRST)
    boot = BootStrapper(case.make(), num_bootstraps=10, sampling_strategy="multinomial")
    boot.update(*case.data)
    result = boot.compute()
    assert ((result["mean"] - case.function(*case.data)).abs() <= result["std"]).all()
    if case.per_sample:
        extremes = MinMaxMetric(case.make())
        extremes.update(*case.data)
        assert_right(extremes.compute()["max"], case)


def test_a_collection_keeps_apart_metrics_that_agree_at_first():
    both = MetricCollection({"mean": em.Sparseness(channel_dim=1), "flat": em.Sparseness(channel_dim=None)})
    both.update(torch.ones(1, 2, 2))
    both.update(torch.eye(2)[None])
    assert both.compute() == {"mean": 0, "flat": 0.25}

    first = em.TCAVScore(lambda x: x[:, 0], torch.eye(1))
    second = em.TCAVScore(lambda x: x[:, 0] ** 2, torch.eye(1))
    heads = MetricCollection({"line": first, "parabola": second})
    heads.update(torch.ones(1, 1))
    heads.update(-torch.ones(1, 1))
    assert heads.compute() == {"line": 1, "parabola": 0.5}


@per_sample
def test_reductions(case):
    each = fed(case, FIRST, slice(0), REST, reduction="none").compute()
    np.testing.assert_allclose(each, [case.reference(*case.rows([i])) for i in range(SIZE)], atol=case.tolerance)
    torch.testing.assert_close(fed(case, reduction="sum").compute(), each.sum())
    torch.testing.assert_close(fed(case, batch_size=2, reduction="none").compute(), each)


@every
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_strategy(case, bad):
    broken = case.data[0].clone()
    broken[FIRST] = bad
    strict, lenient = case.make(), case.make(nan_strategy="ignore")
    for metric in (strict, lenient):
        metric.update(broken, *case.data[1:])
    with pytest.warns(UserWarning, match=f"9 of {SIZE} samples"):
        assert strict.compute().isnan().all()
    assert_right(lenient.compute(), case, REST)


@pytest.mark.parametrize("case", WITH_MAPS.values(), ids=WITH_MAPS)
def test_masked_padding_changes_nothing(case):
    def pad(x, value):
        return torch.cat([x, torch.full((SIZE, 5), value).to(x.dtype)], dim=1) if x.ndim == 2 else x

    data = (pad(case.data[0], torch.nan if case.takes_maps else 1), *(pad(x, 1) for x in case.data[1:]))
    mask = pad(torch.ones(SIZE, 12, dtype=torch.long), 0)
    metric = case.make() if case.exact else case.make(forward=lambda model, x: model(x[:, :12] * x[:, 12:13]))
    assert_right(metric(*data, mask=mask), case)


@pytest.mark.parametrize("name", ["Sparseness", "Mass", "Deletion", "Targets", "TCAVScore"])
def test_inside_compiled_code(name):
    case = CASES[name]  # one for each way of running, since compiling takes seconds
    metric = case.make()

    @torch.compile(backend="eager")
    def step(first, rest):
        metric.update(*first)
        return metric(*rest), case.function(*rest)

    for value in step(case.rows(FIRST), case.rows(REST)):
        assert_right(value, case, REST)
    assert_right(metric.compute(), case)
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_it_declares_whether_it_compares_across_models(name):
    of_probabilities = ("Deletion", "Insertion", "RelevanceGain", "Comprehensiveness", "Sufficiency")
    depends_on_confidence = name in (*of_probabilities, "AverageDrop", "AverageIncrease", "AverageGain")
    assert CASES[name].make().compares_across_models is not depends_on_confidence
