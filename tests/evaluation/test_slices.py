"""`by` and `against`, against SciPy and known truths. `-s` prints the statistical figures."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import explainmetrics as em
from tests.support.results import BINARY, METRICS, MLP, OTHER, X, Y, evaluate, scored

SITES = [f"site {number % 4}" for number in range(40)]


def test_each_slice_is_its_samples_evaluated_alone_at_a_stricter_level():
    slices = evaluate(controls=False).by("label")
    alone = {x: evaluate(data=(X[x == Y], Y[x == Y]), alpha=0.05 / 3, controls=False) for x in range(3)}
    assert list(slices) == [0, 1, 2]
    for label, result in slices.items():
        for ours, theirs in zip(result.to_dicts(), alone[label].to_dicts(), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-5, nan_ok=True)
    worst = min(alone, key=lambda label: alone[label].rows[1].mean)
    assert slices.worst("input_x_gradient", "gain") == worst
    assert repr(slices).count("worst") == 2
    assert scored([1.0, 2, 5, 6], False).by(list("aabb")).worst("e", "m") == "b"


def test_a_batchs_key_and_a_value_per_sample_give_the_same_slices():
    rows = [{"x": x, "y": y, "site": site, "id": n} for n, (x, y, site) in enumerate(zip(X, Y, SITES, strict=True))]
    result = evaluate(data=DataLoader(rows, 7, shuffle=True), unpack=lambda b: (b["x"], b["y"]), max_samples=25)
    assert result.entries["id"] == result.positions.tolist()
    assert torch.equal(result.labels, Y[result.positions])
    for slices in (result.by("site"), result.by(SITES)):
        found = {site: part.positions.tolist() for site, part in slices.items()}
        assert found == {site: [x for x in result.entries["id"] if SITES[x] == site] for site in set(SITES)}
    with pytest.raises(ValueError, match="It has 'label', 'target', 'site', 'id'"):
        result.by("sight")
    with pytest.raises(ValueError, match="39 values"):
        result.by(SITES[1:])


def test_findings_overlap_codes_are_classes_and_quantities_are_refused():
    findings = (X[:, :3] > 0).float()
    slices = evaluate(data=(X, findings), target="prediction").by("label")
    assert [part.positions.tolist() for part in slices.values()] == [x.nonzero()[:, 0].tolist() for x in findings.T]
    signs = evaluate(BINARY, (X, 2 * (Y % 2) - 1), task="binary").by("label")
    assert {label: len(part.positions) for label, part in signs.items()} == {0: 27, 1: 13}
    with pytest.raises(ValueError, match="bins"):
        evaluate(BINARY, (X, X[:, 0])).by("label")


def test_against_is_the_paired_t_test_with_holms_correction():
    metrics = {**METRICS, "deletion": em.Deletion(steps=2)}
    first = evaluate(metrics=metrics)
    second = evaluate(OTHER, DataLoader(list(zip(X, Y, strict=True)), 9, shuffle=True), metrics)
    found = first.against(second)
    for row in found.rows[:3]:
        test = stats.ttest_rel(*(x.scores[row.explainer][row.metric].double() for x in (first, second)))
        assert (row.low, row.high, row.p_value) == pytest.approx((*test.confidence_interval(), test.pvalue))
    smallest = min(found.rows, key=lambda row: row.p_value)
    assert smallest.p_adjusted == pytest.approx(min(1, 6 * smallest.p_value))
    assert [row.compares_across_models for row in found.rows if row.metric == "deletion"] == [False, False]
    assert "does not compare across models" in repr(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X[:30], Y[:30])}, "40 and 30"),
        ({"data": (X.flip(1), Y)}, "other data"),
        ({"data": (-X, Y)}, "other data"),
        ({"data": (X, Y.flip(0))}, "labels differ"),
        ({"groups": SITES}, "`groups`"),
        ({"seed": 1}, "`seed`"),
        ({"mask": lambda x: x > -1}, "`mask`"),
        ({"task": "multilabel"}, "their task"),
        ({"target": "prediction"}, "`target`"),
        ({"metrics": {**METRICS, "gain": em.RelevanceGain(steps=4)}}, "steps: 3 against 4"),
        ({"explainers": {"input_x_gradient": "saliency"}}, "explainer 'input_x_gradient'"),
    ],
)
def test_against_refuses_other_data_and_settings(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate().against(evaluate(OTHER, **options))


def test_against_takes_each_models_own_preprocessing_on_request():
    assert len(evaluate().against(evaluate(MLP, (2 * X, Y), task="multiclass"), check_inputs=False).rows) == 4


@pytest.mark.parametrize("grouped", [False, True])
def test_the_intervals_of_all_slices_cover_together(grouped):
    """Five slices of 40 skewed scores, or of 10 sources with 4 scores each."""
    generator, covered, trials = np.random.default_rng(0), 0, 1000
    groups, values = (np.arange(200) // 4).tolist() if grouped else None, (np.arange(200) // 40).tolist()
    for _ in range(trials):
        scores = generator.beta(2, 5, 200) + grouped * generator.normal(0, 0.15, 50).repeat(4)
        rows = [part.rows[0] for part in scored(scores, groups=groups).by(values).values()]
        covered += all(row.low <= 2 / 7 <= row.high for row in rows)
    print(f"slices, grouped={grouped}: all cover in {covered / trials:.1%}")
    assert 0.92 <= covered / trials <= 0.98


@pytest.mark.parametrize("grouped", [False, True])
def test_two_equally_good_models_rarely_differ(grouped):
    """Four metrics on 80 samples, or on 10 sources of 8, where each model has its own luck with each source."""
    generator, alarms, covered, trials = np.random.default_rng(0), 0, 0, 1000
    groups = (np.arange(80) // 8).tolist() if grouped else None
    facts = dict.fromkeys("abcd", em.MetricFacts(True, None, None, False))

    def result(shared):
        scores = shared + generator.beta(2, 5, (4, 80)) + grouped * generator.normal(0, 0.15, (4, 10)).repeat(8, 1)
        table = {"e": dict(zip(facts, torch.from_numpy(scores), strict=True))}
        return em.Evaluation(table, torch.ones(80, dtype=torch.bool), facts, 0.05, groups=groups)

    for _ in range(trials):
        shared = generator.normal(size=80)
        rows = result(shared).against(result(shared)).rows
        alarms += any(row.p_adjusted <= 0.05 for row in rows)
        covered += sum(row.low <= 0 <= row.high for row in rows) / 4
    print(f"against, grouped={grouped}: alarms {alarms / trials:.1%}, coverage {covered / trials:.1%}")
    assert alarms / trials <= 0.07
    assert 0.93 <= covered / trials <= 0.97


@pytest.mark.parametrize(
    "ids", [[2**63 + 5, 2**63 + 6, 3, 2**100], np.arange(4), np.array(list("abcd")), [1, 2, 3, None]]
)
def test_entries_are_kept_exactly(ids):
    result = evaluate(data=[{"x": X[:4], "y": Y[:4], "id": ids}], unpack=lambda batch: (batch["x"], batch["y"]))
    assert (result.entries, len(result.by("id"))) == ({"id": list(ids)}, 4)


def members(slices):
    return {value: sorted(part.positions.tolist()) for value, part in slices.items()}


def test_a_frames_column_or_series_is_matched_by_its_index():
    frame = pd.DataFrame(X.numpy(), index=100 + np.arange(40), columns=list("abcdef")).assign(f=np.arange(40) % 2)
    shuffled = frame.sample(frac=1, random_state=0)
    result = evaluate(data=shuffled, target=0, task="multiclass")
    wanted = {value: np.flatnonzero(shuffled.f == value).tolist() for value in (0, 1)}
    assert members(result.by("f")) == members(result.by(frame.f)) == wanted
    texts = frame.f.map({0: "nan"}).astype("string")
    assert members(result.by(texts)) == {"nan": wanted[0], None: wanted[1]}
    result.save("result.json", entries="f")
    loaded = em.Evaluation.load("result.json")
    assert members(loaded.by("f")) == members(loaded.by(shuffled.f)) == wanted
    with pytest.raises(ValueError, match="index of `by`"):
        loaded.by(frame.f)


@pytest.mark.parametrize("size", [40, 13])
@pytest.mark.parametrize("sampler", [list, SubsetRandomSampler])
def test_values_under_a_sampler_are_matched_or_asked_about(sampler, size):
    indices, sites = torch.randperm(40)[:size].tolist(), np.array(SITES)
    result = evaluate(data=DataLoader(TensorDataset(X, Y), 8, sampler=sampler(indices)))
    wanted = {site: sorted(x for x in indices if SITES[x] == site) for site in sites[indices]}
    assert members(result.by(sites, order="data")) == wanted
    assert members(result.by(sites[result.positions], order="result")) == wanted
    if size < 40:
        assert members(result.by(sites)) == members(result.by(pd.Series(sites).iloc[indices])) == wanted
    if (sampler is list) == (size == 40):
        with pytest.raises(ValueError, match="order="):
            result.by(sites[indices])


def test_a_tie_has_no_worst_slice():
    slices = scored([1.0, 3, 2, 2, 5, 6]).by(list("aabbcc"))
    assert "worst" not in repr(slices) + slices.to_latex()
    with pytest.raises(ValueError, match="same mean"):
        slices.worst("e", "m")


def test_two_models_are_compared_under_the_explainers_that_both_have():
    first, second = evaluate(explainers=["saliency", "smoothgrad"]), evaluate(OTHER, explainers="saliency")
    assert [row.explainer for row in first.against(second).rows] == ["saliency"] * 2 + ["random"] * 2
    assert first.against(second).rows[0].difference == pytest.approx(first.rows[0].mean - second.rows[0].mean)
    with pytest.raises(ValueError, match="no explainer in common"):
        first.against(evaluate())
