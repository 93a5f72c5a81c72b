import numpy as np
import pytest
import torch
from torch import nn

from explainmetrics import Deletion, Insertion
from explainmetrics import functional as fn
from explainmetrics.functional import deletion, insertion, perturbation_curves, single_deletion
from tests.support import reference
from tests.support.metric_cases import INPUTS, LABELS, MAPS, MODEL


def total(x):
    return x.flatten(1).sum(1)


def test_the_true_attribution_beats_random_and_reversed_ones():
    model, x = nn.Linear(64, 2), torch.randn(200, 64) * 3
    labels = model(x).argmax(1)
    true = (x * (model.weight[labels] - model.weight[1 - labels])).detach()
    for function, sign in ((deletion, -1), (insertion, 1)):
        best, random, worst = (sign * function(model, a, x, labels) for a in (true, torch.randn_like(x), -true))
        assert best > random + 0.2 > worst + 0.4


@pytest.mark.parametrize("kind", [Deletion, Insertion])
@pytest.mark.parametrize("steps", [1, 5, 30])
def test_the_mean_curve(kind, steps):
    metric = kind(MODEL, steps=steps)
    for rows in (slice(7), slice(7, None)):
        metric.update(MAPS[rows], INPUTS[rows], LABELS[rows])
    curves = [reference.curve(MODEL, *row, steps, kind is Insertion) for row in zip(MAPS, INPUTS, LABELS, strict=True)]
    np.testing.assert_allclose(metric.curve(), np.mean(curves, axis=0), atol=1e-6)


def test_whole_pixels_go_by_their_signed_channel_mean():
    x, maps = torch.randn(2, 3, 5, 6), torch.randn(2, 3, 5, 6)
    order = maps.mean(1).flatten(1).argsort(descending=True)
    expected = nn.functional.pad(x.sum(1).flatten(1).gather(1, order).cumsum(1), (1, 0))
    last = x.movedim(1, -1)
    for a, inputs in [(maps, x), (maps.mean(1), x), (maps.mean(1, True), x), (maps.movedim(1, -1), last), (maps, last)]:
        curves = perturbation_curves(total, a, inputs, insert=True, steps=30, activation=None)
        torch.testing.assert_close(curves, expected)


def test_a_flat_map_gains_nothing_from_where_features_lie():
    x = (torch.arange(1000) < 100).float()[None] / 100
    assert deletion(total, torch.zeros_like(x), x, activation=None).item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("baseline", "end"),
    [(2, [150, 150]), (torch.tensor([1.0, 2, 3])[:, None, None], [150, 150]), (lambda x: x.mul_(3), [225, 225])],
)
def test_baselines(baseline, end):
    x = torch.ones(2, 3, 5, 5)
    curves = perturbation_curves(total, x, x, baseline=baseline, activation=None, batch_size=1)
    assert (curves[:, 0].tolist(), curves[:, -1].tolist()) == ([75, 75], end)


def test_activations_and_labels():
    x, labels = torch.randn(4, 12), torch.tensor([0, 1, 1, 0])
    out, pick = MODEL(x).detach(), (torch.arange(4), labels)

    def intact(model, labels, **options):
        return perturbation_curves(model, x, x, labels, **options)[:, 0]

    torch.testing.assert_close(intact(MODEL, None), out.softmax(1).amax(1))
    torch.testing.assert_close(intact(MODEL, torch.eye(3)[labels]), out.softmax(1)[pick])
    torch.testing.assert_close(intact(MODEL, labels, activation="sigmoid"), out.sigmoid()[pick])
    torch.testing.assert_close(intact(total, labels), (total(x) * (2 * labels - 1)).sigmoid())


def test_tokens_are_replaced_and_padding_is_not():
    inputs = {"attention_mask": torch.tensor([[1, 1, 0]]), "input_ids": torch.tensor([[10, 20, 400]])}

    def model(input_ids, attention_mask):
        return (input_ids.sum(1) * attention_mask.sum(1) / 2).float()

    maps = torch.tensor([[[1.0, 1.0], [5.0, -1.0], [9.0, 9.0]]])
    options = {"mask": inputs["attention_mask"], "channel_dim": -1, "activation": None, "steps": 2, "baseline": 1}
    assert perturbation_curves(model, maps, inputs, **options).tolist() == [[430, 411, 402]]


def test_passes_are_bounded_and_the_model_is_left_alone():
    model, rows = nn.Sequential(nn.BatchNorm1d(12), nn.Dropout(), MODEL), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    metric = Deletion(model, steps=3, batch_size=5)
    metric.update(MAPS, INPUTS, LABELS)
    assert (max(rows), sum(rows)) == (5, 4 * len(MAPS) + 4)  # the probe runs two rows twice
    assert model.training
    assert model[0].num_batches_tracked == 0
    assert not list(metric.parameters())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((MAPS[:, :5], INPUTS, LABELS), {}, "Resize the attributions"),
        ((MAPS, INPUTS, LABELS + 1), {}, "Number them 0 to 2"),
        ((MAPS, INPUTS, LABELS[:3]), {}, "a label for each"),
        ((MAPS, INPUTS, LABELS), {"baseline": torch.ones(3)}, "does not broadcast"),
        ((MAPS, INPUTS, LABELS), {"steps": 0}, "at least 1"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        deletion(MODEL, *arguments, **options)


def test_a_single_probability_follows_each_samples_class():
    logit, labels = nn.Linear(12, 1), LABELS % 2
    found = deletion(nn.Sequential(logit, nn.Sigmoid()), MAPS, INPUTS, labels, activation="probability")
    torch.testing.assert_close(found, deletion(logit, MAPS, INPUTS, labels))


def test_masks_among_the_inputs_are_not_features():
    def model(input_ids, attention_mask):
        return (input_ids * attention_mask).sum(1).float()

    ids, maps, real = torch.tensor([[1, 2, 9, 9]]), torch.tensor([[2.0, 1, 5, 5]]), torch.tensor([[1.0, 1, 0, 0]])
    options = {"steps": 2, "activation": None, "baseline": 10}
    named = perturbation_curves(model, maps, {"input_ids": ids, "attention_mask": real}, **options)
    assert (
        named.tolist() == perturbation_curves(model, maps, (ids, real), mask=real, **options).tolist() == [[3, 12, 20]]
    )


def test_a_frozen_script_and_an_array_baseline():
    scripted = torch.jit.freeze(torch.jit.script(nn.Sequential(MODEL[0]).eval()))
    first, second = (Deletion(scripted, baseline=np.ones(12)) for _ in range(2))
    second.update(MAPS, INPUTS, LABELS)
    first.merge_state(second)
    torch.testing.assert_close(first.compute(), deletion(MODEL[0], MAPS, INPUTS, LABELS, baseline=1))


def test_single_deletion_follows_real_tokens_and_patches():
    text, how = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 2, bias=False)), {"reduction": "none"}
    ids = torch.tensor([[0, 0, 3, 4, 5, 6], [1, 2, 3, 7, 8, 0]])
    exact = text(ids)[..., 1].detach().where(ids != 0, 9)
    found = single_deletion(text, exact, ids, [1, 1], forward=lambda net, ids: net(ids).sum(1), **how)
    assert found.tolist() == pytest.approx([1, 1])

    images = torch.randn(2, 1, 64, 64)
    found = single_deletion(lambda x: x.sum((1, 2, 3)), images, images, segments=16, task="regression", **how)
    assert found.tolist() == pytest.approx([1, 1])
    with pytest.raises(ValueError, match=r"4,096 units.*`segments`"):
        single_deletion(lambda x: x.sum((1, 2, 3)), images, images)


def test_infidelity_under_noise_takes_one_number_per_sample():
    def model(age, rest):
        return 3 * age + rest.sum(1)

    inputs, slopes = (torch.randn(5), torch.randn(5, 2)), (torch.full((5,), 3.0), torch.ones(5, 2))
    assert fn.infidelity(model, slopes, inputs, noise=0.1, task="regression") == pytest.approx(0, abs=1e-5)
    assert fn.infidelity(model, (-slopes[0], slopes[1]), inputs, noise=0.1, task="regression") > 0.9
