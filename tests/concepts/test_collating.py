"""Concept examples beside a collate_fn of the user's own."""

from collections import UserDict
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.data import ChainDataset, DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from tqdm import tqdm

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.steps import CONCEPT, NEGATIVES, X, Y, mlp, module_of
from tests.support.trainers import close, validate


class Listed(Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


def labelled(x):
    return list(zip(x, Y, strict=True))


def study(net, concept, negatives, data, **options):
    return em.run_tcav(net, "1", {"c": concept}, negatives, data, targets=[1], progress=False, **options)


def check_cav(report, net, concept=CONCEPT, negatives=NEGATIVES):
    (cavs,) = report.cavs.values()
    right = normalize(net[:2](concept).mean(0) - net[:2](negatives).mean(0), dim=0)
    torch.testing.assert_close(cavs.vectors[0], right, atol=1e-5, rtol=0)


def skipping(samples):
    readable = [x for x in samples if x is not None]
    return default_collate(readable) if readable else None


def with_gaps(x):
    samples = labelled(x)
    return [None, *samples[:7], None, None, *samples[7:], None]


WITH_GAPS = {
    "a dataset": lambda x: Listed(with_gaps(x)),
    "a stream": lambda x: Streamed(with_gaps(x)),
    "a loader": lambda x: DataLoader(with_gaps(x), 2, collate_fn=skipping),
}


@pytest.mark.parametrize("form", WITH_GAPS.values(), ids=WITH_GAPS)
def test_a_batch_of_none_is_skipped(form):
    module = module_of(lambda m, b: b and torch.nn.functional.cross_entropy(m.net(b[0]), b[1]))
    data = DataLoader(with_gaps(X), 1, collate_fn=skipping)
    validate([tcav := TCAVCallback("net.1", {"c": form(CONCEPT)}, form(NEGATIVES), targets=[1])], module, data)
    wanted = study(module.net, CONCEPT, NEGATIVES, (X, Y)).rows[0]
    for report in (tcav.report, study(module.net, form(CONCEPT), form(NEGATIVES), data)):
        check_cav(report, module.net)
        assert [report.rows[0].effect, report.rows[0].num_samples] == close([wanted.effect, 7], 1e-4)


def test_evaluate_skips_a_batch_of_none():
    net, data = mlp(), DataLoader(with_gaps(X), 2, collate_fn=skipping)
    found, wanted = (em.evaluate(net, x, [em.Sparseness()], ["saliency"], progress=False) for x in (data, (X, Y)))
    assert [found.rows[0].mean, found.rows[0].num_samples] == close([wanted.rows[0].mean, 21])


def test_describe_reads_the_first_batch_with_samples():
    net, data = mlp(), DataLoader([None] * 8 + labelled(X), 8, collate_fn=skipping)
    assert str(em.describe(net, data)) == str(em.describe(net, (X[:8], Y[:8])))


@pytest.mark.parametrize("collate_fn", [skipping, lambda samples: default_collate(list(filter(None, samples)))])
def test_groups_and_tables_keep_their_rows_though_samples_are_dropped(collate_fn):
    net, samples, data = (
        mlp(),
        [*labelled(X)[:3], None, *labelled(X)[3:]],
        DataLoader(labelled(X), 8, collate_fn=collate_fn),
    )
    groups, has_it = np.arange(21) // 3, (X[:, 0] > 0).numpy()
    found = study(net, em.Concept(Listed(samples), groups=np.insert(groups, 3, 0)), NEGATIVES, data).rows[0]
    wanted = study(net, em.Concept(X, groups=groups), NEGATIVES, data).rows[0]
    assert [found.p_value, found.effect_low] == close([wanted.p_value, wanted.effect_low], 1e-4)
    table = em.concepts_from_labels(Listed(samples), np.insert(has_it, 3, True))
    check_cav(em.run_tcav(net, "1", table, None, data, targets=[1], progress=False), net, X[has_it], X[~has_it])


def scaled(x):
    return (x - 0.3) / 1.5


def scaling(samples):
    x, y = default_collate(samples)
    return scaled(x), y


def flipping(samples):
    x, y = default_collate(samples)
    return x.flip(1), y


def parsing(lines):
    rows = torch.tensor([list(map(float, line.split())) for line in lines])
    return scaled(rows), torch.ones(len(rows), dtype=torch.long)


def as_lines(x):
    return [" ".join(map(repr, row)) for row in x.tolist()]


def as_columns(x):
    return list(scaled(x)[..., None])


def flattening(rows):
    return torch.stack([row[:10, 0] for row in rows]), torch.ones(len(rows), dtype=torch.long)


UNLABELLED = {
    "tensors": (as_columns, flattening),
    "ragged sequences": (lambda x: [torch.cat([a, a[:n]]) for n, a in enumerate(as_columns(x))], flattening),
    "tuples of one": (lambda x: list(zip(as_columns(x))), lambda samples: flattening([x for (x,) in samples])),
    "lines of text": (as_lines, parsing),
    "texts with a label's name": (lambda x: [(a, "pos") for a in as_lines(x)], lambda s: parsing([a for a, _ in s])),
}


@pytest.mark.parametrize("container", [list, Listed, Streamed])
@pytest.mark.parametrize(("samples", "collate_fn"), UNLABELLED.values(), ids=UNLABELLED)
def test_examples_like_the_evaluated_samples_are_collated_whatever_they_look_like(samples, collate_fn, container):
    net, data = mlp(), DataLoader(samples(X), 8, collate_fn=collate_fn)
    report = study(net, container(samples(CONCEPT)), container(samples(NEGATIVES)), data)
    check_cav(report, net, scaled(CONCEPT), scaled(NEGATIVES))


def in_float64(x):
    return [(row.double().numpy(), 1) for row in x]


BARE = [TensorDataset, list, Streamed]
SCALING = {
    "tensors": (lambda: DataLoader(labelled(X), 8, collate_fn=scaling)),
    "arrays": (lambda: DataLoader(in_float64(X), 8, collate_fn=lambda s: scaling([(a.astype("f"), b) for a, b in s]))),
    "a blank first sample": (
        lambda: DataLoader(labelled(X * Y[:, None]), 8, collate_fn=lambda s: (default_collate(s)[0] * 2, Y[: len(s)]))
    ),
    "another order": (lambda: DataLoader(labelled(X), 8, collate_fn=flipping)),
    "bare samples": (lambda: DataLoader(list(X), 8, collate_fn=lambda s: scaling([(x, 1) for x in s]))),
    "a stream": (lambda: DataLoader(Streamed(labelled(X)), 8, collate_fn=scaling)),
    "no batch_size": (lambda: DataLoader(labelled(X), None, collate_fn=lambda sample: scaling([sample]))),
    "ready batches": (lambda: DataLoader([(X, Y)], None, collate_fn=lambda batch: (scaled(batch[0]), batch[1]))),
}


@pytest.mark.parametrize("form", BARE)
@pytest.mark.parametrize("data", SCALING.values(), ids=SCALING)
def test_bare_examples_are_refused_beside_a_collate_fn_that_changes_values(data, form):
    net, negatives = mlp(), scaled(NEGATIVES)
    with pytest.raises(ValueError, match=r"Concept 'c' may or may not need.*in a DataLoader"):
        study(net, form(CONCEPT), negatives, data())
    check_cav(study(net, DataLoader(form(scaled(CONCEPT)), 8), negatives, data()), net, scaled(CONCEPT), negatives)


@pytest.mark.parametrize("form", BARE)
@pytest.mark.parametrize(
    "data",
    [
        DataLoader(in_float64(X), 8, collate_fn=lambda s: (default_collate(s)[0].float(), default_collate(s)[1])),
        DataLoader([(x, 1) for x in as_lines(X)], 8, collate_fn=lambda s: parsing([a for a, _ in s])),
        DataLoader([(X, Y)], None, collate_fn=tuple),
        DataLoader(Streamed(labelled(X)), 8, collate_fn=skipping),
        DataLoader(with_gaps(X), 8, collate_fn=skipping),
    ],
    ids=[
        "it only stacks and casts",
        "it makes the tensors",
        "it passes batches on",
        "a stream",
        "a first sample of None",
    ],
)
def test_bare_examples_are_finished_beside_any_other(data, form):
    check_cav(study(net := mlp(), form(CONCEPT), form(NEGATIVES), data), net)


def test_a_dataset_is_refused_beside_a_collate_fn_that_changes_ready_batches():
    with pytest.raises(ValueError, match="may or may not need"):
        study(mlp(), labelled(CONCEPT), labelled(NEGATIVES), SCALING["no batch_size"]())


@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
def test_a_collate_fn_that_works_in_place_leaves_the_examples_as_they_were(convert):
    def shifting(samples):
        for x, _ in samples:
            x -= 1
        return default_collate(samples)

    net, sets = mlp(), [[(convert(row), 0) for row in x] * 2 for x in (CONCEPT, NEGATIVES)]
    for _ in range(2):
        data = DataLoader(labelled(X.clone()), 8, collate_fn=shifting)
        check_cav(study(net, *sets, data), net, CONCEPT - 1, NEGATIVES - 1)


@dataclass
class Features:
    values: list


class Plain:
    def __init__(self, values):
        self.values = values


WITH_A_LIST = {
    "a tuple": (lambda x: (x, 0), lambda sample: sample[0]),
    "a dict": (lambda x: {"x": x, "label": 0}, lambda sample: sample["x"]),
    "a dict in a tuple": (lambda x: ({"x": x}, 0), lambda sample: sample[0].pop("x")),
    "a mapping": (lambda x: UserDict(x=x), lambda sample: sample["x"]),
    "a dataclass": (Features, lambda sample: sample.values),
    "an object in a tuple": (lambda x: (Plain(x), 0), lambda sample: sample[0].values),
}


@pytest.mark.parametrize(
    ("form", "in_a_loader"), [*((x, False) for x in WITH_A_LIST), *((x, True) for x in list(WITH_A_LIST)[:3])]
)
def test_a_collate_fn_may_extend_a_samples_list(form, in_a_loader):
    make, take = WITH_A_LIST[form]

    def appending(samples):
        rows = list(map(take, samples))
        for row in rows:
            row.append(1.0)
        return torch.tensor(rows), torch.ones(len(rows), dtype=torch.long)

    net, (*sets, data) = mlp(), (Listed(map(make, x[:, :9].tolist())) for x in (CONCEPT, NEGATIVES, X))
    sets = [DataLoader(x, 8, collate_fn=appending) if in_a_loader else x for x in sets]
    finished = [torch.cat([x[:, :9], torch.ones(len(x), 1)], 1) for x in (CONCEPT, NEGATIVES)]
    for _ in range(2):
        check_cav(study(net, *sets, DataLoader(deepcopy(data), 8, collate_fn=appending)), net, *finished)


def test_a_loader_of_examples_gets_the_users_own_objects():
    samples = list(map(Plain, CONCEPT.tolist()))
    rows = dict(zip(samples, CONCEPT, strict=True))
    concept = DataLoader(samples, 8, collate_fn=lambda batch: torch.stack([rows[x] for x in batch]))
    check_cav(study(net := mlp(), concept, NEGATIVES, (X, Y)), net)


def test_a_dataset_may_fetch_a_whole_batch():
    class Fetching(TensorDataset):
        def __getitems__(self, indices):
            return dict(zip(("inputs", "labels"), self[indices], strict=True))

    net, (concept, negatives, data) = mlp(), (Fetching(x, Y) for x in (CONCEPT, NEGATIVES, X))
    loader = DataLoader(data, 8, collate_fn=lambda batch: (scaled(batch["inputs"]), batch["labels"]))
    check_cav(study(net, concept, negatives, loader), net, scaled(CONCEPT), scaled(NEGATIVES))


def test_a_chain_of_streams_needs_no_length():
    halves = [Streamed(labelled(CONCEPT)[:9]), Streamed(labelled(CONCEPT)[9:])]
    data = DataLoader(ChainDataset([Streamed(labelled(X))]), 8)
    check_cav(study(net := mlp(), ChainDataset(halves), NEGATIVES, data), net)


def test_a_dataset_of_ready_batches_gets_a_remedy():
    ready = list(zip(CONCEPT.split(8), Y.split(8), strict=True))
    with pytest.raises(ValueError, match=r"Concept 'c' has samples that differ in shape.*batch_size=None"):
        study(mlp(), ready, NEGATIVES, (X, Y))
    check_cav(study(net := mlp(), DataLoader(ready, None), NEGATIVES, (X, Y)), net)


class Wrapper:
    def __init__(self, loader, **attributes):
        vars(self).update(attributes, loader=loader)

    def __iter__(self):
        return iter(self.loader)


def test_a_wrapper_that_names_its_collate_fn_is_taken_at_its_word():
    net, other = mlp(), DataLoader(labelled(X), 8, collate_fn=skipping)
    data = Wrapper(DataLoader(labelled(X), 8, collate_fn=scaling), train=other, collate_fn=scaling)
    check_cav(study(net, labelled(CONCEPT), labelled(NEGATIVES), data), net, scaled(CONCEPT), scaled(NEGATIVES))


@pytest.mark.parametrize("wrap", [partial(tqdm, disable=True), iter, lambda x: islice(x, 2)])
def test_a_progress_bar_or_a_slice_does_not_hide_the_collate_fn(wrap):
    net, data = mlp(), wrap(DataLoader(labelled(X), 8, collate_fn=scaling))
    check_cav(study(net, labelled(CONCEPT), labelled(NEGATIVES), data), net, scaled(CONCEPT), scaled(NEGATIVES))


class Pipeline:
    """As WebDataset's loader is."""

    def __init__(self, *stages):
        self.stages = list(stages)

    def __iter__(self):
        return iter(self.stages[0])


def tracked(batches):
    yield from batches


ITERATORS = [
    tracked,
    lambda x: islice(tracked(x), 2),
    lambda x: (batch for batch in x),
    lambda x: map(tuple, tracked(x)),
]
WRAPPERS = [Wrapper, partial(Wrapper, train=DataLoader(labelled(X))), lambda x: Wrapper(Wrapper(x)), Pipeline]


@pytest.mark.parametrize("wrap", [*WRAPPERS, *ITERATORS])
def test_any_other_wrapper_leaves_open_how_to_collate(wrap):
    net, data = mlp(), DataLoader(labelled(X), 8, collate_fn=scaling)
    with pytest.raises(ValueError, match=r"Concept 'c' cannot be collated.*wrapper.*in a DataLoader"):
        study(net, labelled(CONCEPT), labelled(NEGATIVES), wrap(data))
    sets = (DataLoader(labelled(x), 8, collate_fn=scaling) for x in (CONCEPT, NEGATIVES))
    check_cav(study(net, *sets, wrap(data)), net, scaled(CONCEPT), scaled(NEGATIVES))


@pytest.mark.parametrize("wrap", ITERATORS)
def test_an_iterator_over_a_plain_loader_leaves_nothing_open(wrap):
    check_cav(study(net := mlp(), labelled(CONCEPT), labelled(NEGATIVES), wrap(DataLoader(labelled(X), 8))), net)


class Record:
    def __new__(cls, x, y):
        return super().__new__(cls)

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return iter((self.x, self.y))


class Pair(tuple):
    def __new__(cls, x, y=0):
        return super().__new__(cls, (x, y))


class Frozen(dict):
    def __init__(self, x, y):
        super().__init__(x=x, y=y)

    def __setitem__(self, *_):
        raise TypeError("It is frozen.")

    def __iter__(self):
        return iter(self.values())


@pytest.mark.parametrize("kind", [Record, Pair, Frozen])
def test_samples_may_be_of_any_class(kind):
    net, (concept, negatives, data) = mlp(), (Listed(kind(*a) for a in labelled(x)) for x in (CONCEPT, NEGATIVES, X))
    loader = DataLoader(data, 8, collate_fn=lambda samples: scaling(list(map(tuple, samples))))
    check_cav(study(net, concept, negatives, loader), net, scaled(CONCEPT), scaled(NEGATIVES))


def test_an_array_that_the_samples_share_is_copied_once_for_a_batch():
    def collate(samples):
        assert len({id(table) for *_, table in samples}) == 1
        return default_collate([sample[:2] for sample in samples])

    net, table = mlp(), torch.ones(2**21)
    concept, negatives, data = (Listed((*a, table) for a in labelled(x)) for x in (CONCEPT, NEGATIVES, X))
    check_cav(study(net, concept, negatives, DataLoader(data, 8, collate_fn=collate)), net)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.__call__, partial, lambda x: partial(type(x).__call__, x)])
def test_a_collator_does_not_remember_the_examples(form):
    class Counting:
        def __init__(self):
            self.calls, self.sizes = 0, []

        def __call__(self, samples):
            self.calls += 1
            self.sizes.append(len(samples))
            return default_collate(samples)

    collator = Counting()
    study(mlp(), labelled(CONCEPT), TensorDataset(NEGATIVES), DataLoader(labelled(X), 8, collate_fn=form(collator)))
    assert (collator.calls, collator.sizes) == (3, [8, 8, 5])


def test_max_samples_keeps_the_other_rows_of_a_batch_that_drops_one():
    samples = [x for sample in labelled(X) for x in (sample, sample, sample, None)]
    data = DataLoader(samples, 8, collate_fn=skipping)
    result = em.evaluate(net := mlp(), data, em.Sparseness(), max_samples=60, progress=False)
    validate([ours := SparsenessCallback(max_samples=60)], module_of(lambda m, b: m.net(b[0]), net=net), data)
    assert 60 - 21 <= result.rows[0].num_samples <= 60  # at most all 21 of the None are among the 60
    assert 60 - 21 <= ours.metrics["sparseness"].num_scored <= 60
