"""Discovery and concept maps, on layers whose concepts are known."""

import copy

import numpy as np
import pytest
import torch
from scipy import optimize
from sklearn.decomposition import NMF
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    PARTS = nn.functional.normalize(torch.rand(4, 24) * (torch.arange(24) % 4 == torch.arange(4)[:, None]))
    AMOUNTS = torch.rand(60, 4, 5, 6) * (torch.rand(60, 4, 5, 6) < 0.3)
    X, Y = torch.einsum("bkhw,kd->bdhw", AMOUNTS, PARTS), torch.arange(60) % 2
    WORTH = torch.tensor([1.0, -2.0, 3.0, 0.2])
    NET = nn.Sequential(nn.Identity(), nn.Conv2d(24, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    NET[1].weight.data[1, :, 0, 0] = WORTH @ PARTS
ORDER = [2, 0, 3, 1]


def discover(data=(X, Y), model=NET, layer="0", **options):
    return em.discover_concepts(model, layer, data, **{"target": 1, "n_concepts": 4, "progress": False, **options})


def test_planted_parts_come_back_with_their_amounts_and_their_worth():
    found = discover()
    torch.testing.assert_close(found.cavs.vectors, PARTS[ORDER], atol=0.01, rtol=0)
    torch.testing.assert_close(found.maps(X[:7]), AMOUNTS[:7, ORDER], atol=0.02, rtol=0)
    torch.testing.assert_close(found.importance, (AMOUNTS[Y == 1].mean((0, 2, 3)) * WORTH)[ORDER], atol=0.005, rtol=0)
    assert (found.explained > 0.999, found.stable.all(), found.num_samples) == (True, True, 30)
    assert str(found).splitlines()[2].split() == ["concept", "0", f"{found.importance[0]:+.3f}", "1.00"]


def test_signed_activations_give_signed_parts():
    parts = nn.functional.normalize(torch.randn(4, 24))
    which = nn.functional.one_hot(torch.randint(4, (60, 5, 6))) * (1 + torch.rand(60, 5, 6, 1))
    x = (which @ parts + 3 * torch.randn(24) + 0.02 * torch.randn(60, 5, 6, 24)).movedim(-1, 1)
    found = discover((x, Y))
    strongest = found.maps(x).argmax(1)
    assert len(set(zip(strongest.flatten().tolist(), which.argmax(-1).flatten().tolist(), strict=True))) == 4
    assert found.explained > 0.9
    assert found.cavs.vectors.min() < -0.1


def test_the_fit_is_as_good_as_scikit_learns_and_the_amounts_are_least_squares():
    x = (torch.randn(40, 5, 6, 8) @ torch.randn(8, 24)).relu().movedim(-1, 1)
    found, rows = discover(x, n_concepts=6), x.movedim(1, -1).flatten(0, 2).numpy()
    amounts = found.maps(x).movedim(1, -1).flatten(0, 2).numpy()
    error = np.linalg.norm(rows - amounts @ found.cavs.vectors.numpy())
    assert error < 1.02 * NMF(6, init="nndsvda", max_iter=1000).fit(rows).reconstruction_err_
    assert found.explained == pytest.approx(1 - error**2 / np.square(rows - rows.mean(0)).sum(), abs=1e-4)
    np.testing.assert_allclose(
        amounts[:9], [optimize.nnls(found.cavs.vectors.T, row)[0] for row in rows[:9]], atol=1e-3
    )


def test_concepts_in_noise_are_unstable():
    found = discover(torch.rand(20, 24, 5, 6) ** 4, n_concepts=6)
    assert found.stable.sum() <= 1
    assert "unstable" in str(found)


def test_a_sample_of_positions_is_the_same_for_any_batching_and_stands_for_all():
    loader = DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True)
    first, second, other = (
        discover(data, max_positions=400, seed=s) for data, s in (((X, Y), 0), (loader, 0), (loader, 1))
    )
    assert torch.equal(first.cavs.vectors, second.cavs.vectors)
    assert not torch.equal(first.importance, other.importance)
    torch.testing.assert_close(first.importance, discover().importance, rtol=0.25, atol=0.01)


@pytest.mark.parametrize("scale", [1e-12, 1e10])
def test_the_activations_scale_does_not_matter(scale):
    found = discover((X * scale, Y))
    torch.testing.assert_close(found.importance / scale, discover().importance, rtol=1e-2, atol=1e-4)


def test_the_model_and_the_random_state_are_left_alone_and_the_cavs_plug_in(tmp_path):
    model, state = copy.deepcopy(NET).train(), torch.get_rng_state()
    with torch.inference_mode():
        discover(DataLoader(TensorDataset(X, Y), 8), model).cavs.save(tmp_path / "cavs.pt")
    assert torch.equal(state, torch.get_rng_state())
    assert (model.training, model[1].weight.grad) == (True, None)
    report = em.run_tcav(model, "0", None, None, (X, Y), cavs=tmp_path / "cavs.pt", pool="mean", targets=[1])
    assert [row.score for row in report.rows] == [1, 1, 1, 0]


def test_padding_takes_no_part():
    net = nn.Sequential(nn.Embedding(9, 8, padding_idx=0), nn.Tanh(), nn.Linear(8, 2))
    ids, options = torch.randint(1, 9, (30, 5)), {"forward": lambda net, ids: net(ids).sum(1), "n_concepts": 3}
    padded = nn.functional.pad(ids, (2, 1))
    bare, found = discover(ids, net, "1", **options), discover(padded, net, "1", **options)
    torch.testing.assert_close(found.importance, bare.importance)
    torch.testing.assert_close(found.maps(padded), nn.functional.pad(bare.maps(ids), (2, 1)))
    _, ((words, text), *_) = found.plot()
    strongest = ids.flatten()[bare.maps(ids)[:, 0].argmax()].item()
    assert (words.texts[0].get_text()[0], len(text.texts)) == (str(strongest), 5)


def test_a_concept_map_lies_on_the_concept_and_averages_to_the_pooled_margin():
    negatives = torch.rand(40, 24, 5, 6)
    report = em.run_tcav(NET, "0", {"part": negatives + PARTS[0, :, None, None]}, negatives, X, targets=1, pool="mean")
    cavs, x = report.cavs["0"], torch.rand(9, 24, 5, 6)
    x[:, :, 3, 1] += 3 * PARTS[0]
    maps = em.concept_maps(NET, "0", report.cavs, x, batch_size=4)
    assert (maps.flatten(1).argmax(1) == 3 * 6 + 1).all()
    torch.testing.assert_close(maps.mean((2, 3)), x.mean((2, 3)) @ cavs.vectors.T + cavs.bias)
    _, ((crop, *_),) = em.plot_concept_maps(NET, "0", cavs, x)
    assert (crop.get_xlim(), crop.get_ylim(), crop.get_ylabel()) == ((-0.5, 2.5), (4.5, 1.5), "part")
    with pytest.raises(ValueError, match="fitted at layer '0'"):
        em.concept_maps(NET, "1", cavs, x)
    with pytest.raises(ValueError, match='pool="mean"'):
        em.concept_maps(NET, "0", torch.ones(1, 24, 5, 6), x)


@pytest.mark.parametrize(("convolution", "shape"), [(nn.Conv1d, (2, 30)), (nn.Conv3d, (1, 5, 6, 7)), (nn.Linear, (2,))])
def test_series_volumes_and_tables_are_drawn(convolution, shape):
    first = nn.Linear(2, 6) if convolution is nn.Linear else convolution(shape[0], 6, 3)
    net = nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))
    figure, grid = discover(torch.randn(20, *shape), net, "1", n_concepts=2).plot()
    figure.canvas.draw()
    assert [bool(ax.images) for row in grid for ax in row] == [True] * 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (X[:6], Y[:6])}, "too few samples of the target: 3"),
        ({"n_concepts": 25}, "only 24 channels"),
        ({"data": (0 * X, Y)}, "is dead"),
        ({"data": (X, 0 * Y)}, "no sample of the `target` 1"),
        ({"data": (X / 0, Y)}, "NaN or inf"),
        ({"target": 2}, "no sample|out of range"),
        ({"target": None}, "as in `target=0`"),
        ({"layer": ["0", "1"]}, "one layer"),
        ({"max_positions": 10**12}, "Lower `max_positions`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        discover(**options)


def test_a_used_up_stream_cannot_be_plotted():
    found = discover(iter(X.split(10)))
    with pytest.raises(ValueError, match="pass `data` again"):
        found.plot()
    assert len(found.plot(X, count=2)[1]) == 2


@pytest.mark.parametrize(("channels", "count"), [(6, 6), (32, 10), (128, 25)])
def test_the_default_number_of_concepts_suits_the_layer(channels, count):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * channels, 2))
    assert len(em.discover_concepts(model, "1", torch.randn(40, 3, 6, 6), target=1, progress=False).cavs) == count
