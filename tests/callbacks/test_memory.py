"""With no option, the callbacks fit wherever the model can train on one sample, and give the same values."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics.callbacks import AttributionCallback, SparsenessCallback
from explainmetrics.metrics.concentration import Sparseness
from explainmetrics.model import sizing
from tests.support.trainers import Model, X, Y, callbacks, close, expected, loader, validate


def on_a_small_card(rows, error=torch.OutOfMemoryError, rows_without_graph=23):
    def check(module, args, output):
        if len(output) > (rows if output.requires_grad else rows_without_graph):
            raise error("DefaultCPUAllocator: can't allocate memory")

    model = Model()
    model.net[5].register_forward_hook(check)
    return model


@pytest.mark.parametrize(
    ("rows", "error"), [(1, torch.OutOfMemoryError), (5, torch.OutOfMemoryError), (5, RuntimeError)]
)
def test_passes_halve_until_they_fit(rows, error):
    found = validate(callbacks(batch_size=None), on_a_small_card(rows, error), loader(batch_size=23))
    assert found == close(expected(Model()))


def test_concept_examples_halve_too():
    def check(module, args):
        if len(args[0]) > 4:
            raise torch.OutOfMemoryError

    model = Model()
    model.net[0].register_forward_pre_hook(check)
    assert validate(callbacks(batch_size=None), model, loader()) == close(expected(Model()))


def test_a_batch_that_fails_halfway_counts_once():
    class Hungry(Sparseness):
        def update(self, attributions):
            if len(attributions) > 6:
                raise torch.OutOfMemoryError
            super().update(attributions)

    callback = AttributionCallback({"first": Sparseness(), "hungry": Hungry()})
    found = validate([callback], data=DataLoader(TensorDataset(X, Y), 23))
    assert [int(x.num_scored) for x in callback.metrics.values()] == [23, 23]
    assert list(found.values()) == close([expected(Model())["val/sparseness"]] * 2)


def test_a_probe_that_lowers_the_limit_has_the_batch_cut_again():
    def run(model):
        callback = SparsenessCallback("integrated_gradients", attribute_kwargs={"n_steps": 2})
        return validate([callback], model, DataLoader(TensorDataset(X, Y), 9))

    small = on_a_small_card(1, rows_without_graph=1)
    small.validation_step = lambda batch, batch_idx: None
    assert run(small) == close(run(Model()))


def test_if_one_row_does_not_fit_the_error_stands():
    with pytest.raises(torch.OutOfMemoryError):
        validate([SparsenessCallback()], on_a_small_card(0))


@pytest.mark.parametrize("free", [2**40, 2**15])
def test_a_large_batch_is_cut_before_the_system_would_end_the_process(free, monkeypatch):
    monkeypatch.setattr(sizing, "_ON_CPU", (2**10, 2**10))
    monkeypatch.setattr(sizing, "_MOST_ON_CPU", 2**12 if free > 2**30 else 2**30)
    monkeypatch.setattr(sizing, "free_bytes", lambda device: free)
    model = on_a_small_card(8, SystemExit)
    assert validate(callbacks(batch_size=None), model, loader(batch_size=23)) == close(expected(Model()))
