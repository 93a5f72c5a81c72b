"""`save`, `load` and `resume`."""

import datetime
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import explainmetrics as em
from tests.support.processes import ROOT
from tests.support.results import BINARY, CNN, IMAGES, METRICS, MLP, OTHER, X, Y, assert_same, evaluate, scored

DAYS = [datetime.date(2020, 1, 1 + number % 9) for number in range(40)]


class Noisy:
    """An explainer that draws, counts its rows, and is interrupted after some."""

    def __init__(self, most=1000):
        self.most, self.rows = most, 0

    def __call__(self, model, x, target):
        self.rows += len(x)
        if self.rows > self.most:
            raise KeyboardInterrupt
        return x + torch.rand_like(x)


def run(explainer, **options):
    return evaluate(**{"explainers": {"a": "saliency", "b": explainer}, "batch_size": 4, **options})


@pytest.mark.filterwarnings("ignore:Metric")
@pytest.mark.parametrize(
    "options",
    [
        {"groups": DAYS},
        {"model": CNN, "data": (IMAGES, Y), "groups": [(number // 4, "a") for number in range(40)]},
        {"data": (X, (X[:, :3] > 0).float()), "target": 1},
        {"model": BINARY, "data": (X, X[:, 0])},
        {"data": (X, Y.where(Y > 0, -100)), "explainers": {"a": X.where(X < 2, torch.nan)}},
    ],
)
def test_a_result_comes_back_whole_from_strict_json(options):
    result = evaluate(**options)
    result.save("new/result.json")
    json.loads(Path("new/result.json").read_text(), parse_constant=pytest.fail)
    loaded = em.Evaluation.load("new/result.json")
    assert_same(loaded, result)
    assert torch.equal(loaded.labels, result.labels)
    assert all(row.difference == 0 or row.num_samples < 40 for row in loaded.against(result).rows)


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    scored([1.0, torch.inf, torch.nan]).save("result.json")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scored([3.0]).save("result.json")
    assert str(em.Evaluation.load("result.json").scores["e"]["m"].tolist()) == "[1.0, inf, nan]"
    assert os.listdir() == ["result.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "cut short"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade"),
        (lambda text: text.replace('"Evaluation"', '"TCAVReport"'), "holds no Evaluation"),
        (lambda text: text.replace('"groups": null', '"groups": [1]'), "has been changed"),
        (lambda text: text.replace("[1.0, 2.0]", "[1.0]"), "has been changed"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(change, message):
    scored([1.0, 2.0]).save(path := Path("result.json"))
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=message):
        em.Evaluation.load(path)


DATA = TensorDataset(X, Y)
RUNS = {
    "whole": {"groups": DAYS},
    "pieces": {"data": DataLoader(DATA, 10, shuffle=True)},
    "subset": {"max_samples": 35},
    "listed": {"data": DataLoader(DATA, 4, sampler=list(range(39, -1, -1)))},
    "repeats": {"data": DataLoader(DATA, 4, sampler=RandomSampler(DATA, replacement=True))},
    "images": {"model": CNN, "data": (IMAGES, Y)},
}


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_goes_on_to_the_same_result(name):
    options, wanted = RUNS[name] | {"resume": "run.json"}, run(Noisy(), **RUNS[name])
    for most in (12, 29):
        with pytest.raises(KeyboardInterrupt):
            run(Noisy(most), **options)
    with pytest.raises(ValueError, match="Finish it"):
        em.Evaluation.load("run.json")
    assert_same(run(Noisy(), **options), wanted)
    assert_same(em.Evaluation.load("run.json"), wanted)
    assert_same(run(Noisy(30), **options), wanted)  # of 40 rows


KILLED = """
import os, signal, time
from tests.support.results import evaluate

def explainer(model, x, target, calls=[]):
    calls.append(time.sleep(0.3))
    if len(calls) == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return x

evaluate(explainers={"x": explainer}, batch_size=4, resume="run.json")
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_goes_on_from_its_last_saved_batch():
    killed = subprocess.run([sys.executable, "-c", KILLED], env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    saved, rows = len(json.loads(Path("run.json").read_text())["positions"]), []
    explainers = {"x": lambda model, x, target: rows.append(len(x)) or x}
    resumed = evaluate(explainers=explainers, batch_size=4, resume="run.json")
    assert sum(rows) == 40 - saved + 4 * (saved // 4).bit_length() <= 40
    assert_same(resumed, evaluate(explainers=explainers, batch_size=4))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": OTHER}, "the model"),
        ({"forward": lambda model, x: model(x.flip(1))}, "the model now gives"),
        ({"explainers": {"a": "saliency", "b": lambda model, x, target: x**3}}, "explainer 'b'"),
        ({"data": (torch.cat([X[:9], 2 * X[9:]]), Y)}, "samples or labels"),
        ({"data": (X, Y.flip(0))}, "samples or labels"),
        ({"data": (X[:32], Y[:32])}, "samples"),
        ({"data": (X.repeat(2, 1), Y.repeat(2))}, "samples"),
        ({"groups": DAYS}, "`groups`"),
        ({"seed": 1}, "`seed`"),
        ({"metrics": {**METRICS, "gain": em.RelevanceGain(steps=3, baseline=1)}}, "baseline"),
    ],
)
def test_another_runs_file_is_refused_and_left_alone(options, message, finished):
    try:
        run(Noisy(100 if finished else 20), resume="run.json")
    except KeyboardInterrupt:
        assert not finished
    before = Path("run.json").read_bytes()
    with pytest.raises(ValueError, match=message):
        run(Noisy(), resume="run.json", **options)
    assert Path("run.json").read_bytes() == before


def test_other_given_attributions_are_refused():
    maps, data = X.repeat(8, 1), (X.repeat(8, 1), Y.repeat(8))
    evaluate(data=data, explainers={"x": maps}, resume="run.json")
    maps[302, 0] = 9
    with pytest.raises(ValueError, match="given attributions"):
        evaluate(data=data, explainers={"x": maps}, resume="run.json")


def test_a_resumed_run_has_the_entries_of_todays_data():
    for site in ("old", "new"):
        data = [{"x": X, "y": Y, "site": [site] * 40, "day": DAYS}]
        result = evaluate(data=data, unpack=lambda batch: (batch["x"], batch["y"]), groups="day", resume="run.json")
    assert (list(result.by("site")), len(result.by("day"))) == (["new"], 9)


def test_an_explainer_that_never_repeats_itself_cannot_be_told_from_another():
    generator = np.random.default_rng(0)
    run(lambda model, x, target: x**5, resume="run.json")
    with pytest.raises(ValueError, match="global generators"):
        run(lambda model, x, target: generator.random(x.shape), resume="run.json")


def test_a_report_comes_back_whole():
    report = em.run_tcav(MLP, "1", {"high": X[:12] + 2}, X[12:], (X, Y), targets={"cat": 0}, progress=False)
    report.save("report.json")
    json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)
    loaded = em.TCAVReport.load("report.json")
    assert (loaded, loaded.to_html()) == (report, report.to_html())
    assert loaded.means() == {"1/cat/high": report.rows[0].score}
    assert torch.equal(loaded.cavs["1"].vectors, report.cavs["1"].vectors)


@pytest.mark.parametrize("folder", ["memory://bucket", "~"])
def test_a_path_may_be_a_url_or_start_at_home(folder, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    result = evaluate(resume=f"{folder}/run.json")
    result.to_html(f"{folder}/page.html")
    assert_same(em.Evaluation.load(f"{folder}/run.json"), result)
    cavs = em.run_tcav(MLP, "1", {"high": X[:12] + 2}, X[12:], (X, Y), targets=[0], progress=False).cavs["1"]
    cavs.save(f"{folder}/cavs.pt")
    assert torch.equal(em.CAVs.load(f"{folder}/cavs.pt").vectors, cavs.vectors)
    with fsspec.open(f"{folder}/maps.npy", "wb") as file:
        np.save(file, X.numpy())
    assert evaluate(explainers=f"{folder}/maps.npy").rows[0].mean == pytest.approx(em.functional.sparseness(X).item())
    assert not os.listdir()


def only_late(change):
    """Return a function that changes the last sample alone, which the first batch cannot show."""
    return lambda x: x + change * (x == X[-1]).all(1, keepdim=True)


def with_statistics(mean):
    model = nn.Sequential(nn.BatchNorm1d(6), MLP).eval()
    model[0].running_mean += mean
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda n: {"metrics": {"e": em.EditEffect(only_late(n / 100), measure="flips")}}, "the edit of metric 'e'"),
        (lambda n: {"metrics": em.EditEffect(torch.neg, control=only_late(n), measure="flips")}, "the control"),
        (lambda n: {"model": with_statistics(n / 10), "metrics": em.EditEffect(abs, measure="flips")}, "the model"),
        (lambda n: {"model": lambda x: MLP(only_late(n)(x))}, "the model now"),
        (lambda n: {"explainers": {"e": lambda model, x, target: x.roll(n, 1)}, "metrics": em.Sparseness()}, "'e' now"),
        (lambda n: {"metrics": em.Deletion(baseline=lambda x: n * (x == X[0]).float())}, "scores otherwise"),
    ],
)
def test_a_run_is_told_by_what_its_functions_give(options, message):
    first = evaluate(**options(1), batch_size=8, resume="run.json")
    assert_same(evaluate(**options(1), batch_size=8, resume="run.json"), first)
    with pytest.raises(ValueError, match=message):
        evaluate(**options(2), batch_size=8, resume="run.json")


def test_only_named_entries_are_stored():
    data = [{"x": X, "y": Y, "note": ["private"] * 40, "income": torch.full((40,), 98765), "day": DAYS}]
    options = {"data": data, "unpack": lambda batch: (batch["x"], batch["y"]), "examples": 0}
    result = evaluate(**options, resume="run.json")
    result.save("plain.json")
    result.save("named.json", entries=["day"])
    em.Evaluation.load("named.json").save("again.json")
    for file, keys in {"run": [], "plain": [], "named": ["day"], "again": ["day"]}.items():
        assert list(em.Evaluation.load(f"{file}.json").entries) == keys
        assert "private" not in Path(f"{file}.json").read_text()
    assert list(result.by("note")) == ["private"]
    with pytest.raises(ValueError, match=r"save\(path, entries"):
        em.Evaluation.load("plain.json").by("day")


def test_a_saved_result_has_one_checksum_for_all_its_samples():
    def of(x, **options):
        return em.evaluate(MLP, (x, Y), em.Sparseness(), examples=0, progress=False, **options)

    of(X, resume="run.json").save("result.json")
    stored, loaded = json.loads(Path("result.json").read_text()), em.Evaluation.load("result.json")
    assert (stored["checksums"], stored["fingerprints"]) == (None, {})
    assert loaded.against(of(X)).rows[0].difference == 0
    assert loaded.by("label")[1].against(em.Evaluation.load("run.json").by("label")[1]).rows[0].difference == 0
    assert of(X, resume="result.json").means() == loaded.means()
    other = X.index_fill(0, torch.tensor([7]), 1)
    with pytest.raises(ValueError, match="from other data"):
        loaded.against(of(other))
    with pytest.raises(ValueError, match="from another run"):
        of(other, resume="result.json")
