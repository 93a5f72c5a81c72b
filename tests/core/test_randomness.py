"""Work in a background thread, beside a main thread that draws."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback
from tests.support.studies import CONCEPTS, NEGATIVES, NET, X, Y, study
from tests.support.trainers import first_two, trained_state

WAIT = 20


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed():
    torch.manual_seed(1)
    np.random.seed(1)
    random.seed(1)


def in_background(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, *rest = super().__getitem__(index)
        return x + 0.1 * torch.randn(x.shape), *rest


def weighted():
    return DataLoader(Augmented(X, Y), 16, sampler=WeightedRandomSampler([1] * len(X), len(X)))


CALLS = {
    "evaluate": lambda model: em.evaluate(model, weighted(), em.Deletion(steps=2), progress=False),
    "smoothgrad": lambda model: em.explain(model, X, "smoothgrad", attribute_kwargs={"nt_samples": 2}),
    "run_tcav": lambda model: study(model, negatives=Augmented(NEGATIVES), data=weighted()),
    "discovery": lambda model: em.discover_concepts(model, "1", weighted(), target=0, n_concepts=2, progress=False),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_main_threads_draws_are_those_that_it_would_have_had_alone(call):
    """It draws in the middle of each of the other thread's passes."""
    asked, answered, found = threading.Semaphore(0), threading.Semaphore(0), []

    def pause(module, args):
        asked.release()
        assert answered.acquire(timeout=WAIT)

    seed()
    with NET.register_forward_pre_hook(pause), ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, NET)
        while not future.done():
            if asked.acquire(timeout=0.01):
                found.append(draw())
                answered.release()
        future.result()
    found.append(draw())
    seed()
    assert len(found) > 3
    assert found == [draw() for _ in found]


def test_waiting_for_data_holds_up_no_other_thread():
    waiting, released = threading.Event(), threading.Event()

    def slow():
        yield X, Y
        waiting.set()
        assert released.wait(WAIT), "the main thread was held up"
        yield X, Y

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(em.evaluate, NET, slow(), em.Sparseness(), progress=False)
        assert waiting.wait(WAIT)
        em.explain(NET, X)
        released.set()
        assert future.result().rows[0].num_samples == 2 * len(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: em.explain(NET, X, "smoothgrad", seed=3),
        lambda: em.explain(NET, X, lambda model, x, target: nn.functional.dropout(torch.rand(x.shape))),
        lambda: study(negatives=Augmented(NEGATIVES)).cavs["0"].vectors,
        lambda: study(negatives=DataLoader(Augmented(NEGATIVES), 8, num_workers=1)).cavs["0"].vectors,
        lambda: em.fit_cavs(CONCEPTS, NEGATIVES, solver=SGDClassifier()).vectors,
    ],
)
def test_a_seed_gives_the_same_draws_in_any_thread(call):
    assert torch.equal(in_background(call), call())


def test_training_in_a_background_thread_is_bit_identical():
    def noisy(model, inputs, target):
        return inputs + torch.tensor(np.random.rand(*inputs.shape))

    found = in_background(lambda: trained_state([SparsenessCallback(noisy, unpack=first_two)]))
    torch.testing.assert_close(found, trained_state([]), rtol=0, atol=0)


def test_operations_that_take_their_generator_by_position_work_in_the_background():
    def noisy(model, inputs, target):
        return torch.poisson(inputs.abs()) + torch.distributions.Beta(2.0, 2.0).sample(inputs.shape)

    def run():
        return em.evaluate(nn.Sequential(NET, nn.RReLU()), (X, Y), em.Deletion(steps=2), noisy, progress=False).rows

    assert in_background(run) == in_background(run)
