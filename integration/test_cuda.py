"""On a GPU. NCCL is in test_distributed.py."""

import copy

import pytest
import torch
from torch import nn

import explainmetrics as em
from integration.common import Model, callbacks, close, expected, loader, validate
from tests.cases import CASES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_values_equal_the_cpus(case):
    metric = (
        case.make.func(*on_gpu(case.make.args), **case.make.keywords) if hasattr(case.make, "func") else case.make()
    )
    value = metric.cuda()(*on_gpu(case.data))
    assert value.is_cuda
    assert all(state.is_cuda and state.dtype == torch.long for state in metric.metric_state.values())
    torch.testing.assert_close(value.cpu(), case.function(*case.data))


def on_gpu(items):
    return [copy.deepcopy(x).cuda() if hasattr(x, "cuda") else x for x in items]


def test_sparseness_is_exact_for_any_batching_and_never_waits_for_the_device():
    x, mask = torch.randn(9, 3, 300, 301, device="cuda"), (torch.rand(9, 300, 301, device="cuda") < 0.9).long()
    whole, pieces = em.Sparseness().cuda(), em.Sparseness().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        whole.update(x, mask)
        for rows in (slice(1), slice(1, None)):
            pieces.update(x[rows], mask[rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert whole.compute() == pieces.compute()
    assert whole.compute().item() == close(em.Sparseness()(x.cpu(), mask.cpu()).item())


@pytest.mark.parametrize("solver", ["pattern", "logistic"])
@pytest.mark.parametrize("features", [8, 500])
def test_cavs_stay_on_the_device(solver, features):
    a, b = torch.randn(2, 40, features)
    found = em.fit_cavs({"a": a.cuda()}, b.cuda(), solver=solver).vectors
    torch.testing.assert_close(found, em.fit_cavs({"a": a}, b, solver=solver).vectors.cuda())


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("16-mixed", 0.05), ("bf16-mixed", 0.05)])
def test_callbacks(precision, tolerance):
    found = validate(callbacks(), data=loader(), accelerator="cuda", precision=precision)
    smooth = {key: value for key, value in expected(Model()).items() if "tcav_p" not in key}
    assert {key: found[key] for key in smooth} == close(smooth, tolerance)


def test_a_cudnn_rnn_is_differentiated_in_eval_mode():
    net, x = nn.Sequential(nn.Identity(), nn.LSTM(4, 3, batch_first=True)), torch.randn(5, 6, 4)
    how = {"forward": lambda net, x: net(x)[0][:, -1]}
    on_cpu = em.layer_gradients(net, "0", x, **how)
    torch.testing.assert_close(em.layer_gradients(net.cuda(), "0", x, **how).cpu(), on_cpu)
