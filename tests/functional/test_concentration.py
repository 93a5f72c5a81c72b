import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from explainmetrics import Complexity, Sparseness
from explainmetrics.functional import complexity, lorenz_curve, sparseness
from tests.support import reference

maps = hnp.arrays(np.float32, hnp.array_shapes(min_dims=2, max_dims=2, max_side=30), elements=st.integers(-99, 99))


def by_numpy(x, **options):
    return sparseness(x, reduction="none", **options)


def by_torch(x, **options):
    """An input that needs a gradient takes the path that accelerators take."""
    items = tuple(torch.as_tensor(item).clone().requires_grad_() for item in (x if isinstance(x, tuple) else [x]))
    return sparseness(items, reduction="none", **options).detach()


both = pytest.mark.parametrize("score", [by_numpy, by_torch])


@both
def test_known_values(score):
    x = torch.tensor([[0.3, 0.3, -0.3, 0.3], [1, 2, 3, 4], [0, 0, 7, 0], [0, 0, 0, 0]])
    assert score(x).tolist() == [0, 0.25, 0.75, 0]
    assert score(torch.full((1, 99_999), 0.1)).item() == score(torch.ones(1, 1)).item() == 0


@both
@given(x=maps, power=st.integers(-140, 120), seed=st.integers(0, 99))
def test_scale_sign_order_and_neighbours_do_not_matter(score, x, power, seed):
    rng, expected = np.random.default_rng(seed), score(x)
    np.testing.assert_allclose(expected, [reference.gini(row) for row in x], atol=1e-6)
    changed = rng.permuted(x * rng.choice([-1, 1], x.shape), axis=1)
    changed[0] *= 2.0**power
    assert torch.equal(score(changed.astype(np.float32)), expected)


@pytest.mark.parametrize("score", [by_numpy, by_torch, lambda x: complexity(x, reduction="none")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("channels", [1, 3])
def test_the_smallest_and_largest_values_of_a_dtype(score, dtype, channels):
    info, whole = torch.finfo(dtype), torch.randint(0, 8, (2, channels, 6, 6)).double()
    for unit in (info.tiny * info.eps, 2.0 ** (math.frexp(info.max)[1] - 3)):
        torch.testing.assert_close(score((whole * unit).to(dtype)).double(), score(whole), rtol=0, atol=1e-6)


@both
def test_ten_million_features(score):
    x = torch.randn(2, 10**7)
    x[1] = 1e-12
    x[1, 5] = 1e-5
    np.testing.assert_allclose(score(x), [reference.gini_sorted(row) for row in x], rtol=0, atol=1e-6)


@pytest.mark.parametrize("score", [by_numpy, by_torch, lambda x, **kw: complexity(x, reduction="none", **kw)])
@pytest.mark.parametrize(("shape", "axis"), [((9, 70_001), None), ((40, 3, 51, 53), 1), ((30, 37, 301), -1)])
def test_same_bits_for_any_batch_and_thread_count(score, shape, axis):
    x, threads = torch.randn(shape, dtype=torch.float64), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = torch.cat([score(row[None], channel_dim=axis) for row in x])
        torch.set_num_threads(3)
        assert torch.equal(score(x, channel_dim=axis), alone)
    finally:
        torch.set_num_threads(threads)


@both
def test_channels(score):
    x = torch.randn(4, 3, 5, 6)
    np.testing.assert_allclose(score(x), [reference.gini(row.abs().mean(0)) for row in x], atol=1e-6)
    assert torch.equal(score(x.permute(0, 2, 3, 1).contiguous()), score(x))
    assert torch.equal(score(x.to(memory_format=torch.channels_last)), score(x))
    np.testing.assert_allclose(score(x, channel_dim=None), [reference.gini(row) for row in x], atol=1e-6)
    np.testing.assert_allclose(score(x, channel_dim=2), [reference.gini(r.abs().mean(1)) for r in x], atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 5, 6, 7), 1),
        ((5, 6, 7, 2), 4),
        ((3, 3, 8), 1),
        ((1, 4, 4), 1),
        ((1, 2, 2, 1), 1),
        ((8, 3, 3), 3),
        ((3, 9), None),
    ],
)
def test_the_channels_of_images_and_volumes(shape, axis):
    x = torch.randn(2, *shape)
    wanted = [reference.gini(row) for row in (x if axis is None else x.abs().mean(axis))]
    np.testing.assert_allclose(by_numpy(x), wanted, atol=1e-6)


def test_an_object_that_converts_to_other_values_than_it_holds_is_refused():
    class Wrapper:
        values, shape = np.ones((2, 3)), (2, 3)

        def __array__(self, *args, **kwargs):
            return np.ones((2, 0))

    with pytest.raises(TypeError, match=r"`\.values`"):
        sparseness(Wrapper())


@both
def test_several_inputs_are_one_feature_vector(score):
    image, table, real = torch.randn(2, 3, 5, 5), torch.randn(2, 4), torch.tensor([[1, 1, 0, 1]] * 2)
    joined = torch.cat([image.abs().mean(1).flatten(1), table[:, [0, 1, 3]]], dim=1)
    np.testing.assert_allclose(score((image, table), mask=(None, real)), list(map(reference.gini, joined)), atol=1e-6)


@both
def test_masks(score):
    x, mask = torch.randn(4, 7, 9), torch.rand(4, 7) < 0.6
    mask[0], mask[1], mask[2, 0] = False, True, True
    x[~mask] = torch.nan
    x[1, 0, 0] = torch.inf
    found = score(x, mask=mask, channel_dim=-1)
    assert found[:2].isnan().all()
    np.testing.assert_allclose(found[2:], [reference.gini(x[i, mask[i]].abs().mean(1)) for i in (2, 3)], atol=1e-6)


def test_arrays_as_users_have_them():
    x = np.array([[1, 2, 3, 4], [0, 0, 0, 1]])
    frozen = x.astype(np.float32)
    frozen.flags.writeable = False
    forms = [x[:, ::-1], frozen, x.astype(">f4"), x.astype(np.uint16), x.astype(np.longdouble), x.tolist()]
    for form in [*forms, np.asfortranarray(x), torch.tensor(x).to_sparse(), torch.tensor(x).to(torch.float8_e4m3fn)]:
        assert by_numpy(form).tolist() == [0.25, 0.75]
    assert sparseness(torch.tensor([[-128, 0]], dtype=torch.int8)) == sparseness(torch.tensor([[True, False]])) == 0.5
    assert (sparseness(x).dtype, sparseness(x.astype(float)).dtype) == (torch.float32, torch.float64)
    assert sparseness(torch.ones(2, 0)).isnan()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(5), {}, "batch axis"),
        (torch.ones(2, 8, 8, 8), {}, "channel_dim=1"),
        (torch.ones(2, 3, 8, 3), {}, "channel_dim=1"),
        (torch.ones(2, 8, 3, 8), {}, "channel_dim=1"),
        (torch.ones(2, 8, 8, 8, 8), {}, "channel_dim=None"),
        (torch.ones(2, 8), {"channel_dim": 0}, "other than 0"),
        (torch.ones(2, 8), {"channel_dim": -2}, "non-batch axis"),
        (torch.ones(2, 8, 5), {"mask": torch.ones(2, 8)}, "channel_dim"),
        (torch.ones(2, 8), {"mask": torch.full((2, 8), -1e9)}, "boolean or 0/1"),
        (torch.ones(2, 8), {"reduction": "max"}, "'mean', 'sum', 'none'"),
        (torch.ones(2, 8), {"batch_size": 0}, "at least 1"),
        (torch.ones(2, 8, dtype=torch.cfloat), {}, "must be real"),
        ((torch.ones(2, 8), torch.ones(3, 8)), {}, "batch sizes"),
        ([torch.ones(2, 8), torch.ones(2, 8)], {}, "torch.stack"),
        (np.ma.ones((2, 8)), {}, "mask=~array.mask"),
        (None, {}, "array of numbers"),
    ],
)
def test_refusals_name_the_remedy(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sparseness(x, **options)


@pytest.mark.parametrize("function", [sparseness, complexity])
def test_gradients(function):
    x = torch.randn(2, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: function(x, mask=torch.ones(2, 5, 5).tril()), x)
    degenerate = torch.tensor([[0.0, 0.0], [0.0, 1.0]], requires_grad=True)
    assert torch.autograd.grad(function(degenerate), degenerate)[0].isfinite().all()


@pytest.mark.parametrize(("kind", "formula"), [(Sparseness, reference.gini), (Complexity, reference.entropy)])
def test_evaluate_leaves_the_state_alone(kind, formula):
    metric, x = kind(batch_size=2), np.random.default_rng(0).normal(size=(5, 6, 6, 1))
    np.testing.assert_allclose(metric.detailed_evaluate(x), list(map(formula, x)), atol=1e-6)
    assert metric.evaluate(x) == pytest.approx(np.mean(list(map(formula, x))))
    assert not any(state.any() for state in metric.metric_state.values())


@given(x=maps)
def test_entropy(x):
    np.testing.assert_allclose(complexity(x, reduction="none"), list(map(reference.entropy, x)), atol=1e-6)


@given(x=maps)
def test_the_lorenz_curve_encloses_half_the_gini(x):
    areas = [reference.area(curve.double().numpy()) for curve in lorenz_curve(x, points=x.shape[1] + 1)]
    np.testing.assert_allclose(1 - 2 * np.array(areas), list(map(reference.gini, x)), atol=1e-6)
