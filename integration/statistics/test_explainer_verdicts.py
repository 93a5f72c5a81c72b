"""Noise must not beat chance, and intervals must cover. `-s` prints the figures."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.results.statistics import mean_interval, paired_difference


def evaluate(*args, **options):
    return em.evaluate(*args, **{"progress": False, "target": "prediction", **options})


class Roughness(nn.Module):
    """Like a real network, it suffers more from speckles than from a few large holes."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, x):
        return (4 * x.flatten(1).mean(1) - 8 * x.diff(dim=-1).abs().flatten(1).mean(1))[:, None] * self.weight


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 64, padding_idx=0), nn.Linear(64, 2)

    def forward(self, input_ids):
        return self.head(self.words(input_ids).tanh().sum(1))


def ragged(count, length=12):
    return torch.randint(1, 30, (count, length)) * (torch.arange(length) < torch.randint(4, length + 1, (count, 1)))


def white(model, x, target):
    return torch.rand(x.shape)


def smooth(model, x, target):
    coarse = torch.rand(len(x), 1, *[4] * max(1, x.ndim - 2))
    fine = nn.functional.interpolate(coarse, x.shape[-1], mode="bilinear" if x.ndim == 4 else "linear")
    return fine[:, 0] if x.ndim == 2 else fine


def blob(model, x, target):
    line = torch.linspace(-1, 1, x.shape[-1])
    return (-(line[:, None] - 0.2 * torch.randn(len(x), 1, 1, 1)).square() - line.square()).exp()


NOISE = {
    "repeated rows": (lambda: (nn.Linear(5, 2), torch.randint(2, (300, 5)).float()), white, em.RelevanceGain),
    "smooth image": (lambda: (Roughness(), 1 + 0.05 * torch.randn(20, 3, 16, 16)), smooth, em.Insertion),
    "central blob": (lambda: (Roughness(), 1 + 0.05 * torch.randn(20, 3, 16, 16)), blob, em.Insertion),
    "smooth series": (lambda: (Roughness(), 1 + 0.05 * torch.randn(20, 1, 24)), smooth, em.Insertion),
    "smooth waveform": (lambda: (Roughness(), 1 + 0.05 * torch.randn(20, 100)), smooth, em.Insertion),
    "tokens": (lambda: (Words(), ragged(20)), white, em.Comprehensiveness),
}


@pytest.mark.parametrize("case", NOISE)
def test_noise_rarely_beats_chance(case):
    """One run is cut into 1,000 tables, each of which gets its own verdict."""
    make, noise, metric = NOISE[case]
    wins = []
    for seed in range(10):
        model, x = make()
        size, x = len(x), torch.cat([x, *(make()[1] for _ in range(99))])
        whole = evaluate(model, x, {"m": metric(steps=3)}, {"noise": noise}, seed=seed, batch_size=len(x))
        for ours, theirs in zip(*(x["noise"]["m"].split(size) for x in (whole.scores, whole.chance)), strict=True):
            found = paired_difference(ours.double().numpy(), theirs.double().numpy(), 0.05)
            wins.append(found.difference > 0 and found.p_value / 2 <= 0.05)
    print(f"\n{case}: noise wins {np.mean(wins):.1%} of {len(wins)} tables")
    assert np.mean(wins) <= 0.07


class Spy(em.SampleMetric):
    higher_is_better = True

    def __init__(self, see):
        super().__init__()
        self.see = see

    def score(self, explained):
        self.see(explained.attributions)
        return torch.zeros(explained.size)


def moved(model, x, maps, **options):
    seen = []
    given = {"maps": (lambda model, x, target, rows: rows, {"rows": maps})}
    evaluate(model, x, Spy(lambda maps: seen.append(maps)), given, **options)
    per_batch = 3 if x.ndim < 4 else 5
    return torch.cat(seen[1::per_batch])


def test_a_grid_is_turned_by_half_a_circle():
    model, x = nn.Sequential(nn.Conv2d(3, 2, (4, 6)), nn.Flatten()), torch.randn(5, 3, 4, 6)
    assert torch.equal(moved(model, x, x), x.rot90(2, (2, 3)))


def test_a_flat_series_is_turned_if_the_model_unfolds_it():
    model, x = nn.Sequential(nn.Unflatten(1, (1, 12)), nn.Conv1d(1, 2, 3), nn.Flatten()), torch.randn(5, 12)
    assert torch.equal(moved(model, x, x), x.flip(1))


def test_tokens_are_shuffled_among_the_real_ones_in_any_batch():
    model, ids = Words(), ragged(40)
    maps = torch.rand(ids.shape)
    found = moved(model, ids, maps)
    assert torch.equal(found[ids == 0], maps[ids == 0])
    assert torch.equal(found.sort().values, maps.sort().values)
    assert (found != maps)[ids != 0].float().mean() > 0.7
    assert torch.equal(found, moved(model, ids, maps, batch_size=8))


def test_a_padded_series_is_turned_within_its_length_also_for_a_coarse_map():
    class Series(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = nn.Conv1d(2, 3, 2, 2)

        def forward(self, x, attention_mask):
            return self.steps(x * attention_mask[:, None]).tanh().sum(2)

    model, mask = Series(), torch.arange(12) < torch.tensor([[12], [8], [6], [8]])
    inputs = {"x": torch.randn(4, 2, 12), "attention_mask": mask}
    coarse = torch.rand(4, 1, 6)
    result = evaluate(model, inputs, em.Deletion(), {"m": lambda *_: coarse})
    turned = nn.functional.interpolate(coarse, 12, mode="linear")
    for row, length in zip(turned, mask.sum(1), strict=True):
        row[:, :length] = row[:, :length].flip(1)
    assert result.rows[0].chance == pytest.approx(fn.deletion(model, turned, inputs).item())

    longer = {name: nn.functional.pad(x, (0, 4)) for name, x in inputs.items()}
    short, long = (evaluate(model, x, em.Complexity(), "grad_cam").scores["random"] for x in (inputs, longer))
    torch.testing.assert_close(short, long)


def test_chance_is_the_score_of_the_turned_maps_and_the_verdict_their_paired_test():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 6), nn.Flatten()), torch.randn(12, 3, 6, 6)
    result, maps = evaluate(model, x, em.Deletion(), "input_x_gradient"), em.explain(model, x, "input_x_gradient")
    ours, turned = (fn.deletion(model, m, x, reduction="none") for m in (maps, maps.flip(2, 3)))
    assert result.rows[0].chance == pytest.approx(turned.mean().item())
    assert result.rows[0].p_adjusted == pytest.approx(stats.ttest_rel(ours, turned, alternative="less").pvalue, 1e-3)


def test_metrics_that_noise_passes_have_no_verdict():
    class Peak(em.SampleMetric):
        higher_is_better = True

        def score(self, explained):
            return explained.attributions.amax(1) / explained.attributions.sum(1)

    metrics = [em.Sparseness(), em.Complexity(), em.MaxSensitivity(), em.ParameterRandomisation(), Peak()]
    rows = evaluate(nn.Linear(30, 3), torch.randn(20, 30), metrics).rows
    assert all(row.beats_random is None and np.isnan(row.chance) for row in rows)
    flat = evaluate(nn.Linear(30, 3), torch.randn(20, 30), em.Deletion(), lambda model, x, target: 0 * x)
    assert flat.rows[0].beats_random is False


CNN = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(128, 4))


def test_a_row_does_not_depend_on_the_other_explainers_or_on_its_name():
    x, metrics = torch.randn(20, 3, 16, 16), [em.Deletion(), em.Insertion(), em.Complexity()]
    alone = evaluate(CNN, x, metrics, "grad_cam")
    assert repr(evaluate(CNN, x, metrics, ("grad_cam", {"layer": "1"}))) == repr(alone)
    beside = evaluate(CNN, x, metrics, ["input_x_gradient", "grad_cam", white])
    assert repr(beside.rows[3:6]) == repr(alone.rows[:3])


def test_maps_of_different_sizes_are_scored_at_one():
    x = torch.randn(6, 3, 16, 16)
    at_layer = em.explain(CNN, x, layer="1").mean(1, keepdim=True)
    explainers = {"input": "saliency", "layer": ("saliency", {"layer": "1"}), "flat": lambda *_: torch.ones(6, 4, 4)}
    scores = evaluate(CNN, x, em.Complexity(), explainers).scores
    wanted = fn.complexity(nn.functional.interpolate(at_layer, 16, mode="bilinear"), reduction="none")
    torch.testing.assert_close(scores["layer"]["complexity"], wanted)
    np.testing.assert_allclose(scores["flat"]["complexity"], np.log(256), 1e-6)

    layer, noise, edges = evaluate(CNN, x, em.Complexity(), layer="1").rows  # the controls follow the explainer
    assert layer.mean == pytest.approx(fn.complexity(at_layer).item())
    assert max(noise.mean, edges.mean) < np.log(16)


def test_a_series_map_for_all_channels_counts_for_each():
    model, x = nn.Sequential(nn.Conv1d(3, 4, 2, 2), nn.Flatten(), nn.Linear(32, 2)), torch.randn(5, 3, 16)
    flat = {"saliency": "saliency", "coarse": lambda *_: torch.ones(5, 1, 8), "steps": lambda *_: torch.ones(5, 16)}
    assert [row.mean for row in evaluate(model, x, em.Complexity(), flat).rows[1:3]] == pytest.approx([np.log(48)] * 2)


def test_maps_that_have_no_place_on_the_input_are_said_not_to_compare():
    model = nn.Sequential(nn.Linear(9, 4), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match="'hidden' at another size"):
        evaluate(model, torch.randn(5, 9), em.Sparseness(), {"a": "saliency", "hidden": ("saliency", {"layer": "0"})})

    pooled = nn.Sequential(CNN[0], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    with pytest.warns(UserWarning, match="'hidden' at another size"):
        evaluate(
            pooled,
            torch.randn(5, 3, 16, 16),
            em.Sparseness(),
            {"a": "saliency", "hidden": ("saliency", {"layer": "2"})},
        )


def test_the_random_row_has_one_draw_per_token():
    ids = torch.randint(1, 30, (200, 50))
    assert evaluate(Words(), ids, em.Sparseness(), layer="words").rows[1].mean == pytest.approx(1 / 3, abs=0.015)


@pytest.mark.parametrize("kind", ["equal", "unequal", "hits"])
def test_intervals_cover_by_source(kind):
    generator, covered, ungrouped, flagged = np.random.default_rng(0), [], [], []
    for _ in range(2000):
        sizes = np.ceil(generator.lognormal(1.5, 1, 10)).astype(int) if kind == "unequal" else np.full(10, 8)
        sources = np.repeat(np.arange(10), sizes)
        first, second = generator.normal(size=(2, 10))[:, sources] + 0.6 * generator.normal(size=(2, len(sources)))
        first, truth = ((first > 0).astype(float), 0.5) if kind == "hits" else (first, 0)
        for found, given in ((covered, sources), (ungrouped, None)):
            low, high = mean_interval(first, 0.05, given)
            found.append(low <= truth <= high)
        flagged.append(paired_difference(first - truth, second, 0.05, sources).p_value <= 0.05)
    print(f"\n{kind}: {np.mean(covered):.1%} covered, {np.mean(ungrouped):.1%} without groups; {np.mean(flagged):.1%}")
    assert 0.92 <= np.mean(covered) <= 0.97
    assert np.mean(ungrouped) < 0.8
    assert np.mean(flagged) <= 0.07


class Named(nn.Linear):
    def forward(self, x):
        return super().forward(x)


def test_groups_in_any_form_give_the_test_of_the_groups_means():
    model, x, y = Named(6, 2), torch.randn(24, 6), torch.arange(24) % 2
    ids = torch.arange(24) % 6
    names = [f"patient {number}" for number in ids.tolist()]
    records = [{"x": row, "label": label, "who": name} for row, label, name in zip(x, y, names, strict=True)]
    forms = [
        ((x, y), ids),
        ((x, y), pd.Series(names, index=range(24, 0, -1))),
        (DataLoader(TensorDataset(x, y), 5, shuffle=True), np.array(names)),
        (DataLoader(TensorDataset(x, y, ids), 5), 2),
        (DataLoader(records, 5, shuffle=True), "who"),
        ({"x": x, "label": y, "who": ids.tolist()}, "who"),
        ((x, y, ids), 2),
        (({"x": x, "who": names}, y), "who"),
        ((x, y), pd.DataFrame({"who": names})),
        (iter(list(zip(x.split(7), y.split(7), strict=True))), names),
    ]
    for data, groups in forms:
        result = evaluate(model, data, {"m": em.Deletion()}, ["saliency"], groups=groups, target="label", batch_size=4)
        ours, theirs = (result.scores[name]["m"].double().view(4, 6).mean(0) for name in ("saliency", "random"))
        test = stats.ttest_rel(ours, theirs)
        assert result.compare("saliency", "random", "m")[1:] == pytest.approx(
            (*test.confidence_interval(), test.pvalue)
        )
        moved = result.chance["saliency"]["m"].double().view(4, 6).mean(0)
        assert result.rows[0].p_adjusted == pytest.approx(stats.ttest_rel(ours, moved, alternative="less").pvalue, 1e-4)


def test_a_sample_that_is_drawn_twice_is_one_source():
    data = TensorDataset(torch.randn(5, 6))
    loader = DataLoader(data, 50, sampler=WeightedRandomSampler([1] * 5, 200))
    model = nn.Linear(6, 2)
    once, often = (evaluate(model, x, em.Sparseness(), "input_x_gradient").rows[0] for x in (data, loader))
    assert often.high - often.low > 0.8 * (once.high - once.low)


@pytest.mark.parametrize(
    ("data", "groups", "message"),
    [
        (torch.randn(8, 6), [0, 1], "2 values, and the data has 8"),
        (iter([torch.randn(8, 6)]), range(9), "9 values, and the data has 8"),
        (torch.randn(2, 6), [0, float("nan")], "none may be missing"),
        (DataLoader([(torch.ones(6), ("a", "b"))] * 2, 2), 1, "collating transposes"),
        (torch.randn(8, 6), "patient", "no such entry"),
        (DataLoader(torch.randn(8, 6), 4, collate_fn=torch.stack), range(8), "pass their key"),
    ],
)
def test_refusals(data, groups, message):
    with pytest.raises(ValueError, match=message):
        evaluate(nn.Linear(6, 2), data, em.Sparseness(), groups=groups)


def test_one_source_gives_no_interval():
    with pytest.warns(UserWarning, match="one source"):
        row = evaluate(nn.Linear(6, 2), torch.randn(8, 6), em.Deletion(), groups=[0] * 8).rows[0]
    assert (np.isnan(row.low), row.beats_random) == (True, None)
