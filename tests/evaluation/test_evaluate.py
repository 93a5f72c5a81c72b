"""`explain` and `evaluate`, against known truths. `-s` prints the statistical figures."""

import copy
import json

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.results.statistics import mean_interval
from tests.support.metric_cases import CASES

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    LINEAR, ROWS = nn.Linear(20, 3), torch.randn(60, 20)
    CNN = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(144, 3))
    X, Y = torch.randn(13, 2, 8, 8), torch.arange(13) % 3
EVERY = [type(case.make()) for case in CASES.values() if case.per_sample and case.make().reads_attributions]


def evaluate(*args, **options):
    return em.evaluate(*args, **{"progress": False, **options})


def exact(model, x, target):
    return x * model.weight[target]


def noise(model, x, target):
    return torch.rand_like(x)


def by_names(result):
    return {(row.explainer, row.metric): row for row in result.rows}


def test_on_a_linear_model_the_exact_attribution_wins_and_its_negation_does_not():
    metrics = [em.FaithfulnessCorrelation(), em.Infidelity(), em.Deletion(), em.Insertion(), em.RelevanceGain()]
    metrics += [em.Comprehensiveness(), em.Sufficiency()]
    explainers = {"exact": exact, "negated": lambda *args: -exact(*args)}
    result = evaluate(LINEAR, ROWS, metrics, explainers, target="prediction")
    wanted = {"exact": (1, 0), "negated": (-1, 1)}
    for name, (correlation, infidelity) in wanted.items():
        np.testing.assert_allclose(result.scores[name]["faithfulness_correlation"], correlation, atol=1e-6)
        np.testing.assert_allclose(result.scores[name]["infidelity"], infidelity, atol=1e-6)
    assert [row.beats_random for row in result.rows] == [True] * 7 + [False] * 7 + [None] * 7
    gain = by_names(result)["random", "relevance_gain"]
    assert gain.low < 0 < gain.high
    assert fn.infidelity(LINEAR, LINEAR.weight[[1] * 60], ROWS, [1] * 60, noise=0.1) < 1e-6


def test_an_explainer_that_ignores_the_model_fails_both_randomisation_checks():
    explainers = {
        "input": lambda model, x, target: x,
        "flat": lambda model, x, target: x * 0 + 1,
        "saliency": "saliency",
    }
    rows = by_names(evaluate(CNN, (X, Y), [em.ParameterRandomisation(), em.TargetRandomisation()], explainers))
    for (explainer, _), row in rows.items():
        assert row.mean == pytest.approx(1) if explainer in ("input", "flat", "edges") else abs(row.mean) < 0.4


def test_every_parameter_is_drawn_anew_also_for_an_explainer_that_holds_the_model():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.rnn = nn.Parameter(torch.randn(20, 6)), nn.GRU(6, 3, batch_first=True)
            self.tied = self.scale

        def forward(self, x):
            return self.rnn((x @ self.scale)[:, None])[0][:, 0]

    def spy(_, x, target):
        seen.append((copy.deepcopy(model.state_dict()), model.tied is model.scale))
        return torch.autograd.grad(model(x).sum(), x)[0]

    model, seen = Bare(), []
    before = model(ROWS)
    assert abs(fn.parameter_randomisation(model, spy, ROWS[:9])) < 0.5
    (trained, _), (drawn, is_tied) = seen
    assert is_tied
    assert all((trained[name] != drawn[name]).all() for name in trained)
    assert drawn["scale"].std().item() == pytest.approx(trained["scale"].std().item(), rel=0.2)
    assert torch.equal(model(ROWS), before)


def test_the_table_holds_what_the_functions_give_in_the_datas_order():
    labels, regions = Y.where(torch.arange(13) != 4, -100), X[:, 0] > 0
    loader = DataLoader(TensorDataset(X, labels, regions), batch_size=6, shuffle=True)
    result = evaluate(
        CNN, loader, [kind() for kind in EVERY], ["saliency", "input_x_gradient", "grad_cam"], seed=3, batch_size=5
    )
    assert list(result.scores) == ["saliency", "input_x_gradient", "grad_cam", "random", "edges"]
    assert {row.num_samples for row in result.rows} == {12}
    for explainer, scores in result.scores.items():
        maps = em.explain(CNN, X, explainer, target=labels, seed=3)
        for name, found in scores.items():
            function, options = getattr(fn, name), {"reduction": "none"}
            if "randomisation" in name or "sensitivity" in name:
                wanted = function(CNN, explainer, X, labels, seed=3, **options)
            elif function.__module__.endswith("faithfulness"):
                wanted = function(CNN, maps, X, labels, seed=3, **options)
            else:
                wanted = function(
                    maps, *[regions][: function.__module__.endswith(("localisation", "rationales"))], **options
                )
            torch.testing.assert_close(found, wanted, equal_nan=True, atol=1e-4, rtol=1e-3, msg=f"{explainer} {name}")


def test_nothing_is_left_changed():
    model, metrics = copy.deepcopy(CNN).train(), [kind() for kind in EVERY]
    model(X).sum().backward()
    metrics[0].update(X)

    def state():
        parameters = [(id(p), p.grad.tolist(), p.requires_grad, p._version) for p in model.parameters()]
        values = [x.tolist() for x in model.state_dict().values()]
        random = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return parameters, values, random, model[3].training, [(x.update_count, x.reduction) for x in metrics]

    def failing(net, x, target):
        assert torch.equal(net[0].weight, CNN[0].weight), "under random weights"
        return x

    before = state()
    evaluate(model, (X[:3], Y[:3], X[:3, 0] > 0), metrics, ["saliency", noise])
    with pytest.raises(AssertionError, match="under random weights"):
        evaluate(model, (X, Y), em.ParameterRandomisation(), failing)
    assert state() == before


def test_passes_are_shared_and_each_batch_is_explained_once():
    def passes(metrics, explainers):
        calls = []
        with LINEAR.register_forward_hook(lambda module, args, output: calls.append(len(output))):
            evaluate(LINEAR, (ROWS[:9], Y[:9]), metrics, explainers, controls=False)
        return sum(rows // 9 for rows in calls)

    assert passes([em.Sparseness(), em.Complexity()], ["saliency", "input_x_gradient"]) == 1
    assert passes(em.MaxSensitivity(), ["saliency", "input_x_gradient"]) == 1 + 10
    assert passes([em.Deletion(), em.Insertion(), em.RelevanceGain()], exact) == 1 + 1 + 9 + 9
    assert passes([em.AverageDrop(), em.AverageIncrease(), em.AverageGain()], exact) == 2
    assert passes([em.Infidelity(), em.FaithfulnessCorrelation()], [exact, noise]) == 1 + 30
    assert passes({"a": em.Deletion(steps=1), "b": em.Deletion(steps=1, baseline=1)}, exact) == 3


def test_a_random_explainer_draws_anew_for_each_batch_and_follows_the_seed():
    first, again, other = (em.explain(LINEAR, ROWS, noise, batch_size=30, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not (first == other).any()
    assert not (first[:30] == first[30:]).any()


def test_the_control_is_uniform_and_independent_of_batch_and_padding():
    maps = em.explain(LINEAR, torch.randn(500, 20), "random")
    assert stats.kstest(maps.flatten(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(maps.T) - np.eye(20)).max() < 0.2
    assert len(em.explain(LINEAR, torch.eye(20), "random")[:, 0].unique()) == 20
    assert len(em.explain(LINEAR, torch.ones(20, 20), "random")[:, 0].unique()) == 20
    assert torch.equal(em.explain(LINEAR, ROWS, "random"), em.explain(LINEAR, ROWS, "random", batch_size=7))

    text = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 2))
    how = {"layer": "0", "forward": lambda net, ids: net(ids).sum(1)}
    short, left = (em.explain(text, torch.tensor(x), "random", **how) for x in ([[3, 4]] * 2, [[0, 3, 4], [5, 6, 7]]))
    assert torch.equal(short[0], left[0, 1:])


def test_edges_are_sobels():

    wanted = np.hypot(*(ndimage.sobel(X[0, 1].numpy(), axis, mode="nearest") for axis in (0, 1)))
    np.testing.assert_allclose(em.explain(CNN, X, "edges")[0, 1], wanted, atol=1e-5)


def test_intervals_cover_and_a_second_random_explainer_is_rarely_flagged():
    """Each table has 40 fresh samples. The truth is the mean over 40,000."""
    trials, metrics = (
        1000,
        [em.RelevanceGain(steps=4), em.AverageGain(), em.PointingGame(nan_strategy="ignore"), em.Sparseness()],
    )
    x = torch.randn(40_000, 20)
    whole = evaluate(LINEAR, (x, None, x > 0.5), metrics, [exact, noise], target="prediction", batch_size=5000)
    labelled = torch.ones(40, dtype=torch.bool)
    covered, flagged = [], []
    for rows in torch.arange(trials * 40).split(40):
        scores = {name: {key: x[rows] for key, x in found.items()} for name, found in whole.scores.items()}
        table = em.Evaluation(scores, labelled, whole._metrics, 0.05)
        covered.append([row.low <= truth.mean <= row.high for row, truth in zip(table.rows, whole.rows, strict=True)])
        flagged.append(any(row.beats_random for row in table.rows if row.explainer == "noise"))
    shares = np.mean(covered, axis=0)
    print(f"\nCoverage {shares}; a second random explainer is flagged in {np.mean(flagged):.1%} of tables")
    assert ((shares >= 0.93) & (shares <= 0.97)).all()
    assert np.mean(flagged) <= 0.07


def test_an_interval_of_all_hits_has_a_width():
    assert mean_interval(np.ones(20), 0.05) == pytest.approx((0.839, 1), abs=1e-3)


def test_compare_is_the_paired_t_test():
    result = evaluate(CNN, (X, Y), {"d": em.Deletion()}, {"a": "saliency", "b": "input_x_gradient"}, alpha=0.1)
    a, b = (result.scores[name]["d"].double() for name in "ab")
    test = stats.ttest_rel(a, b)
    wanted = ((a - b).mean().item(), *test.confidence_interval(0.9), test.pvalue)
    assert result.compare("a", "b", "d") == pytest.approx(wanted)
    assert result.compare("a", "a", "d") == (0, 0, 0, 1)
    with pytest.raises(ValueError, match="one of 'a', 'b', 'random', 'edges'"):
        result.compare("a", "ig", "d")


def test_a_missing_score_is_reported_or_left_out():
    regions = X[:, 0] > 0
    regions[2] = False
    metrics = {"strict": em.PointingGame(), "lenient": em.PointingGame(nan_strategy="ignore")}
    with pytest.warns(UserWarning, match="'strict' has no score for 1 of 13"):
        strict, lenient = evaluate(CNN, {"input": X, "labels": Y, "regions": regions}, metrics).rows[:2]
    assert (np.isnan(strict.mean), strict.beats_random, lenient.num_samples) == (True, None, 12)
    assert 0 < lenient.low < lenient.mean < lenient.high < 1


def test_boxes_are_in_the_inputs_pixels_also_for_a_layers_maps():
    regions = torch.zeros(13, 8, 8, dtype=torch.bool)
    regions[:, 2:8, 1:4] = True
    boxes = [torch.tensor([[1, 2, 4, 8]])] * 13
    found, wanted = (evaluate(CNN, (X, Y, r), em.RelevanceMassAccuracy(), layer="2") for r in (boxes, regions))
    assert found.rows == wanted.rows


def test_it_prints_plots_and_exports():
    result = evaluate(LINEAR, ROWS, {"$gain$": em.RelevanceGain(), "稀疏": em.Sparseness()}, exact, target="prediction")
    first = str(result).splitlines()[3].split()
    assert (first[:5], first[-2:]) == (["$gain$", "(higher", "is", "better)", "exact"], ["60", "yes"])
    assert json.loads(json.dumps(result.to_dicts()))[0]["mean"] == result.rows[0].mean
    figure, (gain, _) = result.plot()
    figure.canvas.draw()
    assert gain.lines[1].get_xdata().tolist() == [result.rows[0].low, result.rows[0].high]
    assert gain.lines[0].get_xdata()[0] == by_names(result)["random", "$gain$"].mean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": em.Sparseness}, "must be an instance"),
        ({"metrics": {}}, "must map names"),
        ({"metrics": [em.Deletion(), em.Deletion(steps=3)]}, "'deletion' is used twice"),
        ({"metrics": em.PointingGame()}, "needs `regions`"),
        ({"metrics": em.MaxSensitivity(CNN, "saliency")}, "without a model"),
        ({"explainers": "limes"}, "must be one of"),
        ({"explainers": {"random": noise}}, "kept for the control"),
        ({"attribute_kwargs": {"n_steps": 3}}, "`attribute_kwargs` of 'saliency'"),
        ({"model": LINEAR, "data": (ROWS[:13], Y), "explainers": "grad_cam"}, "no layer with positions"),
        ({"model": LINEAR, "data": (ROWS[:13], Y), "explainers": "edges"}, "is for images"),
        ({"model": lambda x: CNN.eval()(x), "metrics": em.ParameterRandomisation()}, "no parameters"),
        ({"data": X}, 'target="prediction"'),
        ({"data": (X[:0], Y[:0])}, "no sample"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"model": CNN, "data": (X, Y), "metrics": em.Sparseness(), **changes})


@pytest.mark.parametrize(("ending", "task"), [(nn.Identity(), "regression"), (nn.Sigmoid(), "auto")])
def test_a_single_output_is_explained_and_followed_for_the_same_class(ending, task):
    model, how = nn.Sequential(nn.Linear(20, 1), ending), {"task": task}
    maps = em.explain(model, ROWS, "input_x_gradient", **how)
    table = evaluate(model, ROWS, em.RelevanceGain(), "input_x_gradient", target="prediction", **how).scores
    torch.testing.assert_close(
        fn.relevance_gain(model, maps, ROWS, reduction="none", **how), table["input_x_gradient"]["relevance_gain"]
    )
    assert fn.relevance_gain(model, maps, ROWS, reduction="none", **how).min() > 0
    assert fn.faithfulness_correlation(model, maps, ROWS, reduction="none", **how).min() > 0.95


@pytest.mark.parametrize(
    ("score", "options"),
    [
        (fn.deletion, {"task": "binary"}),
        (fn.insertion, {"task": "binary"}),
        (fn.relevance_gain, {"activation": "sigmoid"}),
    ],
)
def test_a_lone_logits_predicted_class_is_not_scored_with_the_other_classs_maps(score, options):
    one, two = nn.Linear(20, 1, bias=False), nn.Linear(20, 2, bias=False)
    two.weight.data = torch.cat([-one.weight.data, one.weight.data]) / 2
    rows = torch.cat([ROWS, -ROWS])
    with pytest.raises(ValueError, match=r"one logit.*`labels`"):
        score(one, em.explain(one, rows, "input_x_gradient"), rows, **options)

    for explainer, labels in [("saliency", None), ("input_x_gradient", two(rows).argmax(1))]:
        maps = em.explain(one, rows, explainer, target="prediction" if labels is None else labels)
        wanted = score(two, em.explain(two, rows, explainer), rows)
        torch.testing.assert_close(score(one, maps, rows, labels, **options), wanted)


@pytest.mark.parametrize("target", ["label", 0])
def test_a_regression_that_its_labels_show_is_followed_raw(target):
    model, data = nn.Linear(20, 1), (ROWS, 50 + torch.randn(60))
    found, wanted = (
        evaluate(model, data, em.RelevanceGain(activation=x), "input_x_gradient", target=target) for x in ("auto", None)
    )
    assert found.rows == wanted.rows
    beside = evaluate(
        model, data, [em.RelevanceGain(), em.Insertion(activation=None)], "input_x_gradient", target=target
    )
    assert beside.rows[0].mean == wanted.rows[0].mean


@pytest.mark.parametrize("explainer", ["grad_cam", "smoothgrad", "integrated_gradients"])
def test_captums_explainers_in_inference_mode_and_half_precision(explainer):
    wanted = em.explain(CNN, X[:4], explainer)
    with torch.inference_mode():
        assert torch.equal(em.explain(CNN, X[:4].clone(), explainer), wanted)
    halved = em.explain(copy.deepcopy(CNN).bfloat16(), X[:4], explainer)
    assert torch.cosine_similarity(halved.flatten().double(), wanted.flatten().double(), 0) > 0.95


def test_noise_that_rounding_swallows_and_hidden_units_are_refused():
    with pytest.raises(ValueError, match="lost in the rounding"):
        fn.max_sensitivity(copy.deepcopy(LINEAR).bfloat16(), "saliency", ROWS + 100)
    with pytest.raises(ValueError, match="no place among them"):
        evaluate(nn.Sequential(nn.Linear(20, 20), LINEAR), ROWS, em.Deletion(), layer="0", target=0)


@pytest.mark.parametrize("sample", [lambda x: (x, 1), lambda x: {"input": x, "label": torch.tensor(1)}])
def test_a_list_of_single_samples_is_not_taken_for_batches(sample):
    model, samples = nn.Linear(20, 3), [sample(x) for x in ROWS]
    with pytest.raises(ValueError, match=r"DataLoader\(data"):
        evaluate(model, samples, em.Sparseness())
    found, wanted = (evaluate(model, x, em.Sparseness()) for x in (DataLoader(samples, 32), (ROWS, [1] * len(ROWS))))
    assert found.rows == wanted.rows


@pytest.mark.parametrize("layer", [None, "0"])
@pytest.mark.parametrize("metric", [em.TargetRandomisation, em.ParameterRandomisation])
def test_randomisation_leaves_out_the_zeros_that_the_input_forces(metric, layer):
    x, y = torch.rand(6, 50) * (torch.rand(6, 50) < 0.3), torch.arange(6) % 2
    model, maps = nn.Sequential(nn.ReLU(), nn.Linear(50, 2)), []
    found = evaluate(model, (x, y), {"m": metric()}, "input_x_gradient", layer=layer, controls=False, seed=1)

    def by_hand(net, inputs, target):
        maps.append((inputs * net[1].weight[target]).detach())
        return maps[-1]

    evaluate(model, (x, y), {"m": metric()}, by_hand, controls=False, seed=1)
    first, second = [each for each in maps if len(each) == 6][-2:]
    wanted = [
        stats.spearmanr(a[row != 0].abs(), b[row != 0].abs())[0] for a, b, row in zip(first, second, x, strict=True)
    ]
    assert found.scores["input_x_gradient"]["m"].tolist() == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("metric", "lowest"), [(em.Deletion(), 0), (em.Comprehensiveness(), -1), (em.EditEffect(torch.neg), -1)]
)
def test_an_interval_stays_within_the_range_of_a_probability(metric, lowest):
    x = torch.tensor([[9.0, 0], [0, 9], [-9, 0]])
    row = evaluate(lambda x: 1 * x, (x, torch.tensor([0, 0, 1])), metric).rows[0]
    assert lowest <= row.low < row.mean < row.high <= 1
    assert evaluate(lambda x: x.sum(1), x, metric, task="regression").rows[0].low < -1


def test_a_blank_map_is_noted_and_does_not_blow_up_the_interval():
    maps = (torch.rand(12, 40) ** 5).index_fill(0, torch.tensor(3), 0)
    with pytest.warns(UserWarning, match="blank map, all zeros, for 1 of 12"):
        result = evaluate(nn.Linear(40, 3), torch.ones(12, 40), em.Sparseness(), {"e": maps}, target=0)
    bootstrap = stats.bootstrap([result.scores["e"]["sparseness"].numpy()], np.mean, random_state=0).confidence_interval
    assert (result.rows[0].low, result.rows[0].high) == pytest.approx(tuple(bootstrap), abs=0.07)


def test_a_volume_takes_a_patch_size_for_each_axis_and_boxes():
    x, maps = torch.rand(2, 1, 4, 6, 8), torch.rand(2, 1, 4, 6, 8)
    model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.Flatten(), nn.Linear(96, 3))
    ids = torch.arange(16).reshape(4, 2, 2).repeat_interleave(3, 1).repeat_interleave(4, 2)
    by_size, by_ids = (em.functional.deletion(model, maps, x, segments=given) for given in ((1, 3, 4), ids))
    assert by_size == by_ids
    boxes, mask = torch.tensor([[1, 2, 0, 7, 5, 3], [0, 0, 3, 8, 1, 4]]), torch.zeros(2, 4, 6, 8, dtype=torch.bool)
    mask[0, :3, 2:5, 1:7] = mask[1, 3:, :1] = True
    wanted = em.functional.relevance_mass_accuracy(maps, mask)
    assert em.functional.relevance_mass_accuracy(maps, boxes) == wanted
    found = evaluate(model, (x, torch.arange(2), boxes), em.RelevanceMassAccuracy(), {"e": maps})
    assert found.rows[0].mean == pytest.approx(wanted.item())
    with pytest.raises(ValueError, match="x along the last"):
        em.functional.relevance_mass_accuracy(maps, boxes[:, [2, 1, 0, 5, 4, 3]])
