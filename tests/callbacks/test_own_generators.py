"""Training is unchanged though the user's dataset, collate_fn, sampler, hooks or step hold a random generator."""

import os
import random
import weakref
from functools import partial
from itertools import islice

import lightning as L
import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.trainers import NEGATIVES, Model, X, Y, pairs, trainer

PAIRS = TensorDataset(X, Y)
GLOBAL = np.random.default_rng(0)


class Noise:
    def __init__(self):
        self.torch = torch.Generator().manual_seed(0)
        self.others = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def __call__(self, x):
        scale = self.others[0].normal() + self.others[1].normal() + self.others[2].gauss(0, 1)
        return x + 0.1 * scale * torch.rand(x.shape, generator=self.torch)

    def collate(self, samples):
        x, y = default_collate(samples)
        return self(x), y


class Noisy(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


class NoisyStream(IterableDataset):
    def __init__(self, transform):
        self.transform = transform

    def __iter__(self):
        return ((self.transform(x), y) for x, y in PAIRS)


class Shuffling:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(len(X)).tolist())


class RestartingBatches(Shuffling):
    def __iter__(self):
        self.batches = iter(np.array_split(self.rng.permutation(len(X)), 5))
        return self

    def __next__(self):
        return next(self.batches).tolist()


class SharedByTheClass:
    """As MONAI's transforms are."""

    rng = None

    def __call__(self, x):
        return x + self.rng.random()


class Lazy:
    """As Hugging Face's masking collator is."""

    rng = None

    def __init__(self, **attributes):
        vars(self).update(masks=np.zeros((300, 30, 30)).tolist(), **attributes)

    def __call__(self, x):
        self.rng = self.rng or random.Random(0)
        return x + self.rng.random()


def with_global_noise(x):
    return x + sum(GLOBAL.random() for _ in range(2))


def in_a_closure(noise):
    return lambda samples: noise.collate(samples)


LOADERS = {
    "a collate_fn's object": lambda: DataLoader(PAIRS, 4, collate_fn=Noise().collate),
    "a collate_fn's argument": lambda: DataLoader(PAIRS, 4, collate_fn=partial(Noise.collate, Noise())),
    "a collate_fn's closure": lambda: DataLoader(PAIRS, 4, collate_fn=in_a_closure(Noise())),
    "a transform": lambda: DataLoader(Subset(Noisy(Noise()), range(20)), 4),
    "a transform's global": lambda: DataLoader(Noisy(lambda x: with_global_noise(x)), 4),
    "a transform's class": lambda: DataLoader(Noisy(SharedByTheClass()), 4),
    "a stream": lambda: DataLoader(NoisyStream(Noise()), 4),
    "a sampler": lambda: DataLoader(PAIRS, 4, sampler=Shuffling()),
    "a batch sampler that is its own iterator": lambda: DataLoader(PAIRS, batch_sampler=RestartingBatches()),
}


def check_same_training(fit):
    states = []
    for measures in (True, False):
        L.seed_everything(0, verbose=False)
        globals()["GLOBAL"], SharedByTheClass.rng = np.random.default_rng(0), np.random.RandomState(0)
        states.append(fit(measures).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_generator_in_the_train_loader(make):
    def fit(measures):
        model, data = Model(), make()

        def study(_, module):
            em.run_tcav(module, "net.1", {"c": X + 1}, NEGATIVES, data, targets=[1], progress=False)
            em.layer_activations(module, "net.1", data)

        ours = [
            TCAVCallback("net.1", {"c": TensorDataset(X + 1, Y)}, data, targets=[1]),
            L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=study),
        ]
        trainer(ours * measures).fit(model, data, data)
        return model

    check_same_training(fit)


class OpensOnFirstUse:
    """As datasets of HDF5 files do, so that each worker has a handle of its own."""

    def __init__(self):
        self.file, self.processes = None, set()

    def __call__(self, x):
        if self.file is None:
            self.file, self.rng = object(), np.random.default_rng(0)
        if os.getpid() not in self.processes:
            self.processes.add(os.getpid())
            self.other = random.Random(0)
        return x + self.rng.random() + self.other.random()


class OnePerProcess:
    def __init__(self):
        self.by_process = {}

    def __call__(self, x):
        return x + self.by_process.setdefault(os.getpid(), random.Random(0)).random()


@pytest.mark.parametrize("make", [Lazy, partial(Lazy, rng=None), OpensOnFirstUse, OnePerProcess])
def test_a_generator_that_the_examples_would_create(make):
    def fit(measures):
        model, data = Model(), DataLoader(Noisy(make()), 4)
        trainer([TCAVCallback("net.1", {"c": X + 1}, data, targets=[1])] * measures).fit(model, data, pairs())
        return model

    check_same_training(fit)


class NoisyStep(Model):
    def __init__(self):
        super().__init__()
        self.noise = Noise()

    def training_step(self, batch, *_):
        return cross_entropy(self(self.noise(batch[0])), batch[1])

    validation_step = training_step


class NoisyTransfer(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.noise = Noise()

    def train_dataloader(self):
        return pairs()

    val_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return self.noise(batch[0]), batch[1]


@pytest.mark.parametrize("in_step", [True, False], ids=["the step", "a transfer hook"])
def test_a_generator_that_the_examples_pass(in_step):
    def fit(measures):
        model, study = NoisyStep() if in_step else Model(), TCAVCallback("net.1", {"c": PAIRS}, PAIRS, targets=[1])
        trainer([study] * measures).fit(model, *([pairs(), pairs()] if in_step else [NoisyTransfer()]))
        return model

    check_same_training(fit)


def test_a_generator_that_the_users_forward_resets():
    def forward(module, x):
        return module(x + torch.rand((), generator=module.noise.torch.manual_seed(1)))

    def fit(measures):
        model = NoisyStep()
        trainer([SparsenessCallback(forward=forward)] * measures).fit(model, pairs(), pairs())
        return model

    check_same_training(fit)


def test_a_generator_in_a_step_that_is_rehearsed():
    def fit(measures):
        model = NoisyStep()
        model.forward = torch.compile(model.forward, backend="eager")
        trainer([SparsenessCallback()] * measures).fit(model, pairs(), pairs())
        return model

    check_same_training(fit)


def cav_of(examples, **options):
    report = em.run_tcav(Model(), "net.1", {"c": examples}, NEGATIVES, (X, Y), targets=[1], progress=False, **options)
    return report.cavs["net.1"].vectors[0]


class Simulated(Dataset):
    """Each sample depends on its index and the dataset's seed alone."""

    def __init__(self, derive):
        self.derive, self.torch, self.numpy = derive, torch.Generator().manual_seed(3), np.random.default_rng(3)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + np.random.default_rng(self.derive(self, index)).normal(), Y[index]


@pytest.mark.parametrize(
    "derive", [lambda x, index: x.torch.initial_seed() + index, lambda x, index: x.numpy.bit_generator.jumped(index)]
)
def test_a_dataset_that_its_generator_defines_keeps_its_samples(derive):
    samples = torch.stack([Simulated(derive)[index][0] for index in range(len(X))])
    torch.testing.assert_close(cav_of(Simulated(derive)), cav_of(samples))


def test_a_stream_yields_what_it_would_to_its_user():
    layer, drawn = Model().net[:2].eval(), torch.stack([x for x, _ in NoisyStream(Noise())])
    right = normalize((layer(drawn).mean(0) - layer(NEGATIVES).mean(0)).flatten(), dim=0)
    torch.testing.assert_close(cav_of(DataLoader(NoisyStream(Noise()), 4)).flatten(), right, atol=1e-5, rtol=0)


def test_streams_that_share_a_generator_get_different_draws():
    noise = Noise()
    concepts = {name: NoisyStream(noise) for name in "ab"}
    report = em.run_tcav(Model(), "net.1", concepts, NEGATIVES, (X, Y), targets=[1], progress=False)
    assert not torch.allclose(*report.cavs["net.1"].vectors, atol=1e-3)


class Endless(Noise):
    def __iter__(self):
        return self

    def __next__(self):
        return self(X), Y


@pytest.mark.parametrize(
    "make",
    [
        lambda noise: ((noise(X), Y) for _ in range(4)),
        lambda noise: iter(DataLoader([list(PAIRS)] * 4, None, collate_fn=noise.collate)),
        lambda noise: islice(noise, 4),
        lambda noise: noise,
    ],
)
def test_a_running_iterator_goes_on_from_call_to_call(make):
    batches = make(Endless())
    first, second = (em.evaluate(Model(), batches, em.Sparseness(), max_batches=1, progress=False) for _ in range(2))
    assert first.rows[0].mean != second.rows[0].mean


def test_the_draws_of_a_thread_that_loads_ahead_are_not_undone():
    class Holding(Model):
        def __init__(self):
            super().__init__()
            self.data = Noisy(Noise())

    model, drawn = Holding(), []
    model.net.register_forward_hook(lambda *_: drawn.append(model.data.transform.others[2].random()))  # as the thread
    trainer([SparsenessCallback()]).validate(model, pairs(), verbose=False)
    assert len(set(drawn)) == len(drawn) > 6


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


class WithoutAttributes:
    @property
    def __dict__(self):
        raise RuntimeError("Nothing is wrapped yet.")


ODD_OBJECTS = {
    "entries named like a dict's methods": lambda: AttributeDict(copy=1, values=2, items=3),
    "a method named __dict__": type("Settings", (), {"__dict__": lambda self: {}}),
    "a proxy": WithoutAttributes,
    "a dead proxy": lambda: weakref.proxy(Noise()),
}


@pytest.mark.parametrize("kind", [Noisy, NoisyStream])
@pytest.mark.parametrize("make", ODD_OBJECTS.values(), ids=ODD_OBJECTS)
def test_the_search_passes_over_odd_objects(make, kind):
    def fit(measures):
        model, examples = Model(), kind(Noise())
        vars(model)["held"] = examples.held = make()
        ours = [SparsenessCallback(), TCAVCallback("net.1", {"c": examples}, NEGATIVES, targets=[1])]
        validation = DataLoader(PAIRS, 8, collate_fn=partial(lambda x, _: default_collate(x), _=make()))
        trainer(ours * measures).fit(model, DataLoader(examples, 4), validation)
        if measures:
            assert ours[0].metrics["sparseness"].num_scored == len(X)
            assert ours[1].report.rows[0].num_samples == (Y == 1).sum()
        return model

    check_same_training(fit)
