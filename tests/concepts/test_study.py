import copy
import json
import math
import random
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from explainmetrics import fit_cavs, layer_activations, run_tcav
from explainmetrics.concepts.fitting.sampling import Sampling, plan_fits
from tests.support import reference
from tests.support.studies import CONCEPTS, NEGATIVES, NET, X, Y, assert_same, study


@pytest.mark.parametrize("solver", ["pattern", "logistic"])
@pytest.mark.parametrize("depth", [0, 2], ids=["wide", "narrow"])
def test_every_figure_against_a_plain_implementation(solver, depth):
    row = study(layer=str(depth), solver=solver, num_runs=5).rows[2]
    assert (row.target, row.concept, row.num_samples) == (2, "up", 16)
    below, above = NET[: depth + 1], NET[depth + 1 :]
    examples, positive = below(torch.cat([CONCEPTS["up"], NEGATIVES])).detach().double().numpy(), np.arange(40) < 15
    gradients, cavs = reference.gradients(above, below(X[Y == 2]).detach(), 2).numpy(), []
    for counts in plan_fits(Sampling.independent(positive), 0, 5, 0).weights[-5:].astype(int):
        assert (counts[:15].sum(), counts[15:].sum(), counts.max() > 1) == (15, 25, True)
        x, y = examples.repeat(counts, axis=0), positive.repeat(counts)
        logistic = LogisticRegression(solver="newton-cholesky", tol=1e-12)
        w = x[y].mean(0) - x[~y].mean(0) if solver == "pattern" else logistic.fit(x, y).coef_[0]
        cavs.append(w / np.linalg.norm(w))
    along = gradients @ np.transpose(cavs)
    scores = (along > 0).mean(0)
    assert (row.score, row.score_std, row.magnitude) == pytest.approx((scores.mean(), scores.std(), along.mean()), 1e-4)
    projected = examples @ (gradients / np.linalg.norm(gradients, axis=1, keepdims=True)).mean(0)
    a, b = projected[:15], projected[15:]
    assert row.effect == pytest.approx(stats.ttest_ind(a, b).statistic * (1 / 15 + 1 / 25) ** 0.5, rel=1e-4)
    assert row.p_value == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue, abs=0.02)


@pytest.mark.parametrize("solver", ["pattern", "logistic", LogisticRegression()])
def test_the_reports_cavs_are_those_of_fit_cavs_and_the_test_ignores_the_solver(solver):
    report = study(solver=solver, num_runs=2)
    activations = {name: layer_activations(NET, "0", x) for name, x in CONCEPTS.items()}
    cavs = fit_cavs(activations, layer_activations(NET, "0", NEGATIVES), solver=solver)
    torch.testing.assert_close(report.cavs["0"].vectors, cavs.vectors)
    assert [row.accuracy for row in report.rows[:2]] == pytest.approx(cavs.accuracy.tolist())
    assert [row.p_value for row in report.rows] == [row.p_value for row in study().rows]


def test_fixed_cavs(tmp_path):
    cavs = study().cavs["0"]
    cavs.save(tmp_path / "cavs.pt")
    expected = reference.tcav(NET[1:], NET[0](X[Y == 0]).detach(), cavs.vectors, 0).tolist()
    for given in (cavs, cavs.vectors * 5, tmp_path / "cavs.pt", {"0": cavs}):
        rows = study(concepts=None, negatives=None, cavs=given).rows[:2]
        assert [row.score for row in rows] == expected
        assert all(math.isnan(row.p_value) and not row.significant for row in rows)


def test_other_concepts_change_nothing_and_other_layers_no_score():
    def figures(report):
        return {(r.layer, r.target, r.concept): (r.score, r.score_std, r.p_value) for r in report.rows}

    more = {"new": torch.randn(15, 6), **dict(reversed(CONCEPTS.items()))}
    assert figures(study()).items() < figures(study(concepts=more)).items()
    # Two layers are enough for small p-values to get further draws.
    layered = figures(study(layer=["2", "0"]))
    assert layered.items() < figures(study(layer=["2", "0"], concepts=more)).items()
    assert all(layered[key][:2] == values[:2] for key, values in figures(study()).items())
    assert figures(study(concepts=more, negatives=None)) == figures(
        study(concepts=dict(sorted(more.items())), negatives=None)
    )
    assert figures(study()) != figures(study(seed=1))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.double().numpy(),
        lambda x: {"input": x, "labels": torch.zeros(len(x))},
        list,
        TensorDataset,
        Stream,
        lambda x: TensorDataset(x, torch.zeros(len(x))),
        lambda x: DataLoader(TensorDataset(x), batch_size=7, shuffle=True, drop_last=True),
        lambda x: DataLoader(torch.cat([x, x + 9]), batch_size=4, sampler=SubsetRandomSampler(range(len(x)))),
        lambda x: DataLoader(torch.cat([x, x + 9]), 4, sampler=WeightedRandomSampler([1] * len(x) + [0] * len(x), 9)),
        lambda x: DataLoader(x.split(4), batch_size=None),
    ],
)
def test_examples_in_any_container(wrap):
    assert_same(study(concepts={name: wrap(x) for name, x in CONCEPTS.items()}, negatives=wrap(NEGATIVES)), study())


@pytest.mark.parametrize(
    "data",
    [
        (X.numpy(), Y.tolist()),
        [X, torch.eye(3)[Y]],
        {"input": X, "label": Y},
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=1, shuffle=True),
        [(X[:9], Y[:9]), (X[9:], Y[9:])],
    ],
)
def test_data_in_any_container(data):
    assert_same(study(data=data), study())


def test_a_batch_in_a_container_that_cannot_be_rebuilt():
    class Record(Mapping):
        def __init__(self, x, y):
            self.entries = {"x": x, "y": y}

        def __getitem__(self, key):
            return self.entries[key]

        def __iter__(self):
            return iter(self.entries)

        def __len__(self):
            return 2

    assert_same(study(data=[Record(X, Y)], unpack=lambda batch: (batch["x"], batch["y"])), study())


def test_without_labels_every_sample_counts_for_every_target():
    rows = study(data=X).rows
    for target, found in ((0, rows[:2]), (2, rows[2:])):
        single = study(data=(X, torch.randn(50)), targets=None, forward=lambda net, x, t=target: net(x)[:, t]).rows
        assert [(r.score, r.p_value, r.num_samples) for r in found] == [(r.score, r.p_value, 50) for r in single]


def test_each_example_and_sample_goes_through_once_and_no_further_than_needed():
    net, rows = copy.deepcopy(NET), {"first": 0, "recorded": 0, "last": 0, "back": 0}

    def count(key, x):
        rows[key] += len(x)

    def at_the_end(_, args, output):
        count("last", output)
        output.register_hook(lambda gradient: count("back", gradient))

    def at_the_start(_, args, output):
        count("first", output)
        count("recorded", output if output.requires_grad else [])

    net[0].register_forward_hook(at_the_start)
    net[4].register_forward_hook(at_the_end)
    study(net, ["1", "3"], test="ttest")
    probed = 2  # rows, which go forward five times, since batches are joined, and backward twice
    assert rows == {
        "first": 60 + 33 + 5 * probed,
        "recorded": 5 * probed,
        "last": 33 + 5 * probed,
        "back": 33 + 2 * probed,
    }


def test_nothing_is_left_changed(tmp_path, monkeypatch):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            np.random.rand(700), random.random()
            return super().__getitem__(index)

    monkeypatch.chdir(tmp_path)
    net, negatives, before = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), *NET), NEGATIVES.clone(), states()
    study(net, "1", {"a": Noisy(X)}, negatives, DataLoader(Noisy(X, Y), batch_size=8, shuffle=True))
    assert states() == before
    assert (net.training, net[0].num_batches_tracked, dict(net[1]._forward_hooks)) == (True, 0, {})
    assert all(p.grad is None and p.requires_grad for p in net.parameters())
    assert torch.equal(negatives, NEGATIVES)
    assert not list(tmp_path.iterdir())


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 7), nn.Linear(7, 1)

    def forward(self, input_ids, attention_mask, shift=0):
        return self.head(((self.embed(input_ids) + shift).tanh() * attention_mask[..., None]).sum(1))


def texts(count, low=0, padding=(0, 0)):
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(low, 30, (count, 7), generator=generator)
    mask = torch.arange(7) < torch.randint(2, 8, (count, 1), generator=generator)
    return {"input_ids": nn.functional.pad(ids, padding), "attention_mask": nn.functional.pad(mask.long(), padding)}


@pytest.mark.parametrize("pool", ["mean", "first"])
def test_pooled_tokens_give_a_true_derivative_and_ignore_padding(pool):
    model, options = Text().double(), {"layer": "embed", "targets": None, "pool": pool}
    report = study(model, concepts={"a": texts(9, 20)}, negatives=texts(11), data=texts(13), **options)
    padded = {"concepts": {"a": texts(9, 20, (0, 3))}, "negatives": texts(11, 0, (2, 0)), "data": texts(13, 0, (1, 1))}
    assert_same(study(model, **padded, **options), report)
    cavs = report.cavs["embed"]
    step = 1e-6 * cavs.vectors * (1 if pool == "mean" else torch.eye(7)[0, :, None])
    slope = (model(**texts(13), shift=step) - model(**texts(13), shift=-step)).mean() / 2e-6
    (row,) = study(model, concepts=None, negatives=None, cavs=cavs, data=texts(13), **options).rows
    assert row.magnitude == pytest.approx(slope.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("first", "shape", "positions"),
    [(nn.Conv2d(2, 5, 1), (2, 4, 6), (2, 3)), (nn.Conv1d(2, 5, 1), (2, 24), (2,)), (nn.Linear(2, 5), (24, 2), (1,))],
)
def test_pooling_finds_the_channels(first, shape, positions):
    model, (a, b) = nn.Sequential(first, nn.Flatten(), nn.Linear(120, 3)), torch.randn(2, 9, *shape)
    found = study(model, "0", {"a": a}, b, a, pool="mean").cavs["0"]
    expected = fit_cavs({"a": first(a).mean(positions)}, first(b).mean(positions))
    torch.testing.assert_close(found.vectors, expected.vectors)


@pytest.mark.parametrize(
    ("changes", "cause", "scored"),
    [
        ({"concepts": {**CONCEPTS, "wide": NEGATIVES.flip(0)}}, "'wide' has no score.*identical", [1, 0, 1, 0]),
        ({"concepts": {**CONCEPTS, "wide": NEGATIVES.log()}}, "'wide' has no score.*NaN", [1, 0, 1, 0]),
        ({"data": (X, Y.clamp(max=1))}, "Target 2 has no score: no sample", [1, 1, 0, 0]),
        ({"data": (X.where(torch.arange(50)[:, None] > 0, torch.nan), Y)}, "1 of 17 samples", [0, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("layer", ["0", "2"])
def test_what_cannot_be_scored_is_nan_with_its_cause(changes, cause, scored, layer):
    with pytest.warns(UserWarning, match=cause):
        report = study(layer=layer, **changes)
    for row, clean, has_score in zip(report.rows, study(layer=layer).rows, scored, strict=True):
        expected = (clean.score, clean.p_value) if has_score else (math.nan, math.nan)
        assert (row.score, row.p_value) == pytest.approx(expected, nan_ok=True)
    assert report.notes[0] in " ".join(str(report).split())


def test_too_few_examples_to_reject_are_pointed_out():
    with pytest.warns(UserWarning, match="too few examples"):
        study(concepts={"a": X[:3]}, negatives=NEGATIVES[:3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"concepts": {"a": X[:0]}}, "'a' has 0 examples"),
        ({"concepts": {"a": Stream(X[:1])}}, "'a' has 1 examples"),
        ({"concepts": {"a": iter(X)}}, "a Dataset or a DataLoader"),
        ({"concepts": {"a": X[:, None].repeat(1, 2, 1)}}, 'pool="mean"'),
        ({"concepts": {"a": TensorDataset(X, Y, Y)}}, "set `unpack`"),
        ({"targets": None}, r"targets=range\(3\)"),
        ({"targets": [7]}, "out of range"),
        ({"targets": ["cat"]}, "mapping of names"),
        ({"data": (X, Y[:9])}, "give one each"),
        ({"data": (X, Y + 1)}, "Number them 0 to 2"),
        ({"forward": lambda net, x: net(x) + net(x)}, "ran 2 times"),
        ({"forward": lambda net, x: x}, "never ran"),
        ({"cavs": torch.ones(1, 64)}, "either `concepts`"),
        ({"data": X.split(25), "targets": None}, "two batches"),
        ({"data": list(zip(X, Y, strict=True))}, "in a DataLoader"),
        ({"data": {"x": X, "y": Y}, "forward": lambda net, x: net(x["x"] if isinstance(x, dict) else x)}, "'y' may be"),
        ({"forward": lambda net, x: net(**x)}, "'up' reached the model as a tensor"),
        ({"alpha": 5}, "between 0 and 1"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        study(**changes)


def test_a_study_that_cannot_fit_is_refused_after_one_batch():
    class Endless(Dataset):
        reads = 0

        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            self.reads += 1
            return torch.ones(1, 1, 1)

    model, examples = nn.Sequential(nn.Upsample((2000, 2000))), Endless()
    with pytest.raises(MemoryError, match='pool="mean"'):
        study(model, "0", {"a": examples}, examples, batch_size=2)
    assert examples.reads == 2


def test_the_report_prints_and_exports():
    report = study(targets={"猫": 0, "dog": np.int64(2)})
    _, header, _, first, _, third, *_ = str(report).splitlines()[2:]  # after the headline
    assert first.split()[:3] == ["猫", "up", f"{report.rows[0].effect:+.1f}"]
    assert len(header) == len(third) == len(first) + 1  # the wide letter takes two columns
    assert json.loads(json.dumps(report.to_dicts()))[3]["p_adjusted"] == report.rows[3].p_adjusted


def test_random_augmentations_depend_on_the_seed_alone():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] + torch.randn(6) + np.random.rand() + random.random()

    sets = {name: Augmented(x) for name, x in CONCEPTS.items()}
    alone = study(concepts={"wide": sets["wide"]}, negatives=Augmented(NEGATIVES)).rows[0]
    np.random.seed(1)
    beside = study(concepts=sets, negatives=Augmented(NEGATIVES)).rows[1]
    assert (alone.score, alone.p_value) == (beside.score, beside.p_value)


@pytest.mark.parametrize("length", [5, 8, 9])
def test_a_sequence_as_long_as_a_convolution_is_wide(length):
    model = nn.Sequential(nn.Embedding(30, 5), nn.Dropout(), nn.Conv1d(5, 8, 1))
    a, b = torch.randint(30, (2, 9, length))

    def pooled(layer):
        options = {"pool": "mean", "forward": lambda m, ids: m[2](m[:2](ids).mT).amax(2)}
        return study(model, layer, {"a": a}, b, a, **options).cavs[layer].vectors

    a_tokens, b_tokens = model[0](a), model[0](b)
    torch.testing.assert_close(pooled("0"), fit_cavs({"a": a_tokens.mean(1)}, b_tokens.mean(1)).vectors)
    filters = fit_cavs({"a": model[2](a_tokens.mT).mean(2)}, model[2](b_tokens.mT).mean(2))
    torch.testing.assert_close(pooled("2"), filters.vectors)
    torch.testing.assert_close(pooled("1"), pooled("0"))  # a dropout has no weights, but passes the axes on


def test_tables():
    tables = {name: pd.DataFrame(x.double().numpy()) for name, x in CONCEPTS.items()}
    assert_same(study(concepts=tables, data=(pd.DataFrame(X.numpy()), pd.Series(Y.numpy()))), study())


def test_a_model_that_squeezes():
    assert_same(study(forward=lambda net, x: net(x).squeeze(), batch_size=7, targets=[1]), study(targets=[1]))
    assert_same(study(forward=lambda net, x: net(x).squeeze(), batch_size=3, targets=[1]), study(targets=[1]))


def test_logistic_scores_on_low_rank_activations():
    """A rotation into more dimensions changes nothing, though the examples then nearly cancel in each CAV."""
    up, down = nn.Linear(6, 256, bias=False), nn.Linear(256, 6, bias=False)
    up.weight.data = torch.linalg.qr(torch.randn(256, 6)).Q
    down.weight.data = up.weight.data.T / 30
    model = nn.Sequential(nn.Identity(), up, down, *NET)
    raw = {"concepts": {"wide": CONCEPTS["wide"] * 30}, "negatives": NEGATIVES * 30, "data": (X * 30, Y)}
    rows = study(model, ["0", "1"], solver="logistic", **raw).rows
    assert [row.magnitude for row in rows[2:]] == pytest.approx([row.magnitude for row in rows[:2]], rel=1e-3)


def test_impact_on_a_position_does_not_depend_on_the_padding():
    class Pointer(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(30, 6, padding_idx=0), nn.Linear(6, 1)

        def forward(self, ids):
            return self.head(self.words(ids).tanh())[..., 0]

    model, ids, concept = Pointer(), torch.randint(1, 30, (40, 9)), torch.randint(1, 6, (20, 9))

    def impact(padding):
        first, second, data = (nn.functional.pad(x, (0, padding)) for x in (concept, ids[:20], ids[20:]))
        options = {"targets": [2], "pool": "mean", "impact": True}
        return run_tcav(model, "words", {"a": first}, second, (data, torch.full((20,), 2)), **options).rows[0].impact

    assert abs(impact(0)) > 1e-4
    assert impact(15) == pytest.approx(impact(0), abs=1e-6)
