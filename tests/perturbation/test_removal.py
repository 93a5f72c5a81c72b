"""What is removed together, what takes its place, and regions in other forms than a mask."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn
from torch.nn.functional import interpolate

import explainmetrics as em
from explainmetrics import functional as fn

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    CNN = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 6 * 10, 3))
    IMAGES, MAPS = torch.randn(2, 5, 3, 8, 12)
    LABELS = torch.arange(5) % 3
REMOVING = [fn.deletion, fn.relevance_gain, fn.sufficiency, fn.infidelity, fn.faithfulness_correlation, fn.average_drop]


def total(x):
    return x.flatten(1).sum(1)


def curves(maps, inputs, **options):
    return fn.perturbation_curves(total, torch.tensor(maps), torch.tensor(inputs), activation=None, **options).tolist()


def test_segments_go_whole_in_the_order_of_their_sums():
    maps, inputs = [[2.0, 2.0, 3.0, 9.0, 0.0]], [[1.0, 10.0, 100.0, 1000.0, 10000.0]]
    assert curves(maps, inputs, steps=3, segments=[7, 7, 2, -1, 4]) == [[11111, 11100, 11000, 1000]]
    assert curves(maps, inputs, steps=3, segments=2) == [[11111, 10011, 10000, 0]]
    assert curves(maps * 2, inputs * 2, steps=2, segments=[[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]], batch_size=1) == [
        [11111, 111, 0],
        [11111, 10000, 0],
    ]


@pytest.mark.parametrize("function", REMOVING)
def test_patches_are_the_pixels_of_a_model_that_enlarges_them(function):
    small, maps = IMAGES[..., :4, :6], MAPS[:, :1, :4, :6]

    def big(x):
        return interpolate(x, scale_factor=2)

    ids = big(torch.arange(24.0).view(1, 1, 4, 6))[0, 0].long()
    found = [
        function(CNN, big(maps), big(small), LABELS, segments=x, reduction="none") for x in (2, ids, lambda _: ids)
    ]
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])
    if function not in (fn.infidelity, fn.faithfulness_correlation):  # their draws follow the inputs
        wanted = function(lambda x: CNN(big(x)), maps, small, LABELS, reduction="none", channel_dim=1)
        torch.testing.assert_close(found[0], wanted)


@pytest.mark.parametrize("function", REMOVING)
@pytest.mark.parametrize("channels_last", [False, True])
def test_coarse_maps_are_resized(function, channels_last):
    coarse = torch.rand(5, 1, 2, 3)
    model, inputs = (lambda x: CNN(x.movedim(-1, 1)), IMAGES.movedim(1, -1)) if channels_last else (CNN, IMAGES)
    wanted = function(model, interpolate(coarse, (8, 12), mode="bilinear")[:, 0], inputs, LABELS)
    torch.testing.assert_close(function(model, coarse[:, 0], inputs, LABELS), wanted)
    if not channels_last:
        torch.testing.assert_close(
            function(model, coarse.expand(-1, 16, -1, -1), inputs, LABELS, channel_dim=1), wanted
        )


def test_steps_as_shares():
    inputs = [list(map(float, range(100)))]
    assert curves(inputs, inputs, steps=[0.01, 0.29]) == [[4950, 4851, sum(range(71))]]
    metric = em.Deletion(total, steps=[0.01, 0.04], activation=None)
    assert metric(torch.tensor(inputs), torch.tensor(inputs)) == (4950 + 4851) / 2 / 4 + (4851 + 4560) / 2 * 3 / 4
    assert metric.plot_curve()[1].lines[0].get_xdata().tolist() == [0, 0.01, 0.04]


def test_imputation_is_the_baseline_with_a_little_noise():
    seen = []
    fn.deletion(lambda x: seen.append(x) or CNN(x), MAPS, IMAGES, steps=2, baseline="impute")
    *_, half, nothing = seen[-1].split(len(IMAGES))
    removed = MAPS.sum(1) > MAPS.sum(1).flatten(1).median(1).values[:, None, None]
    assert torch.equal((half != IMAGES).any(1), removed)
    noise = (half - fn.impute(IMAGES, removed)).movedim(1, -1)[removed]
    assert (noise.std().item(), nothing.std().item()) == pytest.approx((0.01, 0.01), rel=0.1)
    last = fn.deletion(lambda x: CNN(x.movedim(-1, 1)), MAPS.movedim(1, -1), IMAGES.movedim(1, -1), baseline="impute")
    torch.testing.assert_close(last, fn.deletion(CNN, MAPS, IMAGES, baseline="impute"), atol=2e-3, rtol=0)


def test_imputed_pixels_are_their_neighbours_mean_at_any_scale():
    images, removed = 1e4 + 100 * torch.rand(2, 1, 33, 20), torch.rand(2, 33, 20) < 0.9
    filled, weights = fn.impute(images, removed)[:, 0].double().numpy(), np.array([[[1, 2, 1], [2, 0, 2], [1, 2, 1]]])
    sums, counts = (ndimage.convolve(x, weights, mode="constant") for x in (filled, np.ones_like(filled)))
    np.testing.assert_allclose(filled[removed], (sums / counts)[removed], atol=0.02)
    assert torch.equal(fn.impute(images, removed)[:, 0][~removed], images[:, 0][~removed])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [0.5, 0.2]}, "rising shares"),
        ({"steps": [10, 50]}, "rising shares"),
        ({"segments": 0}, "at least 1"),
        ({"segments": torch.zeros(3, 3).long()}, "Give a patch size"),
        ({"segments": torch.zeros(8, 12)}, "must be integers"),
        ({"segments": "word_ids"}, "not the key"),
        ({"baseline": "blur"}, "or 'impute'"),
        ({"baseline": "impute", "channel_dim": None}, "whole pixels"),
        ({"step": 3}, "unknown keyword 'step'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fn.deletion(CNN, MAPS, IMAGES, **options)


LOCALISING = [fn.pointing_game, fn.relevance_mass_accuracy, fn.relevance_rank_accuracy, fn.region_auroc]


@pytest.mark.parametrize("function", LOCALISING)
def test_boxes_and_coarse_maps_give_what_masks_give(function):
    regions = torch.zeros(5, 8, 12, dtype=torch.bool)
    regions[:, 1:5, 2:9] = True
    box = torch.tensor([[2, 1, 9, 5]] * 5)
    assert function(MAPS, box) == function(MAPS, box[:, None] + 0.3) == function(MAPS, regions)
    regions[0, 6:, :3] = True
    ragged = [torch.tensor([[2, 1, 9, 5], [0, 6, 3, 8]]), *box[1:, None]]
    assert function(MAPS, ragged) == function(MAPS, regions)
    coarse = torch.rand(5, 1, 2, 4)
    assert function(coarse, regions) == function(interpolate(coarse, (8, 12), mode="bilinear"), regions)


@pytest.mark.parametrize("box", [[0.1, 0.1, 0.6, 0.9], [9, 5, 2, 2], [10, 10, 200, 200]])
def test_boxes_in_another_format_are_refused(box):
    with pytest.raises(ValueError, match=r"\(x1, y1, x2, y2\) in the pixels of the 8 x 12"):
        fn.pointing_game(MAPS, torch.tensor([box] * 5))


@pytest.mark.parametrize("tolerance", [1, 2.3, 5])
def test_the_pointing_games_tolerance_is_a_distance(tolerance):
    maps, regions = torch.rand(200, 9, 14), torch.rand(200, 9, 14) < 0.01
    regions[:, 4, 4] = True
    distances = [ndimage.distance_transform_edt(~r).ravel()[x.argmax()] for x, r in zip(maps, regions, strict=True)]
    found = em.PointingGame(tolerance=tolerance, reduction="none")(maps, regions)
    assert found.tolist() == [distance <= tolerance for distance in distances]


@pytest.mark.parametrize(
    ("ours", "theirs"), [(fn.region_auroc, roc_auc_score), (fn.region_average_precision, average_precision_score)]
)
def test_ties_count_as_in_scikit_learn(ours, theirs):
    maps, regions = torch.randint(-2, 3, (30, 40)).float(), torch.rand(30, 40) < 0.3
    maps[0] = 0
    wanted = [theirs(region, x) for region, x in zip(regions, maps, strict=True)]
    np.testing.assert_allclose(ours(maps, regions, reduction="none"), wanted, atol=1e-6)
    assert fn.region_auroc(maps, torch.ones_like(regions)).isnan()


def test_boxes_may_be_lists_of_different_lengths():
    boxes, masks = [[], [[2, 1, 9, 5], (0, 6, 3, 8)], [[2, 1, 9, 5]]], torch.zeros(3, 8, 12, dtype=torch.bool)
    masks[1:, 1:5, 2:9] = masks[1, 6:, :3] = True
    found, wanted = (fn.relevance_mass_accuracy(MAPS[:3], x, reduction="none") for x in (boxes, masks))
    torch.testing.assert_close(found, wanted, equal_nan=True)
