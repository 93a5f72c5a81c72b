"""A score is the same with or without a gradient, on any device and threads. Sparseness has two kernels for that."""

import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from explainmetrics import Sparseness
from explainmetrics import functional as fn
from explainmetrics.functional import concentration
from tests.support import reference

SHAPE = (6, 2, 4)
VALUES = st.sampled_from([0.0] * 6 + [1.0, -1.0, 2.0, 0.5, -3.0] * 3 + [np.nan, np.inf, -np.inf])
FUNCTIONS = [
    lambda x, regions, **options: fn.sparseness(x, **options),
    lambda x, regions, **options: fn.complexity(x, **options),
    fn.relevance_mass_accuracy,
    *(partial(f, absolute=a) for f in (fn.pointing_game, fn.relevance_rank_accuracy) for a in (False, True)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@given(
    x=hnp.arrays(np.float32, SHAPE, elements=VALUES),
    flags=hnp.arrays(bool, (2, 6, 4), fill=st.nothing()),
    masked=st.booleans(),
    scale=st.sampled_from([1.0, 2.0**126, 2.0**-147]),
)
def test_both_paths_agree_at_any_scale(function, x, flags, masked, scale):
    options = {"mask": flags[1] if masked else None, "channel_dim": 1, "reduction": "none"}
    x = torch.from_numpy(x)
    expected = function(x, flags[0], **options)
    for form in (x * scale, (x * scale).requires_grad_()):
        torch.testing.assert_close(function(form, flags[0], **options), expected, rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_wide_maps_on_several_threads(function):
    x, (regions, mask) = torch.randn(12, 50_000).round(decimals=1), torch.rand(2, 12, 50_000) < 0.6
    fast = function(x, regions, mask=mask, reduction="none")
    assert torch.equal(function(x, regions, mask=mask, reduction="none", batch_size=1), fast)
    slow = function(x.double().requires_grad_(), regions, mask=mask, reduction="none")
    torch.testing.assert_close(fast, slow.float(), rtol=2e-7, atol=1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_device_path_never_reads_a_value_back(function):
    # A meta tensor has no values, so any host sync raises.
    x, flags = torch.empty(8, 3, 9, 9, device="meta"), torch.empty(8, 9, 9, dtype=torch.long, device="meta")
    assert function(x, flags, mask=flags).device.type == "meta"


def test_the_cpu_kernel_scores_ordinary_maps_without_help(monkeypatch):
    monkeypatch.delattr(concentration, "_gini")  # the torch formula, which would hide a kernel that gives up
    x, mask = torch.randn(5, 3, 6, 7), torch.rand(5, 6, 7) < 0.7
    wanted = [reference.gini(row.abs().mean(0)[real]) for row, real in zip(x, mask, strict=True)]
    np.testing.assert_allclose(fn.sparseness(x, mask=mask, reduction="none"), wanted, atol=1e-6)


def _score_on_two_threads(x):
    torch.set_num_threads(2)
    return fn.sparseness(x).item()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_worker_scores_after_its_parent_did():
    x = np.random.default_rng(0).normal(size=(16, 50_000))
    expected = fn.sparseness(x).item()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_score_on_two_threads, [x]).get(60) == expected


def test_sparseness_update_never_reads_a_value_back():
    metric = Sparseness().to("meta")
    metric.update(torch.empty(8, 5, device="meta"), mask=torch.empty(8, 5, dtype=torch.long, device="meta"))
    assert (metric.total.device.type, metric.total.dtype) == ("meta", torch.long)
