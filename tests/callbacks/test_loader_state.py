"""Training is unchanged though the train loader is the negatives, and its sampler, stream or collate_fn keeps state."""

import io
import random
from functools import cache, partial
from operator import itemgetter

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from torch.utils.data.datapipes.iter import IterableWrapper

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from tests.support.trainers import Model, X, Y, trainer

PAIRS = TensorDataset(X, Y)
CALLS, COUNTS = 0, {"calls": 0}


class Buckets:
    def __init__(self):
        self.buckets = [list(range(start, start + 4)) for start in range(0, 20, 4)]

    def __len__(self):
        return len(self.buckets)

    def __iter__(self):
        random.shuffle(self.buckets)
        for bucket in self.buckets:
            random.shuffle(bucket)
            yield bucket[:3]


class Permuting:
    def __init__(self, indices):
        self.indices, self.rng = indices, np.random.default_rng(0)
        self.same_indices = indices

    def __iter__(self):
        self.indices[:] = self.indices[self.rng.permutation(len(X))]
        return iter(self.same_indices.tolist())


class Balanced:
    def __init__(self):
        self.members = {label: np.flatnonzero(label == Y.numpy()) for label in (0, 1)}
        self.used = dict.fromkeys(self.members, 0)

    def __iter__(self):
        for _ in range(4):
            for label, members in self.members.items():
                self.used[label] += 2
                if self.used[label] + 2 > len(members):
                    np.random.shuffle(members)
                    self.used[label] = 0
            yield [int(x) for label, start in self.used.items() for x in self.members[label][start : start + 2]]


class ShufflingStream(IterableDataset):
    def __init__(self):
        self.samples = list(PAIRS)

    def __iter__(self):
        random.shuffle(self.samples)
        return iter(self.samples)


class EpochShuffle:
    """As WebDataset's `detshuffle` is."""

    def __init__(self):
        self.epoch = 0

    def run(self, samples):
        self.epoch += 1
        return random.Random(self.epoch).sample(samples, len(samples))


class Pipeline(IterableDataset):
    def __init__(self):
        self.stages = [EpochShuffle()]

    def __iter__(self):
        return iter(self.stages[0].run(list(PAIRS)))


class Refilling(IterableDataset):
    """Its stored method writes to the original's buffer from a copy too, as a thread would."""

    def __init__(self):
        self.buffer, self.refill = [], self.read

    def read(self):
        self.buffer.extend(PAIRS)

    def __iter__(self):
        self.refill()
        while self.buffer:
            yield self.buffer.pop()


def forked():
    inputs, labels = IterableWrapper(list(PAIRS)).fork(2)
    return inputs.map(itemgetter(0)).zip(labels.map(itemgetter(1)))


def scaled(samples, calls):
    x, y = default_collate(samples)
    return x * (1 + calls % 7 / 10), y


class Counting:
    def __init__(self):
        self.calls = 0

    def collate(self, samples):
        self.calls += 1
        return scaled(samples, self.calls)

    __call__ = collate


class Delegating:
    def __init__(self):
        self.collator = Counting()

    def collate(self, samples):
        return self.collator(samples)


class Video(Counting, Dataset):
    """It seeks only if it must, and has the collate_fn as a method."""

    def __init__(self):
        super().__init__()
        self.file, self.position = io.BytesIO(bytes(range(len(X)))), 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index != self.position:
            self.file.seek(index)
        self.position = index + 1
        return PAIRS[self.file.read(1)[0]]


def behind_a_lambda():
    counting = Counting()
    return lambda samples: counting.collate(samples)


def with_a_nonlocal():
    calls = 0

    def collate(samples):
        nonlocal calls
        calls += 1
        return scaled(samples, calls)

    return collate


def with_a_global(samples):
    global CALLS
    CALLS += 1
    return scaled(samples, CALLS)


def with_a_dict(samples, counts=None):
    counts = counts or COUNTS
    counts["calls"] += 1
    return scaled(samples, counts["calls"])


def in_place(samples):
    for sample in samples:
        sample[0] = sample[0] * 0.9
    return default_collate(samples)


LOADERS = {
    "buckets": lambda: DataLoader(PAIRS, batch_sampler=Buckets()),
    "an array of indices": lambda: DataLoader(PAIRS, 4, sampler=Permuting(np.arange(len(X)))),
    "a tensor of indices": lambda: DataLoader(PAIRS, 4, sampler=Permuting(torch.arange(len(X)))),
    "a cursor for each class": lambda: DataLoader(PAIRS, batch_sampler=Balanced()),
    "a stream's list": lambda: DataLoader(ShufflingStream(), 4),
    "a stream in a stream": lambda: DataLoader(ChainDataset([ShufflingStream()]), 4),
    "a stage of a stream": lambda: DataLoader(Pipeline(), 4),
    "a stream's buffer": lambda: DataLoader(Refilling(), 4),
    "a forked DataPipe": lambda: DataLoader(forked(), 4),
    "samples that change in place": lambda: DataLoader(list(map(list, PAIRS)), 4, collate_fn=in_place),
}
COLLATE_FNS = {
    "an object": Counting,
    "a lambda": behind_a_lambda,
    "a method that delegates": lambda: Delegating().collate,
    "a nonlocal": with_a_nonlocal,
    "a global": lambda: with_a_global,
    "a global dict": lambda: with_a_dict,
    "an argument": lambda: partial(with_a_dict, counts={"calls": 0}),
}


def check_same_training(make):
    """`make` returns the train loader, the validation loader and the negatives."""
    states = []
    for measures in (True, False):
        L.seed_everything(0, verbose=False)
        globals().update(CALLS=0, COUNTS={"calls": 0})
        model, (train, validation, negatives) = Model(), make()
        tcav = TCAVCallback("net.1", {"c": TensorDataset(X + 1, Y)}, negatives, targets=[1], strict=True)
        trainer([tcav] * measures).fit(model, train, validation)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_train_loader_with_state(make):
    check_same_training(lambda: (train := make(), DataLoader(PAIRS, 8), train))


@pytest.mark.parametrize("make", COLLATE_FNS.values(), ids=COLLATE_FNS)
def test_a_collate_fn_of_the_train_loader_alone(make):
    check_same_training(lambda: (train := DataLoader(PAIRS, 4, collate_fn=make()), DataLoader(PAIRS, 8), train))


@pytest.mark.parametrize("make", COLLATE_FNS.values(), ids=COLLATE_FNS)
def test_a_collate_fn_that_training_and_validation_share(make):
    def loaders():
        collate_fn = make()
        return DataLoader(PAIRS, 4, collate_fn=collate_fn), DataLoader(PAIRS, 8, collate_fn=collate_fn), PAIRS

    check_same_training(loaders)


@pytest.mark.parametrize(
    "call",
    [
        lambda data: em.evaluate(Model(), data, em.Sparseness(), progress=False),
        lambda data: em.layer_activations(Model(), "net.1", data),
    ],
)
def test_the_functions_leave_a_samplers_order(call):
    used, unused = (Permuting(np.arange(len(X))) for _ in range(2))
    call(DataLoader(PAIRS, 4, sampler=used))
    assert list(used) == list(unused)


def test_a_dataset_stays_in_step_with_its_open_file():
    concept = DataLoader(video := Video(), 8, collate_fn=video.collate)
    em.run_tcav(Model(), "net.1", {"c": concept}, X + 1, (X, Y), targets=[1], progress=False)
    assert video.calls == 0
    assert torch.equal(video[0][0], X[0])


def test_what_a_collate_fn_loads_once_stays_loaded():
    table, seen, ids, count = None, set(), {}, 0

    @cache
    def load():
        nonlocal table
        table = torch.ones(1)

    def collate(samples):
        nonlocal count
        load()
        for key in {int(y) for _, y in samples} - seen:
            seen.add(key)
            ids[key], count = count, count + 1
        return default_collate(samples)[0] * table

    for _ in range(2):
        concept = DataLoader(TensorDataset(X + 1, Y), 8, collate_fn=collate)
        em.run_tcav(Model(), "net.1", {"c": concept}, X, (X, Y), targets=[1], progress=False)
    assert (count, sorted(ids.values()), seen) == (3, [0, 1, 2], {0, 1, 2})
